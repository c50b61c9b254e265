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
    io::{Errno, fcntl_dupfd_cloexec},
    net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt},
};
use smallvec::SmallVec;
use ucrux_ucs::sys::Descriptor;
use ucrux_uct::{Error, Result, Span};

use super::Status;
use crate::{session::Stream, settings::TcpSettings};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Caps the pauses between retransmissions and between window probes. Linux has it since 6.15.
const TCP_RTO_MAX_MS: c_int = 44;
const LONGEST_RTO: Duration = Duration::from_secs(120);
/// The largest value that an option takes.
const MAX_OPTION: usize = c_int::MAX as usize;

/// The kernel takes no more while this much waits for the peer's window. That leaves room in its
/// buffer for what is still queued here when the interface closes.
const UNSENT_LIMIT: usize = 128 << 10;

pub(crate) struct Socket(pub(super) Descriptor);

pub(super) fn family_of(address: SocketAddr) -> AddressFamily {
    match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    }
}

/// How long the kernel's keepalive waits in all, and before its first probe. It runs late.
fn keepalive_seconds(settings: &TcpSettings) -> (u64, u64) {
    let seconds = settings.peer_timeout.as_secs() * 7 / 8;
    (seconds, (seconds / 7).max(1))
}

impl Socket {
    /// With a `device`, it sends and receives only through that one.
    pub(super) fn new(
        address: SocketAddr,
        device: Option<&str>,
        settings: &TcpSettings,
    ) -> Result<Self, Errno> {
        let open = || net::socket_with(family_of(address), SocketType::STREAM, FLAGS, None);
        let socket = Self(Descriptor::open(open)?);
        if let Some(device) = device {
            // Before Linux 5.7 this takes privilege, and the routing table decides without it.
            socket.set_option(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, device.as_bytes());
        }
        socket.configure(settings)
    }

    /// A copy of a connected socket that does not block.
    pub(crate) fn adopt(socket: BorrowedFd<'_>, settings: &TcpSettings) -> Result<Self, Errno> {
        let socket = Self(Descriptor::open(|| fcntl_dupfd_cloexec(socket, 0))?);
        let socket = socket.configure(settings)?;
        socket.watch_handshake(settings.peer_timeout);
        Ok(socket)
    }

