//! The parameters that every operation takes.

use std::{ffi::c_void, mem, ptr};

use ucrux::ucp::{AmProtocol, Buffer, Callback, Envelope, Level, Notify, PeerId, Selector};

use super::{generic::Generic, memory::ucrux_ucp_region, sink::ucrux_ucp_sink};
use crate::{
    arguments::{Extensible, bytes, elements, extent, invalid, parameters, range_in},
    status::Failure,
};

/// A send or put completes when its buffer is free.
pub const UCRUX_LEVEL_LOCAL: u32 = 1;
/// It completes when the bytes will arrive even if this process exits.
pub const UCRUX_LEVEL_TRANSMITTED: u32 = 2;
/// It completes when the peer has the bytes.
pub const UCRUX_LEVEL_DELIVERED: u32 = 3;
/// A send completes when a receive has matched it.
pub const UCRUX_LEVEL_MATCHED: u32 = 4;

/// The message has no tag, or the receive takes such messages.
pub const UCRUX_FLAG_UNTAGGED: u32 = 1;
/// The message carries `data`.
pub const UCRUX_FLAG_DATA: u32 = 2;
/// Only a failure is reported.
pub const UCRUX_FLAG_ERRORS_ONLY: u32 = 4;
/// The buffer is a scatter list: its pointer is to `ucrux_ucp_iov`s, and its length is their count.
pub const UCRUX_FLAG_IOV: u32 = 8;
/// In a completion: more of the same `ucrux_ucp_recv_multi` follow.
pub const UCRUX_FLAG_MORE: u32 = 16;
/// The buffer is generic: its pointer is to a `ucrux_ucp_generic`, and its length is the packed one.
pub const UCRUX_FLAG_GENERIC: u32 = 32;
/// `ucrux_ucp_send` gives `UCRUX_OK`, and no completion, for a send that is over at once; and
/// otherwise `UCRUX_IN_PROGRESS`. Any other function refuses it.
pub const UCRUX_FLAG_IMMEDIATE: u32 = 64;
/// `ucrux_ucp_am_send_with` sends the body with the header, however long it is.
pub const UCRUX_FLAG_EAGER: u32 = 128;
/// `ucrux_ucp_am_send_with` sends the body by rendezvous, however short it is.
pub const UCRUX_FLAG_RENDEZVOUS: u32 = 256;
/// `ucrux_ucp_stream_recv` completes only when its buffer is full.
pub const UCRUX_FLAG_WAIT_ALL: u32 = 512;

const OPERATION_FLAGS: u32 = (2 * UCRUX_FLAG_WAIT_ALL - 1) & !UCRUX_FLAG_MORE;

/// One part of a scatter list. The list itself is copied, and so is free when the call returns.
#[repr(C)]
pub struct ucrux_ucp_iov {
    /// Its first byte.
    pub start: *mut c_void,
    /// Its length.
    pub len: usize,
    /// A region that it lies in, or NULL.
    pub region: *const ucrux_ucp_region,
}

