//! Messages whose bytes wait at the sender until a receive matches them.
//!
//! The sender announces the message and, where a path can read its buffer, offers a key to it: the
//! number of its resource, an offset, and the key. The receiver either fetches the bytes and sends
//! `ACK`, or sends `CLEAR` and gets them as `DATA`. Within a host the offer is instead for a
//! [single copy](super::single_copy).

use std::sync::{Arc, OnceLock};

use smallvec::smallvec;
use ucrux_uct::{Access, Error, MemoryType, Result};

use super::{
    Engine,
    lane::Packet,
    peer::Job,
    request::{Awaits, RequestId, Step},
    transfer::Transfer,
};
use crate::{
    Buffer, Page, RemoteKey,
    key::Key,
    wire::{self, Reader, flags},
};

/// From here on, fetching a registered buffer beats copying it through a network device.
const REGISTERED_RENDEZVOUS: usize = 16 << 10;

impl Engine {
    /// The length from which `buffer` is sent by rendezvous.
    pub(super) fn rendezvous_from(&self, index: usize, buffer: &Buffer) -> usize {
        let usual = self.peers[index].rendezvous_from;
        if buffer.is_on_device() {
            return super::device::RENDEZVOUS_FROM;
        }
        let is_registered = |local| buffer.registration(&self.context, local).is_some();
        if buffer.len() >= REGISTERED_RENDEZVOUS
            && self.context.0.settings.rndv_thresh.value().is_none()
            && self.bulk_resource(index).is_some_and(is_registered)
        {
            return usual.min(REGISTERED_RENDEZVOUS);
        }
        usual
    }

    pub(super) fn offer(&mut self, slot: usize, len: usize) -> Result<()> {
        let fallbacks = self.tallies.fallbacks;
        // A short message is here only for lack of credit, and is not worth an offer.
        let request = &self.requests[slot];
        let is_long = len > 0 && len >= self.rendezvous_from(request.peer, &request.buffer);
        let address = is_long
            .then(|| self.offer_address(slot))
            .transpose()?
            .flatten();
        let key = (is_long && address.is_none()).then(|| self.expose(slot, len));
        if self.tallies.fallbacks > fallbacks && self.context.0.strict {
            return Err(Error::Unsupported);
        }
        let key = key.flatten().unwrap_or_default();
        let offer = address.as_ref().map_or(&key[..], |address| address);
        let request = &mut self.requests[slot];
        let peer = &mut self.peers[request.peer];
        let (envelope, lane) = (request.envelope, &peer.lanes[0]);
        let header = peer.header(envelope.flags | flags::RENDEZVOUS);
        let words = [envelope.tag, envelope.data, len as u64, request.id.0];
        lane.send(wire::MESSAGE, header, &words, offer)?;
        peer.sent_envelope = envelope;
        (request.step, request.awaits) = (Step::Done, Awaits::Match);
        self.tallies.rendezvous += 1;
        Ok(())
    }

    /// Makes a send's buffer readable by the peer, and returns the offer.
    fn expose(&mut self, slot: usize, len: usize) -> Option<Vec<u8>> {
        let request = &self.requests[slot];
        if request.buffer.is_list() {
            return None;
        }
        let local = match request.buffer.memory_type() {
            MemoryType::Host => self.bulk_resource(request.peer),
            other => self.device_resource(request.peer, other),
        }?;
        let request = &mut self.requests[slot];
        let (key, offset) = match request.buffer.registration(&self.context, local) {
            Some((region, offset)) if region.access().contains(Access::READ) => {
                (region.pack_key(), offset)
            }
            _ => {
                if request.exposed.is_none() {
                    let md = self.ifaces[local].md();
                    let registered = md.register(request.buffer.share(0..len), Access::READ);
                    self.tallies.registrations += 1;
                    self.tallies.fallbacks += u64::from(registered.is_err());
                    request.exposed = registered.ok();
                }
                (request.exposed.as_ref()?.pack_key(), 0)
            }
        };
        let mut offer = vec![local as u8];
        wire::put_words(&mut offer, &[offset as u64]);
        offer.extend(key);
        Some(offer)
    }

    /// Starts moving the bytes of a rendezvous that the receive in `slot` has matched.
    pub(super) fn fetch(&mut self, slot: usize, offer: &[u8]) {
        let request = &self.requests[slot];
        let (index, id, len, partner) = (request.peer, request.id, request.len, request.partner);
        if len == 0 {
            self.tell(index, Packet::ack(partner, Ok(()), 0));
            self.requests[slot].awaits = Awaits::Nothing;
            return self.try_finish(slot);
        }
        if self.take_address(slot, offer) {
            return;
        }
        let offer = self.take_offer(index, Reader(offer));
        let Some((key, remote)) = offer.filter(|(key, _)| self.can_fetch(slot, key)) else {
            return self.ask_for_packets(slot);
        };
        let request = &mut self.requests[slot];
        request.transfer = Some(Transfer::new(
            key.at(0),
            smallvec![Page::new(0, remote, len)],
        ));
        (request.step, request.awaits) = (Step::Transfer, Awaits::Nothing);
        self.reply(index, Job::Request(id));
    }

