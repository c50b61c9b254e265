//! Routing packets: to their connection, and then to their protocol.

use ucrux_uct::{Error, Result};
use zerocopy::little_endian::U64;

use super::{Engine, OperationId, Peer, Shared};
use crate::{
    Envelope, PeerId,
    connection::{Connection, State, answer_stray_probe},
    context::ResourceId,
    protocol::{Protocol, active::Delivery, flush::Answer, incoming, rma::Serve, tag::Tags},
    request::Slot,
    wire::{self, Kind, Prefix, Question, take},
};

/// A message for a receive, which is all in one packet.
pub(crate) struct Whole<'a> {
    pub(crate) envelope: Envelope,
    /// The sender's operation, if that waits to hear of the match.
    pub(crate) ack: Option<U64>,
    pub(crate) payload: &'a [u8],
}

/// The packet that a `Sequenced` one carries.
type Inner<'a> = (Kind, &'a [u8]);

impl Engine {
    /// Counts a packet if it is the usual one: a whole message for a receive, next on its connection,
    /// for which no credit is due. The caller must give it to a receive, or to [`match_whole`](Self::match_whole).
    #[inline(always)]
    pub(crate) fn accept<'a>(
        &mut self,
        kind: Kind,
        resource: ResourceId,
        packet: &'a [u8],
    ) -> Option<(Whole<'a>, PeerId)> {
        let (prefix, whole) = split_whole(kind, packet)?;
        let Connection {
            link, receiving, ..
        } = &mut self.peers.at(prefix.index())?.connection;
        if !link.expects(prefix, resource) || !receiving.spend_without_review(whole.payload.len()) {
            return None;
        }
        link.count_received();
        Some((whole, link.peer))
    }

    /// Matches the message of a packet that was [accepted](Self::accept), or keeps it.
    #[inline(always)]
    pub(crate) fn match_whole(&mut self, whole: Whole<'_>, source: PeerId) {
        let Whole {
            envelope,
            ack,
            payload,
        } = whole;
        let message = self.tags.arrival(envelope, payload.len(), source);
        let from = &mut self.peers[source].connection;
        if let Err(cause) = (self.tags).on_whole(message, ack, payload, from, &mut self.shared) {
            self.cut_off(source, cause);
        }
    }

    /// Handles an `Ack` if it ends a short synchronous send, and nothing else waits on its connection.
    /// Gives the send, for the caller to report.
    #[inline(always)]
    pub(crate) fn accept_ack(&mut self, resource: ResourceId, mut packet: &[u8]) -> Option<Slot> {
        let prefix = Prefix(take::<U64>(&mut packet).ok()?.get());
        let peer = self.peers.at(prefix.index())?;
        if !peer.connection.link.expects(prefix, resource)
            || peer.operations.has_any_but_synchronous()
        {
            return None;
        }
        let sent = peer.take_matched(take(&mut packet).ok()?, &mut self.shared)?;
        peer.connection.link.count_received();
        // A reply often follows the word that its request was matched.
        if peer.operations.len() == 0 {
            self.shared.deferred.expect_lone_message();
        }
        Some(sent)
    }

    /// Handles any packet that arrived on `resource`. Gives an active message that is ready with it.
    #[inline(always)]
    pub(crate) fn on_packet<'a>(
        &mut self,
        kind: Kind,
        resource: ResourceId,
        mut packet: &'a [u8],
    ) -> Option<Delivery<'a>> {
        let mut prefix = Prefix(take(&mut packet).map_or(0, U64::get));
        if prefix.has_alias() {
            prefix = self.peers.resolve(prefix, &mut self.shared);
        }
        if let Some(peer) = self.peers.at(prefix.index())
            && kind != Kind::Abort
            && peer.connection.link.expects(prefix, resource)
        {
            peer.connection.link.count_received();
            return match route(kind, packet, peer, &mut self.tags, &mut self.shared) {
                Ok(delivery) => delivery,
                Err(cause) => {
                    let id = peer.connection.peer();
                    self.cut_off(id, cause);
                    None
                }
            };
        }
        self.on_stray(kind, prefix, packet, resource);
        None
    }

    /// Handles a packet of a connection's rails. Gives its peer, and the packet inside it if that is the next.
    pub(crate) fn on_rails_packet<'a>(
        &mut self,
        kind: Kind,
        resource: ResourceId,
        mut packet: &'a [u8],
    ) -> Option<(PeerId, Option<Inner<'a>>)> {
        let (prefix, shared) = (
            Prefix(take(&mut packet).map_or(0, U64::get)),
            &mut self.shared,
        );
        let peer =
            (self.peers.at(prefix.index())).filter(|it| it.connection.link.own_id == prefix.id());
        let has_ended =
            (peer.as_ref()).is_none_or(|it| matches!(it.connection.link.state, State::Ended(_)));
        if has_ended && kind == Kind::Probe {
            answer_stray_probe(prefix.id(), resource, packet, shared);
        }
        let Some(peer) = peer.filter(|_| !has_ended || kind == Kind::Sequenced) else {
            shared.counters.dropped += 1;
            return None;
        };
        let id = peer.connection.peer();
        match peer
            .connection
            .on_rails_packet((kind, resource), packet, shared)
        {
            Ok(next) => {
                let rails = peer.connection.link.rails.as_ref();
                if kind != Kind::Sequenced || rails.is_some_and(|it| it.set.table.owes_ack()) {
                    peer.serve_rails(false, shared);
                }
                Some((id, next))
            }
            Err(cause) => {
                self.cut_off(id, cause);
                None
            }
        }
    }

    /// The next packet of `id`'s rails, if it has overtaken the one before it.
    pub(crate) fn take_overtaker(&mut self, id: PeerId) -> Option<(Kind, Vec<u8>)> {
        let link = &mut self.peers.get_mut(id)?.connection.link;
        link.rails.as_mut()?.reorder.take_next()
    }

    /// Handles a packet that `id`'s rails have put in order.
    pub(crate) fn on_ordered<'a>(
        &mut self,
        id: PeerId,
        kind: Kind,
        body: &'a [u8],
    ) -> Option<Delivery<'a>> {
        let peer = (self.peers.get_mut(id)).filter(|it| it.connection.link.inbound().is_some())?;
        peer.connection.link.count_received();
        route(kind, body, peer, &mut self.tags, &mut self.shared).unwrap_or_else(|cause| {
            self.cut_off(id, cause);
            None
        })
    }

    /// Handles a packet that is not the next of any connection on its interface.
    #[cold]
    fn on_stray(&mut self, kind: Kind, prefix: Prefix, mut payload: &[u8], resource: ResourceId) {
        let peer = self.peers.at(prefix.index());
        let Some(peer) = peer.filter(|it| prefix.id() == it.connection.link.own_id) else {
            return self.shared.counters.dropped += 1;
        };
        let (connection, is_unique) = (&mut peer.connection, peer.listing.is_none());
        let (id, inbound) = (connection.peer(), connection.link.inbound());
        // An abort takes a new lane, which a transport that pairs endpoints cannot give it.
        let is_fixed = |it| {
            connection.link.has_received()
                && self.shared.resource(it).introduces()
                && connection.link.rails.is_none()
        };
        match kind {
            Kind::Abort if inbound.is_none_or(|it| it == resource || !is_fixed(it)) => {
                match take(&mut payload) {
                    Ok(abort) => connection.on_abort(abort, is_unique, &mut self.shared),
                    Err(_) => self.shared.counters.dropped += 1,
                }
            }
            _ if kind != Kind::Abort && inbound == Some(resource) => {
                let cause = connection.link.ensure_alive().err();
                self.cut_off(id, cause.unwrap_or(Error::Protocol));
            }
            _ => self.shared.counters.dropped += 1,
        }
    }
}

