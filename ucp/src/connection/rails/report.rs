//! Telling each fail-over and recovery of a rail once.

use std::mem;

use ucrux_uct::Error;

#[derive(Default)]
pub(super) struct Report {
    /// Why the rail went down, until that is told. It is not if the peer turns out to be gone.
    loss: Option<Error>,
    has_told_loss: bool,
}

impl Report {
    pub(super) fn note_loss(&mut self, cause: Error) {
        self.loss = Some(cause);
    }

    pub(super) fn take_loss(&mut self) -> Option<Error> {
        self.loss.take().inspect(|_| self.has_told_loss = true)
    }

    /// Whether a rail that is up has yet to be told as recovered.
    pub(super) fn take_recovery(&mut self) -> bool {
        mem::take(&mut self.has_told_loss)
    }
}
