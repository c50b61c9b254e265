//! A rendezvous within one host, whose bytes go straight from one process's buffer to the other's.
//!
//! The sender offers its buffer's address, and the receiver reads from it. Of a long message the
//! receiver reads only the first half. It sends `SHARE`, and the sender's processor writes the second
//! half meanwhile, and says `WRITTEN`. Whatever fails, `CLEAR` has the bytes sent in packets instead.
#![allow(unsafe_code)]

use std::{io, ptr};

use ucrux_uct::{Error, Passage, Result};

use super::{
    Engine,
    lane::Packet,
    peer::{Job, Peer},
    request::{Awaits, Request, RequestId, Step},
};
use crate::{
    Buffer,
    wire::{self, Reader},
};

/// The first byte of an offer of this kind. No resource has that number.
const MARK: u8 = u8::MAX;
/// From this length on, the sender's help is worth a system call and two packets.
const SHARED_FROM: usize = 32 << 10;
/// The halves meet at a multiple of this in the receiver's memory, so they share no cache line.
const SEAM: usize = 4096;

/// How single copies stand with one peer.
#[derive(Default)]
pub(super) struct SingleCopy {
    was_tried: bool,
    /// Dropping it takes back every buffer that was lent to the peer.
    passage: Option<Box<Passage>>,
    /// Why there are none, although the transport has them.
    pub(super) refusal: Option<Box<str>>,
}

impl SingleCopy {
    fn refuse(&mut self, why: impl std::fmt::Display) {
        self.refusal.get_or_insert_with(|| {
            let reason = format!(
                "a single copy is impossible, since {why}; allow both processes to trace each \
                 other, or set SHM_SINGLE_COPY=n"
            );
            tracing::info!("{reason}");
            reason.into()
        });
    }

    /// Only a bad address says nothing about the next copy.
    fn note(&mut self, error: &io::Error) {
        if !Passage::is_bad_address(error) {
            self.refuse(format_args!("the system refuses it ({error})"));
        }
    }

    /// Ends the peer's access to this process's memory.
    pub(super) fn close(&mut self) {
        (self.was_tried, self.passage) = (true, None);
    }
}

impl Peer {
    /// Whether an open peer's long messages take one copy, as far as is known; or why they cannot.
    pub(super) fn has_single_copy(&self) -> Result<bool, String> {
        match &self.single_copy {
            SingleCopy {
                refusal: Some(reason),
                ..
            } => Err(reason.to_string()),
            SingleCopy {
                was_tried: true,
                passage,
                ..
            } => Ok(passage.is_some()),
            _ => (self.lanes[0].endpoint.passage())
                .map(|passage| passage.is_some())
                .map_err(|reason| reason.to_string()),
        }
    }
}

/// What is left of one side's part of a copy.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// Of the message's first byte, in the other process.
    address: u64,
    next: usize,
    end: usize,
}

impl Request {
    /// Takes the next piece of this side's part: its bytes here, and its address at the peer.
    fn next_piece(&mut self) -> (*mut [u8], u64) {
        let part = self.part.as_mut().expect("set with the step");
        let (start, len) = (part.next, Passage::MAX_COPY.min(part.end - part.next));
        part.next += len;
        if part.next == part.end {
            self.step = Step::Done;
        }
        let bytes = ptr::slice_from_raw_parts_mut(self.buffer.as_ptr().wrapping_add(start), len);
        (bytes, part.address.wrapping_add(start as u64))
    }
}

fn is_one_host_piece(buffer: &Buffer) -> bool {
    !buffer.is_list() && !buffer.is_on_device()
}

fn address_of(buffer: &Buffer) -> u64 {
    buffer.as_ptr().expose_provenance() as u64
}

impl Engine {
    /// The passage to an open peer, unless it is known not to work. The first use opens it.
    fn passage(&mut self, index: usize) -> Option<&Passage> {
        let peer = &mut self.peers[index];
        let state = &mut peer.single_copy;
        if !std::mem::replace(&mut state.was_tried, true) {
            match peer.lanes[0].endpoint.passage() {
                Ok(passage) => state.passage = passage.map(Box::new),
                Err(reason) => state.refusal = Some(reason.to_string().into()),
            }
        }
        state.passage.as_deref().filter(|_| state.refusal.is_none())
    }

    /// Counts a message that takes two copies against the user's wish, or forbids it.
    fn allow_two_copies(&mut self, index: usize) -> Result<()> {
        match &self.peers[index].single_copy.refusal {
            Some(reason) if self.context.0.strict => {
                tracing::warn!("{reason} (STRICT=y forbids slower paths)");
                return Err(Error::Unsupported);
            }
            Some(_) => self.tallies.fallbacks += 1,
            None => {}
        }
        Ok(())
    }

    /// The offer of a send's buffer, if the peer can read it: the mark, our door, the address.
    pub(super) fn offer_address(&mut self, slot: usize) -> Result<Option<[u8; 17]>> {
        let request = &self.requests[slot];
        let (index, address) = (request.peer, address_of(&request.buffer));
        if !is_one_host_piece(&request.buffer) {
            return Ok(None);
        }
        let Some(door) = self.passage(index).map(Passage::door) else {
            return self.allow_two_copies(index).map(|()| None);
        };
        let mut offer = [MARK; 17];
        offer[1..9].copy_from_slice(&door.to_le_bytes());
        offer[9..].copy_from_slice(&address.to_le_bytes());
        Ok(Some(offer))
    }

