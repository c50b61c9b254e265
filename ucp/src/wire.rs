//! The packets that workers exchange, as active messages of the transport layer.
//!
//! A packet starts with a 64-bit header: in its low half the number by which the receiver knows the
//! sender, in its high half an argument. Then come the packet's 64-bit words, and its payload. All
//! integers are little-endian.

use std::ops::RangeInclusive;

use ucrux_uct::{AmId, AtomicOp, Error};

/// Addresses, keys and the first packet carry it.
pub(crate) const VERSION: u8 = 1;
/// The longest header and words of any packet that has a payload.
pub(crate) const MAX_HEAD: usize = 48;
/// A transport carries messages only if its packets hold a worker's address.
pub(crate) const MIN_PACKET: usize = 1024;
pub(crate) const MAX_INJECT: usize = 4096;
/// The sizes that a window of credit may have.
pub(crate) const WINDOWS: RangeInclusive<usize> = 64 << 10..=1 << 30;
/// What a message costs in credit, and in the budget, on top of its bytes.
pub(crate) const MESSAGE_COST: usize = 96;
/// The longest offer of a rendezvous.
pub(crate) const MAX_OFFER: usize = 512;
/// How many [`GET`] packets may be sent ahead of [`SERVED`], and how many pieces each may name.
pub(crate) const MAX_GETS: usize = 256;
pub(crate) const MAX_GET_PIECES: usize = 128;

/// A whole message whose envelope differs from its predecessor's only in the low half of the tag,
/// which is the argument.
pub(crate) const COMPACT: AmId = AmId::new(0);
/// The start of a message. Argument: [`flags`]. Words: tag, data, length, the sender's request.
/// The payload is the first fragment or, for a rendezvous, an offer to fetch it.
pub(crate) const MESSAGE: AmId = AmId::new(1);
/// The next fragment of the message or active message that came last. Argument: the length of the
/// padding before it.
pub(crate) const MORE: AmId = AmId::new(2);
/// A whole active message. Argument: its id, and above that a 16-bit header.
pub(crate) const AM: AmId = AmId::new(3);
/// The start of an active message. Argument: its id. Words: header, length.
pub(crate) const AM_FIRST: AmId = AmId::new(4);
/// Clear to send. Argument: whether the receiver's system refuses single copies. Words: the sender's
/// request, the receiver's request, the length wanted.
pub(crate) const CLEAR: AmId = AmId::new(5);
/// The next fragment of a rendezvous or a get. Argument: the length of the padding before it.
/// Word: the receiver's request.
pub(crate) const DATA: AmId = AmId::new(6);
/// Argument: a status. Words: a request, a value.
pub(crate) const ACK: AmId = AmId::new(7);
/// Asks for an `ACK` behind all earlier replies. Argument: one of [`ping`]. Word: the request.
pub(crate) const PING: AmId = AmId::new(8);
/// Argument: returned credit. Word: whether only injects may spend credit.
pub(crate) const CREDIT: AmId = AmId::new(9);
/// Argument: how many more [`GET`] packets were answered.
pub(crate) const SERVED: AmId = AmId::new(10);
/// Argument: the high half of the request, if it will ask how it went. Words: region, start and end
/// of the whole operation. Payload: offset, length and bytes of each piece.
pub(crate) const PUT: AmId = AmId::new(11);
/// Words: region, start and end of the whole operation, request. Payload: offset and length of each
/// piece.
pub(crate) const GET: AmId = AmId::new(12);
/// Argument: the operation. Words: region, offset, two operands, the request or zero.
pub(crate) const ATOMIC: AmId = AmId::new(13);
/// One side's state of the wire-up.
pub(crate) const HELLO: AmId = AmId::new(14);
/// The connection is over. Argument: a status.
pub(crate) const GOODBYE: AmId = AmId::new(15);
/// Asks the sender of a rendezvous to write a part of it. Words: the sender's request, the receiver's
/// request, door and buffer address, and the part's start and end in the message.
pub(crate) const SHARE: AmId = AmId::new(16);
/// The answer to `SHARE`. Argument: whether writing failed. Word: the receiver's request.
pub(crate) const WRITTEN: AmId = AmId::new(17);
/// Argument: how often the sender has taken or given up its hold on the connection.
pub(crate) const HOLD: AmId = AmId::new(18);
pub(crate) const KINDS: u8 = 19;

