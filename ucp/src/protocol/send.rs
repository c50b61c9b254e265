//! Sending a message that cannot be finished in its call: it must wait its turn, takes several
//! packets, goes by rendezvous, or wants word from the peer.

use ucrux_uct::{Error, Result};

use super::{Step, Turn, eager::Channel, flush::Confirmation, rendezvous::Sender};
use crate::{
    AmProtocol, Buffer, Envelope, Level,
    connection::{Connection, LaneId, Stop, rails::Traffic},
    datatype::Pack,
    engine::Shared,
    wire::{self, flags},
};

pub(crate) struct Send {
    channel: Channel,
    /// The header bytes of an active message.
    header: Vec<u8>,
    /// Whether it is the notice of a put or get, whose buffer is not its bytes.
    is_notice: bool,
    /// Set once packing it eagerly has failed, in a stream. A rendezvous lets the reader hear of the gap.
    needs_rendezvous: bool,
    /// How many `Ack`s an eager message has asked for and not got.
    awaited_acks: u32,
    rendezvous: Option<Box<Sender>>,
    phase: Phase,
}

enum Phase {
    Start,
    Sending(Content),
    Sent(Confirmation),
}

/// What is left of a message's packets.
struct Content {
    /// `None` once the first packet is sent.
    first: Option<(wire::Message, Vec<u8>)>,
    /// How many of the header's and the body's bytes are sent.
    offset: usize,
    /// `None` for a rendezvous.
    body: Option<Pack>,
}

impl Send {
    pub(crate) fn new(channel: Channel, header: &[u8]) -> Self {
        Self {
            channel,
            header: header.into(),
            is_notice: false,
            needs_rendezvous: false,
            awaited_acks: 0,
            rendezvous: None,
            phase: Phase::Start,
        }
    }

