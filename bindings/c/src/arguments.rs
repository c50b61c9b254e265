//! Checking what C passes in, and writing what it gets back.

use std::{
    ffi::{c_char, c_void},
    fmt::Display,
    mem::{self, MaybeUninit},
    ops::Range,
    ptr::{self, NonNull},
    slice,
    time::Duration,
};

use ucrux::uct::{Access, Counters, Error, Memory, SetupError};

use crate::status::Failure;

#[cold]
pub(crate) fn invalid(problem: impl Display) -> Failure {
    SetupError::new(Error::InvalidArgument, problem).into()
}

/// The argument called `name`, which may not be null.
#[inline(always)]
pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Result<T, Failure> {
    #[cold]
    fn null(name: &str) -> Failure {
        invalid(format_args!("`{name}` is NULL"))
    }
    argument.ok_or_else(|| null(name))
}

/// Makes an object, and gives it to C. Nothing is made if there is no place for it.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    let out = given(out, "out")?.write(ptr::null_mut());
    *out = Box::into_raw(Box::new(make()?));
    Ok(())
}

/// The `count` elements at `start`, which may be null if there are none.
#[inline(always)]
pub(crate) fn extent<T>(start: *const T, count: usize) -> Result<NonNull<[T]>, Failure> {
    #[cold]
    fn too_large(count: usize) -> Failure {
        invalid(format_args!("the length {count} is impossibly large"))
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(too_large(count));
    }
    let start = match NonNull::new(start.cast_mut()) {
        None if count > 0 => return Err(invalid("a buffer is NULL, but its length is not zero")),
        start => start.unwrap_or(NonNull::dangling()),
    };
    Ok(NonNull::slice_from_raw_parts(start, count))
}

#[inline]
pub(crate) unsafe fn elements<'a, T>(start: *const T, count: usize) -> Result<&'a [T], Failure> {
    // SAFETY: the caller vouches for the elements.
    Ok(unsafe { extent(start, count)?.as_ref() })
}

#[inline]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8], Failure> {
    // SAFETY: the caller vouches for the bytes.
    unsafe { elements(start.cast(), len) }
}

/// The caller's bytes, for as long as they are registered or in use.
pub(crate) unsafe fn memory(start: *mut c_void, len: usize) -> Result<Memory, Failure> {
    // SAFETY: the caller vouches for the bytes.
    Ok(unsafe { Memory::from_raw(extent(start.cast(), len)?) })
}

/// The range of a region, which starts at `region`, that a caller's buffer claims to be.
#[inline]
pub(crate) fn range_in(
    region: *const u8,
    start: *const c_void,
    len: usize,
) -> Result<Range<usize>, Error> {
    let offset = start.addr().wrapping_sub(region.addr());
    Ok(offset..offset.checked_add(len).ok_or(Error::OutOfRange)?)
}

pub(crate) unsafe fn text<'a>(string: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the caller vouches that it is terminated.
    let string = given(unsafe { ucrux_ucs::ffi::text(string) }, name)?;
    string
        .to_str()
        .map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))
}

pub(crate) fn access(bits: u32) -> Result<Access, Failure> {
    let known = u8::try_from(bits).ok().and_then(Access::from_bits);
    known.ok_or_else(|| invalid(format_args!("{bits:#x} is not made of UCRUX_ACCESS_ flags")))
}

