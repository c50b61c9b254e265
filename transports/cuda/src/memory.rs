//! Device memory.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
    ptr::NonNull,
};

use ucrux_ucs::sys::page_size;
use ucrux_uct::{Error, Memory, MemoryType, Result, SetupError, transport::Allocation};

use crate::driver::{
    Context, Facts, Runtime, Source,
    api::{Handle, MEMORY_DEVICE, RANGE_AS_DMA_BUF, Status, attribute, output},
};

/// The CUDA driver, as a source of device [`Memory`].
#[derive(Clone, Copy)]
pub struct Cuda(pub(crate) &'static Runtime);

impl Cuda {
    /// Loads and starts the driver, which starts threads of its own.
    ///
    /// # Errors
    ///
    /// `NoDevice`, with the reason, if there is no driver or no GPU.
    pub fn get() -> Result<Self, SetupError> {
        Source::System.open().map(Self)
    }

    /// The names of the GPUs, in the order of their numbers.
    pub fn gpus(self) -> impl ExactSizeIterator<Item = &'static str> {
        self.0.gpus().iter().map(|gpu| gpu.name.as_str())
    }

    /// The calling thread's current GPU; without one, a GPU that the process uses, or else the first.
    pub fn default_gpu(self) -> usize {
        self.0.default_gpu()
    }

    /// `len` zeroed bytes on GPU number `gpu`. They are freed with the last clone, or later if a
    /// peer still has them mapped.
    pub fn allocate(self, gpu: usize, len: usize) -> Result<Memory, SetupError> {
        // SAFETY: the call stores one address.
        self.allocate_by(gpu, len, |address, len| unsafe {
            (self.0.api.allocate)(address, len)
        })
    }

    /// The same in managed memory, which the driver moves between host and GPU. It cannot be
    /// exported, so its transfers are staged.
    pub fn allocate_managed(self, gpu: usize, len: usize) -> Result<Memory, SetupError> {
        const ATTACH_GLOBAL: u32 = 1;
        // SAFETY: the call stores one address.
        self.allocate_by(gpu, len, |address, len| unsafe {
            (self.0.api.allocate_managed)(address, len, ATTACH_GLOBAL)
        })
    }

    fn allocate_by(
        self,
        gpu: usize,
        len: usize,
        allocate: impl FnOnce(*mut u64, usize) -> Status,
    ) -> Result<Memory, SetupError> {
        let (runtime, api) = (self.0, self.0.api);
        let count = runtime.start()?.len();
        if gpu >= count {
            let message = format!("there is no GPU {gpu}; this process sees {count}");
            return Err(SetupError::new(Error::NoDevice, message));
        }
        runtime.retired.release_unclaimed();
        let failed = |status| api.error(format_args!("allocate {len} bytes on GPU {gpu}"), status);
        let entered = runtime.enter(gpu).map_err(failed)?;
        let address = output(|address| allocate(address, len.max(1))).map_err(failed)?;
        let bytes = DeviceBytes {
            runtime,
            gpu,
            address,
            len,
            owned_in: Some(entered.context),
        };
        self.make_copies_synchronous(address);
        // SAFETY: the range was just allocated.
        let zero = |stream| unsafe { (api.fill)(address, 0, len.max(1), stream) }.ok();
        runtime.run(gpu, zero).map_err(failed)?;
        Ok(Memory::from_allocation(bytes))
    }

    /// Device memory that the caller owns, such as a tensor. It may come from any allocator that
    /// uses its GPU's primary context, as the CUDA runtime does.
    ///
    /// From now on `cudaMemcpy` and `cudaMemset` on its allocation finish before they return, if
    /// the driver allows that for the allocation.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the bytes are not in such memory.
    ///
    /// # Safety
    ///
    /// All `len` bytes must stay allocated for each access made through the result and its clones,
    /// operations in flight included. Where peers have a key, that is until
    /// [`Region::revoke`](ucrux_uct::Region::revoke) has succeeded. Free the allocation only once
    /// [`is_exported`](Self::is_exported) is false.
    pub unsafe fn memory_from_raw(self, address: u64, len: usize) -> Result<Memory, SetupError> {
        let facts = self.locate(address)?;
        // Mapped ranges may lie side by side, so only plain allocations have a known end.
        if facts.exportable && !facts.covers(address, len) {
            let message = format!("{len} bytes at {address:#x} run past their allocation's end");
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        self.make_copies_synchronous(address);
        Ok(Memory::from_allocation(DeviceBytes {
            runtime: self.0,
            gpu: facts.gpu,
            address,
            len,
            owned_in: None,
        }))
    }

    /// What kind of memory lies at `address`. ucrux takes any raw pointer for the host's, so ask
    /// this about one of unknown origin. Managed memory counts as the device's.
    pub fn memory_type(self, address: u64) -> MemoryType {
        match self.0.facts(address) {
            Ok(facts) if facts.memory_type == MEMORY_DEVICE => MemoryType::Cuda,
            _ => MemoryType::Host,
        }
    }

    /// Whether `address` is in managed memory.
    pub fn is_managed(self, address: u64) -> bool {
        self.0.facts(address).is_ok_and(|facts| facts.managed)
    }

    /// Whether a peer has the allocation around `address` mapped, or could still map it. Until
    /// this is false, NVIDIA leaves `cudaFree` undefined.
    ///
    /// It becomes false once every region and operation in the allocation is over, and each peer
    /// has unmapped it: in its progress after `CUDA_IPC_CACHE_LINGER`, or by closing or exiting.
    pub fn is_exported(self, address: u64) -> bool {
        let facts = self.0.facts(address);
        facts.is_ok_and(|facts| self.0.retired.is_exported(facts.buffer))
    }

    /// Otherwise `cudaMemcpy` and `cudaMemset` may return early, and a transfer that follows them
    /// on ucrux's streams would take the old bytes.
    fn make_copies_synchronous(self, address: u64) {
        // SAFETY: the call reads one integer. It refuses ranges from `cuMemMap`, which still work.
        let _ = unsafe { (self.0.api.set_pointer_attribute)(&1, attribute::SYNC_MEMOPS, address) };
    }

    /// Where a device address lies.
    pub(crate) fn locate(self, address: u64) -> Result<Facts, SetupError> {
        let failed = |status| self.0.api.error("look up a device address", status);
        let invalid = |problem| {
            let message = format!("the address {address:#x} {problem}");
            Err(SetupError::new(Error::InvalidArgument, message))
        };
        let facts = self.0.facts(address).map_err(failed)?;
        if facts.memory_type != MEMORY_DEVICE || facts.gpu >= self.0.gpus().len() {
            return invalid("is not in CUDA device memory; pass it as host memory if it is that");
        }
        // Pools and mapped ranges belong to no context.
        let primary = || {
            self.0
                .context(facts.gpu)
                .map(|it| it.handle)
                .map_err(failed)
        };
        if facts.context != Handle(0)
            && (!self.0.is_active(facts.gpu) || facts.context != primary()?)
        {
            return invalid("is of a context from cuCtxCreate; use the GPU's primary context");
        }
        Ok(facts)
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.gpus()).finish()
    }
}

