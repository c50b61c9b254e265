//! Status codes and their messages, and the guard round every call.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    sync::LazyLock,
    task::Poll,
};

use ucrux::uct::{Error, SetupError};
use ucrux_ucs::ffi::guard;

/// The outcome of a call: negative for a failure.
pub type ucrux_status = i32;

/// Done.
pub const UCRUX_OK: ucrux_status = 0;
/// Started. It finishes in a later progress call.
pub const UCRUX_IN_PROGRESS: ucrux_status = 1;
/// A bug in ucrux. The objects involved should be destroyed.
pub const UCRUX_ERR_INTERNAL: ucrux_status = -1;
/// Nothing was sent. Progress and retry, or queue a pending request.
pub const UCRUX_ERR_NO_RESOURCE: ucrux_status = -2;
/// There is work to do now, so there is nothing to wait for.
pub const UCRUX_ERR_BUSY: ucrux_status = -3;
/// An argument is not valid for this call.
pub const UCRUX_ERR_INVALID_ARGUMENT: ucrux_status = -4;
/// A length or an iov count is above the interface's limit.
pub const UCRUX_ERR_TOO_LONG: ucrux_status = -5;
/// The transport lacks this operation, or lacks it on this memory.
pub const UCRUX_ERR_UNSUPPORTED: ucrux_status = -6;
/// Memory, or a pool's share of it, ran out.
pub const UCRUX_ERR_OUT_OF_MEMORY: ucrux_status = -7;
/// A limit of the system, such as open files or locked memory, was reached.
pub const UCRUX_ERR_LIMIT_REACHED: ucrux_status = -8;
/// No such transport or device is available.
pub const UCRUX_ERR_NO_DEVICE: ucrux_status = -9;
/// The address is malformed, or of another transport.
pub const UCRUX_ERR_INVALID_ADDRESS: ucrux_status = -10;
/// The peer, address or key uses a format version that this release cannot read.
pub const UCRUX_ERR_VERSION_MISMATCH: ucrux_status = -11;
/// Nothing answers at the address.
pub const UCRUX_ERR_UNREACHABLE: ucrux_status = -12;
/// The remote key is malformed, unknown to the target, or revoked.
pub const UCRUX_ERR_INVALID_KEY: ucrux_status = -13;
/// The access lies outside the region.
pub const UCRUX_ERR_OUT_OF_RANGE: ucrux_status = -14;
/// An atomic's target is not aligned to its width.
pub const UCRUX_ERR_MISALIGNED: ucrux_status = -15;
/// The region was not registered for this kind of access.
pub const UCRUX_ERR_ACCESS_DENIED: ucrux_status = -16;
/// The operation, or its endpoint, was cancelled on this side.
pub const UCRUX_ERR_CANCELED: ucrux_status = -17;
/// The object, or its parent, was closed on this side.
pub const UCRUX_ERR_CLOSED: ucrux_status = -18;
/// The peer closed in good order.
pub const UCRUX_ERR_PEER_CLOSED: ucrux_status = -19;
/// The peer died or broke the connection.
pub const UCRUX_ERR_CONNECTION_RESET: ucrux_status = -20;
/// The peer did not answer within the deadline.
pub const UCRUX_ERR_TIMED_OUT: ucrux_status = -21;
/// The peer sent something that the protocol forbids.
pub const UCRUX_ERR_PROTOCOL: ucrux_status = -22;
/// A message was longer than the buffer that received it.
pub const UCRUX_ERR_TRUNCATED: ucrux_status = -23;
/// A listener turned the connection down.
pub const UCRUX_ERR_REJECTED: ucrux_status = -24;
/// The system or the device failed in some other way.
pub const UCRUX_ERR_IO: ucrux_status = -25;
/// A link failed under an atomic, and its card cannot tell whether the atomic took effect.
pub const UCRUX_ERR_OUTCOME_UNKNOWN: ucrux_status = -26;

const ERRORS: &[(ucrux_status, Error)] = &[
    (UCRUX_ERR_NO_RESOURCE, Error::NoResource),
    (UCRUX_ERR_BUSY, Error::Busy),
    (UCRUX_ERR_INVALID_ARGUMENT, Error::InvalidArgument),
    (UCRUX_ERR_TOO_LONG, Error::TooLong),
    (UCRUX_ERR_UNSUPPORTED, Error::Unsupported),
    (UCRUX_ERR_OUT_OF_MEMORY, Error::OutOfMemory),
    (UCRUX_ERR_LIMIT_REACHED, Error::LimitReached),
    (UCRUX_ERR_NO_DEVICE, Error::NoDevice),
    (UCRUX_ERR_INVALID_ADDRESS, Error::InvalidAddress),
    (UCRUX_ERR_VERSION_MISMATCH, Error::VersionMismatch),
    (UCRUX_ERR_UNREACHABLE, Error::Unreachable),
    (UCRUX_ERR_INVALID_KEY, Error::InvalidKey),
    (UCRUX_ERR_OUT_OF_RANGE, Error::OutOfRange),
    (UCRUX_ERR_MISALIGNED, Error::Misaligned),
    (UCRUX_ERR_ACCESS_DENIED, Error::AccessDenied),
    (UCRUX_ERR_CANCELED, Error::Canceled),
    (UCRUX_ERR_CLOSED, Error::Closed),
    (UCRUX_ERR_PEER_CLOSED, Error::PeerClosed),
    (UCRUX_ERR_CONNECTION_RESET, Error::ConnectionReset),
    (UCRUX_ERR_TIMED_OUT, Error::TimedOut),
    (UCRUX_ERR_PROTOCOL, Error::Protocol),
    (UCRUX_ERR_TRUNCATED, Error::Truncated),
    (UCRUX_ERR_REJECTED, Error::Rejected),
    (UCRUX_ERR_IO, Error::Io),
    (UCRUX_ERR_OUTCOME_UNKNOWN, Error::OutcomeUnknown),
];

