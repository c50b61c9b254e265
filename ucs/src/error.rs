//! The two error types: a register-sized one for the data path, a rich one for set-up.

use std::{fmt, io};

/// The outcome of a data-path operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing was sent. Progress and retry, or queue a pending request.
    #[error("no send resources; call progress and retry, or queue a pending request")]
    NoResource,
    /// There is work to do now, so there is nothing to wait for.
    #[error("there is work to do now; do it instead of waiting")]
    Busy,
    /// An argument is not valid for this call.
    #[error("invalid argument")]
    InvalidArgument,
    /// A length or an iov count is above the interface's limit.
    #[error("the length or iov count is above the limit in the interface's attributes; split it")]
    TooLong,
    /// The transport lacks this operation, or lacks it on this memory.
    #[error("the transport lacks this operation on this memory; see the interface's attributes")]
    Unsupported,
    /// Memory, or a pool's share of it, ran out.
    #[error("out of memory")]
    OutOfMemory,
    /// A limit of the system, such as open files or locked memory, was reached.
    #[error("a system limit was reached; check `ulimit -n` and `ulimit -l`")]
    LimitReached,
    /// No such transport or device is available.
    #[error("no such transport or device; `ucrux info` lists them")]
    NoDevice,
    /// The address is malformed, or of another transport.
    #[error("the address is malformed or belongs to another transport")]
    InvalidAddress,
    /// The peer, address or key uses a format version that this release cannot read.
    #[error("the peer uses another format version; run the same release on both sides")]
    VersionMismatch,
    /// Nothing answers at the address.
    #[error(
        "the peer cannot be reached; the log tells which paths were tried, and why each failed"
    )]
    Unreachable,
    /// The remote key is malformed, unknown to the target, or revoked.
    #[error("the remote key is wrong or revoked; get a current one from the target")]
    InvalidKey,
    /// The access lies outside the region.
    #[error("the access lies outside the region")]
    OutOfRange,
    /// An atomic's target is not aligned to its width.
    #[error("an atomic's target must be aligned to its width")]
    Misaligned,
    /// The region was not registered for this kind of access.
    #[error("the region was not registered for this kind of access")]
    AccessDenied,
    /// The operation, or its endpoint, was cancelled on this side.
    #[error("cancelled")]
    Canceled,
    /// The object, or its parent, was closed on this side.
    #[error("the endpoint, interface or worker is closed")]
    Closed,
    /// The peer closed in good order.
    #[error("the peer closed the connection")]
    PeerClosed,
    /// The peer died or broke the connection.
    #[error("the peer died or broke the connection")]
    ConnectionReset,
    /// The peer did not answer within the deadline.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// The peer sent something that the protocol forbids.
    #[error("the peer broke the protocol")]
    Protocol,
    /// A message was longer than the buffer that received it.
    #[error("the message is longer than the receive buffer, and its end was dropped")]
    Truncated,
    /// A listener turned the connection down.
    #[error("the listener rejected the connection; check the token")]
    Rejected,
    /// A link failed under an atomic, and its card cannot tell whether the atomic took effect.
    #[error("a link failed under an atomic, which may or may not have taken effect; read the word")]
    OutcomeUnknown,
    /// The system or the device failed in some other way.
    #[error("system or device error")]
    Io,
}

/// A failure while opening, connecting or registering: its kind, and its cause and fix in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SetupError {
    kind: Error,
    message: String,
}

impl SetupError {
    /// An error whose `message` names the cause and the fix.
    pub fn new(kind: Error, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// A failed system call. `action` completes "cannot ..."; a limit that was hit is named.
    pub fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let (kind, fix) = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => (
                Error::LimitReached,
                "; the open-file limit (RLIMIT_NOFILE) is reached, raise it with `ulimit -n`",
            ),
            Some(libc::ENFILE) => (
                Error::LimitReached,
                "; the system's open-file limit is reached, raise the sysctl fs.file-max",
            ),
            Some(libc::ENOMEM) => (
                Error::OutOfMemory,
                "; ask for less, or check `ulimit -v` and the sysctl vm.max_map_count",
            ),
            Some(libc::EADDRINUSE) => (Error::Busy, "; stop its user, or choose another"),
            _ => (Error::Io, ""),
        };
        Self::new(kind, format_args!("cannot {action}: {error}{fix}"))
    }

    /// The kind of failure, for programs to match on.
    pub fn kind(&self) -> Error {
        self.kind
    }
}

impl From<Error> for SetupError {
    fn from(kind: Error) -> Self {
        Self::new(kind, kind)
    }
}

impl From<ucrux_config::ConfigError> for SetupError {
    fn from(error: ucrux_config::ConfigError) -> Self {
        Self::new(Error::InvalidArgument, error)
    }
}

impl From<Error> for io::ErrorKind {
    fn from(error: Error) -> Self {
        match error {
            Error::NoResource | Error::Busy => Self::ResourceBusy,
            Error::InvalidArgument
            | Error::TooLong
            | Error::InvalidAddress
            | Error::InvalidKey
            | Error::OutOfRange
            | Error::Misaligned => Self::InvalidInput,
            Error::Unsupported => Self::Unsupported,
            Error::OutOfMemory => Self::OutOfMemory,
            Error::LimitReached => Self::QuotaExceeded,
            Error::NoDevice => Self::NotFound,
            Error::VersionMismatch | Error::Protocol | Error::Truncated => Self::InvalidData,
            Error::Unreachable | Error::Rejected => Self::ConnectionRefused,
            Error::AccessDenied => Self::PermissionDenied,
            Error::Canceled => Self::ConnectionAborted,
            Error::Closed => Self::NotConnected,
            Error::PeerClosed => Self::BrokenPipe,
            Error::ConnectionReset => Self::ConnectionReset,
            Error::TimedOut => Self::TimedOut,
            Error::OutcomeUnknown | Error::Io => Self::Other,
        }
    }
}

/// `downcast` gives the original back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.into(), error)
    }
}

/// `downcast` gives the original back.
impl From<SetupError> for io::Error {
    fn from(error: SetupError) -> Self {
        Self::new(error.kind.into(), error)
    }
}
