//! The messages that were sent. No two for one worker have the same channel and length, so a receiver
//! can tell which it has, even from a probe or a truncated receive.

use std::ops::Range;

use ucrux_ucp::{Envelope, Error};

use super::{
    NodeId, Time,
    connections::{Connections, SideId},
};

pub(crate) type MessageId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Matched(Envelope),
    Active,
}

#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) side: SideId,
    pub(crate) to: NodeId,
    pub(crate) channel: Channel,
    pub(crate) payload: Range<usize>,
    /// An active message's header word and header bytes.
    pub(crate) header: (u64, Range<usize>),
    pub(crate) sent: Time,
    /// No message that is sent after this time may overtake it. A notice has none until a fence.
    pub(crate) ordered_from: Option<Time>,
    /// The writes of its side that must have taken effect when it arrives.
    pub(crate) writes: Vec<usize>,
    /// Whether its datatype fails.
    pub(crate) is_faulty: bool,
    /// When its send succeeded.
    pub(crate) completed: Option<Time>,
    /// Whether it must arrive whatever its sender does.
    pub(crate) is_transmitted: bool,
    /// Whether a receive, a claim or a handler has it.
    pub(crate) is_taken: bool,
}

#[derive(Default)]
pub(crate) struct Messages(pub(crate) Vec<Message>);

impl Message {
    /// Whether it must be matched or handled before `other`.
    pub(crate) fn precedes(&self, other: &Self) -> bool {
        self.side == other.side
            && !self.is_faulty
            && self.ordered_from.is_some_and(|it| it < other.sent)
    }

    fn may_be_lost(&self, connections: &Connections) -> bool {
        connections.is_given_up(self.side)
            || (connections.is_cut_off(self.side) && !self.is_transmitted)
    }

    /// Checks an error of the receive that has matched it.
    pub(crate) fn check_failure(&self, error: Error, connections: &Connections) {
        assert!(
            self.may_be_lost(connections) && error != Error::Protocol,
            "{error:?} for {self:?}"
        );
    }
}

impl Messages {
    pub(crate) fn find(&self, to: NodeId, channel: Channel, len: usize) -> Option<MessageId> {
        (self.0.iter())
            .position(|it| it.payload.len() == len && (it.to, it.channel) == (to, channel))
    }

    pub(crate) fn of(&mut self, side: SideId) -> impl Iterator<Item = &mut Message> {
        self.0.iter_mut().filter(move |it| it.side == side)
    }

    /// Checks that whatever had to arrive has.
    pub(crate) fn check_at_rest(&self, connections: &Connections) {
        for message in self.0.iter().filter(|it| !it.is_taken && !it.is_faulty) {
            assert!(message.may_be_lost(connections), "{message:?} is lost");
        }
    }
}
