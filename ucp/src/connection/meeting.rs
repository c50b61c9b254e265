//! Whether a connection within a host has met its peer.
//!
//! When both sides connect at once, each takes the other's first `Hello` for its own connection's. If
//! one side has closed or aborted and connected again meanwhile, that may be the wrong connection.
//! The peer then refuses the answer, and the wire-up starts over under a new wire id. A connection that
//! has opened early cannot start over. So within a host, one that has greeted stays its worker's until it
//! is *met*, which is when the peer has answered with its wire id. That holds even if it has ended, and
//! the next connection to that peer waits for it.
//!
//! One that ends with nothing sent but its `Hello` is *withdrawn* instead. The peer may yet send on it
//! early, so the next connection of either side takes over its wire id and its `Hello`.

use ucrux_uct::SetupError;

use crate::wire::WireId;

/// How far the first `Hello` on a lane within the host has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Greeting {
    /// No such lane has been tried.
    #[default]
    None,
    /// It has found no room yet.
    Due,
    Sent,
    /// The connection is met, or has given that lane up.
    Over,
}

#[derive(Default)]
pub(super) struct Meeting {
    /// What early packets carry for the peer's wire id. It is set once a lane within the host is tried.
    pub(super) alias: Option<WireId>,
    greeting: Greeting,
    /// Whether anything with the peer's wire id has left.
    pub(super) has_answered: bool,
    /// Set from the end of a withdrawn connection until the next one takes it over.
    pub(super) is_withdrawn: bool,
}

impl Meeting {
    /// Notes that a lane within the host is tried. Only the first counts.
    pub(super) fn begin(&mut self) -> Result<(), SetupError> {
        if self.alias.is_none() {
            (self.alias, self.greeting) = (Some(WireId::random_alias()?), Greeting::Due);
        }
        Ok(())
    }

    /// Notes that a `Hello` has left, which `is_answer` if it has the peer's wire id.
    pub(super) fn note_hello(&mut self, is_answer: bool) {
        self.has_answered |= is_answer;
        if self.greeting == Greeting::Due {
            self.greeting = Greeting::Sent;
        }
    }

    /// Notes that the lane on trial has failed.
    pub(super) fn give_up(&mut self) {
        if self.alias.is_some() {
            self.greeting = Greeting::Over;
        }
    }

    /// Notes the peer's answer, and tells whether it was waited for.
    pub(super) fn meet(&mut self) -> bool {
        let was_awaited = self.awaits_answer();
        if was_awaited {
            self.greeting = Greeting::Over;
        }
        was_awaited
    }

    pub(super) fn owes_greeting(&self) -> bool {
        self.greeting == Greeting::Due
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.greeting == Greeting::Sent
    }
}
