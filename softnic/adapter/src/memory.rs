//! Memory that the card shares with the program: queues, and registered buffers.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use crate::dma_buf::Attachment;
use crate::os::{self, ENOMEM, Errno};
use crate::pinned::Pinned;

/// Big-endian fields at byte offsets.
pub(crate) trait BigEndian {
    fn be16(&self, at: usize) -> u16;
    fn be32(&self, at: usize) -> u32;
    fn be64(&self, at: usize) -> u64;
    fn set_be16(&mut self, at: usize, value: u16);
    fn set_be32(&mut self, at: usize, value: u32);
    fn set_be64(&mut self, at: usize, value: u64);
}

macro_rules! big_endian {
    ($($get:ident $set:ident $ty:ty),*) => {$(
        fn $get(&self, at: usize) -> $ty {
            let mut bytes = [0; size_of::<$ty>()];
            bytes.copy_from_slice(&self[at..at + size_of::<$ty>()]);
            <$ty>::from_be_bytes(bytes)
        }

        fn $set(&mut self, at: usize, value: $ty) {
            self[at..at + size_of::<$ty>()].copy_from_slice(&value.to_be_bytes());
        }
    )*};
}

impl BigEndian for [u8] {
    big_endian!(be16 set_be16 u16, be32 set_be32 u32, be64 set_be64 u64);
}

/// A zeroed ring, doorbell record or register, which the program also reaches by pointer.
#[derive(Debug)]
pub(crate) struct QueueMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: no reference to the bytes is ever made; doorbells and owner bits order access to them.
unsafe impl Send for QueueMemory {}
// SAFETY: as above.
unsafe impl Sync for QueueMemory {}

impl QueueMemory {
    pub(crate) fn new(len: usize) -> Result<Arc<Self>, Errno> {
        let len = len.max(64);
        let align = len.next_power_of_two().min(4096);
        let layout = Layout::from_size_align(len, align).map_err(|_| ENOMEM)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or(ENOMEM)?;
        Ok(Arc::new(Self { start, layout }))
    }

    pub(crate) fn as_ptr<T>(&self) -> *mut T {
        self.start.as_ptr().cast()
    }

    fn at<T>(&self, offset: usize, count: usize) -> *mut T {
        assert!(offset + count * size_of::<T>() <= self.layout.size());
        assert!(offset.is_multiple_of(align_of::<T>()));
        self.start.as_ptr().wrapping_add(offset).cast()
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range, which no slice overlaps.
        unsafe {
            ptr::copy_nonoverlapping(
                self.at(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        }
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, which no slice overlaps.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    /// Reads from a ring, wrapping at its end.
    pub(crate) fn read_wrapping(&self, offset: usize, bytes: &mut [u8]) {
        let offset = offset % self.layout.size();
        let (first, second) = bytes.split_at_mut(bytes.len().min(self.layout.size() - offset));
        self.read(offset, first);
        self.read(0, second);
    }

    /// Writes to a ring, wrapping at its end.
    pub(crate) fn write_wrapping(&self, offset: usize, bytes: &[u8]) {
        let offset = offset % self.layout.size();
        let (first, second) = bytes.split_at(bytes.len().min(self.layout.size() - offset));
        self.write(offset, first);
        self.write(0, second);
    }

    /// The byte that hands a completion over.
    pub(crate) fn flag(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: `at` checks the range, and the memory lives as long as `self`.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }
    }

    fn word(&self, slot: usize) -> &AtomicU32 {
        // SAFETY: `at` checks range and alignment, and the memory lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.at(slot * 4, 1)) }
    }

    fn doorbell(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: `at` checks range and alignment, and the memory lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 1)) }
    }

    /// Reads one slot of a doorbell record.
    pub(crate) fn record(&self, slot: usize) -> u32 {
        u32::from_be(self.word(slot).load(Ordering::Acquire))
    }

    pub(crate) fn set_record(&self, slot: usize, value: u32) {
        self.word(slot).store(value.to_be(), Ordering::Release);
    }

    /// Writes to a register, as a program does.
    pub(crate) fn ring(&self, offset: usize, value: u64) {
        self.doorbell(offset)
            .store(value.to_be(), Ordering::Release);
    }

    /// Takes the last value written to a register since the previous call. None is ever zero.
    pub(crate) fn take_ring(&self, offset: usize) -> Option<u64> {
        let doorbell = self.doorbell(offset);
        (doorbell.load(Ordering::Relaxed) != 0)
            .then(|| u64::from_be(doorbell.swap(0, Ordering::AcqRel)))
    }
}

impl Drop for QueueMemory {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}