    /// The message that follows a [`Transfer`](super::rma::Transfer).
    pub(crate) fn notice(channel: Channel, header: &[u8]) -> Box<Self> {
        Box::new(Self {
            is_notice: true,
            ..Self::new(channel, header)
        })
    }

    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if matches!(self.phase, Phase::Start) && !self.start(turn)? {
            return Ok(Step::Hold);
        }
        if let Phase::Sending(content) = &mut self.phase {
            if content.first.is_some() && turn.connection.is_in_message {
                return Ok(Step::Hold);
            }
            let is_sent = content.send_next(&self.header, turn)?;
            turn.connection.is_in_message = !is_sent;
            if !is_sent {
                return Ok(Step::Again);
            }
            let flushes = turn.level() == Level::Transmitted && self.rendezvous.is_none();
            self.end_sending(Confirmation::new(None, flushes), turn.connection);
        }
        match (&mut self.rendezvous, &mut self.phase) {
            (Some(sender), _) => sender.advance(turn),
            (_, Phase::Sent(confirmation)) if self.awaited_acks == 0 => confirmation.advance(turn),
            _ => Ok(Step::Wait),
        }
    }

    pub(crate) fn envelope(&self) -> Option<Envelope> {
        match self.channel {
            Channel::Matched(envelope) => Some(envelope),
            _ => None,
        }
    }

    /// Whether it has not started, and the credit does not cover its `buffer`.
    pub(crate) fn lacks_credit(
        &self,
        buffer: &Buffer,
        connection: &Connection,
        shared: &Shared,
    ) -> bool {
        let len = buffer.len();
        let is_eager =
            self.channel.takes_credit() && len < self.threshold(buffer, connection, shared);
        matches!(self.phase, Phase::Start) && is_eager && !connection.sending.covers(len)
    }

    /// The length from which `buffer` is sent by rendezvous.
    fn threshold(&self, buffer: &Buffer, connection: &Connection, shared: &Shared) -> usize {
        match self.channel {
            Channel::Stream if shared.eager_streams && !buffer.is_on_device() => {
                connection.thresholds.eager_below
            }
            _ => Sender::threshold(buffer, connection, shared),
        }
    }

    fn end_sending(&mut self, confirmation: Confirmation, connection: &mut Connection) {
        connection.order.unsent_notices -= u32::from(self.is_notice);
        self.phase = Phase::Sent(confirmation);
    }

    /// Picks the protocol, and takes what it needs of the peer. Returns false if that must wait.
    fn start(&mut self, turn: &mut Turn<'_>) -> Result<bool, Stop> {
        let (level, buffer) = (turn.level(), turn.request.buffer());
        let len = if self.is_notice { 0 } else { buffer.len() };
        let connection = &mut *turn.connection;
        if let (Some(bytes), Level::Local | Level::Transmitted) = (buffer.as_slice(), level)
            && self.channel.is_short(self.header.len(), len, connection)
            && (!connection.is_in_message
                || level == Level::Local
                    && self.channel.goes_between_fragments()
                    && !self.is_notice)
        {
            let sent = self.channel.send(&self.header, &bytes[..len], connection);
            sent.map_err(|error| connection.link.stop(LaneId::MAIN, error))?;
            self.end_sending(Confirmation::new(None, level > Level::Local), connection);
            return Ok(true);
        }
        if connection.is_in_message {
            return Ok(false);
        }
        let is_long = len > 0 && len >= self.threshold(buffer, connection, turn.shared);
        let has_credit = !self.channel.takes_credit() || connection.sending.covers(len);
        let by_rendezvous = match self.channel {
            Channel::Active { protocol, .. } if protocol != AmProtocol::Auto => {
                protocol == AmProtocol::Rendezvous
            }
            _ => {
                is_long
                    || self.needs_rendezvous
                    || (!has_credit && connection.sending.is_throttled())
            }
        };
        let is_one_packet = self.header.len() + len <= connection.link.room::<wire::Message>();
        // The peer's answer tells how many rendezvous it takes, and how long an active message.
        let needs_limits = by_rendezvous || !(self.channel.takes_credit() || is_one_packet);
        if needs_limits && connection.link.is_early() {
            return Ok(false);
        }
        let mut head = self.channel.head(self.header.len(), len);
        head.operation = turn.wire_id();
        let (source, body) = match by_rendezvous {
            true if !Sender::may_start(turn.connection, turn.shared) => return Ok(false),
            true => {
                let (sender, source) = Sender::new(len, is_long, turn)?;
                self.rendezvous = Some(Box::new(sender));
                (head.flags, head.source_len) = (
                    head.flags | flags::RENDEZVOUS,
                    wire::short_len(source.len()),
                );
                (source, None)
            }
            false if !has_credit => return Ok(false),
            false => match self.start_eager(&mut head, (len, is_one_packet), turn) {
                Err(_) if matches!(self.channel, Channel::Stream) => {
                    self.needs_rendezvous = true;
                    return self.start(turn);
                }
                body => (Vec::new(), body?),
            },
        };
        if by_rendezvous || matches!(self.channel, Channel::Active { .. }) {
            turn.connection.tallies.sent.add(len);
        }
        let (first, offset) = (Some((head, source)), 0);
        self.phase = Phase::Sending(Content {
            first,
            offset,
            body,
        });
        Ok(true)
    }

    fn start_eager(
        &mut self,
        head: &mut wire::Message,
        (len, is_one_packet): (usize, bool),
        turn: &mut Turn<'_>,
    ) -> Result<Option<Pack>> {
        if !self.channel.takes_credit()
            && !is_one_packet
            && len > turn.connection.thresholds.am_max_size
        {
            return Err(Error::TooLong);
        }
        let pack = || Pack::eagerly(turn.request.buffer(), &mut turn.shared.staging);
        let body = (!self.is_notice).then(pack).transpose()?;
        if self.channel.takes_credit() {
            turn.connection.sending.spend(len);
        }
        let ack = match (turn.level(), self.channel) {
            (Level::Matched, Channel::Matched(_)) if is_one_packet => flags::ACK_MATCH,
            // A receive may match a message, and say so, before its last fragment has arrived.
            (Level::Matched, Channel::Matched(_)) => flags::ACK_MATCH | flags::ACK_DELIVERY,
            (Level::Matched | Level::Delivered, _) => flags::ACK_DELIVERY,
            _ => 0,
        };
        (head.flags, self.awaited_acks) = (head.flags | ack, ack.count_ones());
        Ok(body)
    }

    /// Whether it may go between the fragments of `earlier`, should it be short. The receiver has
    /// matched that one by its first packet.
    pub(crate) fn may_pass(&self, earlier: &Self) -> bool {
        matches!(earlier.phase, Phase::Sending(Content { first: None, .. }))
            && matches!(earlier.channel, Channel::Matched(_))
            && self.channel.goes_between_fragments()
    }

    pub(crate) fn is_rendezvous(&self) -> bool {
        self.rendezvous.is_some()
    }

    /// The rendezvous, once the peer can know of it.
    fn announced(&mut self) -> Option<&mut Sender> {
        let is_sent = matches!(self.phase, Phase::Sent(_));
        self.rendezvous.as_deref_mut().filter(|_| is_sent)
    }

    pub(super) fn on_ack(&mut self, result: Result<()>, turn: &mut Turn<'_>) -> Result<()> {
        if let Some(sender) = self.announced() {
            return sender.on_ack(result, turn);
        }
        let left = self.awaited_acks.checked_sub(1).filter(|_| result.is_ok());
        self.awaited_acks = left.ok_or(Error::Protocol)?;
        Ok(())
    }

    pub(super) fn on_rtr(
        &mut self,
        rtr: wire::Rtr,
        target: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        self.announced()
            .ok_or(Error::Protocol)?
            .on_rtr(rtr, target, turn)
    }

    pub(super) fn try_revoke(&mut self) -> bool {
        self.rendezvous.as_mut().is_none_or(|it| it.try_revoke())
    }

    pub(super) fn finish(
        self,
        result: Result<()>,
        connection: &mut Connection,
        shared: &mut Shared,
    ) {
        let is_sent = matches!(self.phase, Phase::Sent(_));
        connection.order.unsent_notices -= u32::from(self.is_notice && !is_sent);
        if let Some(sender) = self.rendezvous {
            sender.finish(result, connection, shared);
        }
    }
}

