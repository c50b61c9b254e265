//! Active messages as their receiver and their packer see them.
#![allow(unsafe_code)]

use std::{io, mem::MaybeUninit, ops::Deref};

use ucrux_ucs::{
    copy_short,
    racy::{self, STREAMED_FROM},
};

use crate::{Error, Result, Span};

/// Which of an interface's handlers a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AmId(u8);

impl AmId {
    /// How many ids there are.
    pub const COUNT: u8 = 32;

    /// The id `id`. For an id that is not a constant, use `try_from`.
    ///
    /// # Panics
    ///
    /// If `id` is not below [`COUNT`](Self::COUNT); in a constant, that is a compile error.
    #[inline]
    pub const fn new(id: u8) -> Self {
        assert!(id < Self::COUNT, "active message ids run from 0 to 31");
        Self(id)
    }

    /// The id as a number.
    #[inline]
    pub const fn get(self) -> u8 {
        self.0
    }
}

impl TryFrom<u8> for AmId {
    type Error = Error;

    #[inline]
    fn try_from(id: u8) -> Result<Self> {
        let valid = id < Self::COUNT;
        valid.then_some(Self(id)).ok_or(Error::InvalidArgument)
    }
}

/// A message, lent to its handler. It dereferences to its bytes, which have no set alignment.
///
/// The header of a short message comes first, as eight little-endian bytes.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a>(pub(crate) &'a [u8]);

impl<'a> Message<'a> {
    /// The header and payload of a short message; `None` if there are under eight bytes.
    #[inline]
    pub fn split_header(&self) -> Option<(u64, &'a [u8])> {
        let (header, payload) = self.0.split_first_chunk()?;
        Some((u64::from_le_bytes(*header), payload))
    }

    /// Keeps the message beyond its handler. It is copied, so keeping never stalls a sender.
    pub fn keep(self) -> OwnedMessage {
        OwnedMessage(self.0.into())
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0
    }
}

/// A message that its handler kept. It may outlive the interface and change threads.
#[derive(Debug)]
pub struct OwnedMessage(Box<[u8]>);

impl Deref for OwnedMessage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Appends to the transport's send buffer.
///
/// Appending more than [`remaining`](Self::remaining) makes the send fail with `TooLong`, and
/// nothing is sent.
#[derive(Debug)]
pub struct Writer<'a> {
    buffer: &'a mut [MaybeUninit<u8>],
    written: usize,
    overflowed: bool,
    /// Whether long pieces go past the caches.
    pub(crate) streams: bool,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(crate) fn new(buffer: &'a mut [MaybeUninit<u8>]) -> Self {
        Self {
            buffer,
            written: 0,
            overflowed: false,
            streams: false,
        }
    }

    /// How many more bytes fit.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.buffer.len() - self.written
    }

    /// The address at which the next byte goes. Long copies are fastest between addresses that are
    /// equal modulo the size of a cache line.
    #[inline]
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        self.buffer.as_ptr().addr() + self.written
    }

    /// Leaves room for at most `len` more bytes.
    #[doc(hidden)]
    pub fn limit_to(&mut self, len: usize) {
        let end = self.written + len.min(self.remaining());
        self.buffer = &mut std::mem::take(&mut self.buffer)[..end];
    }

    /// What was appended so far.
    #[doc(hidden)]
    pub fn written(&self) -> &[u8] {
        // SAFETY: every byte that `advance` has passed was written.
        unsafe { self.buffer[..self.written].assume_init_ref() }
    }

    /// Appends `bytes`.
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        match self.advance(bytes.len()) {
            // SAFETY: `advance` found room in a buffer that is exclusively ours.
            Some(to) if bytes.len() < STREAMED_FROM || !self.streams => unsafe {
                copy_short(bytes, to)
            },
            // SAFETY: as above.
            Some(to) => unsafe { self.copy(bytes.as_ptr(), to, bytes.len()) },
            None => {}
        }
    }

    /// Appends the bytes of `span`.
    #[inline]
    pub fn put_span(&mut self, span: Span<'_>) {
        if let Some(to) = self.advance(span.len()) {
            // SAFETY: `advance` found room, and a span is readable.
            unsafe { self.copy(span.as_ptr(), to, span.len()) }
        }
    }

    /// # Safety
    ///
    /// `from` must be readable for `len` bytes, and `to` come from [`advance`](Self::advance).
    #[inline]
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both ranges, and nothing else points into the buffer.
        unsafe {
            match self.streams && len >= STREAMED_FROM {
                true => racy::stream(from, to, len),
                false => racy::copy(from, to, len),
            }
        }
    }

    #[inline]
    fn advance(&mut self, len: usize) -> Option<*mut u8> {
        let Some(room) = self.buffer[self.written..].get_mut(..len) else {
            self.overflowed = true;
            return None;
        };
        self.written += len;
        Some(room.as_mut_ptr().cast())
    }

    #[inline]
    pub(crate) fn finish(self) -> Result<usize> {
        if self.overflowed {
            return Err(Error::TooLong);
        }
        Ok(self.written)
    }
}

impl io::Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.put(bytes);
        if self.overflowed {
            return Err(io::Error::new(io::ErrorKind::WriteZero, Error::TooLong));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
