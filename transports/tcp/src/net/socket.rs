//! A TCP socket that never blocks and never raises SIGPIPE.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    io, mem,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt},
};
use smallvec::SmallVec;
use ucrux_uct::{Error, Result, Span};

use super::descriptor::Descriptor;
use crate::{session::Stream, settings::TcpSettings};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Caps the pauses between retransmissions and between window probes. Linux has it since 6.15.
const TCP_RTO_MAX_MS: c_int = 44;
const LONGEST_RTO: Duration = Duration::from_secs(120);
/// The largest value that an option takes.
const MAX_OPTION: usize = c_int::MAX as usize;
const SIOCOUTQNSD: u32 = 0x894b;

/// The kernel takes no more while this much waits for the peer's window. That leaves room in its
/// buffer for what is still queued here when the interface closes.
const UNSENT_LIMIT: usize = 128 << 10;

/// What the kernel knows of the peer's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    /// It has acknowledged all that was written.
    Settled,
    /// It has no room for more, and answered the last probe.
    Full,
    /// It owes an answer, and was last heard this long ago.
    Awaited(Duration),
}

pub(crate) struct Socket(pub(super) Descriptor);

pub(super) fn family_of(address: SocketAddr) -> AddressFamily {
    match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    }
}

impl Socket {
    pub(super) fn new(address: SocketAddr, settings: &TcpSettings) -> Result<Self, Errno> {
        let open = || net::socket_with(family_of(address), SocketType::STREAM, FLAGS, None);
        let socket = Self(Descriptor::open(open)?);
        sockopt::set_tcp_nodelay(&socket, settings.nodelay)?;
        // The kernel caps both sizes, and the socket also works without them.
        if let Some(size) = settings.sndbuf.value() {
            let _ = sockopt::set_socket_send_buffer_size(&socket, size.0.min(MAX_OPTION));
        }
        if let Some(size) = settings.rcvbuf.value() {
            let _ = sockopt::set_socket_recv_buffer_size(&socket, size.0.min(MAX_OPTION));
        }
        socket.set_tcp_option(libc::TCP_NOTSENT_LOWAT, UNSENT_LIMIT);

        // The kernel watches an idle connection by itself. It counts in seconds, and runs late.
        let seconds = settings.peer_timeout.as_secs() * 7 / 8;
        let idle = seconds / 2;
        let interval = (idle / 4).max(1);
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, Duration::from_secs(idle))?;
        sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(&socket, ((seconds - idle) / interval) as u32)?;
        Ok(socket)
    }

    /// Starts to connect. The socket fails if the peer's kernel is silent for `timeout`.
    pub(crate) fn dial(
        to: SocketAddr,
        timeout: Duration,
        settings: &TcpSettings,
    ) -> Result<Self, Errno> {
        let socket = Self::new(to, settings)?;
        socket.set_user_timeout(timeout);
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    /// This suits only a handshake: later the kernel would apply it to a paused peer too.
    pub(crate) fn set_user_timeout(&self, timeout: Duration) {
        let _ = sockopt::set_tcp_user_timeout(self, timeout.as_millis() as u32);
    }

    /// Prepares for traffic, and tells whether the peer is on this host's own stack.
    pub(crate) fn configure_established(&self, settings: &TcpSettings) -> bool {
        self.set_user_timeout(Duration::ZERO);
        self.set_longest_pause(settings.peer_timeout / 5);
        let ip = |address| SocketAddr::try_from(address).ok().map(|it| it.ip());
        let near = net::getsockname(self).ok().and_then(ip);
        let far = net::getpeername(self).ok().flatten().and_then(ip);
        let is_local = near.is_some() && near == far;
        if is_local {
            // There is no network to congest, and the default algorithm may pace its sends.
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
        is_local
    }

    /// Lets the kernel take as much as it may, and go on delivering it for long after the close.
    pub(crate) fn prepare_to_close(&self, has_more: bool) {
        self.set_longest_pause(LONGEST_RTO);
        if has_more {
            self.set_tcp_option(libc::TCP_NOTSENT_LOWAT, MAX_OPTION);
            let _ = sockopt::set_socket_send_buffer_size(self, MAX_OPTION);
        }
    }

    fn set_longest_pause(&self, pause: Duration) {
        let millis = pause.clamp(Duration::from_secs(1), LONGEST_RTO).as_millis();
        self.set_tcp_option(TCP_RTO_MAX_MS, millis as usize);
    }

    /// Sets an option for which rustix has no function. The socket also works without it.
    fn set_tcp_option(&self, option: c_int, value: usize) {
        let value = value.min(MAX_OPTION) as c_int;
        let (socket, level) = (self.as_fd().as_raw_fd(), libc::IPPROTO_TCP);
        let (pointer, len) = ((&raw const value).cast(), size_of::<c_int>() as _);
        // SAFETY: the pointer and the length are those of `value`.
        unsafe { libc::setsockopt(socket, level, option, pointer, len) };
    }

    /// Ends both directions. What has arrived can still be read.
    pub(crate) fn shut_down(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// Makes the close drop what is unsent, so that none of it arrives after a reported failure.
    pub(crate) fn abort(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    /// Whether a good part of its buffer is free, or a write would fail at once.
    pub(crate) fn is_writable(&self) -> bool {
        let (mut socket, now) = ([PollFd::new(self, PollFlags::OUT)], Timespec::default());
        poll(&mut socket, Some(&now)) == Ok(1)
    }

    /// Whether a byte waits to be read.
    pub(crate) fn has_input(&self) -> Result<bool> {
        let peeked = net::recv(self, &mut [0], RecvFlags::PEEK);
        Ok(received(peeked.map(|(len, _)| len))? > 0)
    }

    /// How many written bytes the peer's kernel has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        self.queue_len(libc::TIOCOUTQ as _)
    }

    /// How many written bytes have not left.
    pub(crate) fn unsent(&self) -> usize {
        self.queue_len(SIOCOUTQNSD)
    }

    fn queue_len(&self, request: u32) -> usize {
        let mut len: c_int = 0;
        // SAFETY: both requests store one `int`.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), request as _, &raw mut len) };
        len as usize
    }

    pub(crate) fn health(&self) -> Health {
        if self.unacknowledged() == 0 {
            return Health::Settled;
        }
        // SAFETY: the struct is all integers, and the kernel writes no more than `len` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let (pointer, mut len) = ((&raw mut info).cast(), size_of_val(&info) as _);
            let socket = self.as_fd().as_raw_fd();
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, pointer, &mut len);
            info
        };
        if info.tcpi_unacked == 0 && info.tcpi_probes == 0 {
            return Health::Full;
        }
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        Health::Awaited(Duration::from_millis(silence.into()))
    }

    /// Gives `call` a message of `spans`. They cannot be slices, since others may touch them.
    fn vectored(
        &self,
        spans: &[Span<'_>],
        call: impl FnOnce(c_int, *mut libc::msghdr) -> isize,
    ) -> Result<usize, Errno> {
        let to_iovec = |span: &Span<'_>| libc::iovec {
            iov_base: span.as_ptr().cast(),
            iov_len: span.len(),
        };
        let mut iovecs: SmallVec<[_; 64]> = spans.iter().map(to_iovec).collect();
        // SAFETY: all zeros is an empty message.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (iovecs.as_mut_ptr(), iovecs.len() as _);
        usize::try_from(call(self.as_fd().as_raw_fd(), &raw mut message))
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    }
}

