//! libfabric's error numbers.

use std::collections::TryReserveError;

use ucrux::ucp::{Error, Rejected, SetupError};

use crate::abi::{FI_EOPBADSTATE, FI_EOTHER, FI_ETRUNC};

/// A positive error number: the system's, or one of libfabric's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) i32);

pub(crate) type Result<T = ()> = std::result::Result<T, Errno>;

pub(crate) const AGAIN: Errno = Errno(libc::EAGAIN);
pub(crate) const BUSY: Errno = Errno(libc::EBUSY);
pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const NO_MATCH: Errno = Errno(libc::ENODATA);
pub(crate) const NOT_OFFERED: Errno = Errno(libc::ENOSYS);

/// An error's place here, counted from one, is its `prov_errno`. So only append.
const NUMBERS: &[(Error, i32)] = &[
    (Error::NoResource, libc::EAGAIN),
    (Error::Busy, libc::EBUSY),
    (Error::InvalidArgument, libc::EINVAL),
    (Error::TooLong, libc::EMSGSIZE),
    (Error::Unsupported, libc::EOPNOTSUPP),
    (Error::OutOfMemory, libc::ENOMEM),
    (Error::LimitReached, libc::EMFILE),
    (Error::NoDevice, libc::ENODEV),
    (Error::InvalidAddress, libc::EADDRNOTAVAIL),
    (Error::VersionMismatch, libc::ECONNREFUSED),
    (Error::Unreachable, libc::EHOSTUNREACH),
    (Error::InvalidKey, libc::EKEYREJECTED),
    (Error::OutOfRange, libc::EACCES),
    (Error::Misaligned, libc::EINVAL),
    (Error::AccessDenied, libc::EACCES),
    (Error::Canceled, libc::ECANCELED),
    (Error::Closed, FI_EOPBADSTATE),
    (Error::PeerClosed, libc::ENOTCONN),
    (Error::ConnectionReset, libc::ECONNRESET),
    (Error::TimedOut, libc::ETIMEDOUT),
    (Error::Protocol, libc::ECONNABORTED),
    (Error::Truncated, FI_ETRUNC),
    (Error::Rejected, libc::ECONNREFUSED),
    (Error::Io, libc::EIO),
    (Error::OutcomeUnknown, libc::EIO),
];

/// The `prov_errno` that stands for `error`.
pub(crate) fn provider_number(error: Error) -> i32 {
    let place = NUMBERS.iter().position(|&(it, _)| it == error);
    place.map_or(0, |place| place as i32 + 1)
}

/// The message for a `prov_errno`.
pub(crate) fn describe(number: i32) -> String {
    let known = NUMBERS.get((number as usize).wrapping_sub(1));
    known.map_or_else(|| "no further detail".into(), |(it, _)| it.to_string())
}

/// `Ok` if `condition` holds.
#[inline]
pub(crate) fn ensure(condition: bool, otherwise: Errno) -> Result {
    condition.then_some(()).ok_or(otherwise)
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        let known = NUMBERS.iter().find(|&&(it, _)| it == error);
        Self(known.map_or(FI_EOTHER, |&(_, number)| number))
    }
}

impl From<TryReserveError> for Errno {
    fn from(_: TryReserveError) -> Self {
        Error::OutOfMemory.into()
    }
}

impl From<Rejected> for Errno {
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}

/// Logs the cause and the fix, for which a number has no room.
impl From<SetupError> for Errno {
    fn from(error: SetupError) -> Self {
        tracing::warn!("{error}");
        error.kind().into()
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        SetupError::os("set up a wait object", error).into()
    }
}