    /// Starts the receive in `slot` on `offer`, and tells whether that was of this kind.
    pub(super) fn take_address(&mut self, slot: usize, offer: &[u8]) -> bool {
        let words = offer.strip_prefix(&[MARK]).map(|it| Reader(it).words());
        let Some(Ok([door, address])) = words else {
            return false;
        };
        let index = self.requests[slot].peer;
        let connected = self.passage(index);
        match connected.map(|passage| passage.connect(door).map(|()| passage.door())) {
            Some(Ok(our_door)) if is_one_host_piece(&self.requests[slot].buffer) => {
                self.start_reading(slot, our_door, address);
                return true;
            }
            Some(Err(error)) => self.peers[index].single_copy.note(&error),
            _ => {}
        }
        match self.allow_two_copies(index) {
            Ok(()) => self.ask_for_packets(slot),
            Err(error) => self.decline(slot, error),
        }
        true
    }

    fn start_reading(&mut self, slot: usize, door: u64, address: u64) {
        let request = &mut self.requests[slot];
        let (index, id, len) = (request.peer, request.id, request.len);
        let into = address_of(&request.buffer);
        let (next, end) = match len >= SHARED_FROM {
            true => (0, len / 2 - (into as usize + len / 2) % SEAM),
            false => (0, len),
        };
        request.part = Some(Part { address, next, end });
        (request.step, request.awaits) = (Step::Read, Awaits::Nothing);
        if end < len {
            request.awaits = Awaits::Written;
            let words = [request.partner, id.0, door, into, end as u64, len as u64];
            self.tell(index, Packet::new(wire::SHARE, 0, words));
        }
        self.tallies.single_copies += 1;
        self.reply(index, Job::Request(id));
    }

    pub(super) fn read_piece(&mut self, slot: usize) {
        let request = &mut self.requests[slot];
        let (into, address) = request.next_piece();
        let state = &mut self.peers[request.peer].single_copy;
        let passage = state.passage.as_ref().expect("open while the peer is");
        // SAFETY: the piece lies in one host buffer, which the receive owns and has not lent out.
        if let Err(error) = unsafe { passage.read(address, into) } {
            state.note(&error);
            self.ask_for_packets(slot);
        }
    }

    pub(super) fn on_share(&mut self, index: usize, mut body: Reader<'_>) -> Result<()> {
        let [id, partner, door, address, next, end] = body.words()?;
        let Some(slot) = self.slot_of(index, RequestId(id)) else {
            return Ok(());
        };
        let (request, state) = (&mut self.requests[slot], &self.peers[index].single_copy);
        let passage = state.passage.as_ref().ok_or(Error::Protocol)?;
        let is_inside = next < end && end <= request.buffer.len() as u64;
        if !(request.awaits_match() && is_inside && is_one_host_piece(&request.buffer)) {
            return Err(Error::Protocol);
        }
        let (next, end) = (next as usize, end as usize);
        (request.partner, request.part) = (partner, Some(Part { address, next, end }));
        match passage.connect(door) {
            Ok(()) => {
                request.step = Step::Write;
                self.reply(index, Job::Request(RequestId(id)));
            }
            failed => self.report_writing(slot, failed),
        }
        Ok(())
    }

    pub(super) fn write_piece(&mut self, slot: usize) {
        let request = &mut self.requests[slot];
        let (from, address) = request.next_piece();
        let passage = self.peers[request.peer].single_copy.passage.as_ref();
        let passage = passage.expect("open while the peer is");
        // SAFETY: the peer lent these bytes in `SHARE`, and keeps them until `WRITTEN` or until it
        // has closed its end.
        let written = unsafe { passage.write(from, address) };
        if written.is_err() || request.step == Step::Done {
            self.report_writing(slot, written);
        }
    }

    fn report_writing(&mut self, slot: usize, written: io::Result<()>) {
        let request = &mut self.requests[slot];
        let (index, partner) = (request.peer, request.partner);
        request.step = Step::Done;
        if let Err(error) = &written {
            self.peers[index].single_copy.note(error);
        }
        let has_failed = written.is_err().into();
        self.tell(index, Packet::new(wire::WRITTEN, has_failed, [partner]));
    }

    pub(super) fn on_written(
        &mut self,
        index: usize,
        has_failed: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let slot = self.slot_of(index, RequestId(body.word()?));
        // The receive may have asked for packets meanwhile.
        match slot.filter(|&slot| self.requests[slot].awaits == Awaits::Written) {
            Some(slot) if has_failed != 0 => self.ask_for_packets(slot),
            Some(slot) => {
                self.requests[slot].awaits = Awaits::Nothing;
                self.try_finish(slot);
            }
            None => {}
        }
        Ok(())
    }

    /// Notes that the peer's system refuses single copies. It fails if two copies are forbidden.
    pub(super) fn note_peer_refusal(&mut self, index: usize) -> Result<()> {
        let state = &mut self.peers[index].single_copy;
        if state.passage.is_some() {
            state.refuse("the peer's system refuses it");
            return self.allow_two_copies(index);
        }
        Ok(())
    }
}
