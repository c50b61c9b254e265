//! The receives that were posted, and the order in which they must match.

use ucrux_ucp::{Envelope, PeerId, ReceiveId, Selector};

use super::{
    NodeId, Time,
    messages::{Channel, Message, MessageId, Messages},
};

/// A [`Selector`] whose parts can be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    /// A tag and a mask; `None` for untagged messages.
    pub(crate) tag: Option<(u64, u64)>,
    pub(crate) source: Option<PeerId>,
}

impl Filter {
    pub(crate) fn selector(self) -> Selector {
        let masked = |(tag, mask)| Selector::masked(tag, mask);
        self.tag
            .map_or(Selector::untagged(), masked)
            .source(self.source)
    }

    fn takes_envelope(self, envelope: Envelope) -> bool {
        self.tag.is_some() == envelope.is_tagged()
            && self
                .tag
                .is_none_or(|(tag, mask)| (envelope.tag() ^ tag) & mask == 0)
    }

    /// Whether it takes `message`, from whichever source.
    fn may_take(self, message: &Message) -> bool {
        matches!(message.channel, Channel::Matched(envelope) if self.takes_envelope(envelope))
    }

    fn takes(self, message: &Message, source: PeerId) -> bool {
        self.may_take(message) && self.source.is_none_or(|it| it == source)
    }
}

/// A receive of any kind, or a claim.
#[derive(Debug)]
pub(crate) struct Receive {
    pub(crate) node: NodeId,
    pub(crate) filter: Filter,
    pub(crate) room: usize,
    /// For one that is posted and not over: its id, and the context of its completions.
    pub(crate) posted: Option<(ReceiveId, u64)>,
    pub(crate) is_multi: bool,
    pub(crate) is_canceled: bool,
    /// Until when it is known to have waited for a message.
    pub(crate) waited_until: Time,
    /// If it was abandoned or put back, how many receives had been made by then.
    pub(crate) returned_before: Option<usize>,
}

#[derive(Debug)]
struct Match {
    /// Which receive, and the offset in its buffer.
    place: (usize, usize),
    message: MessageId,
    source: PeerId,
    seen: Time,
}

#[derive(Default)]
pub(crate) struct Matching {
    /// In the order of their calls.
    pub(crate) receives: Vec<Receive>,
    matches: Vec<Match>,
    /// The synchronous sends that have succeeded, and how many receives had been made by then.
    synchronous: Vec<(MessageId, usize)>,
}

impl Matching {
    pub(crate) fn add(&mut self, node: NodeId, filter: Filter, room: usize) -> usize {
        self.receives.push(Receive {
            node,
            filter,
            room,
            posted: None,
            is_multi: false,
            is_canceled: false,
            waited_until: 0,
            returned_before: None,
        });
        self.receives.len() - 1
    }

    pub(crate) fn on_match(
        &mut self,
        place: (usize, usize),
        (id, message): (MessageId, &Message),
        source: PeerId,
        seen: Time,
    ) {
        let receive = &mut self.receives[place.0];
        assert!(
            receive.filter.takes(message, source),
            "{receive:?} has {message:?}"
        );
        receive.waited_until = receive.waited_until.max(message.sent);
        self.matches.push(Match {
            place,
            message: id,
            source,
            seen,
        });
    }

    /// Notes that a receive gives back the message that it has, if it has one.
    pub(crate) fn on_return(&mut self, index: usize) {
        self.receives[index].returned_before = Some(self.receives.len());
    }

    pub(crate) fn on_synchronous(&mut self, message: MessageId) {
        self.synchronous.push((message, self.receives.len()));
    }

    /// Checks that no synchronous send has succeeded before its receive was made.
    pub(crate) fn check_synchronous(&self, Messages(messages): &Messages) {
        for &(id, count) in &self.synchronous {
            let is_matched = (self.matches.iter()).any(|it| it.message == id && it.place.0 < count)
                || self
                    .candidates(&messages[id])
                    .any(|it| it.returned_before.is_some());
            assert!(is_matched, "{:?} was not matched yet", messages[id]);
        }
    }

    /// The receives that could have had `message`.
    pub(crate) fn candidates(&self, message: &Message) -> impl Iterator<Item = &Receive> {
        (self.receives.iter()).filter(|it| it.node == message.to && it.filter.may_take(message))
    }

    /// Checks MPI's two rules: a receive takes the oldest message of a connection that it can, and a
    /// message goes to the oldest receive that can take it.
    pub(crate) fn check_order(&self, Messages(messages): &Messages) {
        let mut places = vec![None; messages.len()];
        (self.matches.iter()).for_each(|it| places[it.message] = Some(it.place));
        for found in &self.matches {
            let (index, message) = (found.place.0, &messages[found.message]);
            let receive = &self.receives[index];
            for (earlier, place) in messages.iter().zip(&places) {
                let was_away = |it: &Receive| it.returned_before.is_some_and(|it| index < it);
                let is_overtaken = earlier.precedes(message)
                    && receive.filter.may_take(earlier)
                    && place.is_none_or(|place| place > found.place)
                    && !self.candidates(earlier).any(was_away);
                assert!(!is_overtaken, "{message:?} has overtaken {earlier:?}");
            }
            for older in &self.receives[..index] {
                let is_passed_over = older.node == receive.node
                    && older.waited_until > found.seen
                    && older.filter.takes(message, found.source);
                assert!(!is_passed_over, "{message:?} has passed over {older:?}");
            }
        }
    }
}
