//! Active messages. A long one is sent in fragments, in order, and put together for its handler.

use std::borrow::Cow;

use ucrux_uct::{AmId, Error, Result};

use super::{
    Engine,
    lane::Lane,
    peer::Incoming,
    request::{Request, Step},
};
use crate::{
    Buffer, Completion, Level, Notify, Operation, PeerId,
    wire::{self, Reader},
};

/// The largest reassembly buffer that is kept for the next message.
const MAX_SPARE: usize = 8 << 20;
/// Before its bytes come, a message's stated length reserves no more than this.
const MAX_RESERVED: usize = 64 << 20;

/// An active message that is ready for its handler.
pub(crate) struct Delivery<'a> {
    pub(crate) source: PeerId,
    pub(crate) id: u16,
    pub(crate) header: u64,
    pub(crate) bytes: Cow<'a, [u8]>,
}

#[inline(always)]
fn send_whole(lane: &Lane, sender: u32, id: u16, header: u64, bytes: &[u8]) -> Result<()> {
    match u16::try_from(header) {
        Ok(small) => {
            let argument = u32::from(id) | u32::from(small) << 16;
            lane.send(wire::AM, wire::header(sender, argument), &[], bytes)
        }
        Err(_) => {
            let words = [header, bytes.len() as u64];
            lane.send(
                wire::AM_FIRST,
                wire::header(sender, id.into()),
                &words,
                bytes,
            )
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn am_inject(
        &mut self,
        peer: PeerId,
        id: u16,
        header: u64,
        bytes: &[u8],
    ) -> Result<()> {
        self.check_inject(bytes)?;
        let index = self.clear(peer)?;
        let peer = &self.peers[index];
        send_whole(&peer.lanes[0], peer.remote_id, id, header, bytes)
    }

    #[inline]
    pub(crate) fn am_send(
        &mut self,
        index: usize,
        (id, header): (u16, u64),
        buffer: Buffer,
        notify: Notify,
    ) {
        let (peer, len, operation) = (&self.peers[index], buffer.len(), Operation::ActiveMessage);
        if let Some(bytes) = buffer.as_slice()
            && notify.level.unwrap_or(self.default_level) == Level::Local
            && peer.is_clear()
            && len <= peer.lanes[0].room(2)
            && send_whole(&peer.lanes[0], peer.remote_id, id, header, bytes).is_ok()
        {
            return self.complete(notify, Completion::new(operation, Ok(()), len, buffer));
        }
        let mut request = Request::new(operation, Step::Activate, buffer, notify);
        (request.envelope.tag, request.envelope.data) = (header, id.into());
        self.start(index, request);
    }

    pub(super) fn activate(&mut self, slot: usize) -> Result<()> {
        let request = &mut self.requests[slot];
        let peer = &self.peers[request.peer];
        let (lane, len) = (&peer.lanes[0], request.len);
        let first = len.min(lane.room(2));
        let limits = peer.wireup.as_ref().and_then(|it| it.limits);
        if first < len && limits.is_some_and(|it| len > it.am_max_size) {
            return Err(Error::TooLong);
        }
        if first < len {
            lane.endpoint.expect_more();
        }
        let header = peer.header(request.envelope.data as u32);
        let words = [request.envelope.tag, len as u64];
        lane.send_from(wire::AM_FIRST, header, &words, (&request.buffer, 0..first))?;
        (request.moved, request.step) = (first, Step::More);
        if first == len {
            self.reach_level(slot);
        }
        Ok(())
    }

    /// Handles a packet that may complete an active message.
    #[inline(always)]
    pub(crate) fn on_active<'a>(&mut self, kind: AmId, packet: &'a [u8]) -> Option<Delivery<'a>> {
        self.with_sender(packet, |engine, index, argument, body| match kind {
            wire::AM => Ok(Some(Delivery {
                source: engine.peers[index].id,
                id: argument as u16,
                header: (argument >> 16).into(),
                bytes: Cow::Borrowed(body.0),
            })),
            wire::AM_FIRST => engine.on_first(index, argument as u16, body),
            _ => engine.on_more(
                index,
                body.0.get(argument as usize..).ok_or(Error::Protocol)?,
            ),
        })?
    }

    fn on_first<'a>(
        &mut self,
        index: usize,
        id: u16,
        mut body: Reader<'a>,
    ) -> Result<Option<Delivery<'a>>> {
        let [header, len] = body.words()?;
        let (peer, len) = (&mut self.peers[index], len as usize);
        if len == body.0.len() {
            return Ok(Some(Delivery {
                source: peer.id,
                id,
                header,
                bytes: Cow::Borrowed(body.0),
            }));
        }
        if peer.missing > 0
            || !(body.0.len()..=self.context.0.settings.am_max_size.0).contains(&len)
        {
            return Err(Error::Protocol);
        }
        let mut bytes = std::mem::take(&mut self.spare_assembly);
        (bytes.try_reserve_exact(len.min(MAX_RESERVED))).map_err(|_| Error::OutOfMemory)?;
        bytes.extend(body.0);
        (peer.missing, peer.incoming) = (len - bytes.len(), Incoming::Active { id, header, bytes });
        Ok(None)
    }

    fn on_more(&mut self, index: usize, fragment: &[u8]) -> Result<Option<Delivery<'static>>> {
        let peer = &mut self.peers[index];
        peer.missing = peer
            .missing
            .checked_sub(fragment.len())
            .ok_or(Error::Protocol)?;
        let Incoming::Active { id, header, bytes } = &mut peer.incoming else {
            self.continue_message(index, fragment);
            return Ok(None);
        };
        (bytes.try_reserve(fragment.len())).map_err(|_| Error::OutOfMemory)?;
        bytes.extend(fragment);
        if peer.missing > 0 {
            return Ok(None);
        }
        let delivery = Delivery {
            source: peer.id,
            id: *id,
            header: *header,
            bytes: Cow::Owned(std::mem::take(bytes)),
        };
        peer.incoming = Incoming::Nothing;
        Ok(Some(delivery))
    }

    /// Takes back a reassembly buffer, whose pages are then warm for the next message.
    pub(crate) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if (self.spare_assembly.capacity()..=MAX_SPARE).contains(&bytes.capacity()) {
            bytes.clear();
            self.spare_assembly = bytes;
        }
    }
}
