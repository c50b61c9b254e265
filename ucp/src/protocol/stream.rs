//! A connection's byte stream at its receiver. Each send is a message; here their bounds vanish.

use std::{collections::VecDeque, num::NonZeroUsize};

use ucrux_uct::{Error, Result};

use super::rendezvous::{Fetch, Rts};
use crate::{
    Page,
    buffer::copy_start,
    connection::{Connection, State},
    credit::Charge,
    engine::Shared,
    request::Slot,
    wire,
};

/// Short messages that queue up behind another share a segment of this size.
const SHARED_SEGMENT: usize = 2048;

/// A receive that is not full is over once it has a multiple of this many bytes, and at least one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Unit(pub(crate) NonZeroUsize);

impl Unit {
    pub(crate) const BYTE: Self = Self(NonZeroUsize::MIN);
    pub(crate) const ALL: Self = Self(NonZeroUsize::MAX);

    #[inline(always)]
    fn is_met_by(self, len: usize) -> bool {
        len > 0 && (self == Self::BYTE || len % self.0 == 0)
    }
}

#[derive(Default)]
pub(crate) struct Stream {
    /// What has arrived and is not received. While there is some, no receive waits but for a fetch.
    segments: VecDeque<Segment>,
    receives: VecDeque<Receive>,
    fetching: Option<Fetching>,
    /// Whether bytes were lost or refused, so that none after them may be received.
    is_cut_short: bool,
    /// Whether the peer has said that no more bytes follow.
    pub(crate) has_ended: bool,
}

/// What is kept of the oldest receive while an operation fetches into it.
struct Fetching {
    unit: Unit,
    is_canceled: bool,
}

struct Segment {
    bytes: Bytes,
    /// How many of them are received.
    used: usize,
    charge: Charge,
}

enum Bytes {
    Here(Vec<u8>),
    AtSender(Rts),
}

/// Its completion's `len` is how many bytes it has.
struct Receive {
    request: Slot,
    unit: Unit,
    result: Result<()>,
}

impl Receive {
    /// How many more bytes it takes, of the `available` that are next.
    fn room_for(&mut self, available: usize) -> usize {
        let wanted = if self.unit == Unit::BYTE {
            available
        } else {
            usize::MAX
        };
        self.result = self.result.and(self.request.buffer().fit(wanted));
        available.min(self.request.buffer().len() - self.request.completion.len)
    }

    /// Copies as many of `bytes` as it takes, and returns how many.
    #[inline(always)]
    fn take(&mut self, bytes: &[u8]) -> usize {
        let completion = &mut self.request.completion;
        if completion.len == 0 && completion.buffer.store_plain(bytes) {
            completion.len = bytes.len();
            return bytes.len();
        }
        self.take_part(bytes)
    }

    #[inline(never)]
    fn take_part(&mut self, bytes: &[u8]) -> usize {
        let (len, offset) = (self.room_for(bytes.len()), self.request.completion.len);
        self.result = (self.result).and(self.request.buffer().write(offset, &bytes[..len]));
        self.request.completion.len += len;
        len
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        let completion = &self.request.completion;
        let has_room =
            completion.buffer.is_unallocated() || completion.len < completion.buffer.len();
        self.result.is_err() || !has_room
    }

    #[inline(always)]
    fn is_satisfied(&self) -> bool {
        self.is_full() || self.unit.is_met_by(self.request.completion.len)
    }

    #[inline(always)]
    fn complete(mut self, shared: &mut Shared) {
        self.request.completion.result = self.result;
        shared.requests.receives.give_back();
        shared.requests.complete(self.request);
    }
}

impl Stream {
    pub(crate) fn has_bytes(&self) -> bool {
        !self.segments.is_empty()
    }

    /// Whether a receive with room would only wait.
    #[inline(always)]
    pub(crate) fn is_dry(&self, from: &Connection) -> bool {
        let is_open = from.link.state == State::Open && !from.holds.was_released();
        is_open && !self.has_bytes() && !self.is_cut_short && !self.has_ended
    }

    /// Queues a receive. Call [`serve`](Self::serve) next, unless it is [dry](Self::is_dry).
    #[inline(always)]
    pub(crate) fn post(&mut self, request: Slot, unit: Unit, shared: &mut Shared) {
        shared.requests.receives.take();
        let result = Ok(());
        self.receives.push_back(Receive {
            request,
            unit,
            result,
        });
    }

