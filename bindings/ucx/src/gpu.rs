//! Telling a GPU's pointers from the host's, as UCX's callers expect.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use libloading::os::unix::{Library, RTLD_NOW};
use ucrux::{
    Cuda,
    ucp::{Context, Error, Hints, Memory, MemoryType, SetupError},
    uct,
};
use ucrux_ucs::logging::warn_once;

use crate::status::Result;

const DRIVER: &str = "libcuda.so.1";
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;

type PointerAttributes =
    extern "C" fn(count: c_uint, attribute: &c_int, out: &mut &mut c_uint, address: u64) -> c_int;

pub(crate) struct Gpu {
    /// It starts nothing, and fails at once until the program has started CUDA.
    pointer_attributes: PointerAttributes,
    /// `None` unless the context is open for CUDA memory.
    cuda: Option<Cuda>,
    _driver: Library,
}

impl Gpu {
    /// Opens a context, for CUDA memory too if the program has loaded the driver. Starting the driver
    /// for any other would cost it threads, and break CUDA in its children.
    pub(crate) fn open_context(
        transports: &uct::Context,
        hints: Hints,
    ) -> Result<(Context, Option<Self>)> {
        // SAFETY: loading the driver runs nothing that depends on this thread's state.
        let open = |flags| unsafe { Library::open(Some(DRIVER), RTLD_NOW | flags) }.ok();
        let mut with_cuda = hints.clone();
        with_cuda.memory_types.push(MemoryType::Cuda);
        let context = open(libc::RTLD_NOLOAD).and_then(|_| {
            let opened = Context::with_hints(transports, &with_cuda);
            (opened.inspect_err(|error| warn_once(format_args!("no GPU memory: {error}")))).ok()
        });
        let gpu = open(0).and_then(|driver| {
            Some(Self {
                // SAFETY: that is its type, and the library stays loaded beside it.
                pointer_attributes: *unsafe { driver.get("cuPointerGetAttributes") }.ok()?,
                cuda: context.as_ref().and_then(|_| Cuda::get().ok()),
                _driver: driver,
            })
        });
        let context = context.map_or_else(|| Context::with_hints(transports, &hints), Ok)?;
        Ok((context, gpu))
    }

    #[cold]
    pub(crate) fn holds(&self, address: *const u8) -> bool {
        let (mut kind, address) = (0, address.addr() as u64);
        (self.pointer_attributes)(
            1,
            &CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            &mut &mut kind,
            address,
        ) == 0
            && kind == CU_MEMORYTYPE_DEVICE
    }

    /// The bytes at `start`, which a GPU [holds](Self::holds).
    ///
    /// # Safety
    ///
    /// They must stay allocated while the result is in use.
    pub(crate) unsafe fn memory(&self, start: *const u8, len: usize) -> Result<Memory> {
        let cuda = self.cuda.ok_or_else(|| {
            let message = "a buffer is in GPU memory, and this context is not open for that; load \
                           CUDA before ucp_init, set UCRUX_CUDA_ENABLE=y, and let TLS allow cuda_copy";
            SetupError::new(Error::Unsupported, message)
        })?;
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { cuda.memory_from_raw(start.addr() as u64, len) }?)
    }
}
