//! The protocols. Each has a type for the state of one operation, which a [`Turn`] advances.
//!
//! | Module | Protocol |
//! |---|---|
//! | [`eager`] | A message of one packet, which needs no state |
//! | [`gather`] | A burst of those, handed over at once |
//! | [`send`], [`incoming`] | The two sides of any other message |
//! | [`tag`], [`active`], [`stream`] | Where a message goes once it has arrived |
//! | [`rendezvous`] | Moving a message's bytes after its match |
//! | [`rma`] | Puts, gets and atomics |
//! | [`flush`] | Completion levels, flushes and fences |
//! | [`close`] | The orderly end of a connection |

pub(crate) mod active;
pub(crate) mod close;
pub(crate) mod eager;
pub(crate) mod flush;
pub(crate) mod gather;
pub(crate) mod incoming;
pub(crate) mod rendezvous;
pub(crate) mod rma;
pub(crate) mod send;
pub(crate) mod stream;
pub(crate) mod tag;

pub(crate) use close::Holds;
pub(crate) use flush::Order;
use ucrux_uct::{self as uct, Error, Result};
use zerocopy::little_endian::U64;

use crate::{
    Level,
    connection::{Connection, State, Stop},
    engine::{OperationId, Piece, Shared, Transfers},
    request::Request,
    wire,
};

/// The state of one operation that outlives its call.
pub(crate) enum Protocol {
    Send(send::Send),
    /// A short send that was waiting to hear of its match when the connection ended.
    Synchronous,
    Fetch(rendezvous::Fetch),
    Transfer(rma::Transfer),
    Serve(rma::Serve),
    Atomic(rma::Atomic),
    Flush(flush::Flush),
    /// Holds up later operations until the earlier ones have completed.
    Barrier,
    Answer(flush::Answer),
    Close(close::Close),
}

/// What an operation needs next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// Another turn.
    Again,
    /// The same, once something has happened. Until then it holds up those behind it.
    Hold,
    /// For a flush, a turn once the earlier messages have left, without holding up anything but flushes.
    Defer,
    /// A packet from the peer.
    Wait,
    /// A turn whenever anything happens on the connection, without holding up anything.
    Watch,
    /// Nothing. It completes once no transport or peer can touch its buffer.
    Done,
}

/// What an operation may use during its turn.
pub(crate) struct Turn<'a> {
    pub(crate) id: OperationId,
    pub(crate) request: &'a mut Request,
    pub(crate) transfers: &'a mut Transfers,
    pub(crate) connection: &'a mut Connection,
    pub(crate) shared: &'a mut Shared,
    /// For a close or a barrier: whether an operation that this side started earlier is unfinished.
    /// For a flush: whether one [has more to send](Protocol::has_more_to_send).
    pub(crate) has_earlier: bool,
    /// For a close: whether any operation but a close is unfinished.
    pub(crate) has_others: bool,
}

impl Turn<'_> {
    /// How the peer names this operation.
    pub(crate) fn wire_id(&self) -> U64 {
        self.id.to_bits().into()
    }

    pub(crate) fn level(&self) -> Level {
        self.request.level.unwrap_or(self.shared.default_level)
    }

    /// The completion to give the transport, so that this operation waits for what it starts there.
    pub(crate) fn completion(&mut self) -> uct::Completion {
        let owner = (self.connection.peer(), self.id);
        self.transfers.completion(owner, &mut self.shared.transfers)
    }
}

