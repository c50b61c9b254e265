//! Waiting, at a close or an exit, until the peers' kernels have what was written.
//!
//! Linux drops what a socket has yet to deliver if it is closed with unread input, or gets any
//! afterwards.
#![allow(unsafe_code)]

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use ucrux_config::Auto;
use ucrux_ucs::sys::Descriptor;

use super::{Health, Status};
use crate::settings::TcpSettings;

/// The longest that any interface of this process would wait, in milliseconds. A forked child could
/// inherit a lock held.
static FOR_ROOM_AT_EXIT: AtomicU64 = AtomicU64::new(0);
static FOR_NETWORK_AT_EXIT: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub(crate) struct Linger {
    /// For a peer that has no room. It covers the timer on which the kernel sends the part of a
    /// segment that fits in the window.
    for_room: Duration,
    /// For bytes that are on their way.
    for_network: Duration,
}

impl Linger {
    pub(crate) const PAUSE: Duration = Duration::from_micros(500);

    pub(crate) fn new(settings: &TcpSettings) -> Self {
        let (for_room, for_network) = match settings.linger {
            Auto::Value(stated) => (stated, stated),
            Auto::Auto => (Duration::from_secs(1), settings.peer_timeout),
        };
        Self {
            for_room,
            for_network,
        }
    }

    /// Whether to go on waiting for a socket after `elapsed`. Its last `farewell` bytes are worth
    /// only the short wait.
    pub(crate) fn waits(self, status: Status<'_>, farewell: usize, elapsed: Duration) -> bool {
        // Within one host nothing is lost on the way, and acknowledgements come late.
        let at_risk = match status.is_local() {
            true => status.unsent(),
            false => status.unacknowledged(),
        };
        if self.waits_for_room(elapsed) {
            return at_risk != Some(0);
        }
        elapsed < self.for_network
            && at_risk > Some(farewell)
            && status.lingers()
            && matches!(status.health(), Health::Awaited(it) if it < self.for_network)
    }

    pub(crate) fn waits_for_room(self, elapsed: Duration) -> bool {
        elapsed < self.for_room
    }

    /// Makes `exit` wait like this for the sockets that are open then.
    pub(crate) fn apply_at_exit(self) {
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        let millis = |wait: Duration| wait.as_millis().try_into().unwrap_or(u64::MAX);
        FOR_ROOM_AT_EXIT.fetch_max(millis(self.for_room), Relaxed);
        FOR_NETWORK_AT_EXIT.fetch_max(millis(self.for_network), Relaxed);
        if !IS_REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handler does not unwind. The C library runs it before unloading this one.
            unsafe { libc::atexit(wait_at_exit) };
        }
    }
}

/// Other threads and later handlers may still use the sockets, so it neither reads nor writes.
extern "C" fn wait_at_exit() {
    let linger = Linger {
        for_room: Duration::from_millis(FOR_ROOM_AT_EXIT.load(Relaxed)),
        for_network: Duration::from_millis(FOR_NETWORK_AT_EXIT.load(Relaxed)),
    };
    let start = Instant::now();
    Descriptor::for_each(|socket| {
        let status = Status(socket);
        let mut queued = status.unacknowledged();
        if queued > Some(0) {
            // This sends what Nagle's algorithm holds.
            let _ = sockopt::set_tcp_nodelay(socket, true);
        }
        while status.is_established() && linger.waits(status, 0, start.elapsed()) {
            thread::sleep(Linger::PAUSE);
            let before = std::mem::replace(&mut queued, status.unacknowledged());
            // Another thread may go on sending for ever.
            if queued > before {
                break;
            }
        }
    });
}
