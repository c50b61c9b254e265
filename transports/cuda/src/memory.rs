//! Device memory.
#![allow(unsafe_code)]

use std::{fmt, ptr::NonNull};

use ucrux_uct::{Error, Memory, MemoryType, Result, SetupError, transport::Allocation};

use crate::driver::{
    Facts, Runtime, Source,
    api::{Handle, MEMORY_DEVICE, Status, output},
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
        Source::System.start().map(Self)
    }

    /// The names of the GPUs, in the order of their numbers.
    pub fn gpus(self) -> impl ExactSizeIterator<Item = &'static str> {
        self.0.gpus.iter().map(|gpu| gpu.name.as_str())
    }

    /// `len` zeroed bytes on GPU number `gpu`. They are freed with the last clone, or later if a
    /// peer still has them mapped.
    pub fn allocate(self, gpu: usize, len: usize) -> Result<Memory, SetupError> {
        // SAFETY: the call stores one address.
        self.allocate_by(gpu, len, |address, len| unsafe {
            (self.0.api.allocate)(address, len)
        })
    }

    /// Memory that the driver moves between host and GPU, and cannot export.
    #[cfg(feature = "testing")]
    pub(crate) fn allocate_managed(self, len: usize) -> Result<Memory, SetupError> {
        const ATTACH_GLOBAL: u32 = 1;
        // SAFETY: the call stores one address.
        self.allocate_by(0, len, |address, len| unsafe {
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
        let count = runtime.gpus.len();
        if gpu >= count {
            let message = format!("there is no GPU {gpu}; this process sees {count}");
            return Err(SetupError::new(Error::NoDevice, message));
        }
        runtime.retired.release_unclaimed();
        let failed = |status| api.error(format_args!("allocate {len} bytes on GPU {gpu}"), status);
        let _entered = runtime.enter(gpu).map_err(failed)?;
        let address = output(|address| allocate(address, len.max(1))).map_err(failed)?;
        let bytes = DeviceBytes {
            runtime,
            gpu,
            address,
            len,
            owned: true,
        };
        // SAFETY: the range was just allocated.
        let zero = |stream| unsafe { (api.fill)(address, 0, len.max(1), stream) }.ok();
        runtime.run(gpu, zero).map_err(failed)?;
        Ok(Memory::from_allocation(bytes))
    }

    /// Device memory that the caller owns, such as a tensor. It may come from any allocator that
    /// uses its GPU's primary context, as the CUDA runtime does.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the bytes are not in such memory.
    ///
    /// # Safety
    ///
    /// All `len` bytes must stay allocated for each access made through the result and its clones,
    /// operations in flight included. Where peers have a key, that is until
    /// [`Region::revoke`](ucrux_uct::Region::revoke) has succeeded.
    pub unsafe fn memory_from_raw(self, address: u64, len: usize) -> Result<Memory, SetupError> {
        let facts = self.locate(address)?;
        // Mapped ranges may lie side by side, so only plain allocations have a known end.
        if facts.exportable && !facts.covers(address, len) {
            let message = format!("{len} bytes at {address:#x} run past their allocation's end");
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        Ok(Memory::from_allocation(DeviceBytes {
            runtime: self.0,
            gpu: facts.gpu,
            address,
            len,
            owned: false,
        }))
    }

    /// Where a device address lies.
    pub(crate) fn locate(self, address: u64) -> Result<Facts, SetupError> {
        let failed = |status| self.0.api.error("look up a device address", status);
        let invalid = |problem| {
            let message = format!("the address {address:#x} {problem}");
            Err(SetupError::new(Error::InvalidArgument, message))
        };
        let facts = self.0.facts(address).map_err(failed)?;
        if facts.memory_type != MEMORY_DEVICE || facts.gpu >= self.0.gpus.len() {
            return invalid("is not in CUDA device memory; pass it as host memory if it is that");
        }
        // Pools and mapped ranges belong to no context.
        let primary = self.0.context(facts.gpu).map_err(failed)?;
        if ![primary, Handle(0)].contains(&facts.context) {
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
    owned: bool,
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
        if self.owned
            && !self.runtime.origin.is_inherited()
            && let Ok(_entered) = self.runtime.enter(self.gpu)
        {
            // SAFETY: operations in flight and peers' mappings hold the memory, so there are none.
            let _ = unsafe { (self.runtime.api.free)(self.address) };
        }
    }
}