impl Content {
    /// Sends one packet, and tells whether that was the last.
    fn send_next(&mut self, header: &[u8], turn: &mut Turn<'_>) -> Result<bool, Stop> {
        let (operation, buffer) = (turn.wire_id(), turn.request.buffer());
        let (link, body) = (&mut turn.connection.link, &mut self.body);
        let total = header.len() + body.as_ref().map_or(0, |_| buffer.len());
        let room = match self.first {
            Some(_) => link.room::<wire::Message>(),
            None => link.room::<wire::Fragment>(),
        };
        // The last packet is not gathered, and takes the others with it.
        let is_striped =
            || (link.rails.as_ref()).is_some_and(|it| it.set.is_striping(Traffic::Eager));
        let lane =
            (link.main()).filter(|_| link.gathers && total - self.offset > room && !is_striped());
        let _gathering = lane.map(|lane| {
            lane.endpoint.expect_more();
            lane.endpoint.gather()
        });
        let header = header.get(self.offset..).unwrap_or_default();
        let source = body.as_mut().map_or(Ok(0), |it| it.next_address(buffer))?;
        let body_len = body.as_ref().map_or(0, |_| buffer.len());
        let mut pack = |writer: &mut ucrux_uct::Writer<'_>| {
            let header = &header[..header.len().min(writer.remaining())];
            writer.put(header);
            let body = body.as_mut().map_or(Ok(0), |it| it.write(buffer, writer));
            Ok(header.len() + body?)
        };
        let sent = match &self.first {
            Some((head, source)) if header.is_empty() && body_len == 0 => {
                link.send(*head, source).map(|()| 0)
            }
            Some((head, source)) => link.send_with(*head, Traffic::Short, |writer| {
                writer.put(source);
                pack(writer)
            }),
            None => {
                let offset = (self.offset as u64).into();
                let fragment = |padding| wire::Fragment {
                    operation,
                    offset,
                    padding,
                };
                link.send_aligned(source, fragment, Traffic::Eager, pack)
            }
        }?;
        (self.first, self.offset) = (None, self.offset + sent);
        Ok(sent >= header.len() && self.body.as_ref().is_none_or(Pack::is_done))
    }
}