/// The argument of [`PING`].
pub(crate) mod ping {
    pub(crate) const DELIVERY: u32 = 0;
    /// The answer reports a refusal that nothing has reported yet.
    pub(crate) const FLUSH: u32 = 1;
    /// The answer reports the refusal of the request's own put.
    pub(crate) const PUT: u32 = 2;
    /// The answer waits for the bytes of the messages that receives have matched.
    pub(crate) const FENCE: u32 = 3;
}

/// The argument of [`MESSAGE`].
pub(crate) mod flags {
    pub(crate) const TAGGED: u32 = 1;
    pub(crate) const HAS_DATA: u32 = 2;
    pub(crate) const ENVELOPE: u32 = TAGGED | HAS_DATA;
    pub(crate) const RENDEZVOUS: u32 = 4;
}

#[inline]
pub(crate) fn header(sender: u32, argument: u32) -> u64 {
    u64::from(sender) | u64::from(argument) << 32
}

/// Reads bytes from a peer. Running out of them is a `Protocol` error.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.0.split_off(..len).ok_or(Error::Protocol)
    }

    pub(crate) fn byte(&mut self) -> Result<u8, Error> {
        Ok(self.bytes(1)?[0])
    }

    #[inline]
    pub(crate) fn word(&mut self) -> Result<u64, Error> {
        self.words().map(|[word]| word)
    }

    #[inline]
    pub(crate) fn words<const N: usize>(&mut self) -> Result<[u64; N], Error> {
        let (words, _) = self.bytes(8 * N)?.as_chunks();
        Ok(std::array::from_fn(|i| u64::from_le_bytes(words[i])))
    }

    /// Reads what [`put_field`] wrote.
    pub(crate) fn field(&mut self) -> Result<&'a [u8], Error> {
        let len = u16::from_le_bytes([self.byte()?, self.byte()?]);
        self.bytes(len.into())
    }
}

/// Appends a 16-bit length and `field`.
pub(crate) fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    let len = u16::try_from(field.len()).expect("addresses and keys are under 64 KiB");
    out.extend(len.to_le_bytes());
    out.extend(field);
}

pub(crate) fn put_words(out: &mut Vec<u8>, words: &[u64]) {
    out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
}

/// A status is an index into this, plus one; zero is success.
const ERRORS: [Error; 8] = [
    Error::ConnectionReset,
    Error::InvalidKey,
    Error::OutOfRange,
    Error::Misaligned,
    Error::AccessDenied,
    Error::Unsupported,
    Error::OutOfMemory,
    Error::Protocol,
];

pub(crate) fn status(result: Result<(), Error>) -> u32 {
    let index = |error| ERRORS.iter().position(|known| *known == error);
    result.map_or_else(|error| index(error).unwrap_or(0) as u32 + 1, |()| 0)
}

pub(crate) fn result(status: u32) -> Result<(), Error> {
    let error = |index| *ERRORS.get(index as usize).unwrap_or(&Error::Protocol);
    status.checked_sub(1).map(error).map_or(Ok(()), Err)
}

/// An atomic as the argument and operands of [`ATOMIC`].
pub(crate) fn pack_atomic(op: AtomicOp<u64>, width: usize) -> Result<(u32, [u64; 2]), Error> {
    let (code, operands) = match op {
        AtomicOp::Add(value) => (0, [value, 0]),
        AtomicOp::And(value) => (1, [value, 0]),
        AtomicOp::Or(value) => (2, [value, 0]),
        AtomicOp::Xor(value) => (3, [value, 0]),
        AtomicOp::Swap(value) => (4, [value, 0]),
        AtomicOp::CompareSwap { expected, new } => (5, [new, expected]),
        _ => return Err(Error::Unsupported),
    };
    Ok((code | (width as u32) << 8, operands))
}

pub(crate) fn atomic_width(argument: u32) -> usize {
    (argument >> 8) as usize
}

pub(crate) fn unpack_atomic<T>(
    argument: u32,
    [value, expected]: [T; 2],
) -> Result<AtomicOp<T>, Error> {
    Ok(match argument & 0xff {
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