/// Why a call failed. A plain one allocates nothing, so `NO_RESOURCE` stays cheap.
pub(crate) enum Failure {
    Plain(Error),
    /// Boxed, so that a call's result fits in registers.
    Explained(Box<(ucrux_status, CString)>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Plain(error)
    }
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        Self::Explained(Box::new((code(error.kind()), c_string(&error))))
    }
}

impl From<ucrux::ucp::Rejected> for Failure {
    fn from(rejected: ucrux::ucp::Rejected) -> Self {
        Self::Plain(rejected.error)
    }
}

thread_local! {
    static LAST_FAILURE: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

pub(crate) fn c_string(text: &impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).expect("the nulls were escaped")
}

#[cold]
pub(crate) fn code(error: Error) -> ucrux_status {
    let found = ERRORS.iter().find(|(_, known)| *known == error);
    found.map_or(UCRUX_ERR_INTERNAL, |(code, _)| *code)
}

/// The error that a callback of C's has returned.
pub(crate) fn error_of(status: ucrux_status) -> Error {
    let found = ERRORS.iter().find(|(known, _)| *known == status);
    found.map_or(Error::Io, |(_, error)| *error)
}

/// What a call can end in when it does not fail.
pub(crate) trait Success {
    fn status(self) -> ucrux_status;
}

impl Success for () {
    fn status(self) -> ucrux_status {
        UCRUX_OK
    }
}

impl Success for Poll<()> {
    fn status(self) -> ucrux_status {
        if self.is_ready() {
            UCRUX_OK
        } else {
            UCRUX_IN_PROGRESS
        }
    }
}

impl Success for ucrux_status {
    fn status(self) -> ucrux_status {
        self
    }
}

impl Success for Result<(), Error> {
    #[inline(always)]
    fn status(self) -> ucrux_status {
        self.map_or_else(code, Success::status)
    }
}

/// Runs the body of an entry point, so that neither a failure nor a panic gets past it.
#[inline(always)]
pub(crate) fn call<T: Success>(body: impl FnOnce() -> Result<T, Failure>) -> ucrux_status {
    guard(
        #[inline(always)]
        || match body() {
            Ok(success) => success.status(),
            Err(failure) => record(failure),
        },
        record_panic,
    )
}

#[cold]
fn record_panic() -> ucrux_status {
    let message = c"ucrux panicked, which is a bug; standard error has the details";
    record(Failure::Explained(Box::new((
        UCRUX_ERR_INTERNAL,
        message.into(),
    ))))
}

/// Drops an object that C has given back.
pub(crate) fn destroy<T>(object: Option<Box<T>>) {
    call(|| {
        drop(object);
        Ok(())
    });
}

#[cold]
fn record(failure: Failure) -> ucrux_status {
    let status = match &failure {
        Failure::Plain(error) => code(*error),
        Failure::Explained(explained) => explained.0,
    };
    // While the thread exits there is nowhere to keep the message.
    let _ = LAST_FAILURE.try_with(|last| last.replace(Some(failure)));
    status
}

/// What a status means. The string is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_status_message(status: ucrux_status) -> *const c_char {
    static MESSAGES: LazyLock<Vec<CString>> =
        LazyLock::new(|| ERRORS.iter().map(|(_, error)| c_string(error)).collect());
    match (status, ERRORS.iter().position(|(code, _)| *code == status)) {
        (_, Some(index)) => MESSAGES[index].as_ptr(),
        (UCRUX_OK, _) => c"success".as_ptr(),
        (UCRUX_IN_PROGRESS, _) => c"in progress".as_ptr(),
        (UCRUX_ERR_INTERNAL, _) => c"internal error".as_ptr(),
        _ => c"unknown status".as_ptr(),
    }
}

/// The cause of this thread's latest failed call, and its fix. It is valid until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_last_error() -> *const c_char {
    let message = LAST_FAILURE.try_with(|last| match &*last.borrow() {
        Some(Failure::Plain(error)) => ucrux_status_message(code(*error)),
        Some(Failure::Explained(explained)) => explained.1.as_ptr(),
        None => c"".as_ptr(),
    });
    message.unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_a_message() {
        assert_eq!(call::<()>(|| panic!("on purpose")), UCRUX_ERR_INTERNAL);
        // SAFETY: the message is terminated, and lasts until the next failure.
        let message = unsafe { CStr::from_ptr(ucrux_last_error()) };
        assert!(message.to_str().unwrap().contains("panicked"));
    }
}
