//! One transport endpoint to a peer, and the sending of packets on it.

use std::ops::Range;

use ucrux_ucs::racy::LINE;
use ucrux_uct::{self as uct, AmId, Limits, Result, Writer};

use crate::{Buffer, wire};

/// Packets up to this size are put together on the stack, and sent the short way.
const STACK_PACKET: usize = 128;

pub(super) struct Lane {
    pub(super) endpoint: uct::EndpointRef,
    /// `None` if the endpoint is one of a pair, which the wire-up keeps.
    _owner: Option<uct::Endpoint>,
    pub(super) am: Limits,
    /// The resource on each side.
    pub(super) local: usize,
    pub(super) remote: usize,
}

/// A packet without payload, which may have to wait for its turn.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    kind: AmId,
    argument: u32,
    words: [u64; 6],
    count: u8,
}

impl Packet {
    pub(super) fn new<const N: usize>(kind: AmId, argument: u32, given: [u64; N]) -> Self {
        let mut words = [0; 6];
        words[..N].copy_from_slice(&given);
        Self {
            kind,
            argument,
            words,
            count: N as u8,
        }
    }

    pub(super) fn ack(request: u64, result: Result<()>, value: u64) -> Self {
        Self::new(wire::ACK, wire::status(result), [request, value])
    }

    pub(super) fn send(&self, lane: &Lane, sender: u32) -> Result<()> {
        let header = wire::header(sender, self.argument);
        lane.send(self.kind, header, &self.words[..self.count.into()], &[])
    }
}

impl Lane {
    pub(super) fn new(
        endpoint: uct::EndpointRef,
        owner: Option<uct::Endpoint>,
        iface: &uct::Iface,
        (local, remote): (usize, usize),
    ) -> Self {
        Self {
            endpoint,
            _owner: owner,
            am: iface.attributes().am,
            local,
            remote,
        }
    }

    /// How much payload fits in a packet that has `words` words.
    #[inline]
    pub(super) fn room(&self, words: usize) -> usize {
        self.am.max_bcopy - 8 * (1 + words)
    }

    #[inline(always)]
    pub(super) fn send(
        &self,
        kind: AmId,
        header: u64,
        words: &[u64],
        payload: &[u8],
    ) -> Result<()> {
        if words.is_empty() && 8 + payload.len() <= self.am.max_short {
            return self.endpoint.am_short(kind, header, payload);
        }
        self.send_assembled(kind, header, words, payload)
    }

    #[inline(never)]
    fn send_assembled(&self, kind: AmId, header: u64, words: &[u64], payload: &[u8]) -> Result<()> {
        let len = 8 * words.len() + payload.len();
        if len > STACK_PACKET || 8 + len > self.am.max_short {
            return self.send_with(kind, header, words, |writer| writer.put(payload));
        }
        let mut packet = [0; STACK_PACKET];
        for (slot, word) in packet.as_chunks_mut().0.iter_mut().zip(words) {
            *slot = word.to_le_bytes();
        }
        packet[8 * words.len()..len].copy_from_slice(payload);
        self.endpoint.am_short(kind, header, &packet[..len])
    }

    /// Sends a packet whose payload is `range` of `buffer`.
    #[inline]
    pub(super) fn send_from(
        &self,
        kind: AmId,
        header: u64,
        words: &[u64],
        (buffer, range): (&Buffer, Range<usize>),
    ) -> Result<()> {
        match buffer.as_slice() {
            Some(bytes) => self.send(kind, header, words, &bytes[range]),
            None => self.send_with(kind, header, words, |writer| buffer.pack(range, writer)),
        }
    }

    /// Like [`send_from`](Self::send_from), with padding before the payload, whose length is the
    /// packet's argument. It gives the copy a destination that is aligned like its source.
    pub(super) fn send_aligned(
        &self,
        kind: AmId,
        sender: u32,
        words: &[u64],
        (buffer, range): (&Buffer, Range<usize>),
    ) -> Result<()> {
        let source = buffer.span(range.start, range.len())?.as_ptr().addr();
        let sent = self.endpoint.am_bcopy(kind, |writer| {
            let padding = source.wrapping_sub(writer.address() + 8 * (1 + words.len())) % LINE;
            writer.put(&wire::header(sender, padding as u32).to_le_bytes());
            words
                .iter()
                .for_each(|word| writer.put(&word.to_le_bytes()));
            writer.put(&[0; LINE][..padding]);
            buffer.pack(range, writer);
        });
        sent.map(drop)
    }

    /// Sends a packet whose payload `pack` writes, which runs only if there is room.
    #[inline]
    pub(super) fn send_with(
        &self,
        kind: AmId,
        header: u64,
        words: &[u64],
        pack: impl FnOnce(&mut Writer<'_>),
    ) -> Result<()> {
        let sent = self.endpoint.am_bcopy(kind, |writer| {
            writer.put(&header.to_le_bytes());
            words
                .iter()
                .for_each(|word| writer.put(&word.to_le_bytes()));
            pack(writer);
        });
        sent.map(drop)
    }
}
