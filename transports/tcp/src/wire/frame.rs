//! The frames that follow the greetings: a kind, an argument, a 16-bit length, and that much body.

use ucrux_uct::{AmId, AtomicOp, Error, Result, transport::Atomic};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U64},
    transmute,
};

use crate::buffer::CAPACITY;

pub(crate) const HEADER: usize = size_of::<Header>();
/// The longest body, and so the longest message. A whole frame fits in one buffer.
pub(crate) const MAX_BODY: usize = CAPACITY - HEADER;
/// The most that one put or get moves.
pub(crate) const MAX_PAYLOAD: usize = 1 << 30;
/// Reads of up to this many bytes are answered with [`Frame::Value`].
pub(crate) const MAX_VALUE: usize = 64;
/// The longest frame that is not a message.
pub(crate) const MAX_CONTROL: usize = HEADER + MAX_VALUE;
/// The length of a put's frame, which its payload follows.
pub(crate) const PUT_LEN: usize = HEADER + size_of::<WirePlace>();

const MESSAGE: u8 = 1;
const PUT: u8 = 2;
const GET: u8 = 3;
const ATOMIC: u8 = 4;
const VALUE: u8 = 5;
const DATA: u8 = 6;
const DONE: u8 = 7;
const REFUSED: u8 = 8;
const FLUSH: u8 = 9;
const ACK: u8 = 10;
const PING: u8 = 11;
const BYE: u8 = 12;
const PAUSE: u8 = 13;

/// Set in an atomic's argument if the old value is wanted.
const FETCH: u8 = 0x80;

/// Why a target refuses an access. On the wire each is its position, counted from one.
const REFUSALS: [Error; 4] = [
    Error::InvalidKey,
    Error::AccessDenied,
    Error::OutOfRange,
    Error::Misaligned,
];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    kind: u8,
    argument: u8,
    /// The length of the body.
    len: U16,
}

/// The body of a put or a get.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WirePlace {
    endpoint: U64,
    key: [U64; 2],
    offset: U64,
    size: U64,
}

/// The body of an atomic.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WireAtomic {
    place: WirePlace,
    operand: U64,
    /// Zero, except in a compare-and-swap.
    expected: U64,
}

/// Which bytes of the target an access is for, and who asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// Means nothing to the target, which repeats it in [`Frame::Refused`].
    pub(crate) endpoint: u64,
    pub(crate) key: [u64; 2],
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Message(AmId, &'a [u8]),
    /// The payload follows the frame.
    Put(Place),
    Get(Place),
    Atomic {
        place: Place,
        atomic: Atomic,
        fetch: bool,
    },
    /// The whole answer to the oldest read.
    Value(&'a [u8]),
    /// This many bytes for the oldest read follow the frame, and then `Done`.
    Data(usize),
    /// Ends the oldest read.
    Done(Result<()>),
    /// A put, or an atomic that fetches nothing, was refused.
    Refused {
        endpoint: u64,
        cause: Error,
    },
    /// Asks for `Ack`.
    Flush,
    /// This many messages, puts, gets and atomics have been taken in.
    Ack(u64),
    /// Does nothing but arrive.
    Ping,
    /// The last frame, with a count like that of `Ack`.
    Bye(u64),
    /// Asks the peer to start nothing until its reads are answered.
    Pause,
}

/// The header of a message of `len` bytes.
#[inline]
pub(crate) fn message_header(id: AmId, len: usize) -> [u8; HEADER] {
    header(MESSAGE, id.get(), len)
}

#[inline]
fn header(kind: u8, argument: u8, len: usize) -> [u8; HEADER] {
    debug_assert!(len <= MAX_BODY);
    let len = U16::new(len as u16);
    transmute!(Header {
        kind,
        argument,
        len
    })
}

impl<'a> Frame<'a> {
    /// Writes the frame to the start of `to`, which must have room, and returns its length.
    #[inline]
    pub(crate) fn encode(self, to: &mut [u8]) -> usize {
        let (head, body) = to.split_at_mut(HEADER);
        let (kind, argument, len) = match self {
            Self::Message(id, bytes) => (MESSAGE, id.get(), put(body, bytes)),
            Self::Put(place) => (PUT, 0, put(body, &place.to_wire())),
            Self::Get(place) => (GET, 0, put(body, &place.to_wire())),
            Self::Atomic {
                place,
                atomic,
                fetch,
            } => {
                let (code, operand, expected) = encode_atomic(atomic.op());
                let wire = WireAtomic {
                    place: place.to_wire(),
                    operand: operand.into(),
                    expected: expected.into(),
                };
                (ATOMIC, code | (u8::from(fetch) * FETCH), put(body, &wire))
            }
            Self::Value(bytes) => (VALUE, 0, put(body, bytes)),
            Self::Data(size) => (DATA, 0, put(body, &U64::new(size as u64))),
            Self::Done(result) => (DONE, result.err().map_or(0, encode_refusal), 0),
            Self::Refused { endpoint, cause } => (
                REFUSED,
                encode_refusal(cause),
                put(body, &U64::new(endpoint)),
            ),
            Self::Flush => (FLUSH, 0, 0),
            Self::Ack(count) => (ACK, 0, put(body, &U64::new(count))),
            Self::Ping => (PING, 0, 0),
            Self::Pause => (PAUSE, 0, 0),
            Self::Bye(count) => (BYE, 0, put(body, &U64::new(count))),
        };
        head.copy_from_slice(&header(kind, argument, len));
        HEADER + len
    }

    /// The frame at the start of `bytes` and its length, or `None` until all of it is there.
    #[inline]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>> {
        let Ok((
            Header {
                kind,
                argument,
                len,
            },
            rest,
        )) = Header::read_from_prefix(bytes)
        else {
            return Ok(None);
        };
        let len = usize::from(len.get());
        if len > if kind == MESSAGE { MAX_BODY } else { MAX_VALUE } {
            return Err(Error::Protocol);
        }
        let Some(body) = rest.get(..len) else {
            return Ok(None);
        };
        let frame = match kind {
            MESSAGE => (AmId::try_from(argument).ok()).map(|id| Self::Message(id, body)),
            _ => Self::decode_control(kind, argument, body),
        };
        Ok(Some((frame.ok_or(Error::Protocol)?, HEADER + len)))
    }

    fn decode_control(kind: u8, argument: u8, body: &'a [u8]) -> Option<Self> {
        let word = || U64::read_from_bytes(body).ok().map(U64::get);
        let place = || Place::from_wire(WirePlace::ref_from_bytes(body).ok()?);
        Some(match (kind, argument) {
            (PUT, 0) => Self::Put(place()?),
            (GET, 0) => Self::Get(place()?),
            (ATOMIC, _) => {
                let wire = WireAtomic::ref_from_bytes(body).ok()?;
                let (operand, expected) = (wire.operand.get(), wire.expected.get());
                let place = Place::from_wire(&wire.place)?;
                let code = argument & !FETCH;
                let narrow = |word| u32::try_from(word).ok();
                let atomic = match place.size {
                    4 => decode_atomic(code, narrow(operand)?, narrow(expected)?)?.into(),
                    8 => decode_atomic(code, operand, expected)?.into(),
                    _ => return None,
                };
                let fetch = argument & FETCH != 0;
                Self::Atomic {
                    place,
                    atomic,
                    fetch,
                }
            }
            (VALUE, 0) => Self::Value(body),
            (DATA, 0) => Self::Data(payload_size(word()?)?),
            (DONE, 0) if body.is_empty() => Self::Done(Ok(())),
            (DONE, _) if body.is_empty() => Self::Done(Err(decode_refusal(argument)?)),
            (REFUSED, _) => Self::Refused {
                endpoint: word()?,
                cause: decode_refusal(argument)?,
            },
            (FLUSH, 0) if body.is_empty() => Self::Flush,
            (ACK, 0) => Self::Ack(word()?),
            (PING, 0) if body.is_empty() => Self::Ping,
            (PAUSE, 0) if body.is_empty() => Self::Pause,
            (BYE, 0) => Self::Bye(word()?),
            _ => return None,
        })
    }
}

