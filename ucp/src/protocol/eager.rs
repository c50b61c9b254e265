//! Messages of one packet. Every call that sends one, now or from a queue, does so here.

use ucrux_uct::{Error, Result};

use crate::{
    AmProtocol, Envelope, PeerId,
    connection::{Connection, rails::Traffic},
    engine::Peers,
    wire::{self, channel, flags},
};

/// Where a message goes at its receiver.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Matched(Envelope),
    Active {
        handler: u16,
        word: u64,
        protocol: AmProtocol,
    },
    Stream,
    StreamEnd,
}

impl Channel {
    /// Whether its eager messages cost credit. The others never wait at their receiver.
    #[inline(always)]
    pub(crate) fn takes_credit(&self) -> bool {
        matches!(self, Self::Matched(_) | Self::Stream)
    }

    /// Whether its short messages may go between the fragments of an earlier message for a receive.
    /// That takes a packet without the general header.
    pub(crate) fn goes_between_fragments(&self) -> bool {
        matches!(self, Self::Matched(it) if it.is_tagged() || it.data().is_none())
    }

    /// A copy that is made where it is needed. Passing the original to a call, even one that is rarely
    /// made, would have every send build it on the stack first.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        match self {
            Self::Matched(envelope) => Self::Matched(Envelope { ..envelope }),
            other => other,
        }
    }

    /// The general header for a message with these lengths.
    #[inline(always)]
    pub(crate) fn head(&self, header_len: usize, len: usize) -> wire::Message {
        let (channel, handler, envelope) = match *self {
            Self::Matched(envelope) if envelope.is_tagged() => (channel::TAGGED, 0, envelope),
            Self::Matched(envelope) => (channel::UNTAGGED, 0, envelope),
            Self::Active { handler, word, .. } => (channel::ACTIVE, handler, word.into()),
            Self::Stream => (channel::STREAM, 0, Envelope::untagged()),
            Self::StreamEnd => (channel::STREAM_END, 0, Envelope::untagged()),
        };
        wire::Message {
            channel,
            flags: envelope.data().map_or(0, |_| flags::HAS_DATA),
            handler: handler.into(),
            source_len: 0.into(),
            header_len: wire::short_len(header_len),
            tag: envelope.tag.into(),
            data: envelope.data.into(),
            len: (len as u64).into(),
            operation: 0.into(),
        }
    }

    /// Whether a message with these lengths is eager, fits in one packet, and has credit.
    #[inline(always)]
    pub(crate) fn is_short(&self, header_len: usize, len: usize, to: &Connection) -> bool {
        self.is_below(to.thresholds.short_below, header_len, len, to)
    }

    #[inline(always)]
    fn is_below(&self, limit: usize, header_len: usize, len: usize, to: &Connection) -> bool {
        match self {
            Self::Active { protocol, .. } => {
                *protocol != AmProtocol::Rendezvous && header_len + len < limit
            }
            _ => len < limit && to.sending.covers(len),
        }
    }

    /// Sends a message to `peer` if it is short, nothing waits before it, and the lane has room and does
    /// not gather.
    #[inline(always)]
    pub(crate) fn send_now(
        &self,
        header: &[u8],
        bytes: &[u8],
        peer: PeerId,
        peers: &mut Peers,
    ) -> bool {
        let Some(peer) = peers.get_mut(peer) else {
            return false;
        };
        let limit = peer.connection.thresholds.at_once_below;
        peer.operations.none_waits()
            && self.is_below(limit, header.len(), bytes.len(), &peer.connection)
            && self.send(header, bytes, &mut peer.connection).is_ok()
    }

    /// Sends a message that fits in one packet and has credit, now or not at all.
    #[inline(always)]
    pub(crate) fn send(&self, header: &[u8], bytes: &[u8], to: &mut Connection) -> Result<()> {
        if self.takes_credit() {
            to.sending.spend(bytes.len());
        }
        let link = &mut to.link;
        let sent = match *self {
            Self::Matched(Envelope { tag, flags, .. }) if flags == Envelope::TAGGED => {
                link.try_send(wire::Tagged { tag: tag.into() }, bytes)
            }
            Self::Matched(envelope) if envelope.is_tagged() => {
                let (tag, data) = (envelope.tag.into(), envelope.data.into());
                link.try_send(wire::TaggedData { tag, data }, bytes)
            }
            Self::Matched(Envelope { flags: 0, .. }) => link.try_send(wire::Untagged {}, bytes),
            Self::Active { handler, word, .. } if header.is_empty() && word >> 48 == 0 => {
                let id_and_word = (word << 16 | u64::from(handler)).into();
                link.try_send(wire::Active { id_and_word }, bytes)
            }
            Self::Stream => link.try_send(wire::Stream {}, bytes),
            _ => send_with_head(self.head(header.len(), bytes.len()), header, bytes, to),
        };
        match (sent, self) {
            (Err(_), _) if self.takes_credit() => to.sending.refund(bytes.len()),
            (Ok(()), Self::Active { .. }) => to.tallies.sent.add(bytes.len()),
            _ => {}
        }
        sent
    }
}

#[inline(never)]
fn send_with_head(
    head: wire::Message,
    header: &[u8],
    bytes: &[u8],
    to: &mut Connection,
) -> Result<()> {
    if header.is_empty() {
        return to.link.try_send(head, bytes);
    }
    let sent = to.link.send_with(head, Traffic::Short, |writer| {
        writer.put(header);
        writer.put(bytes);
        Ok(())
    });
    sent.map_err(Error::from)
}
