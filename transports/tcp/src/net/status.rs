//! What the kernel knows of a connection.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{self, sockopt},
};
use zerocopy::{FromBytes, FromZeros};

const SIOCOUTQNSD: u32 = 0x894b;
const TCP_ESTABLISHED: u8 = 1;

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

/// Linux's `tcp_info`, as far as the field that 5.4 added. The C libraries' copies end earlier.
#[derive(FromBytes)]
#[repr(C)]
struct TcpInfo {
    state: u8,
    _ca_state_and_retransmits: [u8; 2],
    probes: u8,
    _backoff_to_rcv_mss: [u32; 5],
    unacked: u32,
    _sacked_to_last_ack_sent: [u32; 6],
    last_data_recv: u32,
    last_ack_recv: u32,
    _pmtu_to_rcv_ooopack: [u32; 42],
    snd_wnd: u32,
}

impl TcpInfo {
    fn awaits_answer(&self) -> bool {
        self.unacked > 0 || self.probes > 0
    }
}

/// An answer of `None` means that the kernel does not say.
#[derive(Clone, Copy)]
pub(crate) struct Status<'a>(pub(super) BorrowedFd<'a>);

impl Status<'_> {
    /// Whether the peer is on this host's own stack.
    pub(crate) fn is_local(self) -> bool {
        let ip = |address| SocketAddr::try_from(address).ok().map(|it| it.ip());
        let near = net::getsockname(self.0).ok().and_then(ip);
        let far = net::getpeername(self.0).ok().flatten().and_then(ip);
        near.is_some() && near == far
    }

    /// Whether neither side has closed or reset it.
    pub(super) fn is_established(self) -> bool {
        self.info().0.state == TCP_ESTABLISHED
    }

    /// What `Socket::set_lingering` last set. It is true at first.
    pub(super) fn lingers(self) -> bool {
        !matches!(
            sockopt::socket_timeout(self.0, sockopt::Timeout::Send),
            Ok(Some(_))
        )
    }

    /// How much of the send buffer is surely free. A socket polls as writable while a third is.
    pub(crate) fn free_buffer(self) -> usize {
        let (mut socket, now) = ([PollFd::new(&self.0, PollFlags::OUT)], Timespec::default());
        match poll(&mut socket, Some(&now)) {
            Ok(0) => 0,
            _ => sockopt::socket_send_buffer_size(self.0).unwrap_or(0) / 3,
        }
    }

    /// How many bytes the peer's kernel has offered to take beyond those that were written. It is
    /// negative if those exceed the offer.
    pub(crate) fn free_window(self) -> Option<i64> {
        // In this order, an acknowledgement between the two calls only makes the answer smaller.
        let queued = self.unacknowledged()?;
        let (info, len) = self.info();
        (len == size_of::<TcpInfo>()).then(|| i64::from(info.snd_wnd) - queued as i64)
    }

    /// How many written bytes the peer's kernel has not acknowledged.
    pub(crate) fn unacknowledged(self) -> Option<usize> {
        self.queue_len(libc::TIOCOUTQ as _)
    }

    /// How many written bytes have not left.
    pub(super) fn unsent(self) -> Option<usize> {
        self.queue_len(SIOCOUTQNSD)
    }

    fn queue_len(self, request: u32) -> Option<usize> {
        let mut len: c_int = 0;
        // SAFETY: both requests store one `int`.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, &raw mut len) };
        (status == 0).then_some(len as usize)
    }

    /// Whether a segment or a probe is unacknowledged.
    pub(crate) fn awaits_answer(self) -> bool {
        self.info().0.awaits_answer()
    }

    pub(crate) fn health(self) -> Health {
        if self.unacknowledged() == Some(0) {
            return Health::Settled;
        }
        let (info, _) = self.info();
        if !info.awaits_answer() {
            return Health::Full;
        }
        let silence = info.last_ack_recv.min(info.last_data_recv);
        Health::Awaited(Duration::from_millis(silence.into()))
    }

    /// With how many of its bytes the kernel filled in. The others are zero.
    fn info(self) -> (TcpInfo, usize) {
        let mut info = TcpInfo::new_zeroed();
        let (pointer, mut len) = ((&raw mut info).cast(), size_of::<TcpInfo>() as _);
        let (socket, level) = (self.0.as_raw_fd(), libc::IPPROTO_TCP);
        // SAFETY: any bytes make a `TcpInfo`, and the kernel writes no more than `len` of them.
        let status = unsafe { libc::getsockopt(socket, level, libc::TCP_INFO, pointer, &mut len) };
        (info, if status == 0 { len as usize } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::fd::AsFd};

    use super::*;

    #[test]
    fn a_kernel_that_does_not_say_has_not_acknowledged() {
        let mute = File::open("/dev/null").unwrap();
        let status = Status(mute.as_fd());
        assert_eq!((status.unacknowledged(), status.unsent()), (None, None));
        assert_ne!(status.health(), Health::Settled);
    }
}