/// Copies as far as both ranges are mapped. The compiler must not see it, since the program may
/// touch its memory during a transfer, and with Rust's own copies that race would be undefined.
///
/// # Safety
/// Whatever is mapped at `to` may be written. Where a sandbox keeps the kernel from copying, both
/// ranges are mapped.
unsafe fn racy_copy(from: *const u8, to: *mut u8, len: usize) -> usize {
    // SAFETY: the caller's contract.
    if let Some(copied) = unsafe { os::checked_copy(from, to, len) } {
        return copied;
    }
    type Copier = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    unsafe extern "C" {
        fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    static COPIER: Copier = memmove;
    // SAFETY: the static is initialized, and the caller vouches for the ranges.
    unsafe { ptr::read_volatile(&COPIER)(to.cast(), from.cast(), len) };
    len
}

/// A range of the program's memory that the card may touch.
///
/// A card goes on using the pages of a range that is unmapped, unseen by the program. Unless they
/// are pinned here too, writes to such a range are dropped, and it reads as zeros.
#[derive(Clone, Debug)]
pub(crate) struct Dma {
    start: usize,
    len: usize,
    pinned: Option<Arc<Pinned>>,
    /// Keeps the range mapped, if it is a dma-buf's.
    _attachment: Option<Arc<Attachment>>,
}

impl Dma {
    /// # Safety
    /// Whatever is mapped at the range may be read and written as its key allows, while this or any
    /// part of it is used. A word is not unmapped in the middle of an access to it.
    pub(crate) unsafe fn new(start: usize, len: usize) -> Self {
        Self {
            start,
            len,
            pinned: None,
            _attachment: None,
        }
    }

    /// All of a dma-buf that is attached.
    pub(crate) fn of_dma_buf(attachment: Attachment) -> Self {
        Self {
            start: attachment.start,
            len: attachment.len,
            pinned: None,
            _attachment: Some(Arc::new(attachment)),
        }
    }

    /// Has it use these pages, whatever is mapped at the range.
    pub(crate) fn with_pages(self, pinned: Option<Pinned>) -> Self {
        let pinned = pinned.map(Arc::new);
        Self { pinned, ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn part(&self, offset: u64, len: usize) -> Option<Self> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(len)? <= self.len).then(|| Self {
            start: self.start + offset,
            len,
            ..self.clone()
        })
    }

    fn as_ptr<T>(&self, offset: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len, 0);
        if let Some(pinned) = &self.pinned {
            return pinned.read(self.start, &mut bytes[start..]);
        }
        // SAFETY: the room was just made.
        unsafe { racy_copy(self.as_ptr(0), bytes[start..].as_mut_ptr(), self.len) };
    }

    fn is_end_mapped(&self) -> bool {
        // SAFETY: the copy goes to a temporary.
        self.len > 0 && unsafe { racy_copy(self.as_ptr(self.len - 1), &mut 0, 1) } == 1
    }

    /// Fills the range, its end last, since programs poll there for the arrival of a write.
    pub(crate) fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        let ends_in_word = self.len >= 8 && (self.start + self.len).is_multiple_of(8);
        let (body, end) = bytes.split_at(self.len.saturating_sub(if ends_in_word { 8 } else { 1 }));
        if let Some(pinned) = &self.pinned {
            pinned.write(self.start, body);
            return pinned.write(self.start + body.len(), end);
        }
        // SAFETY: the range is as long as `bytes`, its end is mapped, and a whole word is aligned.
        unsafe {
            if !body.is_empty() {
                racy_copy(body.as_ptr(), self.as_ptr(0), body.len());
            }
            if !self.is_end_mapped() {
                return;
            }
            match end.try_into() {
                Ok(word) => AtomicU64::from_ptr(self.as_ptr(body.len()))
                    .store(u64::from_ne_bytes(word), Ordering::Release),
                Err(_) => {
                    AtomicU8::from_ptr(self.as_ptr(body.len())).store(end[0], Ordering::Release)
                }
            }
        }
    }

    /// Replaces an aligned word of 4 or 8 bytes atomically, and returns what it held. On pinned
    /// pages that is atomic only among this card's accesses, which is all that `IBV_ATOMIC_HCA` promises.
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) -> Option<u64> {
        if let Some(pinned) = &self.pinned {
            let mut word = [0; 8];
            let is_word = matches!(self.len, 4 | 8) && self.start.is_multiple_of(self.len);
            pinned.read(self.start, is_word.then(|| &mut word[..self.len])?);
            let old = u64::from_le_bytes(word);
            pinned.write(self.start, &change(old).to_le_bytes()[..self.len]);
            return Some(old);
        }
        let order = Ordering::SeqCst;
        // SAFETY: the range is mapped, and each arm has checked its size and alignment.
        unsafe {
            match self.len {
                4 | 8 if !self.is_end_mapped() => Some(0),
                4 if self.start.is_multiple_of(4) => AtomicU32::from_ptr(self.as_ptr(0))
                    .fetch_update(order, order, |old| Some(change(old.into()) as u32))
                    .ok()
                    .map(u64::from),
                8 if self.start.is_multiple_of(8) => AtomicU64::from_ptr(self.as_ptr(0))
                    .fetch_update(order, order, |old| Some(change(old)))
                    .ok(),
                _ => None,
            }
        }
    }
}
