//! The boundary with C: handles, the domain's lock, and the barrier that stops panics.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    rc::Rc,
    slice,
};

use crate::{
    abi::*,
    domain::Domain,
    error::{BUSY, Errno, INVALID, Result, ensure},
};

/// What a call gives when it succeeds: nothing, or a count.
pub(crate) trait Success {
    fn value(self) -> isize;
}

impl Success for () {
    #[inline]
    fn value(self) -> isize {
        0
    }
}

impl Success for usize {
    #[inline]
    fn value(self) -> isize {
        self as isize
    }
}

/// Runs `call`, and gives its result as C expects it. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub(crate) fn guard<S: Success>(call: impl FnOnce() -> Result<S>) -> isize {
    match catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Errno(FI_EOTHER))) {
        Ok(success) => success.value(),
        Err(Errno(number)) => -(number as isize),
    }
}

/// The state of one class of a domain's objects.
pub(crate) trait Class: Sized {
    /// The structure that C sees, which starts with a `fid`.
    type Header;

    /// Undoes what the domain knows of the object, before it is closed.
    fn detach(_this: &Rc<Self>, _domain: &Domain) {}
}

/// An object of a domain. Its reference counts and state are touched only under the domain's lock.
#[repr(C)]
pub(crate) struct Handle<T: Class> {
    pub(crate) header: T::Header,
    pub(crate) domain: Rc<Domain>,
    pub(crate) state: Rc<T>,
}

impl<T: Class> Handle<T> {
    /// Gives C a new object.
    pub(crate) unsafe fn open(
        out: *mut *mut Self,
        header: T::Header,
        domain: &Rc<Domain>,
        state: Rc<T>,
    ) {
        let domain = Rc::clone(domain);
        *out = Box::into_raw(Box::new(Self {
            header,
            domain,
            state,
        }));
    }

    /// Runs `call` on the object with the domain to itself.
    #[inline(always)]
    pub(crate) fn enter<S: Success>(&self, call: impl FnOnce(&T) -> Result<S>) -> isize {
        guard(|| self.domain.exclusively(|| call(&self.state)))
    }

    /// The slot `close`. An object that another is bound to stays open.
    pub(crate) unsafe extern "C" fn close(this: *mut Self) -> c_int {
        // The domain's own handle outlives its objects, and keeps this alive.
        let domain = &*Rc::as_ptr(&(*this).domain);
        let close = || {
            T::detach(&(*this).state, domain);
            ensure(Rc::strong_count(&(*this).state) == 1, BUSY)?;
            drop(Box::from_raw(this));
            Ok(())
        };
        guard(|| domain.exclusively(close)) as c_int
    }
}

impl fid {
    pub(crate) fn new(fclass: usize, context: *mut c_void, ops: &'static fi_ops) -> Self {
        Self {
            fclass,
            context,
            ops,
        }
    }
}

/// A C array, which may be null if it is empty.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure(!start.is_null(), INVALID)?;
    Ok(slice::from_raw_parts(start, len))
}

/// An optional structure. An absent one is all zeros, which means "unspecified" throughout.
pub(crate) unsafe fn or_zeros<T: Copy + Default>(attributes: *const T) -> T {
    attributes.as_ref().copied().unwrap_or_default()
}

/// Copies as much of `bytes` as `len` has room for, and sets `len` to the whole length. Returns
/// whether all of it fitted.
pub(crate) unsafe fn copy_out(bytes: &[u8], to: *mut u8, len: &mut usize) -> bool {
    let count = if to.is_null() {
        0
    } else {
        bytes.len().min(*len)
    };
    ptr::copy_nonoverlapping(bytes.as_ptr(), to, count);
    *len = bytes.len();
    count == bytes.len()
}

/// Like [`copy_out`] for text, which ends in NUL even where it is cut short.
pub(crate) unsafe fn copy_text(text: &str, to: *mut c_char, len: &mut usize) {
    let room = *len;
    if !copy_out(&[text.as_bytes(), &[0]].concat(), to.cast(), len) && !to.is_null() && room > 0 {
        *to.add(room - 1) = 0;
    }
}
