//! One interface: its port, its connections, and when each gets attention.
//!
//! The [`Driver`] has two halves. The `Connector` makes connections, and `Traffic`, which knows
//! nothing of it, moves their bytes.

mod acceptor;
mod ack_timer;
mod agenda;
mod close;
mod connection;
mod connector;
mod dial;
mod driver;
mod handshake;
mod lingering;
mod nagle;
mod poll_policy;
mod room;
mod traffic;

pub(crate) use driver::Driver;

/// What a descriptor in the poller belongs to.
#[derive(Clone, Copy)]
enum Token {
    Listener,
    Handshake(usize),
    Connection(usize),
}

impl Token {
    fn to_bits(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Handshake(key) => (key as u64) << 2 | 1,
            Self::Connection(key) => (key as u64) << 2 | 2,
        }
    }

    fn from_bits(bits: u64) -> Self {
        match (bits & 3, (bits >> 2) as usize) {
            (1, key) => Self::Handshake(key),
            (2, key) => Self::Connection(key),
            _ => Self::Listener,
        }
    }
}
