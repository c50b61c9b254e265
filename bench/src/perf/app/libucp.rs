//! The part of UCX's C interface that sends tagged messages, loaded at run time.
//!
//! UCX reads only those fields of a structure that its mask names, so each ends at the last one used.
#![allow(unsafe_code)]

use std::{
    error::Error,
    ffi::{c_char, c_uint, c_void},
    mem,
    path::Path,
    ptr,
};

use libloading::Library;

use crate::{Failure, Result};

/// A context, worker, address, endpoint or request.
pub(super) type Handle = *mut c_void;
/// `ucs_status_t`.
pub(super) type Status = i8;

pub(super) const OK: Status = 0;
/// `UCS_ERR_LAST`.
const LAST_ERROR: isize = -100;
/// The first release with all of these calls.
pub(super) const API_VERSION: [c_uint; 2] = [1, 10];

/// The error that a call returned in place of a request, or else `OK`.
#[inline(always)]
pub(super) fn status_of(request: Handle) -> Status {
    match request as isize {
        error @ LAST_ERROR..0 => error as Status,
        _ => OK,
    }
}

/// `ucp_params_t`.
#[repr(C)]
pub(super) struct ContextParams {
    field_mask: u64,
    features: u64,
}

/// `UCP_PARAM_FIELD_FEATURES`, with `UCP_FEATURE_TAG`.
pub(super) const TAGGED_MESSAGES: ContextParams = ContextParams {
    field_mask: 1 << 0,
    features: 1 << 0,
};

/// `ucp_worker_params_t`.
#[repr(C)]
pub(super) struct WorkerParams {
    field_mask: u64,
}

pub(super) const DEFAULT_WORKER: WorkerParams = WorkerParams { field_mask: 0 };

/// `ucp_ep_params_t`.
#[repr(C)]
pub(super) struct EpParams {
    field_mask: u64,
    address: *const u8,
}

impl EpParams {
    pub(super) fn new(address: &[u8]) -> Self {
        const REMOTE_ADDRESS: u64 = 1 << 0;
        Self {
            field_mask: REMOTE_ADDRESS,
            address: address.as_ptr(),
        }
    }
}

/// `ucp_request_param_t`.
#[repr(C)]
pub(super) struct RequestParam {
    op_attr_mask: u32,
    flags: u32,
    request: Handle,
    callback: *const c_void,
    datatype: u64,
    user_data: *const c_void,
}

impl RequestParam {
    #[inline(always)]
    pub(super) fn new(callback: *const c_void, user_data: *const c_void) -> Self {
        const CALLBACK: u32 = 1 << 1;
        const USER_DATA: u32 = 1 << 2;
        Self {
            op_attr_mask: CALLBACK | USER_DATA,
            flags: 0,
            request: ptr::null_mut(),
            callback,
            datatype: 0,
            user_data,
        }
    }
}

pub(super) struct Libucp {
    pub(super) init:
        unsafe extern "C" fn(c_uint, c_uint, &ContextParams, *const c_void, &mut Handle) -> Status,
    pub(super) worker_create: unsafe extern "C" fn(Handle, &WorkerParams, &mut Handle) -> Status,
    pub(super) worker_get_address: unsafe extern "C" fn(Handle, &mut Handle, &mut usize) -> Status,
    pub(super) worker_progress: unsafe extern "C" fn(Handle) -> c_uint,
    pub(super) ep_create: unsafe extern "C" fn(Handle, &EpParams, &mut Handle) -> Status,
    pub(super) tag_send: unsafe extern "C" fn(Handle, *mut u8, usize, u64, &RequestParam) -> Handle,
    pub(super) tag_recv:
        unsafe extern "C" fn(Handle, *mut u8, usize, u64, u64, &RequestParam) -> Handle,
    pub(super) request_free: unsafe extern "C" fn(Handle),
    pub(super) status_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Libucp {
    /// Loads the library at `path`, for the rest of the process's life.
    pub(super) fn load(path: &Path) -> Result<Self> {
        // SAFETY: the user has named it as UCX, whose headers give the functions these types.
        let load = || unsafe {
            let library = mem::ManuallyDrop::new(Library::new(path)?);
            Ok(Self {
                init: *library.get("ucp_init_version")?,
                worker_create: *library.get("ucp_worker_create")?,
                worker_get_address: *library.get("ucp_worker_get_address")?,
                worker_progress: *library.get("ucp_worker_progress")?,
                ep_create: *library.get("ucp_ep_create")?,
                tag_send: *library.get("ucp_tag_send_nbx")?,
                tag_recv: *library.get("ucp_tag_recv_nbx")?,
                request_free: *library.get("ucp_request_free")?,
                status_string: *library.get("ucs_status_string")?,
            })
        };
        load().map_err(|error: libloading::Error| {
            let (path, cause) = (path.display(), error.source().unwrap_or(&error));
            Failure::new(format_args!("cannot load UCX from {path}: {cause}"))
        })
    }
}
