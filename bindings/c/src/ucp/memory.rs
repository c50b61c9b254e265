//! Regions, keys, and operations on a peer's memory.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
};

use ucrux::ucp::{Memory, Page, Region, RemoteKey};

use super::{
    context::ucrux_ucp_context,
    endpoint::ucrux_ucp_ep,
    params::{Params, ucrux_ucp_params},
};
use crate::{
    arguments::{access, bytes, copy_out, create, elements, given, invalid, memory},
    atomic::{self, Atomic},
    status::{Failure, call, destroy, ucrux_status},
};

/// Memory that every transport of a context knows.
pub struct ucrux_ucp_region {
    pub(super) region: Region,
    /// Whether the bytes are the caller's, who must know when they are free.
    borrowed: bool,
}

/// A peer's key, unpacked for one endpoint.
pub struct ucrux_ucp_key(RemoteKey);

/// One piece of a list that is put or got.
#[repr(C)]
pub struct ucrux_ucp_page {
    /// Its offset in the buffer.
    pub local: usize,
    /// Its offset in the peer's region.
    pub remote: u64,
    /// Its length.
    pub len: usize,
}

/// Allocates zeroed bytes that the fastest paths can reach. `rights` is `UCRUX_ACCESS_` flags.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_region_allocate(
    context: Option<&ucrux_ucp_context>,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let region = given(context, "context")?
                .0
                .allocate(len, access(rights)?)?;
            Ok(ucrux_ucp_region {
                region,
                borrowed: false,
            })
        })
    })
}

/// Like `ucrux_ucp_region_allocate`, at `start`, which is page-aligned. It gives `UCRUX_ERR_BUSY` if
/// something is mapped there.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_region_allocate_at(
    context: Option<&ucrux_ucp_context>,
    start: *mut c_void,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let (context, start) = (
                given(context, "context")?,
                given(NonNull::new(start), "start")?,
            );
            Ok(ucrux_ucp_region {
                region: context.0.allocate_at(start.addr(), len, access(rights)?)?,
                borrowed: false,
            })
        })
    })
}

/// Maps and registers `len` bytes of the file `fd` from `offset`. Peers on this host map them too.
/// The file must come from `memfd_create`, with the seal `F_SEAL_SHRINK`; `fd` stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_region_register_file(
    context: Option<&ucrux_ucp_context>,
    fd: c_int,
    offset: u64,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            if fd < 0 {
                return Err(invalid("`fd` is negative; pass an open descriptor"));
            }
            // SAFETY: the caller keeps the descriptor open during the call.
            let memory = Memory::map_file(unsafe { BorrowedFd::borrow_raw(fd) }, offset, len)?;
            Ok(ucrux_ucp_region {
                region: given(context, "context")?
                    .0
                    .register(memory, access(rights)?)?,
                borrowed: true,
            })
        })
    })
}

/// Registers the caller's bytes, which must stay valid until the region has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_region_register(
    context: Option<&ucrux_ucp_context>,
    start: *mut c_void,
    len: usize,
    rights: u32,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_region>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let region = given(context, "context")?
                .0
                .register(unsafe { memory(start, len) }?, access(rights)?)?;
            Ok(ucrux_ucp_region {
                region,
                borrowed: true,
            })
        })
    })
}

/// The region's first byte, or NULL for no region.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_region_start(region: Option<&ucrux_ucp_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |region| region.region.as_ptr().cast())
}

/// Copies the key for peers, as `ucrux_ucp_worker_address` copies an address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_region_pack_key(
    region: Option<&ucrux_ucp_region>,
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { copy_out(&given(region, "region")?.region.pack_key(), buffer, len) })
}

/// Revokes the key and destroys the region. While an operation uses a registered region, this gives
/// `UCRUX_ERR_BUSY` and the region stays: progress, and call again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_region_destroy(region: *mut ucrux_ucp_region) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        crate::arguments::revoke(
            region,
            |ucrux_ucp_region { region, borrowed }| match borrowed {
                true => region
                    .revoke()
                    .err()
                    .map(|region| ucrux_ucp_region { region, borrowed }),
                false => None,
            },
        )
    })
}

/// Reads a peer's packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_key_unpack(
    ep: Option<&ucrux_ucp_ep>,
    packed: *const c_void,
    len: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_key>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let packed = unsafe { bytes(packed, len) }?;
            Ok(ucrux_ucp_key(given(ep, "ep")?.0.unpack_key(packed)?))
        })
    })
}

/// Gives the first byte of the peer's region itself, mapped here until the key is destroyed. The peer
/// must be on this host, and the region allocated or a file's; otherwise this gives
/// `UCRUX_ERR_UNSUPPORTED`. Nothing checks accesses through it: keep to the region's rights, and end
/// them before its owner destroys it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_key_pointer(
    ep: Option<&ucrux_ucp_ep>,
    key: Option<&ucrux_ucp_key>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ucrux_status {
    call(|| {
        let (endpoint, key, out) = (
            &given(ep, "ep")?.0,
            &given(key, "key")?.0,
            given(out, "out")?,
        );
        // SAFETY: the caller vouches for the accesses.
        out.write(unsafe { endpoint.key_pointer(key) }?.cast());
        Ok(())
    })
}

