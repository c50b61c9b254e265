//! The part of the CUDA driver's interface that ucrux uses.
#![allow(unsafe_code)]

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_void},
    mem::ManuallyDrop,
    sync::OnceLock,
};

use libloading::os::unix::{Library, RTLD_NOW};
use ucrux_uct::{Error, SetupError};
use zerocopy::{FromBytes, IntoBytes};

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(pub(crate) u32);

impl Status {
    pub(crate) const SUCCESS: Self = Self(0);
    pub(crate) const OUT_OF_MEMORY: Self = Self(2);
    pub(crate) const NOT_INITIALIZED: Self = Self(3);
    pub(crate) const ALREADY_MAPPED: Self = Self(208);
    pub(crate) const NOT_READY: Self = Self(600);
    pub(crate) const NOT_SUPPORTED: Self = Self(801);

    pub(crate) fn ok(self) -> Result<(), Self> {
        (self == Self::SUCCESS).then_some(()).ok_or(self)
    }
}

/// A context, stream, event, module or function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct IpcHandle(pub(crate) [u64; 8]);

pub(crate) const STREAM_NON_BLOCKING: u32 = 1;
pub(crate) const EVENT_DISABLE_TIMING: u32 = 2;
/// Host memory that every context can use, and that kernels can address.
pub(crate) const HOST_PORTABLE_AND_MAPPED: u32 = 1 | 2;
pub(crate) const IPC_LAZY_PEER_ACCESS: u32 = 1;
pub(crate) const RANGE_AS_DMA_BUF: u32 = 1;
pub(crate) const CAPTURE_RELAXED: u32 = 2;
pub(crate) const MEMORY_HOST: u64 = 1;
pub(crate) const MEMORY_DEVICE: u64 = 2;

/// The `CUpointer_attribute` values.
pub(crate) mod attribute {
    pub(crate) const CONTEXT: u32 = 1;
    pub(crate) const MEMORY_TYPE: u32 = 2;
    pub(crate) const DEVICE_POINTER: u32 = 3;
    pub(crate) const SYNC_MEMOPS: u32 = 6;
    pub(crate) const BUFFER_ID: u32 = 7;
    pub(crate) const IS_MANAGED: u32 = 8;
    pub(crate) const DEVICE_ORDINAL: u32 = 9;
    pub(crate) const IPC_CAPABLE: u32 = 10;
    pub(crate) const RANGE_START: u32 = 11;
    pub(crate) const RANGE_SIZE: u32 = 12;
}

