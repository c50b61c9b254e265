//! Telling a GPU's pointers from the host's, as UCX's callers expect.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use libloading::os::unix::{Library, RTLD_NOW};
use ucrux::{
    Cuda,
    ucp::{Context, Error, Hints, Memory, MemoryType, SetupError},
    uct,
};

use crate::{
    abi::*,
    host_ranges::HostRanges,
    status::{Result, unsupported},
};

const DRIVER: &str = "libcuda.so.1";
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;

type PointerAttributes =
    extern "C" fn(count: c_uint, attribute: &c_int, out: &mut &mut c_uint, address: u64) -> c_int;

pub(crate) struct Gpu {
    /// It starts nothing, and fails at once until the program has started CUDA.
    pointer_attributes: PointerAttributes,
    pub(crate) host: HostRanges,
    /// Why the context is not open for CUDA memory, if it is not.
    refusal: Option<SetupError>,
    _driver: Library,
}

/// For an address that a GPU [holds](Gpu::holds).
#[cold]
pub(crate) fn is_managed(address: *const u8) -> bool {
    Cuda::get().is_ok_and(|cuda| cuda.is_managed(address.addr() as u64))
}

impl Gpu {
    /// Opens a context, for CUDA memory too if this host has the driver.
    pub(crate) fn open_context(
        transports: &uct::Context,
        hints: Hints,
    ) -> Result<(Context, Option<Self>)> {
        let for_host = || Context::with_hints(transports, &hints);
        let Some(mut gpu) = Self::load() else {
            return Ok((for_host()?, None));
        };
        let mut with_cuda = hints.clone();
        with_cuda.memory_types.push(MemoryType::Cuda);
        let context = Context::with_hints(transports, &with_cuda).or_else(|error| {
            gpu.refusal = Some(error);
            for_host()
        })?;
        Ok((context, Some(gpu)))
    }

    fn load() -> Option<Self> {
        // SAFETY: loading the driver runs nothing that depends on this thread's state.
        let driver = unsafe { Library::open(Some(DRIVER), RTLD_NOW) }.ok()?;
        Some(Self {
            // SAFETY: that is its type, and the library stays loaded beside it.
            pointer_attributes: *unsafe { driver.get("cuPointerGetAttributes") }.ok()?,
            host: HostRanges::find(),
            refusal: None,
            _driver: driver,
        })
    }

    #[inline(never)]
    pub(crate) fn holds(&self, address: *const u8) -> bool {
        let (mut kind, asked) = (0, &CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        !self.host.contains(address)
            && (self.pointer_attributes)(1, asked, &mut &mut kind, address.addr() as u64) == 0
            && kind == CU_MEMORYTYPE_DEVICE
    }

    /// Whether the processor cannot touch `address`.
    #[inline]
    pub(crate) fn would_fault(&self, address: *const u8) -> bool {
        self.holds(address) && !is_managed(address)
    }

    /// The bytes at `start`, which a GPU [holds](Self::holds).
    ///
    /// # Safety
    ///
    /// They must stay allocated while the result is in use.
    pub(crate) unsafe fn memory(&self, start: *const u8, len: usize) -> Result<Memory> {
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { (self.cuda()?).memory_from_raw(start.addr() as u64, len) }?)
    }

    /// `len` bytes of a `ucs_memory_type_t`, on the calling thread's GPU.
    pub(crate) fn allocate(&self, memory_type: c_uint, len: usize) -> Result<Memory> {
        let allocate = match memory_type {
            UCS_MEMORY_TYPE_CUDA => Cuda::allocate,
            UCS_MEMORY_TYPE_CUDA_MANAGED => Cuda::allocate_managed,
            _ => return Err(unsupported("memory of devices other than CUDA's")),
        };
        let cuda = self.cuda()?;
        Ok(allocate(cuda, cuda.default_gpu(), len)?)
    }

    fn cuda(&self) -> Result<Cuda> {
        if let Some(refusal) = &self.refusal {
            let message = format!("this context is not open for GPU memory: {refusal}");
            return Err(SetupError::new(Error::Unsupported, message).into());
        }
        Ok(Cuda::get()?)
    }
}
