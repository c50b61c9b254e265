//! What C passes by pointer.
//!
//! Most wrappers here have no constructor. A value of one is always an argument of a call, and so is
//! what UCX's manual says it is.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    fmt::Display,
    mem,
    net::SocketAddr,
    ptr::{self, NonNull},
    slice,
};

use rustix::net::SocketAddrAny;
pub(crate) use ucrux_ucs::ffi::{Closing, Out, Text, copy_text};

use crate::{
    abi::Name,
    status::{Result, invalid},
};

/// The program's own pointer, which is only passed back to it.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Opaque(pub(crate) *mut c_void);

/// An object's name: the one that was `given`, or else `kind`.
pub(crate) fn name(given: Option<Text>, kind: &str) -> Name {
    let mut name = Name::default();
    let given = given.as_ref().and_then(Text::get);
    let text = given.as_deref().unwrap_or(kind).as_bytes();
    // The last byte stays NUL.
    let len = text.len().min(name.len() - 1);
    name[..len].copy_from_slice(&text[..len]);
    name
}

/// A `FILE *`.
#[repr(transparent)]
pub(crate) struct File(NonNull<libc::FILE>);

impl File {
    pub(crate) fn print_line(&self, line: impl Display) {
        let line = format!("{line}\n");
        // SAFETY: the stream is open, and the text is that long.
        unsafe { libc::fwrite(line.as_ptr().cast(), 1, line.len(), self.0.as_ptr()) };
    }
}

/// An address or a key, which C passes without its length.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Packed(NonNull<u8>);

impl Packed {
    /// Its bytes, whose number `len_of` reads from the first `N`. No address or key is shorter.
    pub(crate) fn bytes<const N: usize>(
        &self,
        len_of: impl FnOnce([u8; N]) -> Result<usize>,
    ) -> Result<&[u8]> {
        // SAFETY: it is a whole address or key, which states its own length.
        unsafe {
            let len = len_of(self.0.cast().read())?;
            Ok(slice::from_raw_parts(self.0.as_ptr(), len))
        }
    }
}

/// A `ucs_sock_addr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SocketAddress {
    start: *const libc::sockaddr,
    len: libc::socklen_t,
}

impl SocketAddress {
    pub(crate) fn get(self) -> Result<SocketAddr> {
        let lengths = size_of::<libc::sockaddr_in>()..=size_of::<libc::sockaddr_storage>();
        let is_readable = !self.start.is_null() && lengths.contains(&(self.len as usize));
        // SAFETY: it points to that many bytes.
        let any = is_readable.then(|| unsafe { SocketAddrAny::read(self.start.cast(), self.len) });
        (any.and_then(|it| it.try_into().ok()))
            .ok_or_else(|| invalid("a socket address must be a sockaddr_in or a sockaddr_in6"))
    }
}

pub(crate) fn storage_of(address: SocketAddr) -> libc::sockaddr_storage {
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid value, and every address fits.
    unsafe {
        let mut storage: libc::sockaddr_storage = mem::zeroed();
        let to = (&raw mut storage).cast::<u8>();
        to.copy_from_nonoverlapping(any.as_ptr().cast(), any.addr_len() as usize);
        storage
    }
}

/// Makes an object that C owns until it passes it as [`Closing`].
pub(crate) fn give<T>(object: T) -> &'static T {
    // SAFETY: the box is new.
    unsafe { &*Box::into_raw(Box::new(object)) }
}

/// A copy of `bytes`, which C gives back as [`Copied`].
pub(crate) fn copy_for_c(bytes: &[u8]) -> *mut u8 {
    // SAFETY: `malloc` has no precondition.
    let copy = unsafe { libc::malloc(bytes.len()) }.cast::<u8>();
    assert!(!copy.is_null(), "out of memory");
    // SAFETY: the new block is that long.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
    copy
}

#[repr(transparent)]
pub(crate) struct Copied(*mut c_void);

impl Copied {
    pub(crate) fn free(self) {
        // SAFETY: it is null or from `copy_for_c`.
        unsafe { libc::free(self.0) };
    }
}

/// # Safety
///
/// Unless `len` is zero, `start` must hold that many items, which last for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    let start = NonNull::new(start.cast_mut()).unwrap_or(NonNull::dangling());
    // SAFETY: the caller vouches for it.
    unsafe { slice::from_raw_parts(start.as_ptr(), len) }
}

/// # Safety
///
/// As for [`array`], and nothing else may touch the items.
#[inline(always)]
pub(crate) unsafe fn array_mut<'a, T>(start: *mut T, len: usize) -> &'a mut [T] {
    let start = NonNull::new(start).unwrap_or(NonNull::dangling());
    // SAFETY: the caller vouches for it.
    unsafe { slice::from_raw_parts_mut(start.as_ptr(), len) }
}
