//! Accepting connections, with a bound on what unauthenticated clients can hold.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucrux_ucs::sys::SpareDescriptor;
use ucrux_uct::{Error, SetupError};

use super::{
    Driver,
    handshake::{Handshake, Stage},
    watch_listener,
};
use crate::wire::greeting::Greeting;

/// The most sockets that may be waiting to present the secret. A newer one displaces the oldest.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long a caller has to present it, unless `TCP_PEER_TIMEOUT` is shorter.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections to take in one poll.
const BATCH: usize = 64;

impl Driver {
    pub(super) fn accept(&mut self) -> usize {
        for accepted in 0..BATCH {
            let socket = match self.listener.accept() {
                Ok(socket) => socket,
                // The kernel reports the limit before it looks whether anybody is waiting.
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
                    if accepted == 0 =>
                {
                    self.make_room(error);
                    return 1;
                }
                Err(_) => return accepted,
            };
            self.exhausted_since = None;
            if let Ok(key) = self.add_handshake(Handshake::new(socket, Stage::Greeting)) {
                self.unauthenticated.push_back((key, Instant::now()));
                self.continue_handshake(key);
            }
            if self.unauthenticated.len() > MAX_UNAUTHENTICATED {
                self.drop_oldest_unauthenticated();
            }
        }
        BATCH
    }

    /// Frees a descriptor by dropping an unauthenticated client. If there is none, accepting stops
    /// until a later sweep, and clients wait in the kernel's queue for a while.
    #[cold]
    fn make_room(&mut self, error: Errno) {
        if !self.unauthenticated.is_empty() {
            return self.drop_oldest_unauthenticated();
        }
        let since = *self.exhausted_since.get_or_insert_with(Instant::now);
        if since.elapsed() >= SpareDescriptor::PATIENCE {
            self.exhausted_since = None;
            self.listener.turn_away(&Greeting::Exhausted.encode());
        }
        (self.listener.sockets.iter()).for_each(|socket| self.poller.remove(socket));
        (self.is_accepting, self.needs_sweep) = (false, true);
        self.counters.accept_failures += 1;
        if self.counters.accept_failures.is_power_of_two() {
            tracing::warn!("{}", SetupError::os("accept a tcp peer", error));
        }
    }

    fn drop_oldest_unauthenticated(&mut self) {
        if let Some(&(key, _)) = self.unauthenticated.front() {
            self.fail_handshake(key, Error::TimedOut);
        }
    }

    /// Drops the unauthenticated clients that have timed out, and tries to accept again. Returns
    /// whether a later sweep is needed.
    pub(super) fn sweep_listener(&mut self, now: Instant) -> bool {
        let timeout = self.domain.settings.peer_timeout.min(HELLO_TIMEOUT);
        while (self.unauthenticated.front()).is_some_and(|&(_, since)| now >= since + timeout) {
            self.drop_oldest_unauthenticated();
        }
        if !self.is_accepting {
            (self.listener.sockets.iter()).for_each(|socket| self.poller.remove(socket));
            self.is_accepting = watch_listener(&self.poller, &self.listener).is_ok();
        }
        !self.is_accepting || !self.unauthenticated.is_empty()
    }
}