/// How an operation is done. Each takes the fields that apply to it.
#[repr(C)]
pub struct ucrux_ucp_params {
    /// The size of this struct.
    pub size: usize,
    /// Where its one completion goes. Without a sink nobody hears when the buffer is free.
    pub sink: *const ucrux_ucp_sink,
    /// Comes back in the completion.
    pub context: *mut c_void,
    /// A `UCRUX_LEVEL_` value; by default, the context's.
    pub level: u32,
    /// `UCRUX_FLAG_` flags.
    pub flags: u32,
    /// A region that the buffer lies in, which spares registering it.
    pub region: *const ucrux_ucp_region,
    /// With `UCRUX_FLAG_DATA`, a word that travels beside the tag.
    pub data: u64,
    /// The bits of the tag that a receive or probe ignores.
    pub ignore: u64,
    /// The one peer that a receive or probe is for; by default, any.
    pub source: u64,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_params {}

#[inline(always)]
pub(super) fn level(level: u32) -> Result<Option<Level>, Failure> {
    Ok(match level {
        0 => None,
        UCRUX_LEVEL_LOCAL => Some(Level::Local),
        UCRUX_LEVEL_TRANSMITTED => Some(Level::Transmitted),
        UCRUX_LEVEL_DELIVERED => Some(Level::Delivered),
        UCRUX_LEVEL_MATCHED => Some(Level::Matched),
        _ => return Err(invalid("`level` is not a UCRUX_LEVEL_ value")),
    })
}

/// Defines an operation on a buffer, whose body is compiled for the [usual](Params::usual) parameters
/// with each of the given flags, and then for [any](Params::read_allowing). Each version calls the next.
macro_rules! specialized {
    ([] $allowed:expr, $handle:ident: $type:ty, $tag:ident, $start:ident, $len:ident, $params:ident => $body:block) => {
        // SAFETY: the header's contract on pointers.
        call(|| unsafe {
            let $params = Params::read_allowing($params, $allowed)?;
            $body
        })
    };
    ([$flags:expr $(, $more:expr)*] $allowed:expr,
     $handle:ident: $type:ty, $tag:ident, $start:ident, $len:ident, $params:ident => $body:block) => {{
        #[cold]
        #[inline(never)]
        unsafe extern "C" fn next(
            $handle: Option<&$type>,
            $tag: u64,
            $start: *const c_void,
            $len: usize,
            $params: *const ucrux_ucp_params,
        ) -> ucrux_status {
            specialized!([$($more),*] $allowed, $handle: $type, $tag, $start, $len, $params => $body)
        }
        // SAFETY: the header's contract on pointers.
        unsafe {
            match Params::usual($params, $flags, $start, $len) {
                Some($params) if $handle.is_some() => call(
                    #[inline(always)]
                    || $body,
                ),
                _ => next($handle, $tag, $start, $len, $params),
            }
        }
    }};
}
pub(super) use specialized;

/// Parameters that were checked, and whose pointers are valid.
pub(super) struct Params(ucrux_ucp_params);

impl Params {
    #[inline(always)]
    pub(super) unsafe fn read(params: *const ucrux_ucp_params) -> Result<Self, Failure> {
        // SAFETY: the caller vouches for the struct.
        unsafe { Self::read_allowing(params, 0) }
    }

    /// `allowed` may have `UCRUX_FLAG_IMMEDIATE`. Ignoring that flag would have the caller take
    /// `UCRUX_OK` to mean that its buffer is free.
    #[inline(always)]
    pub(super) unsafe fn read_allowing(
        params: *const ucrux_ucp_params,
        allowed: u32,
    ) -> Result<Self, Failure> {
        // SAFETY: the caller vouches for the struct.
        let params = unsafe { parameters(params) }?;
        if params.flags & UCRUX_FLAG_IMMEDIATE & !allowed != 0 {
            return Err(invalid("only ucrux_ucp_send takes UCRUX_FLAG_IMMEDIATE"));
        }
        if params.flags & !OPERATION_FLAGS != 0 {
            return Err(invalid("`flags` is not made of UCRUX_FLAG_ flags"));
        }
        level(params.level)?;
        Ok(Self(params))
    }

    /// The usual parameters, for host bytes at `start`: of this release, with a sink and just `flags`, and
    /// with no level or region. The compiler knows those fields of the result, and so keeps only their
    /// branches in its caller.
    #[inline(always)]
    pub(super) unsafe fn usual(
        params: *const ucrux_ucp_params,
        flags: u32,
        start: *const c_void,
        len: usize,
    ) -> Option<Self> {
        // SAFETY: every version of the struct starts with its size, and the caller vouches for the rest.
        let params = unsafe {
            let size = *params.cast::<usize>().as_ref()?;
            (size == size_of::<ucrux_ucp_params>()).then(|| &*params)?
        };
        // SAFETY: `flags` follows `level`. As one word they take one comparison.
        let (given, usual) = unsafe {
            let level = mem::offset_of!(ucrux_ucp_params, level);
            let given = ptr::from_ref(params).byte_add(level).cast::<u64>().read();
            (given, mem::transmute::<[u32; 2], u64>([0, flags]))
        };
        let is_usual = (given ^ usual) | params.region.addr() as u64 == 0
            && !params.sink.is_null()
            && !start.is_null()
            && len as isize >= 0;
        is_usual.then_some(Self(ucrux_ucp_params {
            level: 0,
            flags,
            region: ptr::null(),
            ..*params
        }))
    }

    #[inline(always)]
    pub(super) fn has(&self, flag: u32) -> bool {
        self.0.flags & flag != 0
    }

    /// The sink's callback, and the operation's context.
    #[inline(always)]
    pub(super) fn callback(&self) -> Option<(&Callback, u64)> {
        // SAFETY: `read` demands valid pointers.
        let sink = unsafe { self.0.sink.as_ref() }?;
        Some((&sink.callback, self.0.context.expose_provenance() as u64))
    }

