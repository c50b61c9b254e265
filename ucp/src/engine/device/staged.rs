//! The packets whose payload comes from device memory, or goes there.

use smallvec::smallvec;
use ucrux_uct::{Access, Error, Memory, MemoryType, Result, Writer};

use super::pipe::{CHUNK, Chunk, Pipe};
use crate::{
    Buffer, Page, PeerId,
    engine::{
        Engine,
        lane::Packet,
        request::Step,
        transfer::{PIECE_HEAD, Pages, Transfer},
    },
    wire,
};

/// One chunk for the device, and one for the processor.
const DEPTH: usize = 2;

/// Emulated puts of one peer into one region, gathered for a single copy. It lasts no longer than
/// a progress call.
pub(super) struct Landing {
    peer: PeerId,
    region: u64,
    chunk: Chunk,
}

impl Engine {
    /// The request's pipe. The first call makes it, from what `source` gives.
    fn pipe(
        &mut self,
        slot: usize,
        depth: usize,
        source: impl FnOnce() -> (Memory, Pages),
    ) -> Result<Pipe> {
        if let Some(pipe) = self.requests[slot]
            .device
            .get_or_insert_default()
            .pipe
            .take()
        {
            return Ok(pipe);
        }
        let (memory, pages) = source();
        self.tallies.staged += 1;
        Pipe::new(self.stager(memory.memory_type())?, memory, pages, depth)
    }

    /// Lends `action` the pipe over `pages` of `buffer`, which is out of the request meanwhile.
    fn with_pipe<R>(
        &mut self,
        slot: usize,
        (buffer, pages): (&mut Buffer, &[Page]),
        action: impl FnOnce(&mut Self, &mut Pipe) -> Result<R>,
    ) -> Result<R> {
        let mut pipe = self.pipe(slot, DEPTH, || {
            (buffer.share(0..buffer.len()), pages.into())
        })?;
        let outcome = action(self, &mut pipe);
        self.requests[slot].device.get_or_insert_default().pipe = Some(pipe);
        outcome
    }

    /// Sends the next fragment of a rendezvous.
    pub(in crate::engine) fn stream_from_device(&mut self, slot: usize) -> Result<()> {
        let request = &mut self.requests[slot];
        let (mut buffer, whole) = (
            std::mem::take(&mut request.buffer),
            [Page::new(0, 0, request.len)],
        );
        let (index, partner) = (request.peer, request.partner);
        let sent = self.with_pipe(slot, (&mut buffer, &whole), |engine, pipe| {
            let (peer, ready) = (&engine.peers[index], pipe.peek()?);
            let lane = &peer.lanes[0];
            let fragment = ready.slice(..ready.len().min(lane.room(1) & !63))?;
            lane.send_with(wire::DATA, peer.header(0), &[partner], |to| {
                to.put_span(fragment)
            })?;
            let len = fragment.len();
            pipe.consume(len).map(|()| len)
        });
        let request = &mut self.requests[slot];
        request.buffer = buffer;
        if let Err(error) = sent
            && error != Error::NoResource
        {
            self.tell(index, Packet::ack(partner, Err(error), 0));
        }
        let request = &mut self.requests[slot];
        request.moved += sent?;
        if request.moved == request.len {
            request.len = request.buffer.len();
            self.reach_level(slot);
        }
        Ok(())
    }

    /// Stores the next fragment of a rendezvous or an emulated get.
    pub(in crate::engine) fn store_on_device(
        &mut self,
        slot: usize,
        fragment: &[u8],
    ) -> Result<()> {
        let request = &mut self.requests[slot];
        request.result?;
        let (mut buffer, transfer) = (std::mem::take(&mut request.buffer), request.transfer.take());
        let whole: Pages = smallvec![Page::new(0, 0, request.len)];
        let pages = transfer.as_ref().map_or(&whole, |transfer| &transfer.pages);
        let stored = self.with_pipe(slot, (&mut buffer, pages), |_, pipe| pipe.push(fragment));
        let request = &mut self.requests[slot];
        (request.buffer, request.transfer) = (buffer, transfer);
        stored
    }

