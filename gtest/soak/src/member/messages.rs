//! The tagged and active messages to and from one peer. Each has a sequence number, from which
//! both ends work out its length and bytes.

use std::collections::BTreeMap;

use ucrux::ucp::{Buffer, Completion, Level, ReceiveId, Selector};

use super::{
    Shared,
    link::{Handler, Purpose, Wire},
};
use crate::{
    Outcome,
    data::{Random, verify},
    ensure,
};

/// A message's tag is its sequence number, which leaves this bit clear.
pub(super) const OTHER_TAGS: u64 = 1 << 63;
/// Sets active messages' contents apart from those of tagged ones.
const ACTIVE: u64 = 1 << 62;
const MOST_POSTED: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    tagged: u64,
    active: u64,
}

#[derive(Debug)]
pub(super) struct Messages {
    outgoing: Random,
    incoming: Random,
    sent: Counts,
    /// What was received. A tagged message counts as soon as a receive is posted for it.
    received: Counts,
    posted: BTreeMap<u64, ReceiveId>,
    /// How many tagged messages the peer had sent when it stopped for the checkpoint.
    mark: Option<u64>,
}

impl Messages {
    pub(super) fn new(outgoing: Random, incoming: Random) -> Self {
        Self {
            outgoing,
            incoming,
            sent: Counts::default(),
            received: Counts::default(),
            posted: BTreeMap::new(),
            mark: None,
        }
    }

    pub(super) fn send_tagged(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let number = self.sent.tagged;
        self.sent.tagged += 1;
        let bytes = self.outgoing.branch(number).payload();
        if shared.random.below(2) == 0 && wire.injected(wire.endpoint.inject(number, bytes))? {
            return Ok(());
        }
        let (buffer, level) = (split(bytes.to_vec(), shared), level(shared));
        if level == Level::Matched {
            shared.count("synchronous", 0);
        }
        wire.start(Purpose::Send, shared, |endpoint, notify| {
            endpoint.send(number, buffer, notify.at(level))
        })?;
        Ok(())
    }

    pub(super) fn send_active(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let (id, number) = (Handler::Data as u16, self.sent.active);
        self.sent.active += 1;
        let bytes = self.outgoing.branch(ACTIVE | number).payload();
        if shared.random.below(2) == 0
            && wire.injected(wire.endpoint.am_inject(id, number, bytes))?
        {
            return Ok(());
        }
        let (buffer, level) = (split(bytes.to_vec(), shared), level(shared));
        wire.start(Purpose::Send, shared, |endpoint, notify| {
            endpoint.am_send(id, number, buffer, notify.at(level))
        })?;
        Ok(())
    }

    /// Tells the peer how much to wait for.
    pub(super) fn mark(&self, wire: &mut Wire, shared: &Shared) -> Outcome {
        let counts = [self.sent.tagged, self.sent.active].map(u64::to_le_bytes);
        wire.notify_peer(Handler::Mark, counts.concat(), shared)
    }

    pub(super) fn on_mark(&mut self, bytes: &[u8]) -> Outcome {
        let (tagged, active) = bytes.split_at(8);
        let (sent, arrived) = (u64::from_le_bytes(active.try_into()?), self.received.active);
        ensure!(sent == arrived, "{arrived} of {sent} active messages came");
        self.mark = Some(u64::from_le_bytes(tagged.try_into()?));
        Ok(())
    }

    pub(super) fn forget_mark(&mut self) {
        self.mark = None;
    }

    pub(super) fn on_active(&mut self, number: u64, bytes: &[u8], shared: &mut Shared) -> Outcome {
        let due = self.received.active;
        ensure!(number == due, "active message {number} came for {due}");
        self.received.active += 1;
        shared.count("active", bytes.len());
        let sent = self.incoming.branch(ACTIVE | number).payload();
        verify("active message", number, bytes, sent)
    }

    /// Takes what has arrived, and posts a few receives ahead.
    pub(super) fn receive_some(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let ahead = shared.random.below(MOST_POSTED);
        while !wire.is_broken
            && (self.posted.len() < ahead || shared.worker.peek(selector(wire)).is_some())
        {
            self.receive_next(wire, shared)?;
        }
        Ok(())
    }

    /// Takes what has arrived, and says whether receives have taken all up to the peer's mark.
    pub(super) fn receive_rest(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome<bool> {
        while !wire.is_broken && shared.worker.peek(selector(wire)).is_some() {
            self.receive_next(wire, shared)?;
        }
        let Some(mark) = self.mark else {
            return Ok(false);
        };
        for (number, receive) in self.posted.split_off(&mark) {
            ensure!(shared.worker.cancel(receive), "message {number} is extra");
            self.received.tagged -= 1;
        }
        Ok(self.received.tagged == mark)
    }

    /// Takes the messages that had arrived whole when the peer ended.
    pub(super) fn receive_leftovers(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let anything = Selector::masked(0, 0).source(wire.endpoint.peer());
        while let Some(claim) = shared.worker.claim(anything) {
            let (tag, buffer) = (claim.message().envelope.tag(), vec![0; claim.message().len]);
            if tag & OTHER_TAGS == 0 {
                let purpose = Purpose::Receive(self.received.tagged);
                self.received.tagged += 1;
                wire.start(purpose, shared, |_, notify| claim.recv(buffer, notify))?;
            }
        }
        Ok(())
    }

    fn receive_next(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let (number, selector) = (self.received.tagged, selector(wire));
        self.received.tagged += 1;
        let mut buffer = vec![0; self.incoming.branch(number).payload().len()];
        if shared.random.below(2) == 0
            && let Some(message) = shared.worker.try_recv(selector, &mut buffer)
        {
            let tag = message.envelope.tag();
            return self.check(number, tag, &buffer[..message.len], wire, shared);
        }
        let buffer = split(buffer, shared);
        let posted = wire.start(Purpose::Receive(number), shared, |_, notify| {
            shared.worker.recv(selector, buffer, notify)
        })?;
        self.posted.extend(posted.map(|receive| (number, receive)));
        Ok(())
    }

    pub(super) fn on_tagged(
        &mut self,
        due: u64,
        done: Completion,
        wire: &Wire,
        shared: &mut Shared,
    ) -> Outcome {
        self.posted.remove(&due);
        let tag = done.message.ok_or("no envelope")?.envelope.tag();
        self.check(due, tag, &done.into_vec()?, wire, shared)
    }

    /// Receives are matched in the order of their posting, so each knows which message is `due`.
    fn check(&self, due: u64, tag: u64, bytes: &[u8], wire: &Wire, shared: &mut Shared) -> Outcome {
        ensure!(
            tag == due || wire.is_broken,
            "tagged message {tag} came for {due}"
        );
        shared.count("tagged", bytes.len());
        let sent = self.incoming.branch(tag).payload();
        verify("tagged message", tag, bytes, sent)
    }
}

/// The peer's next message, whatever its number.
fn selector(wire: &Wire) -> Selector {
    Selector::masked(0, OTHER_TAGS).source(wire.endpoint.peer())
}

fn level(shared: &mut Shared) -> Level {
    match shared.random.below(12) {
        0 => Level::Transmitted,
        1 => Level::Delivered,
        2 => Level::Matched,
        _ => Level::Local,
    }
}

/// `bytes`, now and then as a scatter list.
fn split(mut bytes: Vec<u8>, shared: &mut Shared) -> Buffer {
    if shared.random.below(8) > 0 {
        return bytes.into();
    }
    let tail = bytes.split_off(shared.random.below(bytes.len() + 1));
    Buffer::list([bytes.into(), tail.into()])
}
