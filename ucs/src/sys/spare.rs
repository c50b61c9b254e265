//! Answering callers when the process has no descriptor left.

use std::{os::fd::AsFd, time::Duration};

use rustix::{
    event::{EventfdFlags, eventfd},
    io::Result,
    net::{self, SendFlags, SocketFlags},
};

use super::Descriptor;

/// The most callers to turn away in one call.
const BATCH: usize = 4096;

/// A descriptor that a listener keeps, so that it can always accept a caller to say no.
#[derive(Debug)]
pub struct SpareDescriptor(Option<Descriptor>);

impl SpareDescriptor {
    /// How long callers should be left waiting first, since the shortage may be brief.
    pub const PATIENCE: Duration = Duration::from_secs(2);

    /// Takes a descriptor.
    pub fn new() -> Result<Self> {
        Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC)).map(|it| Self(Some(it)))
    }

    /// Sends `refusal` to each caller that waits at `listener`, and hangs up.
    pub fn turn_away(&mut self, listener: impl AsFd, refusal: &[u8]) {
        self.0 = None;
        let accept = || net::accept_with(&listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        for caller in (0..BATCH).map_while(|_| Descriptor::open(accept).ok()) {
            let _ = net::send(&caller, refusal, SendFlags::NOSIGNAL);
        }
        self.0 = Self::new().ok().and_then(|spare| spare.0);
    }
}