/// The address of `pointer`, as the driver takes it.
pub(crate) fn address_of(pointer: *const u8) -> u64 {
    pointer.expose_provenance() as u64
}

struct DeviceBytes {
    runtime: &'static Runtime,
    gpu: usize,
    address: u64,
    len: usize,
    /// `None` if the program owns the memory.
    owned_in: Option<Context>,
}

impl DeviceBytes {
    /// Gives `copy` the address at `offset` and a stream, and waits for what it enqueues.
    fn access(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(u64, Handle) -> Result<(), Status>,
    ) -> Result<()> {
        if offset > self.len || len > self.len - offset {
            return Err(Error::OutOfRange);
        } else if len == 0 {
            return Ok(());
        }
        let copy = |stream| copy(self.address + offset as u64, stream);
        let copied = self.runtime.run(self.gpu, copy);
        copied.map_err(|status| self.runtime.report("copy device memory", status))
    }
}

// SAFETY: the range is a device's and says so. It is freed only on drop, or by the caller of
// `memory_from_raw` on that function's terms.
unsafe impl Allocation for DeviceBytes {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(std::ptr::without_provenance_mut(self.address as usize));
        NonNull::slice_from_raw_parts(start.expect("no device address is zero"), self.len)
    }

    fn is_exposed(&self) -> bool {
        true
    }

    fn memory_type(&self) -> MemoryType {
        MemoryType::Cuda
    }

    fn export_dma_buf(&self, range: Range<usize>) -> Result<(OwnedFd, u64), SetupError> {
        let (api, first) = (self.runtime.api, self.address + range.start as u64);
        // The driver exports whole pages of the host's size.
        let offset = first % page_size() as u64;
        let len = (offset as usize + range.len()).next_multiple_of(page_size());
        let exported = self.runtime.enter(self.gpu).and_then(|_entered| {
            // SAFETY: the call stores one descriptor.
            output(|file| unsafe {
                (api.export_range)(file, first - offset, len, RANGE_AS_DMA_BUF, 0)
            })
        });
        let descriptor = exported.map_err(|status| {
            let cause = api.error("export GPU memory as a dma-buf", status);
            let fix = "use memory that is not managed, with NVIDIA's open kernel modules and CUDA \
                       11.7, or load nvidia_peermem";
            SetupError::new(Error::Unsupported, format_args!("{cause}; {fix}"))
        })?;
        // SAFETY: the descriptor is new, and the caller's to close.
        Ok((unsafe { OwnedFd::from_raw_fd(descriptor) }, offset))
    }

    fn read_device(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (to, len) = (address_of(into.as_mut_ptr()), into.len());
        // SAFETY: `access` checks the range, and waits for the copy.
        self.access(offset, len, |from, stream| unsafe {
            self.runtime.copy((to, from, len), stream)
        })
    }

    fn write_device(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (from, len) = (address_of(bytes.as_ptr()), bytes.len());
        // SAFETY: `access` checks the range, and waits for the copy.
        self.access(offset, len, |to, stream| unsafe {
            self.runtime.copy((to, from, len), stream)
        })
    }
}

impl Drop for DeviceBytes {
    fn drop(&mut self) {
        if let Some(context) = self.owned_in
            && let Some(_entered) = self.runtime.reenter(context)
        {
            // SAFETY: operations in flight and peers' mappings hold the memory, so there are none.
            let _ = unsafe { (self.runtime.api.free)(self.address) };
        }
    }
}