/// A negative number of milliseconds is no limit.
pub(crate) fn timeout(milliseconds: i64) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// Copies `source` to `buffer` if it has room, and sets `len` to the room needed either way.
pub(crate) unsafe fn copy_out(
    source: &[u8],
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> Result<(), Failure> {
    let room = mem::replace(given(len, "len")?, source.len());
    if room < source.len() {
        let message = format!(
            "the buffer has {room} bytes, and {} are needed",
            source.len()
        );
        return Err(SetupError::new(Error::TooLong, message).into());
    }
    let to = extent(buffer.cast::<u8>(), source.len())?;
    // SAFETY: the caller vouches for `room` bytes, which is enough.
    unsafe { ptr::copy(source.as_ptr(), to.as_ptr().cast(), source.len()) };
    Ok(())
}

pub(crate) unsafe fn read_counter(
    counters: &Counters,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for the string.
    let name = unsafe { text(name, "name") }?;
    let known = || {
        counters
            .iter()
            .map(|(name, _)| name)
            .collect::<Vec<_>>()
            .join(", ")
    };
    let unknown = || {
        invalid(format_args!(
            "there is no counter {name:?}; choose from: {}",
            known()
        ))
    };
    given(value, "value")?.write(counters.get(name).ok_or_else(unknown)?);
    Ok(())
}

/// Destroys a region, unless `try_revoke` gives it back, in which case its handle stays valid.
pub(crate) unsafe fn revoke<T>(
    handle: *mut T,
    try_revoke: impl FnOnce(T) -> Option<T>,
) -> Result<(), Failure> {
    if handle.is_null() {
        return Ok(());
    }
    // SAFETY: the handle is a box from `create`. Its value is moved out, and then either put back or
    // its box freed without a second drop.
    unsafe {
        let Some(in_use) = try_revoke(handle.read()) else {
            drop(Box::from_raw(handle.cast::<MaybeUninit<T>>()));
            return Ok(());
        };
        handle.write(in_use);
    }
    Err(SetupError::new(
        Error::Busy,
        "an operation uses the region, or a peer is paused in mid-access; progress, read the \
         completions, and try again",
    )
    .into())
}

/// A C struct that may grow.
///
/// # Safety
///
/// Its first field is its size, as a `usize`; it has no padding; and any bits are a valid value.
pub(crate) unsafe trait Extensible: Sized {}

/// The size that the caller's struct states.
unsafe fn stated_size<T: Extensible>(start: *const T) -> Result<usize, Failure> {
    // SAFETY: every version of the struct starts with its size.
    match unsafe { start.cast::<usize>().read() } {
        size @ 1..=4096 if size.is_multiple_of(size_of::<usize>()) => Ok(size),
        size => Err(invalid(format_args!(
            "a struct's `size` is {size}; set it to its sizeof"
        ))),
    }
}

/// Reads an older or newer struct. A field that this release lacks must be zero.
#[inline(always)]
pub(crate) unsafe fn parameters<T: Extensible>(start: *const T) -> Result<T, Failure> {
    // SAFETY: every version of the struct starts with its size, and the caller vouches for the rest.
    unsafe {
        match start.cast::<usize>().as_ref() {
            Some(&size) if size == size_of::<T>() => Ok(start.read()),
            Some(_) => resized(start),
            None => Ok(mem::zeroed()),
        }
    }
}

#[cold]
unsafe fn resized<T: Extensible>(start: *const T) -> Result<T, Failure> {
    let mut ours = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller vouches for as many bytes as the struct states, and any bits are a `T`.
    unsafe {
        let theirs = slice::from_raw_parts(start.cast::<u8>(), stated_size(start)?);
        let (known, unknown) = theirs.split_at(theirs.len().min(size_of::<T>()));
        if unknown.iter().any(|byte| *byte != 0) {
            let message = "a parameter is newer than this library; upgrade ucrux";
            return Err(SetupError::new(Error::Unsupported, message).into());
        }
        ptr::copy_nonoverlapping(known.as_ptr(), ours.as_mut_ptr().cast(), known.len());
        Ok(ours.assume_init())
    }
}

/// Fills as much of an older or newer struct as both sides know, and zeroes the rest. Its size
/// stays.
pub(crate) unsafe fn fill<T: Extensible>(
    out: *mut T,
    value: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    let out = given(NonNull::new(out), "out")?.as_ptr();
    // SAFETY: the caller vouches for as many bytes as the struct states.
    unsafe {
        let size = stated_size(out)?;
        let value = value()?;
        out.cast::<u8>().write_bytes(0, size);
        ptr::copy_nonoverlapping(
            (&raw const value).cast::<u8>(),
            out.cast(),
            size.min(size_of::<T>()),
        );
        out.cast::<usize>().write(size);
    }
    Ok(())
}