macro_rules! functions {
    ($($field:ident = $symbol:literal: fn($($argument:ty),*) $(, or $other:ident)?;)*) => {
        /// The functions of `libcuda`, or of something that stands in for it.
        #[cfg_attr(not(feature = "testing"), expect(dead_code, reason = "some serve tests"))]
        pub(crate) struct Api {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Api {
            fn bind(library: &Library) -> Result<Self, SetupError> {
                Ok(Self {$(
                    // SAFETY: a symbol's name fixes its signature; new ones get a new suffix.
                    $field: unsafe { function(library, $symbol) }$(.or(Ok::<_, SetupError>($other as _)))??,
                )*})
            }
        }
    };
}

functions! {
    init = c"cuInit": fn(u32);
    error_string = c"cuGetErrorString": fn(Status, *mut *const c_char);
    device_count = c"cuDeviceGetCount": fn(*mut i32);
    device_name = c"cuDeviceGetName": fn(*mut c_char, i32, i32);
    device_uuid = c"cuDeviceGetUuid_v2": fn(*mut [u64; 2], i32);
    retain_primary_context = c"cuDevicePrimaryCtxRetain": fn(*mut Handle, i32);
    reset_primary_context = c"cuDevicePrimaryCtxReset_v2": fn(i32);
    primary_state = c"cuDevicePrimaryCtxGetState": fn(i32, *mut u32, *mut i32);
    context_id = c"cuCtxGetId": fn(Handle, *mut u64), or no_context_id;
    push_context = c"cuCtxPushCurrent_v2": fn(Handle);
    pop_context = c"cuCtxPopCurrent_v2": fn(*mut Handle);
    current_device = c"cuCtxGetDevice": fn(*mut i32);
    swap_capture_mode = c"cuThreadExchangeStreamCaptureMode": fn(*mut u32);
    memory_info = c"cuMemGetInfo_v2": fn(*mut usize, *mut usize);
    allocate = c"cuMemAlloc_v2": fn(*mut u64, usize);
    allocate_managed = c"cuMemAllocManaged": fn(*mut u64, usize, u32);
    free = c"cuMemFree_v2": fn(u64);
    allocate_host = c"cuMemHostAlloc": fn(*mut u64, usize, u32);
    free_host = c"cuMemFreeHost": fn(u64);
    register_host = c"cuMemHostRegister_v2": fn(u64, usize, u32);
    unregister_host = c"cuMemHostUnregister": fn(u64);
    pointer_attributes = c"cuPointerGetAttributes": fn(u32, *const u32, *const *mut u64, u64);
    set_pointer_attribute = c"cuPointerSetAttribute": fn(*const u32, u32, u64);
    export = c"cuIpcGetMemHandle": fn(*mut IpcHandle, u64);
    import = c"cuIpcOpenMemHandle_v2": fn(*mut u64, IpcHandle, u32);
    close_import = c"cuIpcCloseMemHandle": fn(u64);
    export_range = c"cuMemGetHandleForAddressRange": fn(*mut i32, u64, usize, u32, u64), or no_dma_buf;
    create_stream = c"cuStreamCreate": fn(*mut Handle, u32);
    destroy_stream = c"cuStreamDestroy_v2": fn(Handle);
    wait_for_stream = c"cuStreamSynchronize": fn(Handle);
    follow_event = c"cuStreamWaitEvent": fn(Handle, Handle, u32);
    create_event = c"cuEventCreate": fn(*mut Handle, u32);
    destroy_event = c"cuEventDestroy_v2": fn(Handle);
    record_event = c"cuEventRecord": fn(Handle, Handle);
    query_event = c"cuEventQuery": fn(Handle);
    copy = c"cuMemcpyAsync": fn(u64, u64, usize, Handle);
    copy_between = c"cuMemcpyPeerAsync": fn(u64, Handle, u64, Handle, usize, Handle);
    fill = c"cuMemsetD8Async": fn(u64, u8, usize, Handle);
    fill_by_default = c"cuMemsetD8_v2": fn(u64, u8, usize);
    load_module = c"cuModuleLoadData": fn(*mut Handle, *const c_char);
    module_function = c"cuModuleGetFunction": fn(*mut Handle, Handle, *const c_char);
    launch = c"cuLaunchKernel":
        fn(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const u64, *const c_void);
}

/// Before CUDA 12 contexts have no ids, so a reset goes unnoticed.
extern "C" fn no_context_id(_: Handle, _: *mut u64) -> Status {
    Status::SUCCESS
}

/// Before CUDA 11.7 nothing is exported as a dma-buf.
extern "C" fn no_dma_buf(_: *mut i32, _: u64, _: usize, _: u32, _: u64) -> Status {
    Status::NOT_SUPPORTED
}

impl Api {
    /// Loads the driver's library, for the life of the process. That starts nothing.
    pub(crate) fn system() -> Result<&'static Self, SetupError> {
        static API: OnceLock<Result<Api, SetupError>> = OnceLock::new();
        let loaded = API.get_or_init(|| Self::load("libcuda.so.1"));
        loaded.as_ref().map_err(Clone::clone)
    }

    fn load(name: &str) -> Result<Self, SetupError> {
        // SAFETY: the driver's initializers ask nothing of the caller.
        let library = unsafe { Library::open(Some(name), RTLD_NOW) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            let message = format!(
                "the CUDA driver is missing ({cause}); install NVIDIA's driver, or give the \
                 container a GPU"
            );
            SetupError::new(Error::NoDevice, message)
        })?;
        // The table points into the library, so it is never closed.
        Self::bind(&ManuallyDrop::new(library))
    }

    /// An error that says what the driver said. `action` completes "cannot ...".
    pub(crate) fn error(&self, action: impl std::fmt::Display, status: Status) -> SetupError {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver stores a static C string.
        let cause = match unsafe { (self.error_string)(status, &raw mut text) } {
            // SAFETY: as above.
            Status::SUCCESS => unsafe { CStr::from_ptr(text) }.to_string_lossy(),
            _ => "unknown".into(),
        };
        let kind = match status {
            Status::OUT_OF_MEMORY => Error::OutOfMemory,
            _ => Error::Io,
        };
        let code = status.0;
        SetupError::new(
            kind,
            format_args!("cannot {action}: {cause} (CUDA error {code})"),
        )
    }
}

/// # Safety
///
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &Library, name: &CStr) -> Result<F, SetupError> {
    // SAFETY: the caller vouches for the type.
    let found = unsafe { library.get::<F>(name) };
    found.map(|symbol| *symbol).map_err(|_| {
        let message = format!("the CUDA driver lacks {name:?}; install one for CUDA 11.4 or later");
        SetupError::new(Error::NoDevice, message)
    })
}

/// The value that a driver function stores through its first argument.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    call(&raw mut value).ok().map(|()| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_old_driver_is_a_reason_with_a_fix() {
        let reason = |name| Api::load(name).err().unwrap();
        let missing = reason("libucrux-absent.so.1");
        assert_eq!(missing.kind(), Error::NoDevice);
        assert!(missing.to_string().contains("install NVIDIA's driver"));
        assert!(missing.to_string().contains("libucrux-absent.so.1"));
        #[cfg(target_env = "gnu")]
        assert!(reason("libc.so.6").to_string().contains("lacks \"cuInit\""));
    }
}
