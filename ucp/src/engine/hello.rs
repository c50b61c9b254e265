//! The packet of the wire-up. It holds the sender's whole state, which only grows, so repeats and
//! overtaking do no harm. `docs/ucp.md` has its layout.

use ucrux_uct::{Error, Result};

use crate::{
    WorkerAddress,
    wire::{self, Reader},
};

pub(super) struct Hello<'a> {
    /// The number by which the sender knows the receiver.
    pub(super) wire_id: u32,
    pub(super) attempt: u64,
    /// The receiver's last attempt that the sender heard.
    pub(super) heard: u64,
    pub(super) holds: u32,
    pub(super) limits: Limits,
    pub(super) address: WorkerAddress,
    pub(super) pairs: Vec<PairState<'a>>,
}

/// What a worker accepts from each peer.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) window: usize,
    pub(super) am_max_size: usize,
    pub(super) max_unmatched: u32,
}

pub(super) struct PairState<'a> {
    /// The sender's resource, and the receiver's.
    pub(super) ends: (usize, usize),
    pub(super) is_connected: bool,
    /// That of the sender's endpoint; empty if the pair has failed.
    pub(super) address: &'a [u8],
}

impl<'a> Hello<'a> {
    pub(super) fn read(mut body: Reader<'a>) -> Result<Self> {
        let [wire_id, attempt, heard, holds] = body.words()?;
        let [window, am_max_size, max_unmatched] = body.words()?;
        let address = WorkerAddress::from_bytes(body.field()?).map_err(|error| error.kind())?;
        let limits = Limits {
            window: window as usize,
            am_max_size: am_max_size as usize,
            max_unmatched: max_unmatched as u32,
        };
        let is_sane = wire::WINDOWS.contains(&limits.window) && limits.max_unmatched > 0;
        if wire_id as u32 == 0 || !address.is_full() || !is_sane {
            return Err(Error::Protocol);
        }
        let mut pairs = Vec::new();
        while !body.0.is_empty() {
            pairs.push(PairState {
                ends: (body.byte()?.into(), body.byte()?.into()),
                is_connected: body.byte()? != 0,
                address: body.field()?,
            });
        }
        if pairs.iter().any(|it| it.ends.0 >= address.entries.len()) {
            return Err(Error::Protocol);
        }
        Ok(Self {
            wire_id: wire_id as u32,
            attempt,
            heard,
            holds: holds as u32,
            limits,
            address,
            pairs,
        })
    }

    /// All that follows the packet's header.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let (mut bytes, limits) = (Vec::new(), self.limits);
        let words = [
            self.wire_id.into(),
            self.attempt,
            self.heard,
            self.holds.into(),
            limits.window as u64,
            limits.am_max_size as u64,
            limits.max_unmatched.into(),
        ];
        wire::put_words(&mut bytes, &words);
        wire::put_field(&mut bytes, self.address.as_bytes());
        for pair in &self.pairs {
            let (ours, theirs) = pair.ends;
            bytes.extend([ours as u8, theirs as u8, pair.is_connected.into()]);
            wire::put_field(&mut bytes, pair.address);
        }
        bytes
    }
}
