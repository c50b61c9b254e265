//! Registering memory.

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
};

use ucrux_rdma_core_sys::*;
use ucrux_ucs::sys::page_size;
use ucrux_uct::{Result, SetupError};

use super::{Owned, Port, with_room};

/// What memory paged on demand is used for: the two sides of a get, and the source of a put.
pub(crate) const ODP_OPERATIONS: u32 = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;

/// How a card finds a region's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Paging {
    Pinned,
    OnDemand,
}

pub(crate) struct MemoryRegion {
    raw: Owned<ibv_mr>,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    /// The address after its last byte.
    pub(crate) end: usize,
    is_writable: bool,
}

impl MemoryRegion {
    fn new(raw: Owned<ibv_mr>, bytes: NonNull<[u8]>, is_writable: bool) -> Self {
        // SAFETY: the region is live.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.as_ptr() };
        Self {
            raw,
            lkey,
            rkey,
            end: bytes.addr().get() + bytes.len(),
            is_writable,
        }
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_mr {
        self.raw.as_ptr()
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub(crate) fn destroy(&mut self) -> Result<()> {
        self.raw.destroy()
    }
}

impl Port {
    /// Registers a range.
    ///
    /// # Safety
    ///
    /// The range is mapped. If `rights` let peers change it, it tolerates that while it is registered.
    pub(crate) unsafe fn register(
        &self,
        bytes: NonNull<[u8]>,
        rights: u32,
        paging: Paging,
    ) -> Result<MemoryRegion, SetupError> {
        let (verbs, pd) = (self.context.verbs, self.pd().as_ptr());
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        let action = format!("register {len} bytes");
        let register = |access| {
            // SAFETY: the domain is live, and the caller vouches for the range.
            with_room(|| unsafe {
                match self.ordering.flag(rights) {
                    0 => (verbs.reg_mr)(pd, start, len, access),
                    // Only this one takes optional flags, and drops those that the kernel lacks.
                    flag => (verbs.reg_mr_iova2)(pd, start, len, start as u64, access | flag),
                }
            })
        };
        let on_demand = u32::from(paging == Paging::OnDemand) * IBV_ACCESS_ON_DEMAND;
        let mut mr = register(rights | on_demand | IBV_ACCESS_LOCAL_WRITE);
        // Pages that cannot be pinned for writing may still be a source, but take no window.
        let is_read_only = mr.is_null()
            && rights & !(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND) == 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
        if is_read_only {
            mr = register(rights & !IBV_ACCESS_MW_BIND);
        }
        // SAFETY: it is null or new.
        let raw = unsafe { self.context.own(&action, mr, verbs.dereg_mr) }?;
        Ok(MemoryRegion::new(raw, bytes, !is_read_only))
    }

    /// Registers a device's `bytes`, which start at `offset` of a dma-buf. That may be closed then.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(crate) unsafe fn register_dma_buf(
        &self,
        bytes: NonNull<[u8]>,
        (file, offset): (BorrowedFd<'_>, u64),
        rights: u32,
    ) -> Result<MemoryRegion, SetupError> {
        let (verbs, pd, len) = (self.context.verbs, self.pd().as_ptr(), bytes.len());
        let access = rights | IBV_ACCESS_LOCAL_WRITE | self.ordering.flag(rights);
        let (address, action) = (
            bytes.addr().get() as u64,
            format!("register {len} bytes of a dma-buf"),
        );
        // SAFETY: the domain and the descriptor are live, and the caller vouches for the range.
        let raw = unsafe {
            let mr = (verbs.reg_dmabuf_mr)(pd, offset, len, address, file.as_raw_fd(), access);
            self.context.own(&action, mr, verbs.dereg_mr)?
        };
        Ok(MemoryRegion::new(raw, bytes, true))
    }

    /// Whether the card registers dma-bufs. Only then does the kernel look at a bad descriptor.
    pub(crate) fn has_dma_buf(&self) -> bool {
        let register = self.context.verbs.reg_dmabuf_mr;
        // SAFETY: the domain is live, and no region can come of this.
        let mr = unsafe {
            register(
                self.pd().as_ptr(),
                0,
                page_size(),
                0,
                -1,
                IBV_ACCESS_LOCAL_WRITE,
            )
        };
        mr.is_null() && io::Error::last_os_error().raw_os_error() == Some(libc::EBADF)
    }

    /// Spares the first transfer the card's page faults. A failure costs only time.
    pub(crate) fn prefetch(&self, region: &MemoryRegion, bytes: Range<usize>, is_source: bool) {
        let advice = match is_source {
            true => IBV_ADVISE_MR_ADVICE_PREFETCH,
            false => IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
        };
        let range = ibv_sge {
            addr: bytes.start as u64,
            length: bytes.len().try_into().unwrap_or(u32::MAX),
            lkey: region.lkey,
        };
        // SAFETY: the domain is live.
        unsafe { ibv_advise_mr(self.pd().as_ptr(), advice, IBV_ADVISE_MR_FLAG_FLUSH, range) };
    }

    /// Whether reliable connections can use memory that is paged on demand.
    pub(crate) fn has_rc_odp(&self) -> bool {
        let mut device = ibv_device_attr_ex::default();
        // SAFETY: the context is open.
        let code = unsafe { ibv_query_device_ex(self.context.as_ptr(), &mut device) };
        code == 0
            && device.odp_caps.general_caps & IBV_ODP_SUPPORT != 0
            && device.odp_caps.rc_odp_caps & ODP_OPERATIONS == ODP_OPERATIONS
    }
}
