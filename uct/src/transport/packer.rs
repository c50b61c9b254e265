//! A user's packing callback, as a driver gets it.
#![allow(unsafe_code)]

use std::{fmt, mem::MaybeUninit};

use crate::{Iov, Result, Writer};

/// The largest buffered put of a transport that uses [`MappedMemory`](super::MappedMemory).
const STACK_BUFFER: usize = 8192;

/// Writes a buffered operation's bytes.
///
/// Use it only once the operation can no longer be refused for lack of resources, and commit to
/// nothing before it has succeeded: it runs user code, which may overflow the buffer or panic.
pub struct Packer<'a> {
    pub(crate) pack: &'a mut dyn FnMut(&mut Writer<'_>),
    pub(crate) limit: usize,
}

impl Packer<'_> {
    /// The most that the default [`put_bcopy`](super::IfaceDriver::put_bcopy) takes.
    pub const MAX_MAPPED_PUT: usize = STACK_BUFFER;

    /// The most it will write, which is within the attributes' limit.
    #[inline]
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Writes to the start of `buffer`, and returns how many bytes are now initialized.
    #[inline]
    pub fn pack_uninit(self, buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
        self.pack_streaming(buffer, false)
    }

    /// Like [`pack_uninit`](Self::pack_uninit); if `streams`, long pieces go past the caches.
    #[inline]
    #[doc(hidden)]
    pub fn pack_streaming(self, buffer: &mut [MaybeUninit<u8>], streams: bool) -> Result<usize> {
        let room = buffer.len().min(self.limit);
        let mut writer = Writer::new(&mut buffer[..room]);
        writer.streams = streams;
        (self.pack)(&mut writer);
        writer.finish()
    }

    /// Writes to the start of `buffer`, and returns the length.
    #[inline]
    pub fn pack(self, buffer: &mut [u8]) -> Result<usize> {
        // SAFETY: a writer stores only initialized bytes.
        self.pack_uninit(unsafe { &mut *(std::ptr::from_mut(buffer) as *mut [MaybeUninit<u8>]) })
    }

    /// Packs beside the target rather than into it, so that a refused put changes no byte. An empty
    /// `put` comes first, to learn whether there would be a refusal.
    pub(super) fn put_through_stack(
        self,
        mut put: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<usize> {
        put(&[])?;
        let mut buffer = [MaybeUninit::uninit(); STACK_BUFFER];
        let len = self.pack_uninit(&mut buffer)?;
        // SAFETY: the packer initialized that many bytes.
        put(unsafe { buffer[..len].assume_init_ref() }).map(|()| len)
    }
}

impl fmt::Debug for Packer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packer")
            .field("limit", &self.limit)
            .finish()
    }
}

/// Lays out a short message at the start of `buffer`, and returns how many bytes are now
/// initialized.
#[inline]
pub fn gather_short(header: u64, payload: &[u8], buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
    let mut writer = Writer::new(buffer);
    writer.put(&header.to_le_bytes());
    writer.put(payload);
    writer.finish()
}

/// Copies `header` and `pieces` to the start of `buffer`, for a transport whose zero-copy messages
/// are copied after all. Returns how many bytes are now initialized.
#[inline]
pub fn gather(header: &[u8], pieces: &[Iov<'_>], buffer: &mut [MaybeUninit<u8>]) -> Result<usize> {
    gather_streaming(header, pieces, buffer, false)
}

/// Like [`gather`]; if `streams`, long pieces go past the caches.
#[inline]
#[doc(hidden)]
pub fn gather_streaming(
    header: &[u8],
    pieces: &[Iov<'_>],
    buffer: &mut [MaybeUninit<u8>],
    streams: bool,
) -> Result<usize> {
    let mut writer = Writer::new(buffer);
    writer.streams = streams;
    writer.put(header);
    for piece in pieces {
        writer.put_span(piece.span());
    }
    writer.finish()
}
