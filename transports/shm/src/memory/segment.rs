//! An interface's segment: the one memory file in which all its senders write.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    rc::Rc,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use ucrux_ucs::sys::Mapping;
use ucrux_uct::{Error, SetupError};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{
    FileRef, Layout, RingMemory, Window, file,
    layout::{HEADER, OWNERS},
    proc_link,
};
use crate::{
    bell::Bell,
    fifo::{Cells, Content},
    handshake::IfaceAddress,
    ring::Geometry,
    word::{Lone, Word},
};

/// What a segment says of its interface. It never changes, and peers read it once.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Identity {
    pub(crate) address: IfaceAddress,
    pub(crate) pid_namespace: u64,
    pub(crate) ring_capacity: u64,
    pub(crate) max_message: u64,
    pub(crate) rings: u64,
    /// The write end of its pipe.
    pub(crate) pipe: FileRef,
    pub(crate) arena: FileRef,
    pub(crate) arena_stamp: u64,
    /// The address of its domain's table of loans, or zero if that has none.
    pub(crate) loan_table: u64,
}

impl Identity {
    pub(crate) fn read(file: BorrowedFd<'_>) -> Result<Self, SetupError> {
        let mut identity = Self::new_zeroed();
        let read = rustix::io::pread(file, identity.as_mut_bytes(), 0);
        read.map_err(|error| SetupError::os("read a peer's segment", error))?;
        Ok(identity)
    }

    fn layout(&self) -> Result<Layout, SetupError> {
        Geometry::new(self.ring_capacity as usize, self.max_message as usize)
            .and_then(|geometry| Layout::new(geometry, self.rings as usize))
            .ok_or_else(|| SetupError::new(Error::Protocol, "the peer's segment is malformed"))
    }
}

/// The payload of the cell that announces a ring.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RingNotice {
    /// The name of the sender's interface.
    pub(crate) sender: u64,
    pub(crate) obeys_barrier: u64,
}

/// The start of a segment.
#[repr(C)]
struct Head {
    identity: [AtomicU64; 32],
    bell: Bell<AtomicU64>,
    /// Set by an interface that closes in good order.
    closed: Lone<AtomicU64>,
    place: Lone<AtomicU64>,
    /// Who has claimed each ring; zero while it is free.
    ring_owners: [AtomicU64; Layout::MAX_RINGS],
    /// How many senders have taken a window.
    senders: AtomicU64,
}

const _: () = assert!(size_of::<Identity>() <= 256 && size_of::<Head>() <= OWNERS);

/// Clones share the mapping.
#[derive(Clone)]
pub(crate) struct Segment {
    /// That of the mapping, kept here to spare polls a load.
    start: *mut u8,
    pub(crate) layout: Layout,
    mapping: Rc<Mapping>,
}

