//! Puts and gets, of one piece or a list of pages: by the transport where it can, and otherwise in
//! packets that the peer's worker applies.

use std::{ops::Range, task::Poll};

use smallvec::SmallVec;
use ucrux_uct::{self as uct, Access, Capabilities, Error, MAX_GET_SHORT, Result};

use super::{
    Engine,
    request::{Awaits, Request, Step},
};
use crate::{
    Buffer, Envelope, Notify, Operation, Page, PeerId, Remote, RemoteKey,
    key::{self, Route},
    wire,
};

/// The most that one step moves, since a transport may copy it all before it returns.
const MAX_CHUNK: usize = 4 << 20;
/// What precedes each piece of an emulated put or get: its offset and length.
pub(super) const PIECE_HEAD: usize = 16;

pub(crate) type Pages = SmallVec<[Page; 1]>;

pub(super) struct Transfer {
    key: Option<RemoteKey>,
    pub(super) region: u64,
    /// None is empty.
    pub(super) pages: Pages,
    /// From the lowest remote offset to the highest, so that a target refuses all packets or none.
    pub(super) extent: Range<u64>,
    pub(super) next: Cursor,
    /// How far the replies to an emulated get have come.
    filled: Cursor,
    /// Where the reply to a short get belongs.
    short_reply: Option<Range<usize>>,
    /// A part of the buffer that was registered for this transfer, and its offset in the buffer.
    staged: Option<(usize, uct::Region)>,
    /// Whether registering failed, so that copying is the way.
    copies: bool,
}

/// A place in a list of pages.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    page: usize,
    offset: usize,
}

impl Cursor {
    /// The rest of the page that it is in, up to `most` bytes.
    #[inline]
    pub(super) fn peek(self, pages: &[Page], most: usize) -> Option<Page> {
        let page = pages.get(self.page).filter(|_| most > 0)?;
        let (local, remote) = (page.local + self.offset, page.remote + self.offset as u64);
        Some(Page::new(local, remote, most.min(page.len - self.offset)))
    }

    #[inline]
    pub(super) fn advance(&mut self, pages: &[Page], len: usize) {
        self.offset += len;
        if self.offset == pages[self.page].len {
            (self.page, self.offset) = (self.page + 1, 0);
        }
    }

    #[inline]
    pub(super) fn take(&mut self, pages: &[Page], most: usize) -> Option<Page> {
        (self.peek(pages, most)).inspect(|piece| self.advance(pages, piece.len))
    }

    pub(super) fn is_at_end(self, pages: &[Page]) -> bool {
        self.page == pages.len()
    }
}

impl Transfer {
    pub(super) fn new(remote: Remote<'_>, mut pages: Pages) -> Self {
        pages.retain(|page| page.len > 0);
        let start = pages.iter().map(|page| page.remote).min().unwrap_or(0);
        let ends = pages
            .iter()
            .map(|page| page.remote.saturating_add(page.len as u64));
        Self {
            key: remote.key.cloned(),
            region: remote.region,
            extent: start..ends.max().unwrap_or(0),
            pages,
            next: Cursor::default(),
            filled: Cursor::default(),
            short_reply: None,
            staged: None,
            copies: false,
        }
    }

    /// Stores the next bytes of an emulated get.
    pub(super) fn fill(&mut self, buffer: &mut Buffer, mut bytes: &[u8]) -> Result<()> {
        while let Some(piece) = self.filled.take(&self.pages, bytes.len()) {
            buffer.write(piece.local, &bytes[..piece.len])?;
            bytes = &bytes[piece.len..];
        }
        Ok(())
    }

    pub(super) fn take_short_reply(
        &mut self,
        buffer: &mut Buffer,
        done: &uct::Completion,
    ) -> Result<()> {
        let reply = self.short_reply.take();
        reply.map_or(Ok(()), |range| {
            buffer.write(range.start, &done.reply()[..range.len()])
        })
    }
}

