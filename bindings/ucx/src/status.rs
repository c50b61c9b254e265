//! `ucs_status_t` and `ucs_status_ptr_t`.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    fmt::Display,
    ptr,
};

use ucrux::{
    config::ConfigError,
    ucp::{Error, Rejected, SetupError},
};
use ucrux_ucs::logging::warn_once;

use crate::{abi::*, request::Request};

pub(crate) type Result<T = ()> = std::result::Result<T, Status>;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub(crate) i8);

pub(crate) const OK: Status = Status(UCS_OK);
pub(crate) const IN_PROGRESS: Status = Status(UCS_INPROGRESS);

/// Logs what is wrong with a call, for which a status has no room.
#[cold]
pub(crate) fn invalid(problem: impl Display) -> Status {
    tracing::error!("{problem}");
    Status(UCS_ERR_INVALID_PARAM)
}

#[cold]
pub(crate) fn unsupported(what: impl Display) -> Status {
    warn_once(format_args!("ucrux does not support {what}"));
    Status(UCS_ERR_UNSUPPORTED)
}

/// The status of a call whose body may return early.
#[inline(always)]
pub(crate) fn status_of(body: impl FnOnce() -> Result) -> Status {
    body().err().unwrap_or(OK)
}

impl From<Error> for Status {
    #[inline(never)]
    fn from(error: Error) -> Self {
        Self(match error {
            Error::NoResource => UCS_ERR_NO_RESOURCE,
            Error::Busy => UCS_ERR_BUSY,
            Error::InvalidArgument | Error::InvalidKey | Error::Misaligned => UCS_ERR_INVALID_PARAM,
            Error::AccessDenied => UCS_ERR_INVALID_PARAM,
            Error::TooLong | Error::LimitReached => UCS_ERR_EXCEEDS_LIMIT,
            Error::Unsupported | Error::VersionMismatch => UCS_ERR_UNSUPPORTED,
            Error::OutOfMemory => UCS_ERR_NO_MEMORY,
            Error::NoDevice => UCS_ERR_NO_DEVICE,
            Error::InvalidAddress => UCS_ERR_INVALID_ADDR,
            Error::Unreachable => UCS_ERR_UNREACHABLE,
            Error::OutOfRange => UCS_ERR_OUT_OF_RANGE,
            Error::Canceled => UCS_ERR_CANCELED,
            Error::Closed => UCS_ERR_NOT_CONNECTED,
            Error::PeerClosed | Error::ConnectionReset => UCS_ERR_CONNECTION_RESET,
            Error::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
            Error::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
            Error::Rejected => UCS_ERR_REJECTED,
            _ => UCS_ERR_IO_ERROR,
        })
    }
}

impl From<ucrux::ucp::Result<()>> for Status {
    #[inline(always)]
    fn from(result: ucrux::ucp::Result<()>) -> Self {
        result.map_or_else(Self::from, |()| OK)
    }
}

impl From<Rejected> for Status {
    #[cold]
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}

impl From<SetupError> for Status {
    #[cold]
    fn from(error: SetupError) -> Self {
        tracing::error!("{error}");
        error.kind().into()
    }
}

impl From<ConfigError> for Status {
    fn from(error: ConfigError) -> Self {
        invalid(error)
    }
}

/// Null for an operation that is over, an error's number, or a pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct StatusPtr(*const u8);

impl StatusPtr {
    pub(crate) const DONE: Self = Self(ptr::null());

    pub(crate) fn to(data: *const u8) -> Self {
        Self(data)
    }

    /// The result of a call whose body may return early.
    #[inline(always)]
    pub(crate) fn of(body: impl FnOnce() -> Result<Self>) -> Self {
        body().unwrap_or_else(Self::from)
    }

    /// The request that an operation has returned, or else its status.
    #[inline(always)]
    pub(crate) fn request(self) -> std::result::Result<Request, Status> {
        match i8::try_from(self.0.addr() as isize) {
            Ok(status) => Err(Status(status)),
            // SAFETY: operations return no other pointers.
            Err(_) => Ok(unsafe { Request::from_raw(self.0.cast_mut()) }),
        }
    }
}

impl From<Status> for StatusPtr {
    #[inline(always)]
    fn from(status: Status) -> Self {
        Self(ptr::without_provenance(status.0 as usize))
    }
}

/// From `UCS_OK` downwards. Programs compare these with UCX's.
const NAMES: [&CStr; 26] = [
    c"Success",
    c"No pending message",
    c"No resources are available to initiate the operation",
    c"Input/output error",
    c"Out of memory",
    c"Invalid parameter",
    c"Destination is unreachable",
    c"Address not valid",
    c"Function not implemented",
    c"Message truncated",
    c"No progress",
    c"Provided buffer is too small",
    c"No such element",
    c"Failed to connect some of the requested endpoints",
    c"No such device",
    c"Device is busy",
    c"Request canceled",
    c"Shared memory error",
    c"Element already exists",
    c"Index out of range",
    c"Operation timed out",
    c"User-defined limit was reached",
    c"Unsupported operation",
    c"Operation rejected by remote peer",
    c"Endpoint is not connected",
    c"Connection reset by remote peer",
];

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: Status) -> *const c_char {
    let name = match status.0 {
        UCS_INPROGRESS => Some(c"Operation in progress"),
        UCS_ERR_ENDPOINT_TIMEOUT => Some(c"Endpoint timeout"),
        error @ ..=UCS_OK => NAMES.get(usize::from(error.unsigned_abs())).copied(),
        _ => None,
    };
    name.unwrap_or(c"Unknown error").as_ptr()
}