/// An error ends the connection.
#[inline(always)]
fn route<'a>(
    kind: Kind,
    mut payload: &'a [u8],
    peer: &mut Peer,
    tags: &mut Tags,
    shared: &mut Shared,
) -> Result<Option<Delivery<'a>>> {
    if let Some(Whole {
        envelope,
        ack,
        payload,
    }) = take_whole(kind, payload)?
    {
        let connection = &mut peer.connection;
        let message = tags.arrival(envelope, payload.len(), connection.peer());
        tags.on_whole(message, ack, payload, connection, shared)?;
        return connection.take_credit(payload.len(), shared).map(|()| None);
    }
    match kind {
        Kind::Active => {
            let (packet, source) = (take(&mut payload)?, peer.connection.peer());
            peer.connection.tallies.received.add(payload.len());
            Ok(Some(Delivery::short(packet, payload, source)))
        }
        Kind::Ack => {
            peer.on_ack(take(&mut payload)?, shared)?;
            peer.send_queued(shared);
            Ok(None)
        }
        Kind::Stream => {
            (peer.stream).on_bytes(payload, &mut peer.connection, shared)?;
            (peer.connection.take_credit(payload.len(), shared)).map(|()| None)
        }
        Kind::Message => incoming::on_message(take(&mut payload)?, payload, tags, peer, shared),
        Kind::Fragment => incoming::on_fragment(take(&mut payload)?, payload, peer, shared),
        _ => route_to_peer(kind, payload, peer, shared).map(|()| None),
    }
}