#[inline]
fn sent(outcome: Result<usize, Errno>) -> Result<usize> {
    outcome.or_else(|error| match error {
        Errno::AGAIN | Errno::INTR => Ok(0),
        Errno::CONNRESET | Errno::CONNABORTED | Errno::PIPE => Err(Error::ConnectionReset),
        Errno::CONNREFUSED => Err(Error::Unreachable),
        // The kernel gives up with the last complaint that it heard from the network, if any.
        Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN => {
            Err(Error::TimedOut)
        }
        Errno::NOMEM | Errno::NOBUFS => Err(Error::OutOfMemory),
        _ => Err(Error::Io),
    })
}

#[inline]
fn received(outcome: Result<usize, Errno>) -> Result<usize> {
    match outcome {
        Ok(0) => Err(Error::ConnectionReset),
        _ => sent(outcome),
    }
}

impl Stream for Socket {
    #[inline]
    fn read(&self, into: &mut [u8]) -> Result<usize> {
        received(net::recv(self, into, RecvFlags::empty()).map(|(len, _)| len))
    }

    fn read_spans(&self, into: &[Span<'_>]) -> Result<usize> {
        // SAFETY: the message describes spans, which are writable.
        received(self.vectored(into, |socket, message| unsafe {
            libc::recvmsg(socket, message, 0)
        }))
    }

    #[inline]
    fn write(&self, bytes: &[u8]) -> Result<usize> {
        sent(net::send(self, bytes, SendFlags::NOSIGNAL))
    }

    fn write_spans(&self, parts: &[Span<'_>]) -> Result<usize> {
        // SAFETY: the message describes spans, which are readable.
        sent(self.vectored(parts, |socket, message| unsafe {
            libc::sendmsg(socket, message, libc::MSG_NOSIGNAL)
        }))
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
