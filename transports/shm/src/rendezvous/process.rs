//! Watching the process behind a socket.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::Socket;

const SO_PEERPIDFD: libc::c_int = 77;

/// A descriptor that becomes readable when the listening process exits.
///
/// The socket alone would not tell, if that process has forked: the child keeps it open. There is
/// none for this process itself, or where the kernel cannot name the peer (before Linux 5.3, or 6.5
/// across process namespaces). `ESRCH` means that the peer is gone already.
pub(crate) fn watch_peer_process(socket: &Socket) -> io::Result<Option<OwnedFd>> {
    // SAFETY: this option's value is a `ucred`, which is plain integers.
    let credentials: libc::ucred = unsafe { socket_option(socket, libc::SO_PEERCRED) }?;
    let pid = Pid::from_raw(credentials.pid);
    if pid == Some(getpid()) {
        return Ok(None);
    }
    // SAFETY: this option's value is a new descriptor, which becomes ours.
    let watch = unsafe { socket_option(socket, SO_PEERPIDFD).map(|fd| OwnedFd::from_raw_fd(fd)) };
    let watch = watch.or_else(|error| match pid {
        Some(pid) => Ok(pidfd_open(pid, PidfdFlags::empty())?),
        None => Err(error),
    });
    match watch {
        Ok(watch) => Ok(Some(watch)),
        Err(error) => match error.raw_os_error() {
            Some(libc::ESRCH | libc::EMFILE | libc::ENFILE) => Err(error),
            _ => Ok(None),
        },
    }
}

/// # Safety
///
/// `T` must be the option's type, and valid when zeroed.
unsafe fn socket_option<T>(socket: &Socket, option: libc::c_int) -> io::Result<T> {
    let fd = socket.as_fd().as_raw_fd();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for the type.
    unsafe {
        let mut value: T = std::mem::zeroed();
        match libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            option,
            (&raw mut value).cast(),
            &mut len,
        ) {
            0 => Ok(value),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
