//! Naming and watching the process behind a socket.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    sync::Arc,
};

use rustix::process::{Pid, PidfdFlags, geteuid, getpid, pidfd_open};
use ucrux_uct::SetupError;

use super::Socket;
use crate::cma::{Process, refused};

const SO_PEERPIDFD: libc::c_int = 77;

/// A descriptor that becomes readable when the listening process exits.
///
/// The socket alone would not tell, while a child that ran no fork handlers keeps it open. There is
/// none for this process itself, or where the kernel cannot name the peer (before Linux 5.3, or 6.5
/// across process namespaces). `ESRCH` means that the peer is gone already.
pub(crate) fn watch_peer_process(socket: &Socket) -> io::Result<Option<OwnedFd>> {
    let pid = Pid::from_raw(credentials(socket)?.pid);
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

/// The listening process, for copies to and from it; `watch` is from [`watch_peer_process`].
///
/// It must be this user's. Otherwise a privileged process would copy on a lesser one's word.
pub(crate) fn peer_process(
    socket: &Socket,
    watch: Option<&Arc<OwnedFd>>,
) -> Result<Process, SetupError> {
    let peer = credentials(socket).map_err(|error| SetupError::os("identify a peer", error))?;
    let other = watch.and_then(|watch| Process::new(peer.pid as u32, Arc::clone(watch)));
    let why = match other {
        _ if peer.pid == getpid().as_raw_pid() => return Ok(Process::current()),
        _ if peer.uid != geteuid().as_raw() => "the peer belongs to another user",
        Some(process) => return Ok(process),
        None if peer.pid == 0 => "the peer is in another pid namespace",
        None => "this kernel cannot watch the peer (pidfd)",
    };
    Err(refused(why))
}

/// The user who made the peer's socket listen.
pub(crate) fn peer_user(socket: &Socket) -> io::Result<u32> {
    Ok(credentials(socket)?.uid)
}

fn credentials(socket: &Socket) -> io::Result<libc::ucred> {
    // SAFETY: this option's value is a `ucred`, which is plain integers.
    unsafe { socket_option(socket, libc::SO_PEERCRED) }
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
