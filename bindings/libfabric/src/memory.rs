//! The caller's memory: buffers of operations, and registered regions.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::{c_int, c_void},
    num::NonZero,
    ptr::NonNull,
    rc::{Rc, Weak},
};

use ucrux::ucp::{self, Access, Buffer, Error, Memory, RegionOptions};

use crate::{
    abi::*,
    c::{Out, array},
    device::driver,
    domain::{Domain, DomainHandle},
    error::{BUSY, Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::IOV_LIMIT,
    object::{Class, Handle},
};

/// A region from the null address stands for the address space, and leaves out this many bytes.
const NULL_PAGE: NonZero<usize> = NonZero::new(4096).unwrap();

/// A domain's regions of device memory, by descriptor. Any other descriptor means host memory.
#[derive(Default)]
pub(crate) struct Regions(RefCell<BTreeMap<Desc, ucp::Region>>);

impl Regions {
    /// The buffer of an operation, which refers to the caller's bytes and copies none.
    ///
    /// # Safety
    ///
    /// Unless `desc` is of device memory, as for [`Buffer::from_raw`]; but `start` may be null.
    #[inline(always)]
    pub(crate) unsafe fn buffer(&self, start: *mut u8, len: usize, desc: Desc) -> Result<Buffer> {
        if !desc.is_null()
            && let Some(buffer) = self.on_device(start, len, desc)
        {
            return buffer;
        }
        ensure(!start.is_null() || len == 0, INVALID)?;
        // SAFETY: it is host memory, for which the caller vouches.
        Ok(unsafe { Buffer::from_raw(start, len) })
    }

    #[inline(never)]
    fn on_device(&self, start: *mut u8, len: usize, desc: Desc) -> Option<Result<Buffer>> {
        let regions = self.0.borrow();
        let region = regions.get(&desc).filter(|_| len > 0)?;
        let offset = start.addr().wrapping_sub(region.as_ptr().addr());
        Some((region.buffer(offset..offset.saturating_add(len))).or(Err(INVALID)))
    }

    /// The buffer for a scatter list.
    ///
    /// # Safety
    ///
    /// Each list must be null or have `count` items, and each piece must suit [`Self::buffer`].
    #[inline]
    pub(crate) unsafe fn gather(
        &self,
        iov: *const iovec,
        descs: *const Desc,
        count: usize,
    ) -> Result<Buffer> {
        ensure(count <= IOV_LIMIT, INVALID)?;
        // SAFETY: the caller vouches for both lengths.
        let (iov, descs) = unsafe { (array(iov, count)?, array(descs, count).unwrap_or(&[])) };
        let total = iov
            .iter()
            .try_fold(0usize, |sum, it| sum.checked_add(it.iov_len));
        ensure(total.is_some(), Errno(libc::EMSGSIZE))?;
        let mut parts = iov.iter().enumerate().map(|(index, it)| {
            let desc = descs.get(index).copied().unwrap_or_default();
            // SAFETY: the caller vouches for each piece.
            unsafe { self.buffer(it.iov_base, it.iov_len, desc) }
        });
        match count {
            0 | 1 => parts.next().unwrap_or_else(|| Ok(Buffer::default())),
            _ => parts.collect::<Result<Vec<_>>>().map(Buffer::list),
        }
    }
}

/// A memory region, whose address is its descriptor.
#[repr(C)]
pub(crate) struct Region {
    /// It comes first, so that a descriptor is also a list of itself. Open MPI's `MPI_Mrecv` passes
    /// the one for the other.
    descriptor: Desc,
    /// Host memory that peers have access to. Other host memory needs no registration.
    _exposed: Option<ucp::Region>,
}

impl Class for Region {
    type Header = fid_mr;

    /// The caller may free device memory next, so no copy may be using it.
    fn detach(this: &Rc<Self>, domain: &Domain) -> Result {
        let mut regions = domain.regions.0.borrow_mut();
        if let Some(Err(region)) = regions.remove(&this.descriptor).map(ucp::Region::revoke) {
            regions.insert(this.descriptor, region);
            return Err(BUSY);
        }
        Ok(())
    }
}

type This = Handle<Region>;

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    ..fi_ops::UNSUPPORTED
};

pub(crate) const OPS: fi_ops_mr = fi_ops_mr {
    reg: reg as Slot,
    regv: regv as Slot,
    regattr: regattr as Slot,
    ..fi_ops_mr::UNSUPPORTED
};