    /// Has the whole message of the receive in `slot` sent as `DATA`.
    pub(super) fn ask_for_packets(&mut self, slot: usize) {
        let request = &mut self.requests[slot];
        (request.step, request.awaits, request.part) = (Step::Done, Awaits::Data, None);
        let (index, words) = (
            request.peer,
            [request.partner, request.id.0, request.len as u64],
        );
        let is_refused = self.peers[index].single_copy.refusal.is_some();
        self.tell(index, Packet::new(wire::CLEAR, is_refused.into(), words));
    }

    /// Fails both sides of a rendezvous, none of whose bytes are moving.
    pub(super) fn decline(&mut self, slot: usize, error: Error) {
        let request = &self.requests[slot];
        self.tell(request.peer, Packet::ack(request.partner, Err(error), 0));
        self.fail(slot, error);
    }

    /// Whether the receive in `slot` can use an offer, which matters where device memory takes part.
    fn can_fetch(&mut self, slot: usize, key: &RemoteKey) -> bool {
        let (request, route) = (
            &mut self.requests[slot],
            key.0.route.get().and_then(Option::as_ref),
        );
        let route = route.expect("an offer that was taken has a route");
        let local = self.peers[request.peer].lanes[route.lane].local;
        if !request.buffer.is_on_device() && !self.context.0.resources[local].is_for_device() {
            return true;
        }
        let (mut buffer, whole) = (
            std::mem::take(&mut request.buffer),
            [Page::new(0, 0, request.len)],
        );
        let is_direct = self.goes_directly(slot, (&mut buffer, &whole), route);
        self.requests[slot].buffer = buffer;
        is_direct
    }

    fn take_offer(&mut self, index: usize, mut offer: Reader<'_>) -> Option<(RemoteKey, u64)> {
        let (remote, offset) = (offer.byte().ok()?.into(), offer.word().ok()?);
        let route = self.find_route(index, [(remote, offer.0)].into_iter())?;
        let peer = &self.peers[index];
        let resource = &self.context.0.resources[peer.lanes[route.lane].local];
        if !super::transfer::can_get(&route) || (resource.is_rdma_device() && !peer.use_device_rdma)
        {
            return None;
        }
        let key = Key {
            holder: (self.address.worker, peer.id),
            id: 0,
            origin: 0,
            len: route.key.len(),
            access: Access::READ,
            memory_type: route.key.memory_type(),
            parts: Vec::new(),
            route: OnceLock::from(Some(route)),
        };
        Some((RemoteKey(Arc::new(key)), offset))
    }

    pub(super) fn on_clear(
        &mut self,
        index: usize,
        is_refused: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let [id, partner, len] = body.words()?;
        let Some(slot) = self.slot_of(index, RequestId(id)) else {
            return Ok(());
        };
        let request = &mut self.requests[slot];
        if !request.awaits_match() || !(1..=request.len as u64).contains(&len) {
            return Err(Error::Protocol);
        }
        (request.partner, request.len, request.moved) = (partner, len as usize, 0);
        (request.step, request.awaits) = (Step::Stream, Awaits::Nothing);
        match (is_refused != 0).then(|| self.note_peer_refusal(index)) {
            Some(Err(error)) => self.decline(slot, error),
            _ => self.reply(index, Job::Request(RequestId(id))),
        }
        Ok(())
    }

    /// Takes the next fragment of a rendezvous or an emulated get.
    pub(super) fn on_data(
        &mut self,
        index: usize,
        padding: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let id = RequestId(body.word()?);
        body.bytes(padding as usize)?;
        let Some(slot) = self.slot_of(index, id) else {
            return Ok(());
        };
        let (request, fragment) = (&mut self.requests[slot], body.0);
        if request.result.is_err() && request.awaits == Awaits::Nothing {
            return Ok(());
        }
        if request.awaits != Awaits::Data
            || fragment.len() > request.len.saturating_sub(request.moved)
        {
            return Err(Error::Protocol);
        }
        let is_staged = request.buffer.is_on_device() && !request.buffer.is_list();
        let written = match &mut request.transfer {
            _ if is_staged => self.store_on_device(slot, fragment),
            Some(transfer) => transfer.fill(&mut request.buffer, fragment),
            None => request.buffer.write(request.moved, fragment),
        };
        let request = &mut self.requests[slot];
        request.result = request.result.and(written);
        request.moved += fragment.len();
        if request.moved == request.len {
            request.awaits = Awaits::Nothing;
            self.try_finish(slot);
        }
        Ok(())
    }
}
