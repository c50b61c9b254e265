//! The rendezvous: a message's bytes wait at the [`Sender`] until its receiver has a buffer for them.
//! Tagged messages, active messages and streams all use it.
//!
//! The sender's ready-to-send (RTS) names a [`Source`] if a transport can read its buffer. The
//! receiver's [`Fetch`] then reads the bytes and sends `Ack`. Otherwise, or if that fails, it sends
//! ready-to-receive (`Rtr`), and gets them as `Data`. Within a host both processes copy at once: the
//! receiver reads the first half, and asks by `Rtr` for the second to be written. A receiver on a
//! device may name its buffer in `Rtr`; a sender that can reach that puts the bytes there and sends `Ack`.

mod fetch;
mod sender;

pub(crate) use fetch::Fetch;
pub(crate) use sender::Sender;
use smallvec::SmallVec;
use ucrux_uct::{Error, LoanKey, Result, SetupError};
use zerocopy::{IntoBytes, little_endian::U64};

use crate::{connection::Connection, context::ResourceId, engine::Shared, key::KeyPart, wire};

/// The most bytes that a single copy moves in one turn, during which later messages wait.
const MAX_SINGLE_COPY: usize = 1 << 20;
/// From here on, leaving a buffer where it is beats copying it through a card, if it is registered
/// already; and beats staging it, if it is a device's.
const IN_PLACE_FROM: usize = 16 << 10;

/// A rendezvous that has arrived.
pub(crate) struct Rts {
    /// The sender's.
    pub(crate) operation: U64,
    pub(crate) len: usize,
    source: Box<[u8]>,
}

impl Rts {
    pub(super) fn new(operation: U64, len: usize, source: &[u8]) -> Self {
        let source = source.into();
        Self {
            operation,
            len,
            source,
        }
    }
}

/// Where a receiver can read a rendezvous from, or a sender put it. It holds no address: a transport
/// checks both kinds against its owner's own record.
enum Source<'a> {
    Loan(LoanKey),
    /// One for each of the sender's resources that the message may be fetched through.
    Regions(SmallVec<[KeyPart<'a>; 2]>),
}

impl<'a> Source<'a> {
    /// The first byte of a loan. That of a region is its resource, which is never this high.
    const LOAN: u8 = u8::MAX;

    fn loan_to_bytes(key: LoanKey) -> Vec<u8> {
        [&[Self::LOAN], key.map(U64::new).as_bytes()].concat()
    }

    /// Appends a region to `source`, if there is room.
    fn add_region(source: &mut Vec<u8>, (resource, offset, key): KeyPart<'_>) {
        let mut part = [&[resource.0], U64::new(offset).as_bytes()].concat();
        wire::put_field(&mut part, key);
        if source.len() + part.len() <= wire::MAX_SOURCE {
            source.extend(part);
        }
    }

    fn read(mut bytes: &'a [u8]) -> Result<Self> {
        if let [Self::LOAN, rest @ ..] = bytes {
            return Ok(Self::Loan(
                wire::take::<[U64; 2]>(&mut { rest })?.map(U64::get),
            ));
        }
        let mut parts = SmallVec::new();
        while !bytes.is_empty() {
            let (resource, offset) = (wire::take(&mut bytes)?, wire::take::<U64>(&mut bytes)?);
            parts.push((
                ResourceId(resource),
                offset.get(),
                wire::take_field(&mut bytes)?,
            ));
        }
        Ok(Self::Regions(parts))
    }
}

/// Remembers why a single copy failed, if the next would fail too.
fn note_refusal(error: SetupError, connection: &mut Connection) {
    if error.kind() == Error::Unsupported && connection.loan_refusal.is_none() {
        tracing::info!("{}: {error}", connection.name());
        connection.loan_refusal = Some(error);
    }
}

/// Counts a message that takes a slower path for this `reason`, or forbids it.
fn fall_back(reason: &SetupError, to: &Connection, shared: &mut Shared) -> Result<()> {
    if shared.is_strict() {
        shared.warn(format_args!(
            "{}: {reason} (STRICT=y forbids slower paths)",
            to.name()
        ));
        return Err(Error::Unsupported);
    }
    shared.counters.fallbacks += 1;
    Ok(())
}