pub(super) fn can_get(route: &Route) -> bool {
    (route.key.capabilities()).intersects(Capabilities::GET_BCOPY | Capabilities::GET_ZCOPY)
}

pub(super) fn can_put(route: &Route) -> bool {
    (route.key.capabilities()).intersects(Capabilities::PUT_BCOPY | Capabilities::PUT_ZCOPY)
}

impl Engine {
    /// Refuses what the key itself rules out. The target checks again.
    #[inline]
    pub(crate) fn check_remote(
        &self,
        peer: PeerId,
        remote: Remote<'_>,
        right: Access,
        len: usize,
    ) -> Result<()> {
        let end = remote
            .offset
            .checked_add(len as u64)
            .ok_or(Error::OutOfRange)?;
        let Some(RemoteKey(key)) = remote.key else {
            return Ok(());
        };
        if key.holder != (self.address.worker, peer) {
            return Err(Error::InvalidKey);
        }
        key::check(key.access, right, key.origin, key.len, remote.offset..end)
    }

    /// Starts an admitted put or get, whose pages lie in the buffer and the region.
    pub(crate) fn start_transfer(
        &mut self,
        index: usize,
        (operation, remote, pages): (Operation, Remote<'_>, Pages),
        notice: Option<Envelope>,
        buffer: Buffer,
        notify: Notify,
    ) {
        let mut request = Request::new(operation, Step::Transfer, buffer, notify);
        request.len = pages.iter().map(|page| page.len).sum();
        (request.transfer, request.notice) = (Some(Transfer::new(remote, pages)), notice);
        self.start(index, request);
    }

    #[inline]
    pub(crate) fn put_inject(&mut self, id: PeerId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        self.check_inject(bytes)?;
        self.check_remote(id, to, Access::WRITE, bytes.len())?;
        let index = self.clear(id)?;
        if let Some(RemoteKey(key)) = to.key
            && let Some(route) = self.route(index, key)
        {
            let lane = &self.peers[index].lanes[route.lane];
            let (limits, able) = (
                &self.ifaces[lane.local].attributes().put,
                route.key.capabilities(),
            );
            let to = route.key.at((to.offset - key.origin) as usize);
            if able.contains(Capabilities::PUT_SHORT) && bytes.len() <= limits.max_short {
                match lane.endpoint.put_short(bytes, to) {
                    // A peer's GPU turns out to be beyond reach only when its memory is mapped.
                    Err(Error::Unsupported) => {}
                    result => return result,
                }
            } else if able.contains(Capabilities::PUT_BCOPY) && bytes.len() <= limits.max_bcopy {
                return lane
                    .endpoint
                    .put_bcopy(|writer| writer.put(bytes), to)
                    .map(drop);
            }
        }
        let (start, len) = (to.offset, bytes.len() as u64);
        self.emulate(index, to.key.is_some(), |lane, header| {
            lane.send(
                wire::PUT,
                header,
                &[to.region, start, start + len, start, len],
                bytes,
            )
        })
    }

    /// Sends one packet of an emulated access, unless that is a slower path than `STRICT` allows.
    #[inline]
    pub(super) fn emulate(
        &mut self,
        index: usize,
        has_key: bool,
        send: impl FnOnce(&super::lane::Lane, u64) -> Result<()>,
    ) -> Result<()> {
        if has_key && self.context.0.strict {
            return Err(Error::Unsupported);
        }
        let peer = &mut self.peers[index];
        send(&peer.lanes[0], peer.header(peer.order.put_mark))?;
        peer.emulated += 1;
        self.tallies.emulated += 1;
        Ok(())
    }

    pub(super) fn transfer(&mut self, slot: usize) -> Result<()> {
        let request = &mut self.requests[slot];
        let (index, is_put) = (request.peer, request.operation == Operation::Put);
        // Out of the table, they can be used beside the rest of the engine.
        let mut transfer = request.transfer.take().expect("set with the step");
        let mut buffer = std::mem::take(&mut request.buffer);
        let key = transfer.key.take();
        let route = key
            .as_ref()
            .and_then(|key| Some((self.route(index, &key.0)?, key.origin())));
        let can_move = if is_put { can_put } else { can_get };
        let route = route.filter(|(route, _)| can_move(route));
        let (on_device, lanes) = (buffer.is_on_device(), &self.peers[index].lanes);
        let by_device = |route: &Route| self.resource(lanes[route.lane].local).is_for_device();
        let is_special = route.is_some_and(|(route, _)| on_device || by_device(route));
        let outcome = match route {
            _ if transfer.pages.is_empty() => Ok(()),
            Some(route)
                if is_special
                    && self.goes_directly(slot, (&mut buffer, &transfer.pages), route.0) =>
            {
                self.move_on_device(slot, &mut transfer, &buffer, route)
            }
            _ if on_device && is_put => {
                self.put_from_device(slot, &mut transfer, &mut buffer, key.is_some())
            }
            _ if on_device => self.get_in_packets(slot, &mut transfer, key.is_some()),
            Some(route) if !is_special => {
                self.move_directly(slot, &mut transfer, &mut buffer, route)
            }
            _ if is_put => self.put_in_packets(index, &mut transfer, &buffer, key.is_some()),
            _ => self.get_in_packets(slot, &mut transfer, key.is_some()),
        };
        transfer.key = key;
        let is_over = transfer.next.is_at_end(&transfer.pages);
        let request = &mut self.requests[slot];
        (request.transfer, request.buffer) = (Some(transfer), buffer);
        match (is_over, is_put) {
            (false, _) => {}
            (true, true) => self.reach_level(slot),
            (true, false) => request.step = Step::Done,
        }
        outcome
    }

    fn put_in_packets(
        &mut self,
        index: usize,
        transfer: &mut Transfer,
        buffer: &Buffer,
        has_key: bool,
    ) -> Result<()> {
        let words = [transfer.region, transfer.extent.start, transfer.extent.end];
        self.emulate(index, has_key, |lane, header| {
            lane.send_with(wire::PUT, header, &words, |writer| {
                let (pages, next) = (&transfer.pages, &mut transfer.next);
                while let Some(piece) =
                    next.take(pages, writer.remaining().saturating_sub(PIECE_HEAD))
                {
                    writer.put(&piece.remote.to_le_bytes());
                    writer.put(&(piece.len as u64).to_le_bytes());
                    buffer.pack(piece.local..piece.local + piece.len, writer);
                }
            })
        })
    }

    fn get_in_packets(
        &mut self,
        slot: usize,
        transfer: &mut Transfer,
        has_key: bool,
    ) -> Result<()> {
        let request = &mut self.requests[slot];
        request.awaits = Awaits::Data;
        let (index, extent) = (request.peer, &transfer.extent);
        let words = [transfer.region, extent.start, extent.end, request.id.0];
        self.emulate(index, has_key, |lane, header| {
            lane.send_with(wire::GET, header, &words, |writer| {
                let room = (writer.remaining() / PIECE_HEAD).min(wire::MAX_GET_PIECES);
                let next = || transfer.next.take(&transfer.pages, usize::MAX);
                for piece in std::iter::from_fn(next).take(room) {
                    writer.put(&piece.remote.to_le_bytes());
                    writer.put(&(piece.len as u64).to_le_bytes());
                }
            })
        })?;
        self.peers[index].outflow.gets += 1;
        Ok(())
    }

    /// Gives the transport the next piece, in the cheapest layout that it has for it.
    fn move_directly(
        &mut self,
        slot: usize,
        transfer: &mut Transfer,
        buffer: &mut Buffer,
        (route, origin): (&Route, u64),
    ) -> Result<()> {
        let done = self.native(slot);
        let request = &self.requests[slot];
        let (is_put, total) = (request.operation == Operation::Put, request.len);
        let lane = &self.peers[request.peer].lanes[route.lane];
        let (endpoint, resource) = (&lane.endpoint, &self.context.0.resources[lane.local]);
        self.blocked_lane = route.lane;

        let piece = transfer
            .next
            .peek(&transfer.pages, MAX_CHUNK)
            .expect("not at the end");
        let remote = route.key.at((piece.remote - origin) as usize);
        let (part, offset) = buffer.part_at(piece.local);
        let (part_start, len) = (piece.local - offset, piece.len.min(part.len() - offset));
        let (attributes, able) = (resource.md.attributes(), route.key.capabilities());
        let (limits, layouts) = match is_put {
            true => (attributes.put, able & Capabilities::PUT),
            false => (attributes.get, able & Capabilities::GET),
        };
        let has = |layout: Capabilities| layouts.intersects(layout);
        let has_short =
            has(Capabilities::PUT_SHORT | Capabilities::GET_SHORT) && len <= limits.max_short;
        let has_bcopy = has(Capabilities::PUT_BCOPY | Capabilities::GET_BCOPY);
        let has_zcopy = has(Capabilities::PUT_ZCOPY | Capabilities::GET_ZCOPY);

        if let (true, true, Some(bytes)) = (is_put, has_short, part.as_slice()) {
            endpoint.put_short(&bytes[offset..offset + len], remote)?;
            transfer.next.advance(&transfer.pages, len);
            return Ok(());
        }
        if !is_put && has_short && len == total && len <= MAX_GET_SHORT {
            let mut bytes = [0; MAX_GET_SHORT];
            match endpoint.get_short(&mut bytes[..len], remote, &done)? {
                Poll::Ready(()) => part.write(offset, &bytes[..len])?,
                Poll::Pending => transfer.short_reply = Some(piece.local..piece.local + len),
            }
            transfer.next.advance(&transfer.pages, len);
            return Ok(());
        }

        let worth_registering =
            total.min(part.len()) >= self.zcopy_from(resource) && !transfer.copies;
        if has_zcopy
            && (worth_registering || !has_bcopy)
            && part.registration(&self.context, lane.local).is_none()
            && !matches!(transfer.staged, Some((start, _)) if start == part_start)
        {
            self.tallies.registrations += 1;
            match resource
                .md
                .register(part.share(0..part.len()), Access::empty())
            {
                Ok(region) => transfer.staged = Some((part_start, region)),
                Err(error) if self.context.0.strict || !has_bcopy => return Err(error.kind()),
                Err(_) => {
                    (transfer.copies, self.tallies.fallbacks) = (true, self.tallies.fallbacks + 1)
                }
            }
        }
        let staged = transfer
            .staged
            .as_ref()
            .filter(|(start, _)| *start == part_start);
        let registered = part.registration(&self.context, lane.local);
        let moved = match registered
            .or(staged.map(|(_, region)| (region, 0)))
            .filter(|_| has_zcopy)
        {
            Some((region, base)) => {
                let len = len.min(limits.max_zcopy);
                let pieces = [region.iov(base + offset..base + offset + len)?];
                // Whether it is over shows in `done`.
                let _ = match is_put {
                    true => endpoint.put_zcopy(&pieces, remote, Some(&done))?,
                    false => endpoint.get_zcopy(&pieces, remote, Some(&done))?,
                };
                len
            }
            None if is_put => {
                let range = offset..offset + len.min(limits.max_bcopy);
                endpoint.put_bcopy(|writer| part.pack(range, writer), remote)?
            }
            None => {
                let len = len.min(limits.max_bcopy);
                let _ = endpoint.get_bcopy(
                    &part.share(offset..offset + len),
                    ..,
                    remote,
                    Some(&done),
                )?;
                len
            }
        };
        transfer.next.advance(&transfer.pages, moved);
        Ok(())
    }
}