/// The methods that take an event fail with `Protocol` if the peer must not have sent it, and with
/// any other error to fail just the operation.
impl Protocol {
    /// Does the next thing that the operation can do. It may be called at any time.
    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        match self {
            Self::Send(send) => send.advance(turn),
            Self::Synchronous => Ok(Step::Wait),
            Self::Fetch(fetch) => fetch.advance(turn),
            Self::Transfer(transfer) => transfer.advance(turn),
            Self::Serve(serve) => serve.advance(turn),
            Self::Atomic(atomic) => atomic.advance(turn),
            Self::Flush(flush) => flush.advance(turn),
            Self::Barrier if turn.has_earlier => Ok(Step::Hold),
            Self::Barrier => Ok(Step::Done),
            Self::Answer(answer) => answer.advance(turn),
            Self::Close(close) => close.advance(turn),
        }
    }

    /// Whether a message of its own may leave after its first turns are over.
    pub(crate) fn has_more_to_send(&self) -> bool {
        match self {
            Self::Send(send) => send.is_rendezvous(),
            Self::Transfer(transfer) => transfer.has_notice(),
            _ => false,
        }
    }

    pub(crate) fn on_ack(&mut self, ack: wire::Ack, turn: &mut Turn<'_>) -> Result<()> {
        let result = ack.status.result();
        match self {
            Self::Send(send) => send.on_ack(result, turn),
            Self::Fetch(fetch) => fetch.on_ack(result),
            Self::Transfer(transfer) => transfer.on_ack(result, turn),
            Self::Atomic(atomic) => atomic.on_ack(result.map(|()| ack.value.get()), turn),
            Self::Flush(flush) => flush.on_ack(result, turn),
            _ => Err(Error::Protocol),
        }
    }

    pub(crate) fn on_rtr(
        &mut self,
        rtr: wire::Rtr,
        target: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        match self {
            Self::Send(send) => send.on_rtr(rtr, target, turn),
            _ => Err(Error::Protocol),
        }
    }

    pub(crate) fn on_data(&mut self, offset: u64, bytes: &[u8], turn: &mut Turn<'_>) -> Result<()> {
        let unpack = match self {
            Self::Fetch(fetch) => fetch.unpack(turn)?,
            Self::Transfer(transfer) => transfer.unpack(),
            _ => None,
        };
        (unpack.ok_or(Error::Protocol)?).take(turn.request.buffer(), offset, bytes)
    }

    /// Takes the reply to what the operation started in the transport, all of which is over.
    pub(crate) fn on_transferred(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        match self {
            Self::Atomic(atomic) => atomic.on_transferred(turn),
            _ => self.mover().map_or(Ok(()), |it| it.on_transferred(turn)),
        }
    }

    fn mover(&mut self) -> Option<&mut rma::Mover> {
        match self {
            Self::Fetch(fetch) => fetch.mover(),
            Self::Transfer(transfer) => transfer.mover(),
            _ => None,
        }
    }

    /// Takes the end of one of its pieces on a rail.
    pub(crate) fn on_piece(
        &mut self,
        piece: &Piece,
        result: Result<()>,
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        self.mover()
            .map_or(result, |it| it.on_piece(piece, result, turn))
    }

    /// What the user is told of a transport's `error`.
    pub(crate) fn explain(&self, error: Error, connection: &Connection) -> Error {
        let goes_on = connection.link.rails.is_some() && connection.link.ensure_alive().is_ok();
        match (self, error) {
            (
                Self::Atomic(_),
                Error::TimedOut | Error::Unreachable | Error::Io | Error::Canceled,
            ) if goes_on => Error::OutcomeUnknown,
            _ => error,
        }
    }

    /// Ends the peer's access to the buffer, and tells whether that is done. It does not wait.
    pub(crate) fn try_revoke(&mut self) -> bool {
        match self {
            Self::Send(send) => send.try_revoke(),
            Self::Fetch(fetch) => fetch.try_revoke(),
            _ => true,
        }
    }

    /// Settles the connection's counts for an operation that is over, and gives its final result.
    pub(crate) fn finish(
        self,
        result: Result<()>,
        connection: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        match self {
            Self::Send(send) => send.finish(result, connection, shared),
            Self::Fetch(fetch) => fetch.finish(result, connection, shared),
            Self::Transfer(transfer) => transfer.finish(connection),
            Self::Serve(serve) => serve.finish(connection, shared),
            Self::Flush(flush) => return flush.finish(result),
            Self::Answer(answer) => answer.finish(connection),
            Self::Close(_) if result == Err(Error::OutcomeUnknown) => {}
            // The peer's orderly close fails no close, although it cancels the flush of one.
            Self::Close(_)
                if connection.link.state == State::Ended(Error::PeerClosed)
                    || connection.holds.has_heard_goodbye =>
            {
                return Ok(());
            }
            Self::Synchronous | Self::Atomic(_) | Self::Barrier | Self::Close(_) => {}
        }
        result
    }
}
