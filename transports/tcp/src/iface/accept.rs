//! Taking connections from the listening port, at a bounded cost for strangers.

use std::time::Instant;

use rustix::io::Errno;
use ucrux_ucs::sys::Interest;
use ucrux_uct::{Error, SetupError};

use super::{
    Driver, Token,
    handshake::{Handshake, Stage},
};

/// The most sockets that may be waiting to present the secret. A newer one displaces the oldest.
const MAX_STRANGERS: usize = 128;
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
            if let Ok(key) = self.add_handshake(Handshake::new(socket, Stage::Greeting)) {
                self.strangers.push_back((key, Instant::now()));
                self.continue_handshake(key);
            }
            if self.strangers.len() > MAX_STRANGERS {
                self.drop_oldest_stranger();
            }
        }
        BATCH
    }

    /// Without a stranger to drop, callers wait in the kernel's queue until a later sweep.
    #[cold]
    fn make_room(&mut self, error: Errno) {
        if !self.strangers.is_empty() {
            return self.drop_oldest_stranger();
        }
        self.poller.remove(&self.listener);
        (self.is_accepting, self.needs_sweep) = (false, true);
        self.tallies.accept_failures += 1;
        if self.tallies.accept_failures.is_power_of_two() {
            tracing::warn!("{}", SetupError::os("accept a tcp peer", error));
        }
    }

    fn drop_oldest_stranger(&mut self) {
        if let Some(&(key, _)) = self.strangers.front() {
            self.fail_handshake(key, Error::TimedOut);
        }
    }

    /// Drops the strangers whose time is up, and tries to accept again. Tells whether a later
    /// sweep is needed.
    pub(super) fn sweep_listener(&mut self, now: Instant) -> bool {
        let timeout = self.domain.settings.peer_timeout;
        while (self.strangers.front()).is_some_and(|&(_, since)| now >= since + timeout) {
            self.drop_oldest_stranger();
        }
        if !self.is_accepting {
            let token = Token::Listener.to_bits();
            self.is_accepting = (self.poller.add(&self.listener, token, Interest::Read)).is_ok();
        }
        !self.is_accepting || !self.strangers.is_empty()
    }
}
