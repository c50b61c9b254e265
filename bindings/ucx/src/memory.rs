//! `ucp_mem_h`: memory that peers can reach.
#![allow(unsafe_code)]

use std::{num::NonZeroUsize, ptr::NonNull};

use ucrux::ucp::{Access, Error, Memory, MemoryType, Region, SetupError};

use crate::{
    abi::*,
    c::{self, Closing, Opaque, Out},
    context::Context,
    gpu::is_managed,
    status::{OK, Result, Status, invalid, status_of, unsupported},
};

pub(crate) struct Memh {
    pub(crate) region: Region,
}

fn access(params: Masked<ucp_mem_map_params_t>) -> Access {
    let (prot, mut access) = (params.prot().get().unwrap_or(u32::MAX), Access::empty());
    access.set(Access::READ, prot & UCP_MEM_MAP_PROT_REMOTE_READ != 0);
    access.set(
        Access::WRITE | Access::ATOMIC,
        prot & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0,
    );
    access
}

fn map(context: &Context, params: Masked<ucp_mem_map_params_t>) -> Result<Region> {
    if params.exported_memh_buffer().is_there() {
        return Err(unsupported("exported memory handles"));
    }
    let len = (params.length().get()).ok_or_else(|| invalid("ucp_mem_map needs a length"))?;
    let (flags, access) = (params.flags().get().unwrap_or(0), access(params));
    let start = params.address().get().and_then(NonNull::new);
    let memory_type = params
        .memory_type()
        .get()
        .filter(|&it| it != UCS_MEMORY_TYPE_UNKNOWN);
    if len == 0 {
        return Ok(context.ucp.register(Vec::new().into(), access)?);
    }
    if flags & UCP_MEM_MAP_ALLOCATE == 0 {
        let start = start.ok_or_else(|| invalid("ucp_mem_map needs an address, or ALLOCATE"))?;
        // SAFETY: the program keeps the bytes until it unmaps them.
        let memory = unsafe {
            match context.gpu.as_ref().filter(|it| it.holds(start.as_ptr())) {
                Some(gpu) => gpu.memory(start.as_ptr(), len)?,
                None => Memory::from_raw(NonNull::slice_from_raw_parts(start, len)),
            }
        };
        return Ok(context.ucp.register(memory, access)?);
    }
    if let Some(memory_type) = memory_type.filter(|&it| it != UCS_MEMORY_TYPE_HOST) {
        let gpu =
            (context.gpu.as_ref()).ok_or_else(|| unsupported("device memory without CUDA"))?;
        return Ok((context.ucp).register(gpu.allocate(memory_type, len)?, access)?);
    }
    match start.filter(|_| flags & UCP_MEM_MAP_FIXED != 0) {
        Some(start) => allocate_in_place_of(context, start, len, access),
        None => Ok(context.ucp.allocate(len, access)?),
    }
}

/// Like `MAP_FIXED`: OpenSHMEM reserves its heap's range first.
fn allocate_in_place_of(
    context: &Context,
    start: NonNull<u8>,
    len: usize,
    access: Access,
) -> Result<Region> {
    let address: NonZeroUsize = start.addr();
    match context.ucp.allocate_at(address, len, access) {
        Err(error) if error.kind() == Error::Busy => {}
        allocated => return Ok(allocated?),
    }
    // SAFETY: the program has asked for whatever is there to be replaced.
    unsafe { rustix::mm::munmap(start.as_ptr().cast(), len) }
        .map_err(|error| SetupError::os("clear a range for ucp_mem_map", error))?;
    Ok(context.ucp.allocate_at(address, len, access)?)
}

impl Memh {
    /// Where the `len` bytes at `start` lie in the region, if they do.
    pub(crate) fn offset_of(&self, start: *const u8, len: usize) -> Option<usize> {
        let offset = start.addr().checked_sub(self.region.as_ptr().addr())?;
        (offset.checked_add(len)? <= self.region.len()).then_some(offset)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: &Context,
    params: Masked<ucp_mem_map_params_t>,
    out: Out<&Memh>,
) -> Status {
    status_of(|| map(context, params).map(|region| _ = out.write(c::give(Memh { region }))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_: &Context, memh: Closing<Memh>) -> Status {
    memh.take();
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memh: &Memh, attr: Masked<ucp_mem_attr_t>) -> Status {
    let region = &memh.region;
    attr.address().set(if region.is_empty() {
        std::ptr::null_mut()
    } else {
        region.as_ptr()
    });
    attr.length().set(region.len());
    attr.mem_type().set(match region.memory_type() {
        MemoryType::Host => UCS_MEMORY_TYPE_HOST,
        _ if is_managed(region.as_ptr()) => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_CUDA,
    });
    OK
}

/// The advice is a hint, and changes no result.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(_: &Context, _: &Memh, _advice: Opaque) -> Status {
    OK
}
