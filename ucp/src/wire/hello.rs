//! The packet of the wire-up. It holds the sender's whole state, which only grows, so repeats and
//! overtaking do no harm. It has no prefix, since the receiver's wire id may not be known yet.

use ucrux_uct::{AmId, Error, SetupError};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::{VERSION, WINDOWS, WireId, other_version, put_field, take, take_field};
use crate::{WorkerAddress, context::ResourceId};

pub(crate) struct Hello<'a> {
    /// Which of the two workers' connections it is for.
    pub(crate) ordinal: u32,
    /// The receiver's id for the connection, once known, and the sender's.
    pub(crate) to: Option<WireId>,
    pub(crate) from: WireId,
    /// If the sender may open the connection early, what its packets then carry in place of `to`.
    pub(crate) alias: Option<WireId>,
    /// The number of the sender's attempt at the lane that this came on, or zero if it came on
    /// another.
    pub(crate) attempt: u32,
    /// The receiver's last attempt that the sender has heard.
    pub(crate) heard: u32,
    /// As in [`Hold`](super::Hold).
    pub(crate) holds: u32,
    pub(crate) limits: Limits,
    /// On how many of its devices the sender has a rail to the receiver.
    pub(crate) rails: u32,
    pub(crate) address: WorkerAddress,
    pub(crate) pairs: Vec<PairState<'a>>,
}

/// What a worker accepts from each peer.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) window: usize,
    pub(crate) am_max_size: usize,
    pub(crate) max_unmatched: u32,
}

impl Limits {
    /// What every worker accepts.
    pub(crate) const LEAST: Self = Self {
        window: *WINDOWS.start(),
        am_max_size: 0,
        max_unmatched: 0,
    };
}

/// The sender's side of two transport endpoints that connect to each other.
pub(crate) struct PairState<'a> {
    pub(crate) sender: ResourceId,
    pub(crate) receiver: ResourceId,
    pub(crate) is_connected: bool,
    /// That of the sender's endpoint; empty if the pair has failed.
    pub(crate) address: &'a [u8],
}

/// Every version of the format has its number in the same place.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Start {
    ordinal: U32,
    version: U32,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct State {
    to: U64,
    from: U64,
    attempt: U32,
    heard: U32,
    holds: U32,
    max_unmatched: U32,
    window: U32,
    rails: U32,
    am_max_size: U64,
    alias: U64,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct PairHead {
    sender: u8,
    receiver: u8,
    is_connected: u8,
}

impl<'a> Hello<'a> {
    pub(crate) const ID: AmId = AmId::new(14);

    pub(crate) fn read(mut bytes: &'a [u8]) -> Result<Self, SetupError> {
        let Start { ordinal, version } = take(&mut bytes)?;
        if version != u32::from(VERSION) {
            return Err(other_version("a peer's first packet", version));
        }
        let state: State = take(&mut bytes)?;
        let address = WorkerAddress::from_bytes(take_field(&mut bytes)?)?;
        let mut pairs = Vec::new();
        while !bytes.is_empty() {
            let head: PairHead = take(&mut bytes)?;
            pairs.push(PairState {
                sender: ResourceId(head.sender),
                receiver: ResourceId(head.receiver),
                is_connected: head.is_connected != 0,
                address: take_field(&mut bytes)?,
            });
        }
        let limits = Limits {
            window: state.window.get() as usize,
            am_max_size: state.am_max_size.get() as usize,
            max_unmatched: state.max_unmatched.get(),
        };
        let is_sane = address.is_full()
            && WINDOWS.contains(&limits.window)
            && limits.max_unmatched > 0
            && (pairs.iter()).all(|pair| address.entry(pair.sender).is_some());
        let from = WireId::from_bits(state.from.get()).filter(|_| is_sane);
        Ok(Self {
            ordinal: ordinal.get(),
            to: WireId::from_bits(state.to.get()),
            from: from.ok_or(Error::Protocol)?,
            alias: WireId::from_bits(state.alias.get()),
            attempt: state.attempt.get(),
            heard: state.heard.get(),
            holds: state.holds.get(),
            limits,
            rails: state.rails.get(),
            address,
            pairs,
        })
    }

    /// Whether its sender has an endpoint on the connection.
    pub(crate) fn is_held(&self) -> bool {
        self.holds % 2 == 1
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let start = Start {
            ordinal: self.ordinal.into(),
            version: u32::from(VERSION).into(),
        };
        let state = State {
            to: self.to.map_or(0, WireId::to_bits).into(),
            from: self.from.to_bits().into(),
            alias: self.alias.map_or(0, WireId::to_bits).into(),
            attempt: self.attempt.into(),
            heard: self.heard.into(),
            holds: self.holds.into(),
            max_unmatched: self.limits.max_unmatched.into(),
            window: (self.limits.window as u32).into(),
            rails: self.rails.into(),
            am_max_size: (self.limits.am_max_size as u64).into(),
        };
        let mut bytes = [start.as_bytes(), state.as_bytes()].concat();
        put_field(&mut bytes, self.address.as_bytes());
        for pair in &self.pairs {
            let head = PairHead {
                sender: pair.sender.0,
                receiver: pair.receiver.0,
                is_connected: pair.is_connected.into(),
            };
            bytes.extend(head.as_bytes());
            put_field(&mut bytes, pair.address);
        }
        bytes
    }
}
