//! The initiator's side of access to mapped regions: a peer's, mapped on first use.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use ahash::AHashMap;
use rustix::fs::OFlags;
use ucrux_ucs::sys::{Mapping, page_size};
use ucrux_uct::{
    Access, Error, Result, SetupError, Span,
    transport::{AttachedRegion, MappedRegion},
};

use super::{
    FileRef, file,
    label::{Label, LabelPage},
};

/// How many of one peer's regions stay mapped. Beyond that, all are unmapped and mapped anew.
/// As many more may be attached to keys.
const MAX_MAPPED: usize = 256;

/// How the files with a peer's regions are reached.
pub(crate) struct RegionFiles {
    /// Its process, if `/proc` leads to it.
    pub(crate) pid: Option<u32>,
    /// Its arena, if it had to pass that.
    pub(crate) passed_arena: Option<OwnedFd>,
    pub(crate) arena: FileRef,
    pub(crate) stamp: u64,
}

impl RegionFiles {
    fn open(&self, file: FileRef) -> Result<OwnedFd, SetupError> {
        let pid = self.pid.ok_or_else(|| {
            let message = "a peer's file cannot be mapped, since /proc does not lead to the peer; \
                           run both processes as one user in one pid namespace";
            SetupError::new(Error::Unsupported, message)
        })?;
        file.open(pid, OFlags::RDWR).map_err(|error| {
            let error = SetupError::os("open a peer's memory through /proc", error);
            match error.kind() {
                Error::Io => {
                    let fix = "if the peer still runs, set SHM_USE_PROC_LINK=n";
                    SetupError::new(Error::Unsupported, format_args!("{error}; {fix}"))
                }
                _ => error,
            }
        })
    }

    fn map(&self, key @ [offset, secret]: [u64; 2]) -> Result<Region, SetupError> {
        let opened;
        let arena = match &self.passed_arena {
            Some(arena) => arena.as_fd(),
            None => {
                opened = self.open(self.arena)?;
                opened.as_fd()
            }
        };
        let label = Label::read(arena, offset);
        if secret == 0 || (label.secret, label.stamp) != (secret, self.stamp) {
            return Err(Error::InvalidKey.into());
        }
        let len = label.len as usize;
        let entry = file::map(arena, offset, label.extent().ok_or(Error::Protocol)?)?;
        let (of_file, lead) = match label.is_of_file() {
            true => {
                let (file, lead) = (
                    self.open(label.file)?,
                    label.file_offset % page_size() as u64,
                );
                let size = len.saturating_add(lead as usize);
                let mapping = file::map(file.as_fd(), label.file_offset - lead, size)?;
                (Some(mapping), lead as usize)
            }
            false => (None, page_size()),
        };
        let first_page = of_file.as_ref().unwrap_or(&entry).start();
        Ok(Region {
            key,
            start: first_page.as_ptr().wrapping_add(lead),
            len,
            access: Access::from_bits_truncate(label.access as u8),
            entry: Arc::new(entry),
            of_file,
        })
    }

    /// Maps the region of `key` for the user's own accesses.
    pub(crate) fn map_for_user(&self, key: [u64; 2]) -> Result<MappedRegion, SetupError> {
        let region = self.map(key)?;
        if !region.access.contains(Access::READ) {
            return Err(Error::AccessDenied.into());
        }
        let mapping = region.of_file.or(Arc::into_inner(region.entry));
        let mapping = mapping.expect("it was just mapped");
        if region.access == Access::READ {
            // SAFETY: the user gets only a raw pointer.
            let protected = unsafe { mapping.make_read_only() };
            protected.map_err(|error| SetupError::os("protect a peer's region", error))?;
        }
        let start = region.start.expose_provenance();
        Ok(MappedRegion {
            bytes: start..start + region.len,
            mapping: Some(mapping),
        })
    }
}

struct Region {
    key: [u64; 2],
    start: *mut u8,
    len: usize,
    access: Access,
    /// The label's page and, unless they are a file's, the bytes.
    entry: Arc<Mapping>,
    of_file: Option<Mapping>,
}

impl Region {
    /// The caller must have checked the label.
    #[inline]
    fn bytes(&self, right: Access) -> Result<Span<'_>> {
        if !self.access.contains(right) {
            return Err(Error::AccessDenied);
        }
        // SAFETY: the bytes are mapped while `self` is borrowed, and no reference to them exists.
        Ok(unsafe { Span::from_raw(self.start, self.len) })
    }
}

#[derive(Default)]
pub(crate) struct MappedRegions {
    /// Most operations use the same region as the one before.
    recent: Option<Region>,
    others: AHashMap<[u64; 2], Region>,
    /// This process's id, once a region is mapped.
    pid: u32,
    /// Each attached region holds a clone.
    attached: Arc<()>,
}

impl MappedRegions {
    #[inline]
    pub(crate) fn is_selected(&self, key: [u64; 2]) -> bool {
        self.recent.as_ref().is_some_and(|region| region.key == key)
    }

    /// Makes the region of `key` the one that is [accessed](Self::access).
    #[cold]
    pub(crate) fn select(&mut self, key: [u64; 2], files: &RegionFiles) -> Result<(), SetupError> {
        let region = match self.others.remove(&key) {
            Some(region) => region,
            None => {
                self.pid = std::process::id();
                files.map(key)?
            }
        };
        if self.others.len() >= MAX_MAPPED {
            self.others.clear();
        }
        if let Some(previous) = self.recent.replace(region) {
            self.others.insert(previous.key, previous);
        }
        Ok(())
    }

    /// The region of `key`, if that is selected and not a file's, whose accesses must be listed.
    pub(crate) fn attach(&self, key: [u64; 2]) -> Option<AttachedRegion> {
        let region = self.recent.as_ref().filter(|it| it.key == key)?;
        if region.of_file.is_some() || Arc::strong_count(&self.attached) > MAX_MAPPED {
            return None;
        }
        let bytes = region.bytes(Access::empty()).ok()?;
        let guard = LabelPage::of(&region.entry).secret();
        let mapping = Arc::new((Arc::clone(&region.entry), Arc::clone(&self.attached)));
        // SAFETY: the mapping holds both. A revocation replaces the pages, and unmaps nothing here.
        Some(unsafe { AttachedRegion::new(bytes, region.access, guard, key[1], mapping) })
    }

    /// Lends `action` the whole selected region, if its owner still grants `right` on it.
    #[inline]
    pub(crate) fn access(
        &self,
        right: Access,
        action: impl FnOnce(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        let region = self.recent.as_ref().ok_or(Error::InvalidKey)?;
        let (label, secret) = (LabelPage::of(&region.entry), region.key[1]);
        if region.of_file.is_some() {
            return label.while_listed((self.pid, secret), || action(region.bytes(right)?));
        }
        label.check(secret)?;
        action(region.bytes(right)?)
    }
}
