//! Payloads, and the kinds of buffer that hold them.

use std::sync::LazyLock;

use fastrand::Rng;
use ucrux_ucp::{Buffer, Datatype, Error, Memory, Result};

use crate::scenario::{one_in, pick};

/// Every payload is a range of these bytes, so making and checking one is a plain copy or comparison.
pub(crate) static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// What a destination holds until it is written.
const UNWRITTEN: u8 = 0xee;

/// A length for one packet or a few, or else for many: eager, by rendezvous, or by a single copy that
/// both sides share.
pub(crate) fn some_len(rng: &mut Rng, long_share: u8) -> usize {
    let range = match rng.u8(..100) < long_share {
        true => pick(rng, &[(3_000, 9_000), (9_000, 32_000), (32_000, 40_000)]),
        false => pick(rng, &[(0, 2), (0, 64), (0, 64), (900, 1_100), (64, 3_000)]),
    };
    rng.usize(range.0..range.1)
}

/// A buffer of any kind with a copy of `bytes`.
pub(crate) fn holding(rng: &mut Rng, bytes: &[u8]) -> Buffer {
    match rng.u8(..8) {
        0 if !bytes.is_empty() => Memory::from(bytes.to_vec()).into(),
        1 => Buffer::generic(Packed::new(rng, bytes.into())),
        2 => {
            let (first, second) = bytes.split_at(rng.usize(..=bytes.len()));
            Buffer::list([holding(rng, first), holding(rng, second)])
        }
        3 => {
            let skipped = rng.usize(1..64);
            let padded = Buffer::from([&BYTES[..skipped], bytes].concat());
            padded.slice(skipped..).unwrap()
        }
        _ => bytes.to_vec().into(),
    }
}

/// A buffer of any kind with room for `len` bytes.
pub(crate) fn with_room(rng: &mut Rng, len: usize) -> Buffer {
    holding(rng, &unwritten(len))
}

/// Like [`with_room`], for a receive, which may also get its bytes on arrival.
pub(crate) fn for_receive(rng: &mut Rng, len: usize) -> Buffer {
    match one_in(rng, 3) {
        true => Buffer::up_to(len),
        false => with_room(rng, len),
    }
}

pub(crate) fn unwritten(len: usize) -> Vec<u8> {
    vec![UNWRITTEN; len]
}

/// A generic buffer that fails as `Io` at one of its `bytes`.
pub(crate) fn faulty(rng: &mut Rng, bytes: Vec<u8>) -> Buffer {
    let fails_at = rng.usize(..=bytes.len());
    Buffer::generic(Packed {
        fails_at,
        ..Packed::new(rng, bytes)
    })
}

/// The first `len` bytes of a destination. Checks that no other was written.
#[track_caller]
pub(crate) fn written(buffer: Buffer, len: usize) -> Vec<u8> {
    let mut bytes = (buffer.into_datatype()).map_or_else(Buffer::into_vec, |it: Packed| it.bytes);
    assert!(
        bytes[len..] == unwritten(bytes.len() - len),
        "bytes past {len} were written"
    );
    bytes.truncate(len);
    bytes
}

struct Packed {
    bytes: Vec<u8>,
    /// The most that it packs at a time.
    piece: usize,
    fails_at: usize,
}

impl Packed {
    fn new(rng: &mut Rng, bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            piece: pick(rng, &[700, usize::MAX]),
            fails_at: usize::MAX,
        }
    }

    fn range(&mut self, offset: usize, len: usize) -> Result<&mut [u8]> {
        let range = (offset + len <= self.fails_at).then_some(offset..offset + len);
        Ok(&mut self.bytes[range.ok_or(Error::Io)?])
    }
}

impl Datatype for Packed {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        let len = into.len().min(self.piece);
        into[..len].copy_from_slice(self.range(offset, len)?);
        Ok(len)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.range(offset, bytes.len())
            .map(|it| it.copy_from_slice(bytes))
    }
}
