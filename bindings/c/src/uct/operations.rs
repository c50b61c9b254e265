//! Active messages, puts, gets and atomics.

use std::{ffi::c_void, mem::MaybeUninit};

use smallvec::SmallVec;
use ucrux::uct::{Error, Iov, MAX_GET_SHORT, Piece, Writer};

use super::{
    completion::{ucrux_uct_completion, unwrap},
    endpoint::ucrux_uct_ep,
    iface::am_id,
    md::{ucrux_uct_key, ucrux_uct_region},
};
use crate::{
    arguments::{bytes, copy_out, elements, extent, given, memory, range_in},
    atomic::{self, Atomic},
    status::{Failure, call, ucrux_status},
};

/// One piece of an operation.
#[repr(C)]
pub struct ucrux_uct_iov {
    /// Its first byte.
    pub start: *mut c_void,
    /// Its length.
    pub len: usize,
    /// The region that it lies in, for a zero-copy operation. Otherwise it is ignored.
    pub region: *const ucrux_uct_region,
}

/// One copy of a list.
#[repr(C)]
pub struct ucrux_uct_piece {
    /// Its offset in the local bytes.
    pub local: usize,
    /// Its offset in the peer's region.
    pub remote: usize,
    /// Its length.
    pub len: usize,
}

unsafe fn in_region<'a>(iov: &ucrux_uct_iov) -> Result<Iov<'a>, Failure> {
    // SAFETY: the caller vouches for the region.
    let region = &given(unsafe { iov.region.as_ref() }, "region")?.region;
    Ok(region.iov(range_in(region.as_ptr(), iov.start, iov.len)?)?)
}

unsafe fn registered<'a>(
    iov: *const ucrux_uct_iov,
    count: usize,
) -> Result<SmallVec<[Iov<'a>; 4]>, Failure> {
    // SAFETY: the caller vouches for the pieces and their regions.
    unsafe {
        elements(iov, count)?
            .iter()
            .map(|it| in_region(it))
            .collect()
    }
}

unsafe fn list(pieces: *const ucrux_uct_piece, count: usize) -> Result<Vec<Piece>, Failure> {
    let piece = |&ucrux_uct_piece { local, remote, len }: &_| Piece { local, remote, len };
    // SAFETY: the caller vouches for the pieces.
    Ok(unsafe { elements(pieces, count) }?
        .iter()
        .map(piece)
        .collect())
}

unsafe fn packer(
    iov: *const ucrux_uct_iov,
    count: usize,
) -> Result<impl FnOnce(&mut Writer<'_>), Failure> {
    // SAFETY: the caller vouches for the pieces and their bytes.
    let pieces: Result<SmallVec<[_; 4]>, _> = unsafe {
        elements(iov, count)?
            .iter()
            .map(|piece| bytes(piece.start, piece.len))
            .collect()
    };
    let pieces = pieces?;
    Ok(move |writer: &mut Writer<'_>| pieces.iter().for_each(|piece| writer.put(piece)))
}

/// Sends `header`, as eight little-endian bytes, and a copy of the payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_am_short(
    ep: Option<&ucrux_uct_ep>,
    id: u8,
    header: u64,
    payload: *const c_void,
    len: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let payload = unsafe { bytes(payload, len) }?;
        let endpoint = &given(ep, "ep")?.endpoint;
        Ok(endpoint.am_short(am_id(id)?, header, payload)?)
    })
}

/// Sends a copy of the pieces as one message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_am_bcopy(
    ep: Option<&ucrux_uct_ep>,
    id: u8,
    iov: *const ucrux_uct_iov,
    count: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let pack = unsafe { packer(iov, count) }?;
        Ok(given(ep, "ep")?
            .endpoint
            .am_bcopy(am_id(id)?, pack)
            .map(drop)?)
    })
}

/// Sends a copy of the header, and then the pieces from where they are, as one message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_am_zcopy(
    ep: Option<&ucrux_uct_ep>,
    id: u8,
    header: *const c_void,
    header_len: usize,
    iov: *const ucrux_uct_iov,
    count: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let (header, pieces) = unsafe { (bytes(header, header_len)?, registered(iov, count)?) };
        Ok(given(ep, "ep")?
            .endpoint
            .am_zcopy(am_id(id)?, header, &pieces, unwrap(done))?)
    })
}

/// Writes a copy of the bytes at `offset` in the peer's region. A flush tells when they are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_put_short(
    ep: Option<&ucrux_uct_ep>,
    data: *const c_void,
    len: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let data = unsafe { bytes(data, len) }?;
        let to = given(key, "key")?.0.at(offset);
        Ok(given(ep, "ep")?.endpoint.put_short(data, to)?)
    })
}

/// Writes a copy of the pieces, one after another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_put_bcopy(
    ep: Option<&ucrux_uct_ep>,
    iov: *const ucrux_uct_iov,
    count: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let pack = unsafe { packer(iov, count) }?;
        Ok(given(ep, "ep")?
            .endpoint
            .put_bcopy(pack, given(key, "key")?.0.at(offset))
            .map(drop)?)
    })
}

