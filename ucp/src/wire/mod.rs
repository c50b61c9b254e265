//! The wire format, version 4. `docs/wire-formats.md` specifies it.
//!
//! A packet is one active message of the transport layer, whose id is the packet's [`Kind`]. It
//! holds a [`Prefix`], the kind's header, and a payload. All integers are little-endian.

mod hello;
mod packets;

use std::ops::RangeInclusive;

pub(crate) use hello::{Hello, Limits, PairState};
pub(crate) use packets::*;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{Error, Result, SetupError};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned, little_endian::U16};

/// Addresses, keys, listeners' greetings and [`Hello`] carry it.
pub(crate) const VERSION: u8 = 4;
/// The most that precedes the user's bytes in any packet.
pub(crate) const MAX_HEAD: usize = 80;
/// A transport carries messages only if its packets hold a worker's address.
pub(crate) const MIN_PACKET: usize = 1024;
pub(crate) const MAX_INJECT: usize = 4096;
/// The sizes that a window of credit may have.
pub(crate) const WINDOWS: RangeInclusive<usize> = 64 << 10..=1 << 30;
/// What a message costs in credit, and in the budget, on top of its bytes.
pub(crate) const MESSAGE_COST: usize = 96;
/// The longest description of where a rendezvous can be fetched from.
pub(crate) const MAX_SOURCE: usize = 512;
/// How many [`Get`] packets may be sent ahead of [`Served`], and how many pieces each may name.
pub(crate) const MAX_GETS: usize = 256;
pub(crate) const MAX_GET_PIECES: usize = 128;
/// A connection with rails sends no packet while it keeps this many bytes of unacknowledged ones.
pub(crate) const MAX_RETAINED: usize = 8 << 20;

/// The error for `what`, which has another version of the format.
pub(crate) fn other_version(what: &str, version: impl std::fmt::Display) -> SetupError {
    let message = format!(
        "{what} has version {version} of the wire format, and this release speaks version \
         {VERSION}; run the same release of ucrux on both sides"
    );
    SetupError::new(Error::VersionMismatch, message)
}

/// The number by which a worker recognizes one connection's packets: the connection's index, under
/// random bits that only its peer is told. It has 48 bits, and is never zero.
///
/// An *alias* stands in for it until the peer has been told. The peer makes that up, with the top bit set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WireId(u64);

impl WireId {
    const BITS: u32 = 48;
    const INDEX_BITS: u32 = 22;
    const ALIAS: u64 = 1 << (Self::BITS - 1);
    /// How many connections a worker can have.
    pub(crate) const INDICES: usize = (1 << Self::INDEX_BITS) - 1;

    pub(crate) fn random(index: usize) -> Result<Self, SetupError> {
        let random = random_secret()? >> (u64::BITS - Self::BITS + 1 + Self::INDEX_BITS);
        Ok(Self(random.max(1) << Self::INDEX_BITS | index as u64))
    }

    pub(crate) fn random_alias() -> Result<Self, SetupError> {
        Ok(Self(Self::ALIAS + random_secret()? % Self::ALIAS))
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        (1..1 << Self::BITS).contains(&bits).then_some(Self(bits))
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn index(self) -> usize {
        self.first_prefix().index()
    }

    pub(crate) fn first_prefix(self) -> Prefix {
        Prefix(self.0)
    }
}

/// The first word of a packet: the receiver's [`WireId`] for the connection, under the low 16 bits
/// of the packet's sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Prefix(pub(crate) u64);

impl Prefix {
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 as usize & WireId::INDICES
    }

    pub(crate) fn id(self) -> WireId {
        WireId(self.0 & ((1 << WireId::BITS) - 1))
    }

    #[inline(always)]
    pub(crate) fn has_alias(self) -> bool {
        self.0 & WireId::ALIAS != 0
    }

    /// The same sequence number over `id`.
    pub(crate) fn with_id(self, id: WireId) -> Self {
        Self(self.0 - self.id().0 + id.0)
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.0 = self.0.wrapping_add(1 << WireId::BITS);
    }

    pub(crate) fn retreat(&mut self) {
        self.0 = self.0.wrapping_sub(1 << WireId::BITS);
    }
}

/// Takes a `T` off the front of a peer's bytes. It is copied, since a peer in shared memory could
/// change it after it was checked.
#[inline(always)]
pub(crate) fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| Error::Protocol)?;
    *bytes = rest;
    Ok(value)
}

#[inline]
pub(crate) fn take_bytes<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    bytes.split_off(..len).ok_or(Error::Protocol)
}

/// Reads what [`put_field`] wrote.
pub(crate) fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8]> {
    let len = take::<U16>(bytes)?;
    take_bytes(bytes, len.into())
}

/// Appends a 16-bit length and `field`.
pub(crate) fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    out.extend(short_len(field.len()).as_bytes());
    out.extend(field);
}

pub(crate) fn short_len(len: usize) -> U16 {
    U16::new(len.try_into().expect("addresses and keys are under 64 KiB"))
}

/// How an operation went at the peer: zero, or one more than an index into [`Status::ERRORS`].
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes, Unaligned)]
#[repr(transparent)]
pub(crate) struct Status(u8);

impl Status {
    const ERRORS: [Error; 10] = [
        Error::InvalidKey,
        Error::OutOfRange,
        Error::Misaligned,
        Error::AccessDenied,
        Error::Unsupported,
        Error::OutOfMemory,
        Error::Io,
        Error::ConnectionReset,
        Error::Rejected,
        Error::InvalidArgument,
    ];

    pub(crate) fn of(result: Result<()>) -> Self {
        use Error::{
            Canceled, Closed, ConnectionReset, PeerClosed, Protocol, TimedOut, Unreachable,
        };
        let told = result.err().map(|error| match error {
            Canceled | Closed | PeerClosed | Protocol | TimedOut | Unreachable => ConnectionReset,
            known if Self::ERRORS.contains(&known) => known,
            _ => Error::Io,
        });
        let index = Self::ERRORS.iter().position(|&known| Some(known) == told);
        Self(index.map_or(0, |index| index as u8 + 1))
    }

    pub(crate) fn result(self) -> Result<()> {
        let error = |index: u8| *(Self::ERRORS.get(usize::from(index))).unwrap_or(&Error::Protocol);
        self.0.checked_sub(1).map(error).map_or(Ok(()), Err)
    }
}
