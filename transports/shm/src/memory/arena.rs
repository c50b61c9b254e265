//! The target's side of access to mapped regions.
//!
//! All regions of a domain lie in one sparse file, which peers can open. So a new region needs no
//! handshake, and its owner need not be polling. A region is a page with its [`Label`] and then its
//! bytes, unless those are in a file of the user's. Offsets are never reused, so a stale key finds
//! only zeroes.
#![allow(unsafe_code)]

use std::{
    num::NonZeroUsize,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use ucrux_ucs::{
    lock,
    sys::{Mapping, Origin, page_size, random_secret},
};
use ucrux_uct::{
    Access, Error, Memory, Result, SetupError,
    transport::{Allocation, Registration},
};

use super::{
    FileRef, file,
    label::{Label, LabelPage},
};
use crate::{key::Key, revocation::wait_for_peers};

pub(crate) struct Arena {
    file: OwnedFd,
    stamp: u64,
    end: Mutex<u64>,
    origin: Origin,
}

impl Arena {
    pub(crate) fn create() -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            file: file::create("ucrux-regions", 0)?,
            stamp: random_secret()?,
            end: Mutex::new(0),
            origin: Origin::current(),
        }))
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(crate) fn stamp(&self) -> u64 {
        self.stamp
    }

    /// Allocates a region, at `address` if there is one.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        address: Option<NonZeroUsize>,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        // Or else the entry's own mapping might land there. A failure here comes again below.
        let reserved = address.map(|address| Mapping::anonymous_at(Some(address), len));
        let entry = self.add(len, access, Default::default())?;
        drop(reserved);
        let place = |address| {
            let offset = entry.offset + page_size() as u64;
            Mapping::shared_at(Some(address), self.file(), offset, len)
                .map_err(|error| Mapping::explain_failure_at(address, len, error))
        };
        let region = Allocated(Arc::new(Region {
            placed: address.map(place).transpose()?,
            entry,
            len,
            exposed: AtomicBool::new(true),
        }));
        Ok((Memory::from_allocation(region.clone()), Box::new(region)))
    }

    /// Lets peers map `memory`, which is the bytes of `file` from `offset`.
    pub(crate) fn register_file(
        self: &Arc<Self>,
        memory: &Memory,
        (file, offset): (BorrowedFd<'_>, u64),
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        let file = FileRef::to(file).map_err(|error| SetupError::os("identify a file", error))?;
        Ok(Box::new(OfFile {
            entry: self.add(memory.len(), access, (file, offset))?,
            _memory: memory.clone(),
        }))
    }

    fn add(
        self: &Arc<Self>,
        len: usize,
        access: Access,
        (file, file_offset): (FileRef, u64),
    ) -> Result<Entry, SetupError> {
        let label = Label {
            secret: random_secret()?,
            stamp: self.stamp,
            len: len as u64,
            access: access.bits().into(),
            file,
            file_offset,
        };
        let failed = |error| SetupError::os(format_args!("allocate {len} shared bytes"), error);
        let extent = label.extent().ok_or_else(|| failed(Errno::NOMEM.into()))?;
        // The kernel charges a memory file only as it is touched, and kills the process if that
        // fails. Asking for private memory first makes an absurd size an error now.
        drop(Mapping::anonymous(extent).map_err(failed)?);

        let mut end = lock(&self.end);
        let offset = *end;
        file::grow(self.file(), offset + extent as u64)?;
        *end += extent as u64;
        drop(end);

        let mapping = file::map(self.file(), offset, extent)?;
        LabelPage::of(&mapping).publish(label);
        Ok(Entry {
            mapping,
            offset,
            secret: label.secret,
            arena: Arc::clone(self),
        })
    }
}

/// A label, and what follows it in the arena.
struct Entry {
    mapping: Mapping,
    offset: u64,
    secret: u64,
    arena: Arc<Arena>,
}

impl Entry {
    fn label(&self) -> &LabelPage {
        LabelPage::of(&self.mapping)
    }

    fn free_shared_pages(&self) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // On failure the pages stay until the domain closes.
        let _ = fallocate(
            &self.arena.file,
            punch,
            self.offset,
            self.mapping.size() as u64,
        );
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.arena.origin.is_inherited() {
            self.free_shared_pages();
        }
    }
}

struct Region {
    entry: Entry,
    /// The bytes again, where the user asked for them.
    placed: Option<Mapping>,
    len: usize,
    exposed: AtomicBool,
}

/// A region, both as the owner of its bytes and as their registration.
#[derive(Clone)]
struct Allocated(Arc<Region>);

// SAFETY: the bytes lie in one of the region's mappings, and count as exposed until they are private.
unsafe impl Allocation for Allocated {
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the entry's mapping holds the label's page and then `len` bytes.
        let after_label = unsafe { self.0.entry.mapping.start().add(page_size()) };
        let start = self.0.placed.as_ref().map_or(after_label, Mapping::start);
        NonNull::slice_from_raw_parts(start, self.0.len)
    }

    fn is_exposed(&self) -> bool {
        self.0.exposed.load(Ordering::Acquire)
    }
}

// SAFETY: peers check the label before each access. One may be paused just after its check, so
// revoking also moves the bytes out of its reach; abandoning leaves them exposed instead.
unsafe impl Registration for Allocated {
    fn pack_key(&self, key: &mut Vec<u8>) {
        Key::Allocated([self.0.entry.offset, self.0.entry.secret]).pack(key);
    }

    fn revoke(&mut self) -> Result<()> {
        if self.is_exposed() {
            self.abandon()?;
            let bytes = self.0.placed.as_ref().unwrap_or(&self.0.entry.mapping);
            // SAFETY: exposed memory lends no slice, and only this handle reads the label.
            unsafe { bytes.make_private() }.map_err(|_| Error::OutOfMemory)?;
            self.0.exposed.store(false, Ordering::Release);
            self.0.entry.free_shared_pages();
        }
        Ok(())
    }

    fn abandon(&mut self) -> Result<()> {
        self.0.entry.label().withdraw();
        Ok(())
    }
}

struct OfFile {
    entry: Entry,
    /// It keeps the file open under the number in the label.
    _memory: Memory,
}

// SAFETY: peers list themselves before they check the label, and revoking waits for those that are
// listed. A file's memory is always exposed, so abandoning need not.
unsafe impl Registration for OfFile {
    fn pack_key(&self, key: &mut Vec<u8>) {
        Key::OfFile([self.entry.offset, self.entry.secret]).pack(key);
    }

    fn revoke(&mut self) -> Result<()> {
        self.abandon()?;
        wait_for_peers(|| !self.entry.label().is_being_accessed())
    }

    fn abandon(&mut self) -> Result<()> {
        self.entry.label().withdraw();
        Ok(())
    }
}