/// Writes the pieces from where they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_put_zcopy(
    ep: Option<&ucrux_uct_ep>,
    iov: *const ucrux_uct_iov,
    count: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let pieces = unsafe { registered(iov, count) }?;
        Ok(given(ep, "ep")?.endpoint.put_zcopy(
            &pieces,
            given(key, "key")?.0.at(offset),
            unwrap(done),
        )?)
    })
}

/// Reads a few bytes: into `into` after `UCRUX_OK`, or later through `ucrux_uct_completion_reply` on
/// `done`, which may not be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_get_short(
    ep: Option<&ucrux_uct_ep>,
    into: *mut c_void,
    mut len: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        let (endpoint, from) = (&given(ep, "ep")?.endpoint, given(key, "key")?.0.at(offset));
        extent(into.cast::<u8>(), len)?;
        // The caller's bytes may be uninitialized, so they cannot be lent as a slice.
        let mut reply = [0; MAX_GET_SHORT];
        let reply = reply.get_mut(..len).ok_or(Error::TooLong)?;
        let started = endpoint.get_short(reply, from, &given(done, "done")?.0)?;
        if started.is_ready() {
            // SAFETY: the header's contract on pointers.
            unsafe { copy_out(reply, into, Some(&mut len)) }?;
        }
        Ok(started)
    })
}

/// Fills `into`, which need not be registered, and must stay valid until the operation finishes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_get_bcopy(
    ep: Option<&ucrux_uct_ep>,
    into: *mut c_void,
    len: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let into = unsafe { memory(into, len) }?;
        Ok(given(ep, "ep")?.endpoint.get_bcopy(
            &into,
            ..,
            given(key, "key")?.0.at(offset),
            unwrap(done),
        )?)
    })
}

/// Fills the pieces in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_get_zcopy(
    ep: Option<&ucrux_uct_ep>,
    iov: *const ucrux_uct_iov,
    count: usize,
    key: Option<&ucrux_uct_key>,
    offset: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let pieces = unsafe { registered(iov, count) }?;
        Ok(given(ep, "ep")?.endpoint.get_zcopy(
            &pieces,
            given(key, "key")?.0.at(offset),
            unwrap(done),
        )?)
    })
}

/// Writes pieces that are scattered on both sides, as one operation. Needs `UCRUX_CAP_LISTS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_put_list(
    ep: Option<&ucrux_uct_ep>,
    local: Option<&ucrux_uct_iov>,
    key: Option<&ucrux_uct_key>,
    pieces: *const ucrux_uct_piece,
    count: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        let (endpoint, remote) = (&given(ep, "ep")?.endpoint, given(key, "key")?.0.at(0));
        // SAFETY: the header's contract on pointers.
        let (local, pieces) = unsafe { (in_region(given(local, "local")?)?, list(pieces, count)?) };
        Ok(endpoint.put_list(local, remote, &pieces, unwrap(done))?)
    })
}

/// Like `ucrux_uct_put_list`, the other way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_get_list(
    ep: Option<&ucrux_uct_ep>,
    local: Option<&ucrux_uct_iov>,
    key: Option<&ucrux_uct_key>,
    pieces: *const ucrux_uct_piece,
    count: usize,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        let (endpoint, remote) = (&given(ep, "ep")?.endpoint, given(key, "key")?.0.at(0));
        // SAFETY: the header's contract on pointers.
        let (local, pieces) = unsafe { (in_region(given(local, "local")?)?, list(pieces, count)?) };
        Ok(endpoint.get_list(local, remote, &pieces, unwrap(done))?)
    })
}

/// Applies a `UCRUX_ATOMIC_` operation to a word of `width` bytes. A flush tells when it has been.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_atomic(
    ep: Option<&ucrux_uct_ep>,
    op: u32,
    width: usize,
    operand: u64,
    expected: u64,
    key: Option<&ucrux_uct_key>,
    offset: usize,
) -> ucrux_status {
    call(|| {
        let (endpoint, at) = (&given(ep, "ep")?.endpoint, given(key, "key")?.0.at(offset));
        match atomic::decode(op, width, operand, expected)? {
            Atomic::Narrow(op) => Ok(endpoint.atomic(op, at)?),
            Atomic::Wide(op) => Ok(endpoint.atomic(op, at)?),
        }
    })
}

/// The same, and gives the old value: in `*old` after `UCRUX_OK`, or later through `done`, which
/// may not be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_atomic_fetch(
    ep: Option<&ucrux_uct_ep>,
    op: u32,
    width: usize,
    operand: u64,
    expected: u64,
    key: Option<&ucrux_uct_key>,
    offset: usize,
    old: Option<&mut MaybeUninit<u64>>,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| {
        let (endpoint, at) = (&given(ep, "ep")?.endpoint, given(key, "key")?.0.at(offset));
        let (old, done) = (given(old, "old")?, &given(done, "done")?.0);
        let fetched = match atomic::decode(op, width, operand, expected)? {
            Atomic::Narrow(op) => endpoint.atomic_fetch(op, at, done)?.map(u64::from),
            Atomic::Wide(op) => endpoint.atomic_fetch(op, at, done)?,
        };
        Ok(fetched.map(|value| _ = old.write(value)))
    })
}
