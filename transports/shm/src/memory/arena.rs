//! The target's side of remote memory access.
//!
//! All regions of a domain lie in one sparse file, which peers receive when they connect. So a new
//! region needs no handshake, and its owner need not be polling. A region is a page with its
//! [`Label`] and then its bytes. Offsets are never reused, so a stale key finds only zeroes.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use rustix::fs::{FallocateFlags, fallocate};
use ucrux_ucs::sys::{Mapping, Origin, page_size, random_secret};
use ucrux_uct::{
    Access, Error, Memory, Result, SetupError,
    transport::{Allocation, Registration},
};

use super::file;

/// The owner's own statement of what a key opens.
#[repr(C)]
pub(super) struct Label {
    /// The key's secret; zero once revoked.
    pub(super) secret: AtomicU64,
    /// The arena's stamp. It is in no key, so a region's contents cannot pose as a label.
    pub(super) stamp: AtomicU64,
    pub(super) len: AtomicU64,
    pub(super) access: AtomicU64,
}

impl Label {
    #[inline]
    pub(super) fn of(region: &Mapping) -> &Self {
        // SAFETY: a mapping is page-aligned and at least a page long, and any bits are valid.
        unsafe { region.start().cast().as_ref() }
    }
}

/// The bytes that a region of `len` takes, with its label.
pub(super) fn extent(len: usize) -> Option<usize> {
    let pages = len.checked_next_multiple_of(page_size())?;
    pages.checked_add(page_size())
}

pub(crate) struct Arena {
    file: OwnedFd,
    stamp: u64,
    end: Mutex<u64>,
    origin: Origin,
}

impl Arena {
    pub(crate) fn create() -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            file: file::create(c"ucrux-regions", 0)?,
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

    pub(crate) fn allocate(
        self: &Arc<Self>,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        let failed = |error| SetupError::os(format_args!("allocate {len} shared bytes"), error);
        let extent = extent(len).ok_or_else(|| failed(rustix::io::Errno::NOMEM.into()))?;
        // The kernel charges a memory file only as it is touched, and kills the process if that
        // fails. Asking for private memory first makes an absurd size an error now.
        drop(Mapping::anonymous(extent).map_err(failed)?);
        let secret = random_secret()?;

        let mut end = self.end.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = *end;
        file::grow(self.file(), offset + extent as u64)?;
        *end += extent as u64;
        drop(end);

        let mapping = file::map(self.file(), offset, extent)?;
        let label = Label::of(&mapping);
        label.stamp.store(self.stamp, Ordering::Relaxed);
        label.len.store(len as u64, Ordering::Relaxed);
        label.access.store(access.bits().into(), Ordering::Relaxed);
        label.secret.store(secret, Ordering::Release);
        let region = Handle(Arc::new(Region {
            mapping,
            len,
            offset,
            secret,
            exposed: AtomicBool::new(true),
            arena: Arc::clone(self),
        }));
        Ok((Memory::from_allocation(region.clone()), Box::new(region)))
    }
}

struct Region {
    mapping: Mapping,
    len: usize,
    offset: u64,
    secret: u64,
    exposed: AtomicBool,
    arena: Arc<Arena>,
}

impl Region {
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

impl Drop for Region {
    fn drop(&mut self) {
        if !self.arena.origin.is_inherited() {
            self.free_shared_pages();
        }
    }
}

/// A region, both as the owner of its bytes and as their registration.
#[derive(Clone)]
struct Handle(Arc<Region>);

// SAFETY: the bytes lie in the region's mapping, and count as exposed until they are private.
unsafe impl Allocation for Handle {
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the mapping holds the label's page and then `len` bytes.
        let start = unsafe { self.0.mapping.start().add(page_size()) };
        NonNull::slice_from_raw_parts(start, self.0.len)
    }

    fn is_exposed(&self) -> bool {
        self.0.exposed.load(Ordering::Acquire)
    }
}

// SAFETY: peers check the label before each access. One may be paused just after its check, so
// revoking also moves the bytes out of its reach; abandoning leaves them exposed instead.
unsafe impl Registration for Handle {
    fn pack_key(&self, key: &mut Vec<u8>) {
        key.extend(self.0.offset.to_le_bytes());
        key.extend(self.0.secret.to_le_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        self.abandon()?;
        if self.is_exposed() {
            // SAFETY: exposed memory lends no slice, and only this handle reads the label.
            unsafe { self.0.mapping.make_private() }.map_err(|_| Error::OutOfMemory)?;
            self.0.exposed.store(false, Ordering::Release);
            self.0.free_shared_pages();
        }
        Ok(())
    }

    fn abandon(&mut self) -> Result<()> {
        Label::of(&self.0.mapping).secret.store(0, Ordering::SeqCst);
        Ok(())
    }
}
