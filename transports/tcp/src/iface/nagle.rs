//! Letting the kernel gather a stream of operations that are each written at once.
//!
//! Transmitting costs several times as much as writing, so a connection turns Nagle's algorithm on
//! while a stream lasts. What the kernel then holds leaves with the peer's next acknowledgement,
//! even if this process makes no further call.

use crate::net::Socket;

/// A run of this many writes is a stream.
const STREAM: u32 = 16;

/// A run goes on while there are several writes between each poll and the next.
#[derive(Default)]
pub(super) struct Nagle {
    is_on: bool,
    run: u32,
    /// The last run was a stream, so the next probably is one too.
    follows_stream: bool,
    /// The number of the poll that the last write followed, and how many writes did.
    poll: u64,
    since_poll: u32,
}

impl Nagle {
    /// Counts a write after poll number `poll`, and tells whether that turned the algorithm on.
    #[inline]
    pub(super) fn note_write(&mut self, poll: u64, socket: &Socket) -> bool {
        if poll != self.poll {
            if !self.continues_after(poll - 1) {
                self.follows_stream = std::mem::take(&mut self.run) >= STREAM;
            }
            (self.poll, self.since_poll) = (poll, 0);
        }
        (self.run, self.since_poll) = (self.run.saturating_add(1), self.since_poll.min(2) + 1);
        let starts = !self.is_on && (self.run >= STREAM || self.follows_stream);
        if starts {
            self.is_on = true;
            socket.set_nagle(true);
        }
        starts
    }

    /// Whether the run outlasts the poll that follows number `poll`.
    #[inline]
    pub(super) fn continues_after(&self, poll: u64) -> bool {
        self.poll == poll && self.since_poll > 1
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    /// Sends what the kernel holds.
    #[inline]
    pub(super) fn turn_off(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.is_on) {
            socket.set_nagle(false);
        }
    }
}
