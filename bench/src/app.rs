//! Tagged messages as an ordinary application exchanges them, in safe Rust.
//!
//! Every send and receive has a completion, which gives its vector back. Tags vary in both halves,
//! the sender writes each payload and the receiver checks it, and one receive that never matches
//! stays posted. `ucrux perf` times this traffic, and `scripts/count-instructions` counts it.

use std::{cell::Cell, fmt, rc::Rc};

use ucrux::ucp::{Callback, Completion, CompletionQueue, EndpointRef, Error, Notify, WorkerRef};

use crate::{Failure, Result};

/// The tag of a message that acknowledges others.
pub const ACK_TAG: u64 = 1;
/// The tag of the standing receive, which nobody sends.
pub(crate) const SHUTDOWN_TAG: u64 = 2;

/// A payload is made of words of this many bytes.
pub const WORD: usize = size_of::<u64>();

/// The tag of the message with this number: one of eight kinds, in one of four groups.
#[inline]
pub fn tag(number: u64) -> u64 {
    (number % 4) << 40 | (8 + number % 8)
}

/// A buffer of `size` bytes. They are not zeroes, whose pages would be mapped only at first use.
pub(crate) fn new_buffer(size: usize) -> Vec<u8> {
    vec![u8::MAX; size]
}

/// Writes the words that count up from `first`.
#[inline]
pub(crate) fn fill(bytes: &mut [u8], first: u64) {
    for (word, value) in bytes.as_chunks_mut::<WORD>().0.iter_mut().zip(first..) {
        *word = value.to_le_bytes();
    }
}

/// Checks that there are `size` bytes, in words that count up from `first`.
#[inline]
pub(crate) fn check(bytes: &[u8], size: usize, first: u64) -> Result<()> {
    // Without an early exit, the loop becomes vector code.
    let words = bytes.as_chunks::<WORD>().0.iter().zip(first..);
    let wrong_bits = words.fold(0, |wrong, (word, value)| {
        wrong | (u64::from_le_bytes(*word) ^ value)
    });
    match wrong_bits == 0 && bytes.len() == size {
        true => Ok(()),
        false => Err(wrong_payload(first)),
    }
}

#[cold]
fn wrong_payload(number: u64) -> Failure {
    Failure::new(format_args!("message {number} has the wrong payload"))
}

/// Posts the receive that an application keeps for a rare message, which all others must get past.
pub fn post_standing_receive(worker: &WorkerRef) -> Result<()> {
    worker.recv(SHUTDOWN_TAG, vec![0; WORD], Notify::none())?;
    Ok(())
}

/// A way to hear of completions.
pub trait Sink {
    /// One whose completions end up in `buffers`.
    fn new(buffers: &Rc<Buffers>) -> Self;

    /// Where the operation on the buffer in `slot` reports to.
    fn notify(&self, slot: usize) -> Notify;

    /// Reads the completions that wait to be read.
    #[inline]
    fn drain(&self, _buffers: &Buffers) {}
}

impl Sink for Callback {
    fn new(buffers: &Rc<Buffers>) -> Self {
        let buffers = Rc::clone(buffers);
        Self::new(move |completion| buffers.take_back(completion))
    }

    #[inline]
    fn notify(&self, slot: usize) -> Notify {
        self.notify(slot as u64)
    }
}

impl Sink for CompletionQueue {
    fn new(buffers: &Rc<Buffers>) -> Self {
        Self::new(buffers.slots.len())
    }

    #[inline]
    fn notify(&self, slot: usize) -> Notify {
        self.notify(slot as u64)
    }

    #[inline]
    fn drain(&self, buffers: &Buffers) {
        while let Some(completion) = self.pop() {
            buffers.take_back(completion);
        }
    }
}

/// The application's vectors. A slot is empty while an operation has its vector.
pub struct Buffers {
    slots: Vec<Cell<Vec<u8>>>,
    lent: Cell<usize>,
    error: Cell<Option<Error>>,
}

impl Buffers {
    #[inline]
    fn lend(&self, slot: usize) -> Vec<u8> {
        self.lent.set(self.lent.get() + 1);
        self.slots[slot].take()
    }

    #[inline]
    fn take_back(&self, completion: Completion) {
        self.lent.set(self.lent.get() - 1);
        let slot = &self.slots[completion.context as usize];
        match completion.into_vec() {
            Ok(bytes) => slot.set(bytes),
            Err(error) => self.error.set(Some(error)),
        }
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Buffers").field("lent", &self.lent.get())).finish_non_exhaustive()
    }
}

/// The sends and receives of one thread, each on a buffer that it names by its slot.
#[derive(Debug)]
pub struct Messages<S> {
    buffers: Rc<Buffers>,
    sink: S,
}

impl<S: Sink> Messages<S> {
    /// With a slot for each of `sizes`, which are whole numbers of words.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let slots = sizes.into_iter().map(|size| new_buffer(size).into());
        let buffers = Rc::new(Buffers {
            slots: slots.collect(),
            lent: Cell::new(0),
            error: Cell::new(None),
        });
        let sink = S::new(&buffers);
        Self { buffers, sink }
    }

    /// Fills the buffer in `slot` with the words that count up from `first`, and sends it.
    #[inline]
    pub fn send(&self, to: &EndpointRef, tag: u64, slot: usize, first: u64) -> Result<(), Error> {
        let mut bytes = self.buffers.lend(slot);
        fill(&mut bytes, first);
        Ok(to.send(tag, bytes, self.sink.notify(slot))?)
    }

    /// Posts a receive into the buffer in `slot`.
    #[inline]
    pub fn receive(&self, worker: &WorkerRef, tag: u64, slot: usize) -> Result<(), Error> {
        worker.recv(tag, self.buffers.lend(slot), self.sink.notify(slot))?;
        Ok(())
    }

    /// Whether every operation has completed.
    #[inline]
    pub fn are_complete(&self) -> bool {
        self.sink.drain(&self.buffers);
        self.buffers.lent.get() == 0
    }

    /// The error of a completed operation, if any had one.
    #[inline]
    pub fn result(&self) -> Result<(), Error> {
        self.buffers.error.get().map_or(Ok(()), Err)
    }

    /// Checks that `slot` has received `size` bytes, in words that count up from `first`.
    #[inline]
    pub fn check(&self, slot: usize, size: usize, first: u64) -> Result<()> {
        let slot = &self.buffers.slots[slot];
        let bytes = slot.take();
        let outcome = check(&bytes, size, first);
        slot.set(bytes);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_damaged_or_short_payload_is_caught() {
        let mut bytes = new_buffer(64);
        fill(&mut bytes, 7);
        assert!(check(&bytes, 64, 7).is_ok());
        assert!(check(&bytes, 64, 8).is_err());
        assert!(check(&bytes[..56], 64, 7).is_err());
        bytes[63] ^= 1;
        assert!(check(&bytes, 64, 7).is_err());
    }
}