impl Place {
    #[inline]
    fn to_wire(self) -> WirePlace {
        WirePlace {
            endpoint: self.endpoint.into(),
            key: self.key.map(U64::new),
            offset: U64::new(self.offset as u64),
            size: U64::new(self.size as u64),
        }
    }

    fn from_wire(wire: &WirePlace) -> Option<Self> {
        Some(Self {
            endpoint: wire.endpoint.get(),
            key: wire.key.map(U64::get),
            offset: wire.offset.get().try_into().ok()?,
            size: payload_size(wire.size.get())?,
        })
    }
}

fn payload_size(word: u64) -> Option<usize> {
    (word <= MAX_PAYLOAD as u64).then_some(word as usize)
}

/// Writes `body` to the start of `to`, and returns its length.
#[inline]
fn put(to: &mut [u8], body: &(impl IntoBytes + Immutable + ?Sized)) -> usize {
    let bytes = body.as_bytes();
    to[..bytes.len()].copy_from_slice(bytes);
    bytes.len()
}

fn encode_refusal(cause: Error) -> u8 {
    let position = REFUSALS.iter().position(|&known| known == cause);
    position.unwrap_or(0) as u8 + 1
}

fn decode_refusal(code: u8) -> Option<Error> {
    REFUSALS.get(usize::from(code.checked_sub(1)?)).copied()
}

/// The operation's code, its operand and the value that it expects.
fn encode_atomic(op: AtomicOp<u64>) -> (u8, u64, u64) {
    match op {
        AtomicOp::Add(operand) => (0, operand, 0),
        AtomicOp::And(operand) => (1, operand, 0),
        AtomicOp::Or(operand) => (2, operand, 0),
        AtomicOp::Xor(operand) => (3, operand, 0),
        AtomicOp::Swap(operand) => (4, operand, 0),
        AtomicOp::CompareSwap { expected, new } => (5, new, expected),
        _ => unreachable!("the core passes only the atomics in the attributes"),
    }
}

fn decode_atomic<T: Copy + Into<u64>>(code: u8, operand: T, expected: T) -> Option<AtomicOp<T>> {
    Some(match (code, expected.into()) {
        (0, 0) => AtomicOp::Add(operand),
        (1, 0) => AtomicOp::And(operand),
        (2, 0) => AtomicOp::Or(operand),
        (3, 0) => AtomicOp::Xor(operand),
        (4, 0) => AtomicOp::Swap(operand),
        (5, _) => AtomicOp::CompareSwap {
            expected,
            new: operand,
        },
        _ => return None,
    })
}
