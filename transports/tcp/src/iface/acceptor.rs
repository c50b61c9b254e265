//! The listening port, which rests while the process has no descriptor for a caller.

use std::{io, time::Instant};

use rustix::io::Errno;
use ucrux_ucs::sys::{Interest, Poller, SpareDescriptor};
use ucrux_uct::SetupError;

use super::Token;
use crate::{
    net::{Listener, Socket},
    wire::greeting::Greeting,
};

pub(super) struct Acceptor {
    listener: Listener,
    /// False while the listener is out of the poller.
    is_accepting: bool,
    /// Since when callers have waited for a descriptor.
    exhausted_since: Option<Instant>,
    pub(super) failures: u64,
}

impl Acceptor {
    pub(super) fn new(listener: Listener, poller: &Poller) -> Result<Self, SetupError> {
        let acceptor = Self {
            listener,
            is_accepting: true,
            exhausted_since: None,
            failures: 0,
        };
        (acceptor.watch(poller))
            .map_err(|error| SetupError::os("watch the listening port", error))?;
        Ok(acceptor)
    }

    fn watch(&self, poller: &Poller) -> io::Result<()> {
        let token = Token::Listener.to_bits();
        (self.listener.sockets.iter())
            .try_for_each(|socket| poller.add(socket, token, Interest::Read))
    }

    fn unwatch(&self, poller: &Poller) {
        (self.listener.sockets.iter()).for_each(|socket| poller.remove(socket));
    }

    pub(super) fn accept(&mut self) -> Result<Socket, Errno> {
        (self.listener.accept()).inspect(|_| self.exhausted_since = None)
    }

    /// Stops accepting until [`resume`](Self::resume). Callers wait in the kernel's queue for a while.
    pub(super) fn rest(&mut self, error: Errno, poller: &Poller) {
        let since = *self.exhausted_since.get_or_insert_with(Instant::now);
        if since.elapsed() >= SpareDescriptor::PATIENCE {
            self.exhausted_since = None;
            self.listener.turn_away(&Greeting::Exhausted.encode());
        }
        self.unwatch(poller);
        self.is_accepting = false;
        self.failures += 1;
        if self.failures.is_power_of_two() {
            tracing::warn!("{}", SetupError::os("accept a tcp peer", error));
        }
    }

    /// Tells whether it accepts now.
    pub(super) fn resume(&mut self, poller: &Poller) -> bool {
        if !self.is_accepting {
            self.unwatch(poller);
            self.is_accepting = self.watch(poller).is_ok();
        }
        self.is_accepting
    }
}
