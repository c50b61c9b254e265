//! A work request before it is encoded. Posting is inlined, so these values never reach memory.

use ucrux_uct::{Iov, Remote, transport::Atomic};

use crate::wire::{Notice, Tag};

/// A range of registered local memory.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) start: *mut u8,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Target {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl From<Remote<'_>> for Target {
    #[inline(always)]
    fn from(remote: Remote<'_>) -> Self {
        let (address, key) = (remote.address(), remote.key_words()[0] as u32);
        Self { address, key }
    }
}

/// The address vector with which a DC work request names its peer, ready to be copied.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Destination(pub(crate) [u8; 48]);

/// The local side of a transfer: these parts in this order. The first two are copied.
#[derive(Clone, Copy, Default)]
pub(crate) struct Payload<'a> {
    /// Eight little-endian bytes.
    pub(crate) word: Option<u64>,
    pub(crate) inline: &'a [u8],
    pub(crate) buffer: Option<Segment>,
    pub(crate) pieces: &'a [Iov<'a>],
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub(crate) fn inline(inline: &'a [u8]) -> Self {
        Self {
            inline,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(crate) fn buffer(segment: Segment) -> Self {
        Self {
            buffer: Some(segment),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(crate) fn pieces(pieces: &'a [Iov<'a>]) -> Self {
        Self {
            pieces,
            ..Self::default()
        }
    }

    /// Calls `each` for the parts that are not copied. Empty ones are left out, since a device
    /// takes length zero to mean the largest.
    #[inline(always)]
    pub(crate) fn for_each_segment(&self, mut each: impl FnMut(Segment)) {
        if let Some(segment) = self.buffer.filter(|segment| segment.len > 0) {
            each(segment);
        }
        for piece in self.pieces.iter().filter(|piece| !piece.is_empty()) {
            each(Segment {
                start: piece.as_ptr(),
                len: piece.len() as u32,
                key: piece.local_key() as u32,
            });
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    /// Does nothing but complete, which tells that the work before it has.
    Nop,
    Send(Tag, Payload<'a>),
    Write(Target, Payload<'a>),
    Read(Target, Payload<'a>),
    /// The old value goes to the segment: in host order if it has 64 bits, else big-endian.
    Atomic(Target, Atomic, Segment),
}

impl<'a> Request<'a> {
    /// An empty write, which a live peer's device acknowledges without looking at the key.
    pub(crate) fn probe() -> Self {
        Self::Write(Target::default(), Payload::default())
    }

    pub(crate) fn notice(notice: Notice, body: &'a [u8]) -> Self {
        Self::Send(Tag::notice(notice), Payload::inline(body))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub(crate) request: Request<'a>,
    /// For a DC initiator.
    pub(crate) destination: Option<&'a Destination>,
    /// The initiator's stream channel.
    pub(crate) channel: u8,
    /// Report its success too.
    pub(crate) signal: bool,
    /// Start it only when earlier work that it could overtake is over.
    pub(crate) fence: bool,
}
