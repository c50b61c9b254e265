//! Buffers whose bytes the user's code packs and unpacks.

use std::{
    any::Any,
    panic::{self, AssertUnwindSafe},
};

use ucrux_uct::{Error, Result};

/// Data in any layout, which turns itself into bytes and back: see
/// [`Buffer::generic`](crate::Buffer::generic).
///
/// The methods, and dropping it, run inside the worker's calls and must not call the worker. An
/// error or a panic in a method fails the operation. The peer's fails too only in a rendezvous.
/// Dropping it must not panic.
///
/// [Abandoning](crate::WorkerRef::abandon) a receive, or putting it back, reads its bytes with `pack`.
#[allow(unused_variables)]
pub trait Datatype: Any + Send {
    /// How many bytes it packs to, or can unpack. It is asked once.
    fn packed_len(&self) -> usize;

    /// Fills the start of `into` with the packed bytes from `offset` on, and returns how many. It
    /// may stop at the end of an element, if that is not before the first byte. Offsets rise, except
    /// in a list of pages or when a transfer starts over.
    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        Err(Error::Unsupported)
    }

    /// Takes the packed bytes at `offset`, which may start and end inside an element.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        Err(Error::Unsupported)
    }
}

/// Runs one of a datatype's methods, so that it can neither unwind through the engine nor give an
/// error that means something there.
pub(super) fn guarded<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    match panic::catch_unwind(AssertUnwindSafe(call)) {
        Ok(Err(Error::NoResource | Error::Protocol)) | Err(_) => Err(Error::Io),
        Ok(result) => result,
    }
}