    /// Sends the next packet of an emulated put.
    pub(in crate::engine) fn put_from_device(
        &mut self,
        slot: usize,
        transfer: &mut Transfer,
        buffer: &mut Buffer,
        has_key: bool,
    ) -> Result<()> {
        let (index, extent) = (self.requests[slot].peer, &transfer.extent);
        let words = [transfer.region, extent.start, extent.end];
        let (pages, next) = (&transfer.pages, &mut transfer.next);
        self.with_pipe(slot, (buffer, pages), |engine, pipe| {
            let (ready, mut used) = (pipe.peek()?, 0);
            let pack = |writer: &mut Writer<'_>| {
                while let room = writer.remaining().saturating_sub(PIECE_HEAD)
                    && let Some(piece) = next.take(pages, room.min(ready.len() - used))
                {
                    writer.put(&piece.remote.to_le_bytes());
                    writer.put(&(piece.len as u64).to_le_bytes());
                    writer.put_span(ready.slice(used..used + piece.len).expect("it fits"));
                    used += piece.len;
                }
            };
            engine.emulate(index, has_key, |lane, header| {
                lane.send_with(wire::PUT, header, &words, pack)
            })?;
            pipe.consume(used)
        })
    }

    /// Sends the next fragment of an emulated get of device memory.
    pub(in crate::engine) fn serve_from_device(&mut self, slot: usize) -> Result<()> {
        let (context, request) = (self.context.clone(), &mut self.requests[slot]);
        let (index, partner) = (request.peer, request.partner);
        let mut transfer = request.transfer.take().expect("set with the step");
        let (pages, next) = (&transfer.pages, &mut transfer.next);
        let extent = transfer.extent.clone();
        let sent =
            (context.0.targets).with(transfer.region, Access::READ, extent, |memory, origin| {
                let inside = |page: &Page| Page::new((page.remote - origin) as usize, 0, page.len);
                // No copy may be in flight when the region can be revoked, so none is made ahead.
                let mut pipe = self.pipe(slot, 1, || {
                    (memory.clone(), pages.iter().map(inside).collect())
                })?;
                let (peer, ready) = (&self.peers[index], pipe.peek()?);
                let lane = &peer.lanes[0];
                let mut len = ready.len().min(lane.room(1));
                let fragment = ready.slice(..len)?;
                let sent = lane.send_with(wire::DATA, peer.header(0), &[partner], |to| {
                    to.put_span(fragment)
                });
                if sent.is_ok() {
                    pipe.consume(len)?;
                    while let Some(piece) = next.take(pages, len) {
                        len -= piece.len;
                    }
                }
                self.requests[slot].device.get_or_insert_default().pipe = Some(pipe);
                Ok(sent)
            });
        let is_over = sent.is_err() || next.is_at_end(pages);
        let (request, peer) = (&mut self.requests[slot], &self.peers[index]);
        request.transfer = Some(transfer);
        match sent {
            Ok(sent) => sent?,
            Err(refusal) => {
                Packet::ack(partner, Err(refusal), 0).send(&peer.lanes[0], peer.remote_id)?
            }
        }
        if is_over {
            request.step = Step::Done;
        }
        Ok(())
    }

    /// Takes a piece of an emulated put, which the region has allowed, at `offset` of its memory.
    pub(in crate::engine) fn gather_put(
        &mut self,
        index: usize,
        (region, memory_type): (u64, MemoryType),
        mut offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let (peer, stager) = (self.peers[index].id, self.stager(memory_type)?);
        for part in bytes.chunks(CHUNK) {
            let fits = |it: &Landing| {
                (it.peer, it.region) == (peer, region)
                    && it.chunk.len + part.len() <= CHUNK
                    && it.chunk.pieces.len() < stager.max_pieces()
            };
            if !self.devices.landing.as_ref().is_some_and(fits) {
                self.land_puts();
                let chunk = stager.chunk()?;
                self.devices.landing = Some(Landing {
                    peer,
                    region,
                    chunk,
                });
                self.wake(index);
            }
            let chunk = &mut self.devices.landing.as_mut().expect("just made").chunk;
            chunk.region.write(chunk.len, part)?;
            chunk.add(offset, part.len());
            offset += part.len();
        }
        Ok(())
    }

    /// Copies the gathered puts to the device, unless their region was revoked meanwhile.
    #[inline]
    pub(in crate::engine) fn land_puts(&mut self) {
        if self.devices.landing.is_some() {
            self.land();
        }
    }

    #[cold]
    fn land(&mut self) {
        let (Some(landing), Some(stager)) = (self.devices.landing.take(), &self.devices.stager)
        else {
            return;
        };
        self.tallies.staged += 1;
        let landed = (self.context.0.targets).with_any(landing.region, Access::WRITE, |memory| {
            let window = stager.window(memory.clone())?;
            stager.start(Access::WRITE, &landing.chunk, &window)?;
            stager.recycle(landing.chunk)
        });
        if let Ok(index) = self.peers.find(landing.peer) {
            let refusal = &mut self.peers[index].refusal;
            *refusal = refusal.or(landed.err());
        }
    }
}