impl Segment {
    /// Makes the segment that `identity` describes, and completes that with the file's number.
    pub(crate) fn create(identity: &mut Identity) -> Result<(Self, OwnedFd), SetupError> {
        let name = proc_link::segment_name(identity.pid_namespace, identity.address.name);
        let file = file::create(name, identity.layout()?.size())?;
        identity.address.segment = file.as_raw_fd() as u32;
        let written = rustix::io::pwrite(&file, identity.as_bytes(), 0);
        written.map_err(|error| SetupError::os("write shared memory", error))?;
        Ok((Self::map(file.as_fd(), identity)?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>, identity: &Identity) -> Result<Self, SetupError> {
        let layout = identity.layout()?;
        let mapping = Rc::new(file::map(file, 0, layout.size())?);
        Ok(Self {
            start: mapping.start().as_ptr(),
            layout,
            mapping,
        })
    }

    #[inline]
    fn head(&self) -> &Head {
        // SAFETY: the mapping is page-aligned and starts with these atomics; any bits are valid.
        unsafe { &*self.start.cast() }
    }

    /// Where the interface publishes its [`Place`](crate::crowding::Place).
    pub(crate) fn place(&self) -> &AtomicU64 {
        &self.head().place.0
    }

    /// Tells peers that the end to come is no failure.
    pub(crate) fn close(&self) {
        self.head().closed.0.store(1, Release);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.head().closed.0.load(Acquire) != 0
    }

    /// The cells for a new sender.
    pub(crate) fn take_window(&self) -> Window {
        Window::of(self.head().senders.fetch_add(1, Relaxed))
    }

    /// The first `len` bytes of a cell's payload, if it has so many.
    #[inline]
    pub(crate) fn payload(&self, cell: usize, len: usize) -> Option<*mut [u8]> {
        let bytes = self.layout.cell(cell);
        let start = self.start.wrapping_add(bytes.start + HEADER);
        (len <= bytes.len() - HEADER).then(|| ptr::slice_from_raw_parts_mut(start, len))
    }

    fn notice(&self, cell: usize) -> *mut RingNotice {
        (self.payload(cell, size_of::<RingNotice>()))
            .expect("it fits any cell")
            .cast()
    }

    pub(crate) fn read_notice(&self, cell: usize) -> RingNotice {
        // SAFETY: it lies in the cell and is aligned, and any bits are valid.
        unsafe { self.notice(cell).read_volatile() }
    }

    /// Takes a free ring and tells the receiver so, in a cell of `window`. `start` gets the ring
    /// before the receiver does.
    pub(crate) fn claim_ring<R>(
        &self,
        (owner, window): (u64, Window),
        notice: RingNotice,
        start: impl FnOnce(usize, RingMemory) -> R,
    ) -> Option<R> {
        let owners = self.ring_owners();
        owners.iter().find(|it| it.load(Relaxed) == 0)?;
        let cell = self.claim(self.layout.cells_for(0, window), owner)?;
        // SAFETY: it lies in the cell, which is ours, and is aligned.
        unsafe { self.notice(cell).write_volatile(notice) };
        let key = owners.iter().position(|it| it.claim(owner));
        let started = key.map(|key| start(key, self.ring(key)));
        self.publish(cell, key.map_or(Content::Nothing, Content::Ring));
        started
    }

    pub(crate) fn ring_owners(&self) -> &[AtomicU64] {
        &self.head().ring_owners[..self.layout.rings]
    }

    pub(crate) fn ring(&self, key: usize) -> RingMemory {
        let (mapping, offset) = (Rc::clone(&self.mapping), self.layout.ring(key).start);
        RingMemory::within(mapping, offset, self.layout.geometry)
    }

    /// Zeroes a ring by giving its pages back, and lets another sender claim it.
    ///
    /// # Safety
    ///
    /// None of its messages may be lent.
    pub(crate) unsafe fn free_ring(&self, key: usize) {
        let (owner, ring) = (&self.ring_owners()[key], self.layout.ring(key));
        // SAFETY: the ring lies in the mapping, and the caller vouches for the payloads.
        unsafe {
            // After `mlockall`, the pages cannot be given back.
            if self.mapping.discard(ring.clone()).is_err() {
                self.start.add(ring.start).write_bytes(0, ring.len());
            }
        }
        owner.store(0, Release);
    }
}

impl Cells for Segment {
    type Word = AtomicU64;

    #[inline]
    fn bell(&self) -> &Bell<AtomicU64> {
        &self.head().bell
    }

    #[inline]
    fn owners(&self) -> &[AtomicU64] {
        // SAFETY: the layout puts these aligned words in the mapping; any bits are valid.
        unsafe { std::slice::from_raw_parts(self.start.add(OWNERS).cast(), Layout::CELLS) }
    }

    #[inline]
    fn header(&self, cell: usize) -> &AtomicU64 {
        // SAFETY: the layout checks the index, and puts each cell at an aligned place in the mapping.
        unsafe { AtomicU64::from_ptr(self.start.add(self.layout.cell(cell).start).cast()) }
    }
}
