//! One end of a connection's Unix socket. No call blocks or raises SIGPIPE.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::Once,
};

use rustix::{
    io::{self, Errno},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
    },
};
use ucrux_ucs::sys::Descriptor;
use ucrux_uct::{Error, SetupError};

use super::packets::Packet;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FILES: usize = 3;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

/// What a read found.
pub(crate) enum Incoming {
    Nothing,
    HungUp,
    Packet(Received),
}

pub(crate) struct Received {
    /// One byte longer than a packet, so that an overlong one shows.
    buffer: [u8; size_of::<Packet>() + 1],
    len: usize,
    files: [Option<OwnedFd>; MAX_FILES],
    files_dropped: bool,
}

impl Received {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// The next file that came with the packet.
    pub(crate) fn take_file(&mut self) -> Result<OwnedFd, SetupError> {
        match self.files.iter_mut().find_map(Option::take) {
            Some(file) => Ok(file),
            None if self.files_dropped => {
                Err(SetupError::os("receive a memory file", Errno::MFILE))
            }
            None => Err(SetupError::new(
                Error::Protocol,
                "the peer sent no memory file",
            )),
        }
    }
}

pub(crate) struct Socket(Descriptor);

impl Socket {
    pub(crate) fn new() -> Result<Self, SetupError> {
        Descriptor::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        })
        .map(Self)
        .map_err(|error| SetupError::os("create a Unix socket", error))
    }

    pub(super) fn accept(&self) -> io::Result<Self> {
        Descriptor::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    /// `ETOOMANYREFS` passes: it means that this user's processes together have more files in
    /// flight than the open-file limit of this one.
    pub(crate) fn send(&self, packet: &Packet, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            assert!(control.push(SendAncillaryMessage::ScmRights(files)));
        }
        net::sendmsg(
            self,
            &[IoSlice::new(packet)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .map(drop)
        .inspect_err(|&error| {
            static WARNING: Once = Once::new();
            if error == Errno::TOOMANYREFS {
                WARNING.call_once(|| {
                    tracing::warn!(
                        "shm connections wait until other processes of this user have taken the \
                         files sent to them; raise the open-file limit with `ulimit -n`"
                    );
                });
            }
        })
    }

    pub(crate) fn receive(&self) -> Incoming {
        let mut buffer = [0; _];
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut read = || {
            let into = &mut [IoSliceMut::new(&mut buffer)];
            net::recvmsg(self, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        };
        // A peer that closes with input unread causes one reset, ahead of what it had sent.
        let message = match read().or_else(|error| {
            if error == Errno::CONNRESET {
                read()
            } else {
                Err(error)
            }
        }) {
            Ok(message) if message.bytes > 0 => message,
            Err(Errno::AGAIN | Errno::INTR) => return Incoming::Nothing,
            _ => return Incoming::HungUp,
        };
        let mut files = control
            .drain()
            .flat_map(|message| match message {
                RecvAncillaryMessage::ScmRights(files) => Some(files),
                _ => None,
            })
            .flatten();
        Incoming::Packet(Received {
            buffer,
            len: message.bytes,
            files: std::array::from_fn(|_| files.next()),
            files_dropped: message.flags.contains(ReturnFlags::CTRUNC),
        })
    }

    /// The process that made the other end listen, which is zero if it is in another pid namespace,
    /// and its user.
    #[allow(unsafe_code)]
    pub(crate) fn listener(&self) -> std::io::Result<(u32, u32)> {
        let mut peer = libc::ucred {
            pid: 0,
            uid: 0,
            gid: 0,
        };
        let (fd, mut len) = (
            self.as_fd().as_raw_fd(),
            size_of_val(&peer) as libc::socklen_t,
        );
        let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        // SAFETY: this option's value is a `ucred`, and the kernel writes at most `len` bytes.
        match unsafe { libc::getsockopt(fd, level, option, (&raw mut peer).cast(), &mut len) } {
            0 => Ok((peer.pid as u32, peer.uid)),
            _ => Err(std::io::Error::last_os_error()),
        }
    }

    /// Closing alone would tell the peer nothing while a child that was made without `fork` holds a copy.
    pub(crate) fn hang_up(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// Whether the peer is still there. It has nothing more to say, so a packet counts as an end.
    pub(crate) fn is_open(&self) -> bool {
        matches!(
            net::recv(self, &mut [0], RecvFlags::empty()),
            Err(Errno::AGAIN | Errno::INTR)
        )
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.hang_up();
    }
}