    /// Copies the oldest bytes to `into`, if they satisfy a receive now. Returns how many.
    #[inline(always)]
    pub(crate) fn try_receive(
        &mut self,
        into: &mut [u8],
        unit: Unit,
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Option<usize> {
        let is_alone = self.segments.len() == 1;
        let segment = self.segments.front_mut()?;
        let (Bytes::Here(bytes), None) = (&segment.bytes, &self.fetching) else {
            return None;
        };
        let rest = &bytes[segment.used..];
        let len = rest.len().min(into.len());
        if len < into.len() && !(is_alone && unit.is_met_by(len)) {
            return None;
        }
        copy_start(&rest[..len], into);
        segment.used += len;
        if len == rest.len() {
            self.drop_segment(from, shared);
        }
        Some(len)
    }

    #[inline(always)]
    pub(crate) fn on_bytes(
        &mut self,
        mut bytes: &[u8],
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        if self.is_cut_short {
            return Ok(());
        }
        // The program may be about to post another receive, and then the next packet needs no segment.
        if bytes.len() > SHARED_SEGMENT && self.receives.len() <= 1 {
            from.pause_delivery(shared);
        }
        while !bytes.is_empty()
            && self.fetching.is_none()
            && let Some(receive) = self.receives.front_mut()
        {
            bytes = &bytes[receive.take(bytes)..];
            if let Some(receive) = self.receives.pop_front_if(|it| it.is_satisfied()) {
                receive.complete(shared);
            }
        }
        match self.segments.back_mut().map(|it| &mut it.bytes) {
            _ if bytes.is_empty() => {}
            Some(Bytes::Here(last)) if last.capacity() - last.len() >= bytes.len() => {
                last.extend_from_slice(bytes);
            }
            _ => self.add_segment(bytes, from, shared)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn add_segment(
        &mut self,
        bytes: &[u8],
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        // Over the budget, a segment costs the peer no more than the credit that it has spent.
        let is_shared =
            self.has_bytes() && bytes.len() <= SHARED_SEGMENT / 8 && !shared.budget.is_exceeded();
        let room = if is_shared {
            SHARED_SEGMENT
        } else {
            bytes.len()
        };
        let mut copy = shared.spare.with_capacity(room)?;
        copy.extend_from_slice(bytes);
        self.segments.push_back(Segment {
            bytes: Bytes::Here(copy),
            used: 0,
            charge: from.receiving.charge(room, &mut shared.budget)?,
        });
        Ok(())
    }

    /// Queues a rendezvous. Call [`serve`](Self::serve) next.
    pub(crate) fn on_rts(
        &mut self,
        rts: Rts,
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        if self.is_cut_short || rts.len == 0 {
            let result = (rts.len == 0).then_some(()).ok_or(Error::ConnectionReset);
            from.send_control(wire::Ack::new(rts.operation, result), shared);
            return Ok(());
        }
        self.segments.push_back(Segment {
            charge: from.receiving.charge_rendezvous(&mut shared.budget)?,
            bytes: Bytes::AtSender(rts),
            used: 0,
        });
        Ok(())
    }

    /// Fills the receives from what has arrived. Gives one that must fetch its next bytes, and must
    /// then come back through [`resume`](Self::resume).
    pub(crate) fn serve(
        &mut self,
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Option<(Slot, Fetch)> {
        while self.fetching.is_none() {
            let Some(mut receive) = self.receives.pop_front() else {
                if from.holds.was_ever_owned() && !from.holds.is_owned() {
                    self.refuse_rendezvous(from, shared);
                }
                return None;
            };
            self.fill(&mut receive, from, shared);
            let is_read = self.has_ended && !self.has_bytes() && !self.is_cut_short;
            let ended = match from.link.state {
                _ if is_read => Some(Error::PeerClosed),
                State::Ended(cause) => Some(cause),
                _ if self.has_bytes() => None,
                _ if self.is_cut_short => Some(Error::ConnectionReset),
                _ => from.holds.was_released().then_some(Error::PeerClosed),
            };
            match (self.segments.front_mut(), ended) {
                _ if receive.is_satisfied() => {}
                (_, Some(cause)) => {
                    // The bytes of a rendezvous will never come, so neither may those after it.
                    self.is_cut_short |= self.has_bytes();
                    self.discard(from, shared);
                    receive.result = Err(cause);
                }
                (
                    Some(Segment {
                        bytes: Bytes::AtSender(rts),
                        used,
                        ..
                    }),
                    None,
                ) => {
                    let len = receive.room_for(rts.len - *used);
                    if len > 0 {
                        let page = Page::new(receive.request.completion.len, *used as u64, len);
                        *used += len;
                        let fetch = Fetch::of_stream(rts, page, from);
                        if *used == rts.len {
                            self.drop_segment(from, shared);
                        }
                        self.fetching = Some(Fetching {
                            unit: receive.unit,
                            is_canceled: false,
                        });
                        return Some((receive.request, fetch));
                    }
                }
                _ => {
                    self.receives.push_front(receive);
                    return None;
                }
            }
            receive.complete(shared);
        }
        None
    }

    /// Ends the stream at its first rendezvous. This side has closed, so the sender would wait for ever.
    fn refuse_rendezvous(&mut self, from: &mut Connection, shared: &mut Shared) {
        let is_at_sender = |it: &Segment| matches!(it.bytes, Bytes::AtSender(_));
        let Some(first) = self.segments.iter().position(is_at_sender) else {
            return;
        };
        self.is_cut_short = true;
        for segment in self.segments.drain(first..) {
            from.discharge(segment.charge, shared);
            if let Bytes::AtSender(rts) = segment.bytes {
                let refusal = wire::Ack::new(rts.operation, Err(Error::ConnectionReset));
                from.send_control(refusal, shared);
            }
        }
    }

    fn fill(&mut self, receive: &mut Receive, from: &mut Connection, shared: &mut Shared) {
        while !receive.is_full()
            && let Some(Segment {
                bytes: Bytes::Here(bytes),
                used,
                ..
            }) = self.segments.front_mut()
        {
            *used += receive.take(&bytes[*used..]);
            if *used == bytes.len() {
                self.drop_segment(from, shared);
            }
        }
    }

    fn drop_segment(&mut self, from: &mut Connection, shared: &mut Shared) {
        if let Some(segment) = self.segments.pop_front() {
            from.discharge(segment.charge, shared);
            if let Bytes::Here(bytes) = segment.bytes {
                shared.spare.recycle(bytes);
            }
        }
    }

    /// Takes back the receive that was fetching. Call [`serve`](Self::serve) next.
    pub(crate) fn resume(
        &mut self,
        mut request: Slot,
        moved: Result<usize>,
        from: &mut Connection,
        shared: &mut Shared,
    ) {
        // The sender takes its buffer back only as it gives up, which may not have been heard yet.
        if moved == Err(Error::InvalidKey) || (moved.is_err() && from.is_broken()) {
            self.is_cut_short = true;
            self.discard(from, shared);
        } else if moved.is_err() && self.segments.front().is_some_and(|it| it.used > 0) {
            // The send has failed with the receive, so the rest of it will never come.
            self.drop_segment(from, shared);
        }
        request.completion.len += moved.unwrap_or(0);
        let fetching = self.fetching.take().expect("a receive was fetching");
        let mut receive = Receive {
            request,
            unit: fetching.unit,
            result: moved.map(drop),
        };
        if fetching.is_canceled && !receive.is_satisfied() {
            receive.result = Err(Error::Canceled);
        }
        self.receives.push_front(receive);
    }

    /// Whether a receive was [cancelled](Self::cancel), and its buffer is still in use.
    pub(crate) fn is_canceling(&self) -> bool {
        self.fetching.as_ref().is_some_and(|it| it.is_canceled)
    }

    /// Fails the receives that wait, and one that is fetching once it is back. Call
    /// [`serve`](Self::serve) next.
    pub(crate) fn cancel(&mut self, shared: &mut Shared) {
        if let Some(fetching) = &mut self.fetching {
            fetching.is_canceled = true;
        }
        for mut receive in self.receives.drain(..) {
            receive.result = Err(Error::Canceled);
            receive.complete(shared);
        }
    }

    /// Drops what has arrived.
    pub(crate) fn discard(&mut self, from: &mut Connection, shared: &mut Shared) {
        while self.has_bytes() {
            self.drop_segment(from, shared);
        }
    }
}
