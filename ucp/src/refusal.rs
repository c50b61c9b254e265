//! Refusals as completions, for the interfaces that report every outcome in one way.

use crate::{Buffer, Completion, Error, Operation, Rejected};

impl Rejected {
    #[doc(hidden)]
    pub fn into_completion(self, operation: Operation) -> Completion {
        Completion::new(operation, Err(self.error), 0, self.buffer)
    }
}

/// The refusal of an operation that has no buffer.
impl From<Error> for Rejected {
    fn from(error: Error) -> Self {
        let buffer = Buffer::default();
        Self { error, buffer }
    }
}
