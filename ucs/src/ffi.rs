//! What the bindings share at the boundary with C.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    ffi::{CStr, c_char},
    mem::MaybeUninit,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::NonNull,
};

/// Runs the body of an entry point. If that panics, C gets the answer of `on_panic`.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> T, on_panic: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| on_panic())
}

/// Where a call leaves a result.
pub type Out<'a, T> = &'a mut MaybeUninit<T>;

/// The handle that a call destroys. It has no constructor, so it always comes from C, which was
/// given it as a box.
#[derive(Debug)]
#[repr(transparent)]
pub struct Closing<T>(NonNull<T>);

impl<T> Closing<T> {
    /// Takes the object back from C.
    pub fn take(self) -> Box<T> {
        // SAFETY: it was boxed, and nothing uses an object during or after its end.
        unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}

impl<T> Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object lives until `take` consumes this.
        unsafe { self.0.as_ref() }
    }
}

/// A string argument, or null. It has no constructor, so it always comes from C.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// The string, with what is not UTF-8 replaced.
    pub fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: a string argument ends in NUL, and lasts as long as the call.
        unsafe { text(self.0) }.map(CStr::to_string_lossy)
    }
}

/// Copies `text`, which ends in NUL even where it is cut short. Returns the room that it needs.
pub fn copy_text(text: &str, to: &mut [MaybeUninit<u8>]) -> usize {
    if let Some(room) = to.len().checked_sub(1) {
        let len = text.len().min(room);
        to[..len].write_copy_of_slice(&text.as_bytes()[..len]);
        to[len].write(0);
    }
    text.len() + 1
}

/// A string argument, unless it is null.
///
/// # Safety
///
/// `start` must be null, or a string that stays unchanged for `'a`.
pub unsafe fn text<'a>(start: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, so the caller vouches for it.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) })
}
