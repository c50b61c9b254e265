//! Waiting, at a close or an exit, until the peers' kernels have what was written.
//!
//! Linux drops what a socket has yet to deliver if it is closed with unread input, or gets any
//! afterwards.
#![allow(unsafe_code)]

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use rustix::net::sockopt;
use ucrux_config::Auto;
use ucrux_ucs::sys::Descriptor;

use super::{Health, Status};
use crate::settings::TcpSettings;

/// The longest that any interface of this process would wait.
static AT_EXIT: Mutex<Option<Linger>> = Mutex::new(None);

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
            && matches!(status.health(), Health::Awaited(it) if it < self.for_network)
    }

    pub(crate) fn waits_for_room(self, elapsed: Duration) -> bool {
        elapsed < self.for_room
    }

    /// Makes `exit` wait like this for the sockets that are open then.
    pub(crate) fn apply_at_exit(self) {
        let mut at_exit = AT_EXIT.lock().unwrap_or_else(PoisonError::into_inner);
        let known = at_exit.unwrap_or_else(|| {
            // SAFETY: the handler does not unwind. The C library runs it before unloading this one.
            unsafe { libc::atexit(wait_at_exit) };
            self
        });
        *at_exit = Some(Self {
            for_room: known.for_room.max(self.for_room),
            for_network: known.for_network.max(self.for_network),
        });
    }
}

/// Other threads and later handlers may still use the sockets, so it neither reads nor writes.
extern "C" fn wait_at_exit() {
    // A forked child may have inherited the lock held.
    let Some(linger) = AT_EXIT.try_lock().ok().and_then(|it| *it) else {
        return;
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