    #[inline(always)]
    pub(super) fn notify(&self) -> Notify {
        let mut notify =
            (self.callback()).map_or_else(Notify::none, |(to, context)| to.notify(context));
        if let Ok(Some(level)) = level(self.0.level) {
            notify = notify.at(level);
        }
        if self.has(UCRUX_FLAG_ERRORS_ONLY) {
            notify.errors_only()
        } else {
            notify
        }
    }

    #[inline(always)]
    pub(super) fn envelope(&self, tag: u64) -> Envelope {
        let envelope = if self.has(UCRUX_FLAG_UNTAGGED) {
            Envelope::untagged()
        } else {
            Envelope::tagged(tag)
        };
        if self.has(UCRUX_FLAG_DATA) {
            envelope.with_data(self.0.data)
        } else {
            envelope
        }
    }

    #[inline(always)]
    pub(super) fn selector(&self, tag: u64) -> Selector {
        let selector = if self.has(UCRUX_FLAG_UNTAGGED) {
            Selector::untagged()
        } else {
            Selector::masked(tag, !self.0.ignore)
        };
        selector.source(PeerId::from_bits(self.0.source))
    }

    pub(super) fn am_protocol(&self) -> Result<AmProtocol, Failure> {
        match (self.has(UCRUX_FLAG_EAGER), self.has(UCRUX_FLAG_RENDEZVOUS)) {
            (false, false) => Ok(AmProtocol::Auto),
            (true, false) => Ok(AmProtocol::Eager),
            (false, true) => Ok(AmProtocol::Rendezvous),
            (true, true) => Err(invalid(
                "set UCRUX_FLAG_EAGER or UCRUX_FLAG_RENDEZVOUS, not both",
            )),
        }
    }

    /// The caller's bytes, which must stay valid until the operation completes.
    #[inline(always)]
    pub(super) unsafe fn buffer(
        &self,
        start: *const c_void,
        len: usize,
    ) -> Result<Buffer, Failure> {
        // SAFETY: `read` demands valid pointers, and the caller vouches for what `start` points to.
        unsafe {
            match (self.has(UCRUX_FLAG_IOV), self.has(UCRUX_FLAG_GENERIC)) {
                (false, false) => contiguous(start, len, self.0.region),
                (true, false) => list(elements(start.cast(), len)?),
                (false, true) => Generic::new(start.cast(), len).map(Buffer::generic),
                (true, true) => Err(invalid(
                    "set UCRUX_FLAG_IOV or UCRUX_FLAG_GENERIC, not both",
                )),
            }
        }
    }

    /// The caller's bytes, for a function that copies them at once.
    pub(super) unsafe fn injected<'a>(
        &self,
        start: *const c_void,
        len: usize,
    ) -> Result<&'a [u8], Failure> {
        if self.has(UCRUX_FLAG_IOV | UCRUX_FLAG_GENERIC) {
            return Err(invalid(
                "a scatter list or a generic buffer cannot be injected; send it",
            ));
        }
        // SAFETY: the caller vouches for the bytes.
        unsafe { bytes(start, len) }
    }
}

unsafe fn list(parts: &[ucrux_ucp_iov]) -> Result<Buffer, Failure> {
    let total = (parts.iter()).try_fold(0_isize, |sum, it| sum.checked_add_unsigned(it.len));
    total.ok_or_else(|| invalid("the list is impossibly long"))?;
    // SAFETY: the caller vouches for each part.
    let parts = (parts.iter()).map(|it| unsafe { contiguous(it.start, it.len, it.region) });
    Ok(Buffer::list(parts.collect::<Result<Vec<_>, _>>()?))
}

#[inline(always)]
unsafe fn contiguous(
    start: *const c_void,
    len: usize,
    region: *const ucrux_ucp_region,
) -> Result<Buffer, Failure> {
    let bytes = extent(start.cast::<u8>(), len)?;
    // SAFETY: the caller vouches for the region and the bytes.
    unsafe {
        match region.as_ref() {
            Some(ucrux_ucp_region { region, .. }) if len > 0 => {
                Ok(region.buffer(range_in(region.as_ptr(), start, len)?)?)
            }
            _ => Ok(Buffer::from_raw(bytes.as_ptr().cast(), len)),
        }
    }
}
