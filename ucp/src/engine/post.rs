//! Posting, probing and withdrawing receives.

use std::mem::ManuallyDrop;

use ucrux_uct::{Error, Result};

use super::{Arrival, Engine, Phase, Receive};
use crate::{
    Buffer, MessageInfo, Notify, PeerId, Selector,
    matching::{Label, Posted},
};

impl Engine {
    /// Posts a receive, and returns its serial number. One that is refused is given back.
    ///
    /// It goes straight into the queue, and is taken back if it needs more than that. Passing it to
    /// a call, even one that is rarely made, would have every receive built on the stack first.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        selector: Selector,
        receive: ManuallyDrop<Receive>,
    ) -> Result<u64, (Error, Receive)> {
        let (space, serial) = (usize::from(selector.tagged), self.receive_serial + 1);
        let only_waits = self.receives.used < self.receives.limit
            && receive.buffer.is_plain()
            && receive.notify.ensure_room().is_ok()
            && selector.source.is_none_or(|source| self.is_open(source))
            && self.unexpected[space].is_empty();
        self.receive_serial = serial;
        self.posted[space].push(Posted {
            selector,
            serial,
            receive: ManuallyDrop::into_inner(receive),
        });
        match only_waits {
            true => self.receives.used += 1,
            false => self.review_newest(space)?,
        }
        Ok(serial)
    }

    #[inline(always)]
    fn is_open(&self, peer: PeerId) -> bool {
        (self.peers.find(peer)).is_ok_and(|index| self.peers[index].phase == Phase::Open)
    }

    /// Refuses the receive that was just queued, gives it the messages that wait, or leaves it.
    #[inline(never)]
    fn review_newest(&mut self, space: usize) -> Result<(), (Error, Receive)> {
        let mut posted = self.posted[space].take_back();
        let (selector, receive) = (&posted.selector, &posted.receive);
        if let Err(error) = self.admit_receive(selector, &receive.buffer, &receive.notify) {
            return Err((error, posted.receive));
        }
        self.receives.used += 1;
        while let Some(place) = self.unexpected[space].find(&posted.selector) {
            let (message, arrival) = self.unexpected[space].take(place);
            match posted.receive.carve(message.len) {
                Some(part) => self.accept_part(part, message, arrival),
                None => {
                    self.accept_arrival(posted.receive, message, arrival);
                    return Ok(());
                }
            }
        }
        // A multi-receive may have been admitted for the last messages of a peer that has ended.
        if posted.receive.multi.is_some()
            && let Err(cause) = self.ensure_source(&posted.selector)
        {
            self.complete_receive(posted.receive, None, Err(cause));
            return Ok(());
        }
        self.posted[space].push(posted);
        Ok(())
    }

    /// Checks that a receive can be accepted.
    #[inline]
    fn admit_receive(
        &mut self,
        selector: &Selector,
        buffer: &Buffer,
        notify: &Notify,
    ) -> Result<()> {
        if self.receives.used >= self.receives.limit {
            return Err(if self.closed {
                Error::Closed
            } else {
                Error::NoResource
            });
        }
        self.check_memory(buffer)?;
        notify.ensure_room()?;
        self.ensure_source(selector).or_else(|cause| {
            let left = self.unexpected[usize::from(selector.tagged)].find(selector);
            left.map(drop).ok_or(cause)
        })
    }

    /// Fails if `selector` names a peer from which nothing more will come.
    #[inline]
    fn ensure_source(&mut self, selector: &Selector) -> Result<()> {
        let Some(source) = selector.source else {
            return Ok(());
        };
        match self.peers[self.peers.find(source)?].phase {
            Phase::Open | Phase::Draining(_) => Ok(()),
            _ => self.watch_source(source),
        }
    }

    pub(crate) fn admit_claimed(&self, buffer: &Buffer) -> Result<()> {
        match self.closed {
            true => Err(Error::Closed),
            false => self.check_memory(buffer),
        }
    }

    /// Connects to a peer that a receive names, since only then is its death noticed.
    #[cold]
    fn watch_source(&mut self, source: PeerId) -> Result<()> {
        self.usable(source).map(drop)
    }

    #[inline(never)]
    fn accept_part(&mut self, part: Receive, message: MessageInfo, arrival: Arrival) {
        self.accept_arrival(part, message, arrival);
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<MessageInfo> {
        let unexpected = &mut self.unexpected[usize::from(selector.tagged)];
        let place = unexpected.find(selector)?;
        Some(unexpected.get(place).0)
    }

    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<(MessageInfo, Arrival)> {
        let unexpected = &mut self.unexpected[usize::from(selector.tagged)];
        let place = unexpected.find(selector)?;
        Some(unexpected.take(place))
    }

    pub(crate) fn receive_claimed(
        &mut self,
        receive: Receive,
        message: MessageInfo,
        arrival: Arrival,
    ) {
        self.receives.used += 1;
        self.accept_part(receive, message, arrival);
    }

    /// Fails one posted receive that has `label`, and returns whether there was one.
    pub(crate) fn withdraw(&mut self, label: Label, cause: Error) -> bool {
        let found = self.posted.iter_mut().find_map(|it| it.remove(label));
        (found.map(|receive| self.complete_receive(receive, None, Err(cause)))).is_some()
    }

    pub(super) fn withdraw_all(&mut self) {
        for queue in std::mem::take(&mut self.posted) {
            for receive in queue.into_receives() {
                self.complete_receive(receive, None, Err(Error::Canceled));
            }
        }
    }
}
