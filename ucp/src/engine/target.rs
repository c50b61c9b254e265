//! The target's side of emulated puts, gets and atomics. It trusts nothing that the key said.

use std::ops::Range;

use ucrux_uct::{Access, Error, MemoryType, Result};

use super::{
    Engine,
    lane::Packet,
    peer::{Job, Peer},
    request::{Request, Step},
    transfer::{PIECE_HEAD, Pages, Transfer},
};
use crate::{
    Operation, Page, Remote,
    wire::{self, Reader},
};

/// Reads the offset and length of a piece, which must lie in `extent`.
fn read_piece(body: &mut Reader<'_>, extent: &Range<u64>) -> Result<Page> {
    let [offset, len] = body.words()?;
    let is_inside =
        offset >= extent.start && offset.checked_add(len).is_some_and(|end| end <= extent.end);
    is_inside
        .then_some(Page::new(0, offset, len as usize))
        .ok_or(Error::Protocol)
}

/// Whom a peer's refused puts and atomics are reported to.
#[derive(Default)]
pub(super) struct Refusals {
    /// The mark of the latest ones, which `Peer::refusal` is about. Zero stands for all that do not
    /// ask how they went.
    mark: u32,
    /// The first refusal before those that nothing has reported.
    earlier: Option<Error>,
}

impl Peer {
    pub(super) fn take_refusal_of(&mut self, mark: u32) -> Option<Error> {
        self.refusal.take_if(|_| self.refusals.mark == mark)
    }

    pub(super) fn take_any_refusal(&mut self) -> Option<Error> {
        self.refusals.earlier.take().or(self.refusal.take())
    }
}

impl Engine {
    /// Blames the refusals that follow on the put with this `mark`.
    fn attribute_to(&mut self, index: usize, mark: u32) {
        if self.peers[index].refusals.mark != mark {
            self.land_puts();
            let peer = &mut self.peers[index];
            let earlier = peer.take_any_refusal();
            peer.refusals = Refusals { mark, earlier };
        }
    }

    pub(super) fn on_put(&mut self, index: usize, mark: u32, mut body: Reader<'_>) -> Result<()> {
        let [region, start, end] = body.words()?;
        self.attribute_to(index, mark);
        let mut device = None;
        let targets = &self.context.0.targets;
        let applied = targets.with(region, Access::WRITE, start..end, |memory, origin| {
            if memory.memory_type() != MemoryType::Host {
                device = Some((memory.memory_type(), origin));
                return Ok(());
            }
            while !body.0.is_empty() {
                let piece = read_piece(&mut body, &(start..end))?;
                memory.write((piece.remote - origin) as usize, body.bytes(piece.len)?)?;
            }
            Ok(())
        });
        let applied = device.map_or(applied, |(memory_type, origin)| {
            while !body.0.is_empty() {
                let piece = read_piece(&mut body, &(start..end))?;
                let (offset, bytes) = ((piece.remote - origin) as usize, body.bytes(piece.len)?);
                self.gather_put(index, (region, memory_type), offset, bytes)?;
            }
            Ok(())
        });
        self.note_refusal(index, applied)
    }

    fn note_refusal(&mut self, index: usize, result: Result<()>) -> Result<()> {
        if result == Err(Error::Protocol) {
            return result;
        }
        let refusal = &mut self.peers[index].refusal;
        *refusal = refusal.or(result.err());
        Ok(())
    }

    pub(super) fn on_get(&mut self, index: usize, mut body: Reader<'_>) -> Result<()> {
        let [region, start, end, partner] = body.words()?;
        self.admit_get(index, body.0.len() / PIECE_HEAD)?;
        let mut pages = Pages::new();
        while !body.0.is_empty() {
            pages.push(read_piece(&mut body, &(start..end))?);
        }
        if self.peers[index].ensure_alive().is_err() {
            return Ok(());
        }
        let mut transfer = Transfer::new(Remote::by_id(region, 0), pages);
        transfer.extent = start..end;
        let (buffer, notify) = Default::default();
        let mut request = Request::new(Operation::Get, Step::Serve, buffer, notify);
        let is_on_device =
            |memory: &ucrux_uct::Memory| Ok(memory.memory_type() != MemoryType::Host);
        if self
            .context
            .0
            .targets
            .with_any(region, Access::READ, is_on_device)
            == Ok(true)
            && !transfer.pages.is_empty()
        {
            request.device = Some(Box::default());
        }
        (request.transfer, request.partner) = (Some(transfer), partner);
        let slot = self.enter(index, request);
        self.reply(index, Job::Request(self.requests[slot].id));
        Ok(())
    }

    /// Sends the next fragment of an emulated get. The region may have been revoked since the last.
    pub(super) fn serve(&mut self, slot: usize) -> Result<()> {
        if self.requests[slot].device.is_some() {
            return self.serve_from_device(slot);
        }
        let request = &mut self.requests[slot];
        let peer = &self.peers[request.peer];
        let (lane, partner) = (&peer.lanes[0], request.partner);
        let transfer = request.transfer.as_mut().expect("set with the step");
        let (pages, next) = (&transfer.pages, &mut transfer.next);
        let targets = &self.context.0.targets;
        let sent = targets.with(
            transfer.region,
            Access::READ,
            transfer.extent.clone(),
            |memory, origin| {
                let whole = memory.span(..)?;
                Ok(
                    lane.send_with(wire::DATA, peer.header(0), &[partner], |writer| {
                        while let Some(piece) = next.take(pages, writer.remaining()) {
                            let start = (piece.remote - origin) as usize;
                            writer.put_span(
                                whole
                                    .slice(start..start + piece.len)
                                    .expect("in the extent"),
                            );
                        }
                    }),
                )
            },
        );
        match sent {
            Ok(sent) => sent?,
            Err(refusal) => Packet::ack(partner, Err(refusal), 0).send(lane, peer.remote_id)?,
        }
        if sent.is_err() || next.is_at_end(pages) {
            request.step = Step::Done;
        }
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        index: usize,
        argument: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let [region, offset, value, expected, partner] = body.words()?;
        let width = wire::atomic_width(argument);
        let extent = offset..offset.saturating_add(width as u64);
        let old = self
            .context
            .0
            .targets
            .with(region, Access::ATOMIC, extent, |memory, origin| {
                let (at, operands) = ((offset - origin) as usize, [value, expected]);
                match width {
                    4 => {
                        let op =
                            wire::unpack_atomic(argument, operands.map(|operand| operand as u32))?;
                        memory.atomic(at, op).map(u64::from)
                    }
                    8 => memory.atomic(at, wire::unpack_atomic(argument, operands)?),
                    _ => Err(Error::Protocol),
                }
            });
        if partner == 0 {
            self.attribute_to(index, 0);
            return self.note_refusal(index, old.map(drop));
        }
        self.admit_question(index)?;
        self.tell(index, Packet::ack(partner, old.map(drop), old.unwrap_or(0)));
        Ok(())
    }
}