    fn configure(self, settings: &TcpSettings) -> Result<Self, Errno> {
        sockopt::set_tcp_nodelay(&self, settings.nodelay)?;
        self.limit_output(settings);
        if let Some(size) = settings.rcvbuf.value() {
            // The kernel caps the size, and the socket also works without it.
            let _ = sockopt::set_socket_recv_buffer_size(&self, size.0.min(MAX_OPTION));
        }
        self.set_longest_pause(settings.peer_timeout / 10);

        // The kernel watches an idle connection by itself.
        let (seconds, idle) = keepalive_seconds(settings);
        let interval = (seconds / 14).max(1);
        sockopt::set_socket_keepalive(&self, true)?;
        sockopt::set_tcp_keepidle(&self, Duration::from_secs(idle))?;
        sockopt::set_tcp_keepintvl(&self, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(&self, ((seconds - idle) / interval) as u32)?;
        Ok(self)
    }

    fn limit_output(&self, settings: &TcpSettings) {
        if let Some(size) = settings.sndbuf.value() {
            let _ = sockopt::set_socket_send_buffer_size(self, size.0.min(MAX_OPTION));
        }
        self.set_tcp_option(libc::TCP_NOTSENT_LOWAT, UNSENT_LIMIT);
    }

    /// Starts to connect.
    pub(crate) fn dial(
        to: SocketAddr,
        device: Option<&str>,
        settings: &TcpSettings,
    ) -> Result<Self, Errno> {
        let socket = Self::new(to, device, settings)?;
        socket.watch_handshake(settings.peer_timeout * 7 / 8);
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn status(&self) -> Status<'_> {
        Status(self.as_fd())
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    /// Has the kernel give up after `timeout`, which later it would apply to a paused peer too. It also
    /// probes every second, since nothing else shows that the link fails while the peer computes.
    pub(crate) fn watch_handshake(&self, timeout: Duration) {
        let _ = sockopt::set_tcp_user_timeout(self, timeout.as_millis() as u32);
        let _ = sockopt::set_tcp_keepidle(self, Duration::from_secs(1));
    }

    /// The wait at an exit has only the socket to look at, so this is kept as its send timeout, which
    /// means nothing else to a socket that never blocks.
    pub(crate) fn set_lingering(&self, lingers: bool) {
        let mark = (!lingers).then_some(Duration::from_secs(1));
        let _ = sockopt::set_socket_timeout(self, sockopt::Timeout::Send, mark);
    }

    /// Undoes [`watch_handshake`](Self::watch_handshake).
    pub(crate) fn prepare_for_traffic(&self, settings: &TcpSettings) {
        let _ = sockopt::set_tcp_user_timeout(self, 0);
        let _ = sockopt::set_tcp_keepidle(self, Duration::from_secs(keepalive_seconds(settings).1));
        if self.status().is_local() {
            // There is no network to congest, and the default algorithm may pace its sends.
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
    }

    /// Lifts the limits on the kernel's buffer for `write`, which tells whether it is satisfied.
    #[cold]
    pub(crate) fn overfill(
        &self,
        settings: &TcpSettings,
        mut write: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        self.set_tcp_option(libc::TCP_NOTSENT_LOWAT, MAX_OPTION);
        let mut written = write();
        if written == Ok(false) {
            // This comes second because the kernel stops tuning a size that was set.
            let _ = sockopt::set_socket_send_buffer_size(self, MAX_OPTION);
            written = write();
        }
        self.limit_output(settings);
        written.map(drop)
    }

    /// Turning it off sends what the algorithm holds.
    pub(crate) fn set_nagle(&self, is_on: bool) {
        let _ = sockopt::set_tcp_nodelay(self, !is_on);
    }

    /// Sends the acknowledgement that the kernel is delaying, if there is one.
    pub(crate) fn acknowledge(&self) {
        let _ = sockopt::set_tcp_quickack(self, true);
    }

    /// Lets the kernel take as much as it may, and hold none of it back.
    pub(crate) fn prepare_to_close(&self, has_more: bool) {
        self.set_nagle(false);
        if has_more {
            self.set_tcp_option(libc::TCP_NOTSENT_LOWAT, MAX_OPTION);
            let _ = sockopt::set_socket_send_buffer_size(self, MAX_OPTION);
        }
    }

    /// Lets the kernel go on delivering for long after the close.
    pub(crate) fn leave_to_kernel(&self) {
        self.set_longest_pause(LONGEST_RTO);
    }

    fn set_longest_pause(&self, pause: Duration) {
        let millis = pause.clamp(Duration::from_secs(1), LONGEST_RTO).as_millis();
        self.set_tcp_option(TCP_RTO_MAX_MS, millis as usize);
    }

    fn set_tcp_option(&self, option: c_int, value: usize) {
        let value = value.min(MAX_OPTION) as c_int;
        self.set_option(libc::IPPROTO_TCP, option, &value.to_ne_bytes());
    }

    /// Sets an option for which rustix has no function. The socket also works without it.
    fn set_option(&self, level: c_int, option: c_int, value: &[u8]) {
        let (socket, pointer) = (self.as_fd().as_raw_fd(), value.as_ptr().cast());
        // SAFETY: the pointer and the length are those of `value`.
        unsafe { libc::setsockopt(socket, level, option, pointer, value.len() as _) };
    }

    /// Ends both directions. What has arrived can still be read.
    pub(crate) fn shut_down(&self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }

    /// Makes the close drop what is unsent, so that none of it arrives after a reported failure.
    pub(crate) fn abort(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    /// Whether a byte waits to be read.
    pub(crate) fn has_input(&self) -> Result<bool> {
        let peeked = net::recv(self, &mut [0], RecvFlags::PEEK);
        Ok(received(peeked.map(|(len, _)| len))? > 0)
    }

    /// Drops a good deal of what has arrived.
    pub(crate) fn discard_input(&self) -> Result<()> {
        let room = &mut [0; 8 << 10];
        let mut reads = (0..512).map(|_| self.read(room));
        (reads.find(|it| !matches!(it, Ok(1..)))).map_or(Ok(()), |it| it.map(drop))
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