/// Destroys the key.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_key_destroy(key: Option<Box<ucrux_ucp_key>>) {
    destroy(key);
}

/// Writes a copy of a few bytes now, or not at all. A flush tells when they are there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_put_inject(
    ep: Option<&ucrux_ucp_ep>,
    data: *const c_void,
    len: usize,
    key: Option<&ucrux_ucp_key>,
    offset: u64,
) -> ucrux_status {
    call(|| {
        let (endpoint, to) = (&given(ep, "ep")?.0, given(key, "key")?.0.at(offset));
        // SAFETY: the header's contract on pointers.
        Ok(endpoint.put_inject(unsafe { bytes(data, len) }?, to)?)
    })
}

/// Writes the buffer at `offset` in the peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_put(
    ep: Option<&ucrux_ucp_ep>,
    data: *const c_void,
    len: usize,
    key: Option<&ucrux_ucp_key>,
    offset: u64,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        Ok(given(ep, "ep")?.0.put(
            params.buffer(data, len)?,
            given(key, "key")?.0.at(offset),
            params.notify(),
        )?)
    })
}

/// Fills the buffer from `offset` in the peer's region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_get(
    ep: Option<&ucrux_ucp_ep>,
    into: *mut c_void,
    len: usize,
    key: Option<&ucrux_ucp_key>,
    offset: u64,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        Ok(given(ep, "ep")?.0.get(
            params.buffer(into, len)?,
            given(key, "key")?.0.at(offset),
            params.notify(),
        )?)
    })
}

unsafe fn list(pages: *const ucrux_ucp_page, count: usize) -> Result<Vec<Page>, Failure> {
    let page = |page: &ucrux_ucp_page| Page::new(page.local, page.remote, page.len);
    // SAFETY: the caller vouches for the pages.
    Ok(unsafe { elements(pages, count) }?
        .iter()
        .map(page)
        .collect())
}

/// Writes a list of pages with one completion. Unless `notice` is NULL, an empty message with that
/// tag follows once they are all there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_put_pages(
    ep: Option<&ucrux_ucp_ep>,
    data: *const c_void,
    len: usize,
    key: Option<&ucrux_ucp_key>,
    pages: *const ucrux_ucp_page,
    count: usize,
    notice: Option<&u64>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (endpoint, remote) = (&given(ep, "ep")?.0, given(key, "key")?.0.at(0));
        let (params, pages) = (Params::read(params)?, list(pages, count)?);
        let (buffer, notice) = (
            params.buffer(data, len)?,
            notice.map(|tag| params.envelope(*tag)),
        );
        Ok(endpoint.put_pages(buffer, remote, pages, notice, params.notify())?)
    })
}

/// Like `ucrux_ucp_put_pages`, the other way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_get_pages(
    ep: Option<&ucrux_ucp_ep>,
    into: *mut c_void,
    len: usize,
    key: Option<&ucrux_ucp_key>,
    pages: *const ucrux_ucp_page,
    count: usize,
    notice: Option<&u64>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (endpoint, remote) = (&given(ep, "ep")?.0, given(key, "key")?.0.at(0));
        let (params, pages) = (Params::read(params)?, list(pages, count)?);
        let (buffer, notice) = (
            params.buffer(into, len)?,
            notice.map(|tag| params.envelope(*tag)),
        );
        Ok(endpoint.get_pages(buffer, remote, pages, notice, params.notify())?)
    })
}

/// Applies a `UCRUX_ATOMIC_` operation to a word of `width` bytes. Its completion has the old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_atomic(
    ep: Option<&ucrux_ucp_ep>,
    op: u32,
    width: usize,
    operand: u64,
    expected: u64,
    key: Option<&ucrux_ucp_key>,
    offset: u64,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let notify = unsafe { Params::read(params) }?.notify();
        let (endpoint, at) = (&given(ep, "ep")?.0, given(key, "key")?.0.at(offset));
        match atomic::decode(op, width, operand, expected)? {
            Atomic::Narrow(op) => Ok(endpoint.atomic(op, at, notify)?),
            Atomic::Wide(op) => Ok(endpoint.atomic(op, at, notify)?),
        }
    })
}

/// Applies the operation now, or not at all, and fetches nothing. A flush tells when it has been.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_atomic_inject(
    ep: Option<&ucrux_ucp_ep>,
    op: u32,
    width: usize,
    operand: u64,
    expected: u64,
    key: Option<&ucrux_ucp_key>,
    offset: u64,
) -> ucrux_status {
    call(|| {
        let (endpoint, at) = (&given(ep, "ep")?.0, given(key, "key")?.0.at(offset));
        match atomic::decode(op, width, operand, expected)? {
            Atomic::Narrow(op) => Ok(endpoint.atomic_inject(op, at)?),
            Atomic::Wide(op) => Ok(endpoint.atomic_inject(op, at)?),
        }
    })
}
