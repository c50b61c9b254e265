//! Receiving a message that has the general header, and putting its fragments together.

use std::borrow::Cow;

use ucrux_uct::{Error, Result};
use zerocopy::little_endian::U64;

use super::{
    active::{Assembly, Delivery, MAX_AM_HEADER},
    rendezvous::Rts,
    tag::Tags,
};
use crate::{
    Envelope, MessageInfo,
    connection::State,
    engine::{Peer, Shared},
    request::{Landing, Slot},
    wire::{self, channel, flags},
};

/// The message of a peer whose fragments are arriving. There is one at a time.
pub(crate) struct Incoming {
    /// The sender's operation.
    operation: U64,
    /// How many bytes have come, and how many there are in all.
    offset: usize,
    len: usize,
    acks_delivery: bool,
    destination: Destination,
}

pub(super) enum Destination {
    /// With the first error that its buffer gave.
    Receive(Slot, Result<()>),
    Unexpected(Vec<u8>, Landing),
    Handler(Assembly),
    Stream,
}

/// Takes a message's first packet. Gives an active message that is whole with it.
pub(crate) fn on_message<'a>(
    head: wire::Message,
    mut payload: &'a [u8],
    tags: &mut Tags,
    peer: &mut Peer,
    shared: &mut Shared,
) -> Result<Option<Delivery<'a>>> {
    let has = |flag| head.flags & flag != 0;
    let (len, header_len) = (head.len.get() as usize, usize::from(head.header_len));
    let source = wire::take_bytes(&mut payload, head.source_len.into())?;
    let (longest_header, longest_body) = match head.channel {
        channel::ACTIVE => (
            MAX_AM_HEADER,
            shared.settings().am_max_size.0.max(payload.len()),
        ),
        _ => (0, shared.budget.window),
    };
    let body_len = if has(flags::RENDEZVOUS) { 0 } else { len };
    let total = header_len.saturating_add(body_len);
    if peer.incoming.is_some()
        || source.len() > wire::MAX_SOURCE
        || header_len > longest_header
        || body_len > longest_body
        || payload.len() > total
    {
        return Err(Error::Protocol);
    }
    let rts = has(flags::RENDEZVOUS).then(|| Rts::new(head.operation, len, source));
    if peer.connection.holds.has_said_goodbye() && (rts.is_some() || payload.len() < total) {
        // The peer stops when it reads the goodbye, so a receive that took this might never be filled.
        peer.connection.link.stop_receiving();
        return Ok(None);
    }
    if rts.is_some() || head.channel == channel::ACTIVE {
        peer.connection.tallies.received.add(len);
    }
    let mut delivery = None;
    let destination = match (head.channel, rts) {
        (channel::ACTIVE, rts) if payload.len() == total => {
            let (header, body) = payload.split_at(header_len);
            let content = (Cow::Borrowed(header), Cow::Borrowed(body));
            delivery = Some(Delivery::new(&head, content, rts, peer, shared)?);
            None
        }
        (channel::ACTIVE, rts) => Some(Destination::Handler(Assembly::new(head, rts, shared)?)),
        (channel::STREAM, Some(rts)) => return peer.on_stream_rts(rts, shared).map(|()| None),
        (channel::STREAM, None) => Some(Destination::Stream),
        (channel::STREAM_END, None) if total == 0 => {
            peer.on_stream_end(shared);
            None
        }
        (channel::TAGGED | channel::UNTAGGED, rts) => {
            let message = tags.arrival(envelope_of(&head), len, peer.connection.peer());
            let ack = has(flags::ACK_MATCH).then_some(head.operation);
            match rts {
                Some(rts) => return tags.on_rts(message, rts, peer, shared).map(|()| None),
                None => start_eager(message, ack, payload, tags, peer, shared)?,
            }
        }
        _ => return Err(Error::Protocol),
    };
    if !matches!(head.channel, channel::ACTIVE | channel::STREAM_END) {
        peer.connection.take_credit(len, shared)?;
    }
    let Some(destination) = destination else {
        if has(flags::ACK_DELIVERY) {
            (peer.connection).send_control(wire::Ack::new(head.operation, Ok(())), shared);
        }
        return Ok(delivery);
    };
    peer.incoming = Some(Box::new(Incoming {
        operation: head.operation,
        offset: 0,
        len: total,
        acks_delivery: has(flags::ACK_DELIVERY),
        destination,
    }));
    let delivery = take_bytes(payload, peer, shared)?;
    // Nothing says when the rest would stop coming from a peer that has ended.
    if let State::Ended(cause) = peer.connection.link.state {
        Incoming::fail(&mut peer.incoming, cause, shared);
    }
    Ok(delivery)
}