fn options(domain: &Domain, attr: &fi_mr_attr, start: *mut u8) -> RegionOptions {
    let mut options = RegionOptions::default();
    for (flag, rights) in [
        (FI_REMOTE_READ, Access::READ),
        (FI_REMOTE_WRITE, Access::WRITE | Access::ATOMIC),
    ] {
        options.access.set(rights, attr.access & flag != 0);
    }
    options.by_id_only = attr.iface == FI_HMEM_SYSTEM;
    if attr.iface != FI_HMEM_SYSTEM {
        options.access.set(Access::ATOMIC, false);
    }
    if domain.mr_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) == 0 && !options.access.is_empty() {
        options.id = Some(attr.requested_key);
    }
    if domain.mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0 {
        options.origin = start.addr() as u64;
    }
    options
}

/// # Safety
///
/// `attr` must list `iov_count` pieces, which stay allocated for as long as the result lives.
unsafe fn register(domain: &Domain, attr: &fi_mr_attr) -> Result<Option<ucp::Region>> {
    // SAFETY: the caller vouches for the list's length.
    let &[iovec { iov_base, iov_len }] = (unsafe { array(attr.mr_iov, attr.iov_count) })? else {
        return Err(INVALID);
    };
    let mut options = options(domain, attr, iov_base);
    let memory = match attr.iface {
        FI_HMEM_SYSTEM if options.access.is_empty() => return Ok(None),
        FI_HMEM_SYSTEM => {
            let bytes = match NonNull::new(iov_base) {
                Some(start) => NonNull::slice_from_raw_parts(start, iov_len),
                None => {
                    options.origin = NULL_PAGE.get().min(iov_len) as u64;
                    let len = iov_len.min(isize::MAX as usize) - options.origin as usize;
                    NonNull::slice_from_raw_parts(NonNull::with_exposed_provenance(NULL_PAGE), len)
                }
            };
            // SAFETY: the caller keeps those bytes mapped that its peers access, until it has closed
            // the region; and no buffer is made that could outlive that.
            unsafe { Memory::from_raw(bytes) }
        }
        FI_HMEM_CUDA => {
            // SAFETY: the bytes outlive the region, which closes only once it has been revoked.
            unsafe { driver::cuda()?.memory_from_raw(iov_base.addr() as u64, iov_len) }?
        }
        _ => return Err(NOT_OFFERED),
    };
    match domain.context.register(memory, options) {
        Err(error) if error.kind() == Error::Busy => Err(Errno(FI_ENOKEY)),
        registered => Ok(Some(registered?)),
    }
}

unsafe extern "C" fn regattr(
    domain: &DomainHandle,
    given: *const fi_mr_attr,
    flags: u64,
    out: Out<*mut This>,
) -> c_int {
    domain.enter(|domain| {
        ensure(!given.is_null(), INVALID)?;
        let hints = FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC;
        ensure(flags & !hints == 0, Errno(FI_EBADFLAGS))?;
        let mut attr = fi_mr_attr::default();
        // SAFETY: every version's structure has these members. Older ones end after the context,
        // and a caller that asked for `FI_HMEM` has `iface`.
        unsafe {
            (attr.mr_iov, attr.iov_count) = ((*given).mr_iov, (*given).iov_count);
            (attr.access, attr.requested_key) = ((*given).access, (*given).requested_key);
            attr.context = (*given).context;
            if domain.has_hmem && flags & FI_HMEM_HOST_ALLOC == 0 {
                attr.iface = (*given).iface;
            }
        }
        // SAFETY: the caller keeps registered memory allocated until it has closed the region.
        let mut registered = unsafe { register(domain, &attr) }?;
        let key = (registered.as_ref()).map_or(attr.requested_key, ucp::Region::id);
        let on_device = registered.take_if(|_| attr.iface != FI_HMEM_SYSTEM);
        let region = Rc::new_cyclic(|this: &Weak<Region>| Region {
            descriptor: this.as_ptr().cast_mut().cast(),
            _exposed: registered,
        });
        let header = fid_mr {
            fid: fid::new(FI_CLASS_MR, attr.context, &BASE),
            mem_desc: region.descriptor,
            key,
        };
        (domain.regions.0.borrow_mut()).extend(on_device.map(|it| (header.mem_desc, it)));
        This::open(out, header, domain, region);
        Ok(())
    })
}

unsafe extern "C" fn regv(
    domain: &DomainHandle,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    flags: u64,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    let attr = fi_mr_attr {
        mr_iov,
        iov_count,
        access,
        requested_key,
        context,
        ..Default::default()
    };
    // SAFETY: the structure is whole, and holds only what `fi_mr_regv` was given.
    unsafe { regattr(domain, &attr, flags, out) }
}

unsafe extern "C" fn reg(
    domain: &DomainHandle,
    iov_base: *mut u8,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    let part = iovec { iov_base, iov_len };
    // SAFETY: the list has one piece, which is what `fi_mr_reg` was given.
    unsafe { regv(domain, &part, 1, access, offset, key, flags, out, context) }
}
