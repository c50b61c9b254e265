//! Buffers that C's callbacks pack and unpack.

use std::ffi::c_void;

use ucrux::ucp::{Datatype, Error, Result};

use crate::{
    arguments::{Extensible, invalid, parameters},
    status::{Failure, error_of, ucrux_status},
};

/// Data in any layout, for `UCRUX_FLAG_GENERIC`. This struct is copied; `state` is in use until the
/// operation completes. The callbacks may run inside any call on the worker, and must not call it.
/// A negative status from either fails the operation. The peer's fails too only in a rendezvous.
#[repr(C)]
pub struct ucrux_ucp_generic {
    /// The size of this struct.
    pub size: usize,
    /// The first argument of both callbacks.
    pub state: *mut c_void,
    /// For a send or a put: writes the packed bytes from `offset` on to `into`, and lowers `*len`
    /// if it stops short, at the end of an element. It writes at least one byte.
    pub pack: Option<
        extern "C" fn(
            state: *mut c_void,
            offset: usize,
            into: *mut c_void,
            len: &mut usize,
        ) -> ucrux_status,
    >,
    /// For a receive or a get: takes the packed bytes at `offset`, which may start and end inside
    /// an element.
    pub unpack: Option<
        extern "C" fn(
            state: *mut c_void,
            offset: usize,
            data: *const c_void,
            len: usize,
        ) -> ucrux_status,
    >,
}

// SAFETY: it starts with its size, and is nullable pointers without padding.
unsafe impl Extensible for ucrux_ucp_generic {}

pub(super) struct Generic {
    callbacks: ucrux_ucp_generic,
    packed_len: usize,
}

// SAFETY: the header lets a worker, and all that is used with it, move between threads.
unsafe impl Send for Generic {}

impl Generic {
    pub(super) unsafe fn new(
        callbacks: *const ucrux_ucp_generic,
        packed_len: usize,
    ) -> Result<Self, Failure> {
        // SAFETY: the caller vouches for the struct.
        let callbacks = unsafe { parameters(callbacks) }?;
        if callbacks.pack.is_none() && callbacks.unpack.is_none() {
            return Err(invalid("a generic buffer needs `pack` or `unpack`"));
        }
        Ok(Self {
            callbacks,
            packed_len,
        })
    }
}

fn result_of(status: ucrux_status) -> Result<()> {
    (status >= 0).then_some(()).ok_or_else(|| error_of(status))
}

impl Datatype for Generic {
    fn packed_len(&self) -> usize {
        self.packed_len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        let (pack, mut len) = (self.callbacks.pack.ok_or(Error::Unsupported)?, into.len());
        let status = pack(
            self.callbacks.state,
            offset,
            into.as_mut_ptr().cast(),
            &mut len,
        );
        result_of(status).map(|()| len)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let unpack = self.callbacks.unpack.ok_or(Error::Unsupported)?;
        result_of(unpack(
            self.callbacks.state,
            offset,
            bytes.as_ptr().cast(),
            bytes.len(),
        ))
    }
}