fn envelope_of(head: &wire::Message) -> Envelope {
    let envelope = match head.channel {
        channel::TAGGED => Envelope::tagged(head.tag.get()),
        _ => Envelope::untagged(),
    };
    match head.flags & flags::HAS_DATA {
        0 => envelope,
        _ => envelope.with_data(head.data.get()),
    }
}

/// Matches an eager message. Gives where its bytes go, unless `payload` was all of them.
fn start_eager(
    message: MessageInfo,
    ack: Option<U64>,
    payload: &[u8],
    tags: &mut Tags,
    peer: &mut Peer,
    shared: &mut Shared,
) -> Result<Option<Destination>> {
    let connection = &mut peer.connection;
    if payload.len() == message.len {
        return (tags.on_whole(message, ack, payload, connection, shared)).map(|()| None);
    }
    tags.on_start(message, ack, connection, shared).map(Some)
}

/// Takes the next fragment. Gives an active message that is whole with it.
pub(crate) fn on_fragment(
    fragment: wire::Fragment,
    mut payload: &[u8],
    peer: &mut Peer,
    shared: &mut Shared,
) -> Result<Option<Delivery<'static>>> {
    wire::take_bytes(&mut payload, fragment.padding.into())?;
    match &peer.incoming {
        Some(incoming)
            if (fragment.operation, fragment.offset.get())
                == (incoming.operation, incoming.offset as u64)
                && payload.len() <= incoming.len - incoming.offset =>
        {
            take_bytes(payload, peer, shared)
        }
        // The message has failed with the connection.
        None if peer.connection.link.ensure_alive().is_err() => Ok(None),
        _ => Err(Error::Protocol),
    }
}

fn take_bytes(
    bytes: &[u8],
    peer: &mut Peer,
    shared: &mut Shared,
) -> Result<Option<Delivery<'static>>> {
    let incoming = peer.incoming.as_mut().expect("a message is arriving");
    match &mut incoming.destination {
        Destination::Receive(receive, result) => {
            *result = result.and_then(|()| receive.buffer().write(incoming.offset, bytes));
        }
        Destination::Unexpected(kept, _) => kept.extend_from_slice(bytes),
        Destination::Handler(assembly) => assembly.push(bytes)?,
        Destination::Stream => (peer.stream).on_bytes(bytes, &mut peer.connection, shared)?,
    }
    incoming.offset += bytes.len();
    let Some(whole) = peer.incoming.take_if(|it| it.offset == it.len) else {
        return Ok(None);
    };
    if whole.acks_delivery {
        (peer.connection).send_control(wire::Ack::new(whole.operation, Ok(())), shared);
    }
    match whole.destination {
        Destination::Receive(mut receive, result) => {
            let moved = result.map(|()| whole.len.min(receive.buffer().len()));
            shared.requests.complete_transfer(receive, moved);
        }
        Destination::Unexpected(kept, landing) => landing.fill(Ok(kept), &mut shared.requests),
        Destination::Handler(assembly) => return assembly.finish(peer, shared).map(Some),
        Destination::Stream => {}
    }
    // A close may have been waiting for the message.
    peer.send_queued(shared);
    Ok(None)
}

impl Incoming {
    /// Fails the message, if a receive waits for it or may. Any other goes on, so that no later one
    /// arrives behind a gap.
    pub(crate) fn fail(incoming: &mut Option<Box<Self>>, cause: Error, shared: &mut Shared) {
        let is_matchable = |it: &mut Box<Self>| {
            matches!(
                it.destination,
                Destination::Receive(..) | Destination::Unexpected(..)
            )
        };
        match incoming.take_if(is_matchable).map(|it| it.destination) {
            Some(Destination::Receive(receive, _)) => {
                shared.requests.complete_transfer(receive, Err(cause));
            }
            Some(Destination::Unexpected(_, landing)) => {
                landing.fill(Err(cause), &mut shared.requests)
            }
            _ => {}
        }
    }

    pub(crate) fn is_for_receive(&self) -> bool {
        matches!(self.destination, Destination::Receive(..))
    }

    /// The receive that it fills, or else where it waits for one.
    pub(crate) fn parts(&mut self) -> (Option<&mut Slot>, Option<&Landing>) {
        match &mut self.destination {
            Destination::Receive(receive, _) => (Some(receive), None),
            Destination::Unexpected(_, landing) => (None, Some(landing)),
            _ => (None, None),
        }
    }
}
