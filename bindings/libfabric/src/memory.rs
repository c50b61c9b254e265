//! The caller's memory: buffers of operations, and registered regions.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
    rc::Rc,
};

use ucrux::ucp::{self, Access, Buffer, Error, Memory, RegionOptions};

use crate::{
    abi::*,
    domain::{Domain, DomainHandle},
    error::{Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::IOV_LIMIT,
    object::{Class, Handle, array},
};

/// The buffer of an operation. Every one is made here; host memory needs no descriptor.
#[inline(always)]
pub(crate) unsafe fn buffer(start: *mut u8, len: usize, _desc: Desc) -> Result<Buffer> {
    ensure(!start.is_null() || len == 0, INVALID)?;
    Ok(Buffer::from_raw(start, len))
}

/// The buffer for a scatter list. `descs` may be null.
#[inline]
pub(crate) unsafe fn gather(iov: *const iovec, descs: *const Desc, count: usize) -> Result<Buffer> {
    ensure(count <= IOV_LIMIT, INVALID)?;
    let mut parts = array(iov, count)?.iter().enumerate().map(|(index, it)| {
        let desc = if descs.is_null() {
            ptr::null_mut()
        } else {
            *descs.add(index)
        };
        buffer(it.iov_base, it.iov_len, desc)
    });
    match count {
        0 | 1 => parts.next().unwrap_or_else(|| Ok(Buffer::default())),
        _ => parts.collect::<Result<Vec<_>>>().map(Buffer::list),
    }
}

/// A memory region. One that peers have no access to needs no registration.
pub(crate) struct Region {
    _registered: Option<ucp::Region>,
}

impl Class for Region {
    type Header = fid_mr;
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

unsafe fn register(domain: &Domain, attr: &fi_mr_attr) -> Result<Option<ucp::Region>> {
    let [part] = array(attr.mr_iov, attr.iov_count)? else {
        return Err(INVALID);
    };
    let mut options = RegionOptions::default();
    (options.access).set(Access::READ, attr.access & FI_REMOTE_READ != 0);
    (options.access).set(
        Access::WRITE | Access::ATOMIC,
        attr.access & FI_REMOTE_WRITE != 0,
    );
    if options.access.is_empty() {
        return Ok(None);
    }
    if domain.mr_mode & (FI_MR_BASIC | FI_MR_PROV_KEY) == 0 {
        options.id = Some(attr.requested_key);
    }
    if domain.mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0 {
        options.origin = part.iov_base.addr() as u64;
    }
    let start = NonNull::new(part.iov_base).or((part.iov_len == 0).then(NonNull::dangling));
    let bytes = NonNull::slice_from_raw_parts(start.ok_or(INVALID)?, part.iov_len);
    match domain.context.register(Memory::from_raw(bytes), options) {
        Err(error) if error.kind() == Error::Busy => Err(Errno(FI_ENOKEY)),
        registered => Ok(Some(registered?)),
    }
}

unsafe fn open(domain: &DomainHandle, attr: &fi_mr_attr, flags: u64, out: *mut *mut This) -> c_int {
    domain.enter(|domain| {
        ensure(flags == 0, Errno(FI_EBADFLAGS))?;
        ensure(attr.iface == FI_HMEM_SYSTEM, NOT_OFFERED)?;
        let registered = register(domain, attr)?;
        let key = registered
            .as_ref()
            .map_or(attr.requested_key, ucp::Region::id);
        let region = Rc::new(Region {
            _registered: registered,
        });
        let header = fid_mr {
            fid: fid::new(FI_CLASS_MR, attr.context, &BASE),
            mem_desc: Rc::as_ptr(&region).cast_mut().cast(),
            key,
        };
        This::open(out, header, domain, region);
        Ok(())
    })
}

unsafe extern "C" fn regattr(
    domain: &DomainHandle,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut This,
) -> c_int {
    // Older callers' structures end after the context, and `iface` counts only under `FI_HMEM`.
    let attr = fi_mr_attr {
        mr_iov: (*attr).mr_iov,
        iov_count: (*attr).iov_count,
        access: (*attr).access,
        requested_key: (*attr).requested_key,
        context: (*attr).context,
        ..Default::default()
    };
    open(domain, &attr, flags, out)
}

unsafe extern "C" fn regv(
    domain: &DomainHandle,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    _offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut This,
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
    open(domain, &attr, flags, out)
}

unsafe extern "C" fn reg(
    domain: &DomainHandle,
    iov_base: *mut u8,
    iov_len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut This,
    context: *mut c_void,
) -> c_int {
    let part = iovec { iov_base, iov_len };
    regv(domain, &part, 1, access, offset, key, flags, out, context)
}
