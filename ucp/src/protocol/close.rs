//! The orderly end of a connection.
//!
//! Two workers that connect to each other share a connection, and each *holds* it while it has an
//! endpoint. The first to close only releases its hold, once its operations are over; the second
//! says goodbye. If two releases cross, both say goodbye.

use ucrux_uct::Error;

use super::{Step, Turn, flush::Confirmation};
use crate::{
    connection::{Connection, State, Stop},
    engine::Shared,
    wire,
};

#[derive(Default)]
pub(crate) struct Holds {
    /// How many [`Endpoint`](crate::Endpoint)s this side has on the connection.
    owners: usize,
    /// How often each side has taken or released its hold: odd while it has one. The counts only
    /// grow, so a late `Hello` cannot undo a release.
    ours: u32,
    theirs: u32,
    /// How often this side has made an endpoint or started a close. A close that is not the latest
    /// of those leaves the connection alone.
    changes: u32,
    has_said_goodbye: bool,
    /// Whether the peer's crossed this side's. It may then close its lanes before this side's has left.
    pub(crate) has_heard_goodbye: bool,
    /// The peer's count when it closed its endpoint with sends unmatched, which keep its hold.
    closed_at: Option<u32>,
}

impl Holds {
    pub(crate) fn is_owned(&self) -> bool {
        self.owners > 0
    }

    pub(crate) fn was_ever_owned(&self) -> bool {
        self.changes > 0
    }

    pub(crate) fn ours(&self) -> u32 {
        self.ours
    }

    pub(crate) fn by_us(&self) -> bool {
        self.ours % 2 == 1
    }

    pub(crate) fn by_peer(&self) -> bool {
        self.theirs % 2 == 1
    }

    /// Whether the peer has closed its endpoint, and made no other.
    pub(crate) fn was_released(&self) -> bool {
        self.theirs > 0 && !self.by_peer()
    }

    /// The same, even if its unmatched sends keep its hold.
    pub(crate) fn has_peer_closed(&self) -> bool {
        self.was_released() || self.closed_at == Some(self.theirs)
    }

    pub(crate) fn hear_of_close(&mut self) {
        self.closed_at = Some(self.theirs);
    }

    /// Whether both sides have released it, so that neither will say goodbye unless told to.
    pub(crate) fn are_both_released(&self) -> bool {
        self.was_released() && !self.by_us() && !self.is_owned()
    }

    /// Whether neither side has ever had an endpoint.
    pub(crate) fn were_never_taken(&self) -> bool {
        self.theirs == 0 && !self.was_ever_owned()
    }

    pub(crate) fn has_said_goodbye(&self) -> bool {
        self.has_said_goodbye
    }

    pub(crate) fn hear(&mut self, theirs: u32) {
        self.theirs = self.theirs.max(theirs);
    }

    pub(crate) fn forget_peer(&mut self) {
        self.theirs = 0;
    }

    /// Notes a new endpoint that does not keep the peer's close from ending the connection.
    pub(crate) fn own(&mut self) {
        (self.owners, self.changes) = (self.owners + 1, self.changes.wrapping_add(1));
    }

    /// Forgets one endpoint if this side has others, and returns whether it has.
    pub(crate) fn leave_to_others(&mut self) -> bool {
        let has_others = self.owners > 1;
        self.owners -= usize::from(has_others);
        has_others
    }

    /// Notes a new endpoint that keeps the connection open, and tells the peer.
    pub(crate) fn take(connection: &mut Connection, shared: &mut Shared) {
        let holds = &mut connection.holds;
        holds.own();
        if !holds.by_us() {
            holds.ours += 1;
            let count = holds.ours.into();
            // Otherwise every `Hello` is still to be sent, and will say it.
            if connection.link.state != State::Idle {
                connection.send_control(wire::Hold { count }, shared);
                connection.repeat_hello(shared);
            }
        }
    }
}

pub(crate) struct Close {
    /// What [`Holds::changes`] was when it started.
    change: u32,
    /// Whether the connection had ended by then, so that its end is no news.
    was_ended: bool,
    /// Once all that it must send is sent.
    flush: Option<Confirmation>,
    ends_connection: bool,
}

impl Close {
    pub(crate) fn new(connection: &mut Connection) -> Self {
        let holds = &mut connection.holds;
        (holds.owners, holds.changes) = (0, holds.changes.wrapping_add(1));
        let is_closing = !holds.by_peer() || connection.link.ensure_alive().is_err();
        connection.set_closing(is_closing);
        Self {
            change: connection.holds.changes,
            was_ended: matches!(connection.link.state, State::Ended(_)),
            flush: None,
            ends_connection: false,
        }
    }

    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        let step = self.take_step(turn)?;
        if let (Some(rails), Step::Done) = (&mut turn.connection.link.rails, step) {
            rails.report_lost_atomic(u64::MAX)?;
        }
        Ok(step)
    }

    fn take_step(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        match turn.connection.link.state {
            State::Open if turn.connection.may_close() => {}
            State::Ended(_) if turn.has_earlier || turn.has_others => return Ok(Step::Watch),
            State::Ended(Error::Closed | Error::PeerClosed) => return Ok(Step::Done),
            State::Ended(_) if self.was_ended => return Ok(Step::Done),
            State::Ended(cause) => return Err(cause.into()),
            _ => return Ok(Step::Watch),
        }
        if self.flush.is_none() && self.tell_peer(turn)? {
            self.flush = Some(Confirmation::new(None, true));
        }
        let Some(flush) = &mut self.flush else {
            return Ok(Step::Watch);
        };
        if flush.advance(turn)? != Step::Done {
            return Ok(Step::Watch);
        }
        if !self.ends_connection {
            return Ok(Step::Done);
        }
        if !turn.transfers.are_running() {
            turn.connection.drain(Error::Closed, turn.shared);
        }
        Ok(Step::Watch)
    }

    /// Releases the hold or says goodbye, as the case may be. Returns false if that must wait.
    fn tell_peer(&mut self, turn: &mut Turn<'_>) -> Result<bool, Stop> {
        let connection = &mut *turn.connection;
        let is_latest = connection.holds.changes == self.change;
        if is_latest {
            // The peer may have made or closed its endpoint since this close started.
            connection.set_closing(!connection.holds.by_peer());
        }
        let says_goodbye = is_latest && connection.is_closing();
        if turn.has_earlier || (says_goodbye && turn.has_others) {
            return Ok(false);
        }
        // A put that a rail loses is sent again as a packet, and none may follow a goodbye.
        if let Some(rails) = &mut connection.link.rails {
            rails.set.flush(turn.shared);
            if rails.has_unflushed_accesses() {
                return Ok(false);
            }
        }
        let Connection { holds, link, .. } = connection;
        if says_goodbye {
            link.send(wire::Goodbye {}, &[])?;
            (holds.has_said_goodbye, self.ends_connection) = (true, true);
        } else if is_latest && holds.by_us() {
            let count = (holds.ours + 1).into();
            link.send(wire::Hold { count }, &[])?;
            holds.ours += 1;
        }
        Ok(true)
    }
}
