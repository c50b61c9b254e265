//! `ucp_rkey_h`. UCX's callers name a peer's bytes by their address there, so a packed key is ucp's and
//! then the region's address, as a little-endian word.
#![allow(unsafe_code)]

use std::{borrow::Cow, ffi::c_int, ptr};

use ucrux::ucp::{Access, Error, PeerId, Remote, RemoteKey};

use crate::{
    abi::*,
    c::{self, Closing, Copied, Opaque, Out, Packed},
    context::Context,
    endpoint::Endpoint,
    memory::Memh,
    status::{OK, Result, Status, status_of, unsupported},
    worker::{Worker, not_ours},
};

const ADDRESS_LEN: usize = size_of::<u64>();

pub(crate) struct Rkey {
    key: RemoteKey,
    /// The address of the region's first byte.
    start: u64,
    /// What it was unpacked for.
    worker: &'static Worker,
    peer: PeerId,
    packed: Box<[u8]>,
}

impl Rkey {
    /// The key for `endpoint`. UCX lets any endpoint to the region's owner use it.
    #[inline(always)]
    pub(crate) fn key_for(&self, endpoint: &Endpoint) -> Result<Cow<'_, RemoteKey>> {
        match self.is_for(endpoint) {
            true => Ok(Cow::Borrowed(&self.key)),
            false => self.unpack_again(endpoint).map(Cow::Owned),
        }
    }

    /// The place at `address`, for the endpoint that it was unpacked for.
    #[inline(always)]
    pub(crate) fn at(&self, address: u64) -> Remote<'_> {
        self.key.at(self.offset_of(address))
    }

    pub(crate) fn start(&self) -> Remote<'_> {
        self.key.at(0)
    }

    /// The offset of `len` bytes at `address`, if it was unpacked for `endpoint` and allows the access.
    pub(crate) fn offset_for(
        &self,
        endpoint: &Endpoint,
        right: Access,
        address: u64,
        len: usize,
    ) -> Option<u64> {
        let offset = self.offset_of(address);
        let is_inside = offset.checked_add(len as u64)? <= self.key.len() as u64;
        (self.is_for(endpoint) && self.key.access().contains(right) && is_inside).then_some(offset)
    }

    #[inline(always)]
    fn is_for(&self, endpoint: &Endpoint) -> bool {
        ptr::eq(self.worker, endpoint.worker) && self.peer == endpoint.peer()
    }

    #[cold]
    fn unpack_again(&self, endpoint: &Endpoint) -> Result<RemoteKey> {
        Ok(endpoint.unpack_key(&self.packed)?)
    }

    /// An address below the region becomes an offset beyond it.
    #[inline(always)]
    pub(crate) fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _: Option<&Context>,
    memh: &Memh,
    out: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    let mut packed = memh.region.pack_key();
    packed.extend((memh.region.as_ptr().addr() as u64).to_le_bytes());
    out.write(c::copy_for_c(&packed));
    len.write(packed.len());
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    memh: &Memh,
    params: Masked<ucp_memh_pack_params_t>,
    out: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    match params.flags().get().unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT {
        0 => ucp_rkey_pack(None, memh, out, len),
        _ => unsupported("exported memory handles"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(packed: Copied) {
    packed.free();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(packed: Copied, _params: Opaque) {
    packed.free();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(endpoint: &Endpoint, packed: Packed, out: Out<&Rkey>) -> Status {
    let _entered = endpoint.worker.enter();
    status_of(|| {
        let len_of = |start| Ok(RemoteKey::packed_len(start).map_err(not_ours)? + ADDRESS_LEN);
        let (packed, start) =
            (packed.bytes(len_of)?.split_last_chunk()).ok_or(Error::InvalidKey)?;
        out.write(c::give(Rkey {
            key: endpoint.unpack_key(packed)?,
            start: u64::from_le_bytes(*start),
            worker: endpoint.worker,
            peer: endpoint.peer(),
            packed: packed.into(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(rkey: Closing<Rkey>) {
    rkey.take();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(rkey: &Rkey, address: u64, out: Out<*mut u8>) -> Status {
    let worker = rkey.worker.enter();
    // SAFETY: the program answers for its accesses, as it does on UCX.
    let Ok(region) = (unsafe { worker.ucp.endpoint(rkey.peer).key_pointer(&rkey.key) }) else {
        return Status(UCS_ERR_UNREACHABLE);
    };
    match usize::try_from(rkey.offset_of(address)) {
        Ok(offset) if offset < region.len() => out.write(region.cast::<u8>().wrapping_add(offset)),
        _ => return Status(UCS_ERR_INVALID_ADDR),
    };
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _: &Worker,
    first: &Rkey,
    second: &Rkey,
    _params: Opaque,
    out: Out<c_int>,
) -> Status {
    out.write(first.packed.cmp(&second.packed) as c_int);
    OK
}
