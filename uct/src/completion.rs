//! How the end of an operation is reported.

use std::{cell::Cell, fmt, rc::Rc, task::Poll};

use crate::{AtomicWord, EndpointRef, Error, MAX_GET_SHORT, Result, callback::Callback};

/// Counts operations that returned `Poll::Pending`, and tells when all have finished.
///
/// It may be shared by any number of operations and reused for ever; clones refer to the same
/// count. The first error sticks until [`reset`](Self::reset). Dropping it cancels nothing.
#[derive(Clone)]
pub struct Completion(Rc<Node>);

type OnFinished = dyn FnMut(Finished<'_>);

struct Node {
    outstanding: Cell<usize>,
    error: Cell<Option<Error>>,
    reply: Cell<[u8; MAX_GET_SHORT]>,
    callback: Callback<OnFinished>,
}

impl Completion {
    /// A completion to be polled.
    pub fn new() -> Self {
        Self(Rc::new(Node {
            outstanding: Cell::new(0),
            error: Cell::new(None),
            reply: Cell::new([0; MAX_GET_SHORT]),
            callback: Callback::default(),
        }))
    }

    /// A completion that calls `callback` each time its last outstanding operation finishes.
    pub fn with_callback(callback: impl FnMut(Finished<'_>) + 'static) -> Self {
        let completion = Self::new();
        completion.0.callback.set(Some(Box::new(callback)));
        completion
    }

    /// How many operations have not finished.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.0.outstanding.get()
    }

    /// `Pending` while operations are outstanding; then the first error, if any.
    #[inline]
    pub fn status(&self) -> Poll<Result<()>> {
        match self.outstanding() {
            0 => Poll::Ready(self.result()),
            _ => Poll::Pending,
        }
    }

    /// Forgets the error.
    pub fn reset(&self) {
        self.0.error.set(None);
    }

    /// The old value that a finished [`atomic_fetch`](EndpointRef::atomic_fetch) read.
    ///
    /// A completion holds one reply, the latest, so give each fetch in flight its own.
    pub fn fetched<T: AtomicWord>(&self) -> T {
        let word = self.reply()[..8].try_into().expect("eight bytes");
        T::narrow(u64::from_ne_bytes(word))
    }

    /// Starts with the bytes that a finished [`get_short`](EndpointRef::get_short) read.
    pub fn reply(&self) -> [u8; MAX_GET_SHORT] {
        self.0.reply.get()
    }

    fn result(&self) -> Result<()> {
        self.0.error.get().map_or(Ok(()), Err)
    }

    #[inline]
    pub(crate) fn start(&self) {
        self.0.outstanding.set(self.outstanding() + 1);
    }

    pub(crate) fn store_reply(&self, bytes: &[u8]) {
        let mut reply = [0; MAX_GET_SHORT];
        reply[..bytes.len()].copy_from_slice(bytes);
        self.0.reply.set(reply);
    }

    pub(crate) fn finish(&self, endpoint: &EndpointRef, result: Result<()>) {
        self.0.error.set(self.result().and(result).err());
        self.0.outstanding.set(self.outstanding() - 1);
        if self.outstanding() == 0 {
            let finished = Finished {
                completion: self,
                endpoint,
            };
            self.0.callback.with(|callback| callback(finished));
        }
    }
}

impl Default for Completion {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("outstanding", &self.outstanding())
            .field("error", &self.0.error.get())
            .finish()
    }
}

/// What a completion's callback is told.
#[derive(Clone, Copy, Debug)]
pub struct Finished<'a> {
    completion: &'a Completion,
    endpoint: &'a EndpointRef,
}

impl<'a> Finished<'a> {
    /// The first error among the operations, if any.
    pub fn result(&self) -> Result<()> {
        self.completion.result()
    }

    /// The completion itself, to read its reply or to use it again.
    pub fn completion(&self) -> &'a Completion {
        self.completion
    }

    /// The endpoint of the operation that finished last.
    pub fn endpoint(&self) -> &'a EndpointRef {
        self.endpoint
    }
}
