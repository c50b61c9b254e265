//! The header of each kind of packet.

use ucrux_uct::{AmId, AtomicOp, Error, Result};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, Unaligned,
    little_endian::{U16, U32, U64},
};

use super::{Status, WireId};
use crate::Page;

/// The header of one kind of packet.
pub(crate) trait Header: Copy + FromBytes + Immutable + IntoBytes + Unaligned {
    const KIND: Kind;
}

macro_rules! packets {
    ($($(#[$doc:meta])* $name:ident = $id:literal {
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {
        /// The kinds of packet that have a [`Prefix`](super::Prefix).
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($name = $id,)*
        }

        impl Kind {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];

            pub(crate) fn from_id(id: u8) -> Option<Self> {
                match id {
                    $($id => Some(Self::$name),)*
                    _ => None,
                }
            }

            #[inline(always)]
            pub(crate) const fn id(self) -> AmId {
                AmId::new(self as u8)
            }
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, FromBytes, Immutable, IntoBytes, Unaligned)]
            #[repr(C)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub(crate) $field: $type,)*
            }

            impl Header for $name {
                const KIND: Kind = Kind::$name;
            }
        )*
    };
}

packets! {
    /// A whole tagged message.
    Tagged = 0 {
        tag: U64,
    }

    /// A whole tagged message with a word of data.
    TaggedData = 1 {
        tag: U64,
        data: U64,
    }

    /// A whole untagged message.
    Untagged = 2 {}

    /// A whole active message.
    Active = 3 {
        /// The handler's id in the low 16 bits, and the message's header word above them.
        id_and_word: U64,
    }

    /// The next bytes of the stream.
    Stream = 4 {}

    /// The start of any other message, or the ready-to-send (RTS) of a rendezvous. Its content is
    /// the source, the header bytes and, unless it is a rendezvous, the body. What does not fit
    /// follows in [`Fragment`]s.
    Message = 5 {
        /// One of [`channel`].
        channel: u8,
        /// Any of [`flags`].
        flags: u8,
        handler: U16,
        source_len: U16,
        header_len: U16,
        /// Or the header word of an active message.
        tag: U64,
        data: U64,
        /// Of the body.
        len: U64,
        /// The sender's, which also names the message.
        operation: U64,
    }

    /// More of a [`Message`]'s content.
    Fragment = 6 {
        operation: U64,
        offset: U64,
        /// How many bytes precede the content, to align it like the sender's buffer.
        padding: u8,
    }

    /// Ready to receive (RTR): asks the sender of a rendezvous for a range of its bytes. With
    /// [`rtr::LAST`], the key of a region for exactly that range may follow.
    Rtr = 7 {
        sender: U64,
        receiver: U64,
        start: U64,
        end: U64,
        /// With [`rtr::WRITE`], the receiver's loan for exactly that range.
        loan: [U64; 2],
        /// Any of [`rtr`].
        flags: u8,
    }

    /// Bytes of a rendezvous or an emulated get.
    Data = 8 {
        /// The receiver's.
        operation: U64,
        /// From the start of what it asked for.
        offset: U64,
        /// As in [`Fragment`].
        padding: u8,
    }

    /// Answers whatever the operation is waiting to hear, or fails it.
    Ack = 9 {
        operation: U64,
        /// The old value, for an atomic.
        value: U64,
        status: Status,
    }

    /// Asks for an [`Ack`] behind all earlier replies.
    Query = 10 {
        operation: U64,
        /// A [`Question`].
        question: u8,
    }

    /// Returns credit.
    Credit = 11 {
        amount: U32,
        /// Nonzero while only injects may spend credit.
        is_throttled: u8,
    }

    /// Tells how many more [`Get`]s were answered.
    Served = 12 {
        count: U32,
    }

    /// Tells that the sender has taken or given up its endpoint on the connection.
    Hold = 13 {
        /// How often it has done either: odd while it has one.
        count: U32,
    }

    /// The sender's last packet, in an orderly close.
    Goodbye = 15 {}

    /// The sender has given up on the connection. It comes on a lane of its own, so its sequence
    /// number means nothing.
    Abort = 16 {
        /// The sender's wire id for the connection. Only the one that the receiver has answered counts.
        from: U64,
        /// An [`AbortReason`].
        reason: u8,
    }

    /// Part of an emulated put. The payload is [`Piece`]s, each followed by its bytes.
    Put = 17 {
        region: U64,
        /// The extent of the whole put, so that the target refuses all of its packets or none.
        start: U64,
        end: U64,
        /// The sender's, if it will ask how the put went; otherwise zero.
        operation: U64,
    }

    /// Part of an emulated get. The payload is [`Piece`]s.
    Get = 18 {
        region: U64,
        start: U64,
        end: U64,
        operation: U64,
        /// The offset for the first [`Data`] that answers it.
        offset: U64,
    }

    /// An emulated atomic.
    Atomic = 19 {
        region: U64,
        offset: U64,
        value: U64,
        expected: U64,
        /// The sender's, or zero if it wants no answer.
        operation: U64,
        code: u8,
        width: u8,
    }

    /// A whole tagged message that asks for an `Ack` once a receive has matched it.
    Synchronous = 20 {
        tag: U64,
        operation: U64,
    }

    /// Any of the packets above but `Abort`, on a connection with rails. The payload is that packet
    /// without its prefix. In the prefix of this and the following kinds, the sequence number is zero.
    Sequenced = 21 {
        /// The sender's resource, which with the one that it arrives on names the rail.
        sender: u8,
        kind: u8,
        /// Nonzero if the [`RailAck`] must not wait.
        wants_ack: u8,
        /// The rail's offset before it. A packet adds the length of its payload, and a constant.
        offset: U64,
        sequence: U64,
    }

    /// Asks for an [`RailAck`]. The payload is the address of the sender's interface, if that is enough to
    /// reach it, so that a worker without the connection can say so.
    Probe = 22 {
        sender: u8,
        /// The rail's offset after it.
        offset: U64,
        /// The sender's wire id for the connection.
        from: U64,
    }

    /// Tells what has come on the rail that it goes back on.
    RailAck = 23 {
        sender: u8,
        offset: U64,
        /// How many packets have come in order, on any rails.
        received: U64,
    }

    /// The sender's half of another rail, whose endpoints come in pairs. The payload is its address.
    Pair = 24 {
        sender: u8,
        /// That rail's resources, at the sender and at the receiver.
        owner: u8,
        receiver: u8,
        /// A [`PairStage`].
        stage: u8,
        generation: U32,
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PairStage {
    #[default]
    Created,
    /// To the other half.
    Connected,
    /// The other half is connected too.
    Usable,
}

impl Pair {
    pub(crate) fn stage(self) -> PairStage {
        use PairStage::{Connected, Created, Usable};
        let known = [Created, Connected, Usable].get(usize::from(self.stage));
        known.copied().unwrap_or(Created)
    }
}

impl Put {
    /// For a put of one piece, which will not ask how it went.
    pub(crate) fn of(region: u64, page: Page) -> Self {
        Self {
            region: region.into(),
            start: page.remote.into(),
            end: (page.remote + page.len as u64).into(),
            operation: U64::ZERO,
        }
    }
}

/// The values of [`Message::channel`].
pub(crate) mod channel {
    pub(crate) const UNTAGGED: u8 = 0;
    pub(crate) const TAGGED: u8 = 1;
    pub(crate) const ACTIVE: u8 = 2;
    pub(crate) const STREAM: u8 = 3;
    /// No bytes follow in the sender's stream. It takes no credit.
    pub(crate) const STREAM_END: u8 = 4;
}

/// The bits of [`Message::flags`].
pub(crate) mod flags {
    pub(crate) const HAS_DATA: u8 = 1;
    pub(crate) const RENDEZVOUS: u8 = 2;
    /// Asks for an `Ack` once the whole message is there.
    pub(crate) const ACK_DELIVERY: u8 = 4;
    /// Asks for an `Ack` once a receive has matched it.
    pub(crate) const ACK_MATCH: u8 = 8;
}

/// The bits of [`Rtr::flags`].
pub(crate) mod rtr {
    /// The sender writes the range into the loan and sends `Ack`, instead of sending `Data`.
    pub(crate) const WRITE: u8 = 1;
    /// The rendezvous is over with this range, so the receiver sends no `Ack`.
    pub(crate) const LAST: u8 = 2;
    /// The receiver's system refuses single copies.
    pub(crate) const LOANS_REFUSED: u8 = 4;
}

/// What a [`Query`] asks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Question {
    /// Whether everything so far has arrived.
    Delivery,
    /// Whether an emulated access was refused that nothing has reported yet.
    Flush,
    /// Whether the operation's own put was refused.
    Put,
    /// Like `Delivery`, including the bytes of each rendezvous that a receive has matched.
    Fence,
    /// Like `Fence`, from a side that has closed its endpoint. Once answered, it may stop calling progress.
    Close,
}

impl Query {
    pub(crate) fn question(&self) -> Result<Question> {
        use Question::{Close, Delivery, Fence, Flush, Put};
        let known = [Delivery, Flush, Put, Fence, Close].get(usize::from(self.question));
        known.copied().ok_or(Error::Protocol)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AbortReason {
    Ended,
    /// It answers a `Hello` for a connection that the sender does not have.
    Refused,
    /// The sender no longer needs the connection, and keeps it only if the receiver has an endpoint.
    Withdrawn,
    /// It answers a [`Probe`] for a connection that has ended in good order, or in any other way.
    Closed,
    Unknown,
}

impl Abort {
    pub(crate) fn new(from: WireId, reason: AbortReason) -> Self {
        Self {
            from: from.to_bits().into(),
            reason: reason as u8,
        }
    }

    pub(crate) fn reason(self) -> AbortReason {
        use AbortReason::{Closed, Ended, Refused, Unknown, Withdrawn};
        let known = [Ended, Refused, Withdrawn, Closed, Unknown].get(usize::from(self.reason));
        known.copied().unwrap_or(Ended)
    }
}

impl Ack {
    pub(crate) fn new(operation: U64, result: Result<()>) -> Self {
        Self {
            operation,
            value: U64::ZERO,
            status: Status::of(result),
        }
    }
}

/// A range of a region, in a [`Put`] or a [`Get`].
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Piece {
    pub(crate) offset: U64,
    pub(crate) len: U64,
}

/// `op` as the code, value and expected value of an [`Atomic`].
pub(crate) fn encode_atomic(op: AtomicOp<u64>) -> Result<(u8, u64, u64)> {
    Ok(match op {
        AtomicOp::Add(value) => (0, value, 0),
        AtomicOp::And(value) => (1, value, 0),
        AtomicOp::Or(value) => (2, value, 0),
        AtomicOp::Xor(value) => (3, value, 0),
        AtomicOp::Swap(value) => (4, value, 0),
        AtomicOp::CompareSwap { expected, new } => (5, new, expected),
        _ => return Err(Error::Unsupported),
    })
}

/// Undoes [`encode_atomic`], at any width.
pub(crate) fn decode_atomic<T>(code: u8, value: T, expected: T) -> Result<AtomicOp<T>> {
    Ok(match code {
        0 => AtomicOp::Add(value),
        1 => AtomicOp::And(value),
        2 => AtomicOp::Or(value),
        3 => AtomicOp::Xor(value),
        4 => AtomicOp::Swap(value),
        5 => AtomicOp::CompareSwap {
            expected,
            new: value,
        },
        _ => return Err(Error::Protocol),
    })
}