/// The parts of a packet that is a whole message for a receive.
#[inline(always)]
fn split_whole(kind: Kind, mut packet: &[u8]) -> Option<(Prefix, Whole<'_>)> {
    if kind == Kind::Tagged {
        // Taken together, they need one check of the length.
        let [prefix, tag] = take::<[U64; 2]>(&mut packet).ok()?;
        let (envelope, ack, payload) = (tag.get().into(), None, packet);
        return Some((
            Prefix(prefix.get()),
            Whole {
                envelope,
                ack,
                payload,
            },
        ));
    }
    let prefix = Prefix(take::<U64>(&mut packet).ok()?.get());
    Some((prefix, take_whole(kind, packet).ok()??))
}

/// Reads what follows a packet's prefix, if its kind is a whole message for a receive.
#[inline(always)]
fn take_whole(kind: Kind, mut payload: &[u8]) -> Result<Option<Whole<'_>>> {
    let (envelope, ack) = match kind {
        Kind::Tagged => (take::<wire::Tagged>(&mut payload)?.tag.get().into(), None),
        Kind::TaggedData => {
            let wire::TaggedData { tag, data } = take(&mut payload)?;
            (Envelope::tagged(tag.get()).with_data(data.get()), None)
        }
        Kind::Untagged => (Envelope::untagged(), None),
        Kind::Synchronous => {
            let wire::Synchronous { tag, operation } = take(&mut payload)?;
            (tag.get().into(), Some(operation))
        }
        _ => return Ok(None),
    };
    Ok(Some(Whole {
        envelope,
        ack,
        payload,
    }))
}

/// Handles the packets that concern nothing but their own connection.
#[inline(never)]
fn route_to_peer(
    kind: Kind,
    mut payload: &[u8],
    peer: &mut Peer,
    shared: &mut Shared,
) -> Result<()> {
    let connection = &mut peer.connection;
    let id = |operation: U64| OperationId::from_bits(operation.get());
    match kind {
        Kind::Rtr => {
            let rtr: wire::Rtr = take(&mut payload)?;
            peer.on_event(id(rtr.sender), shared, |it, turn| {
                it.on_rtr(rtr, payload, turn)
            })?;
        }
        Kind::Data => {
            let data: wire::Data = take(&mut payload)?;
            wire::take_bytes(&mut payload, data.padding.into())?;
            peer.on_event(id(data.operation), shared, |it, turn| {
                it.on_data(data.offset.get(), payload, turn)
            })?;
        }
        Kind::Query => {
            let query: wire::Query = take(&mut payload)?;
            let question = query.question()?;
            if question == Question::Close {
                connection.holds.hear_of_close();
            }
            let ack = peer.target.answer(question, query.operation, shared);
            let answer = Answer::new(ack, question, &mut connection.order)?;
            peer.reply(Protocol::Answer(answer), shared);
        }
        Kind::Credit => connection.sending.on_credit(take(&mut payload)?),
        Kind::Served => {
            let wire::Served { count } = take(&mut payload)?;
            connection.sending.on_served(count.get())?;
        }
        Kind::Hold => peer.on_hold(take::<wire::Hold>(&mut payload)?.count.get(), shared),
        // Ending the connection now would cancel the flush of this side's own goodbye.
        Kind::Goodbye if connection.holds.has_said_goodbye() => {
            connection.holds.has_heard_goodbye = true
        }
        Kind::Goodbye => {
            peer.stream.has_ended = true;
            return Err(Error::PeerClosed);
        }
        Kind::Put => {
            return peer
                .target
                .on_put(take(&mut payload)?, payload, connection, shared);
        }
        Kind::Get => {
            let serve = Serve::new(take(&mut payload)?, payload, connection)?;
            peer.reply(Protocol::Serve(serve), shared);
        }
        Kind::Atomic => peer
            .target
            .on_atomic(take(&mut payload)?, connection, shared)?,
        _ => return Err(Error::Protocol),
    }
    peer.check_backlog()?;
    peer.send_queued(shared);
    Ok(())
}
