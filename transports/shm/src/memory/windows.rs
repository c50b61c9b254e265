//! The initiator's side of remote memory access: a peer's regions, mapped on first use.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::Ordering,
};

use ahash::AHashMap;
use ucrux_ucs::sys::{Mapping, page_size};
use ucrux_uct::{Access, Error, Result, Span};

use super::{
    arena::{Label, extent},
    file,
};

/// How many of one peer's regions stay mapped. Beyond that, all are unmapped and mapped anew.
const MAX_MAPPED: usize = 256;

struct Window {
    key: [u64; 2],
    start: *mut u8,
    len: usize,
    access: Access,
    mapping: Mapping,
}

pub(crate) struct Windows {
    /// Most operations use the same region as the one before.
    recent: Option<Window>,
    others: AHashMap<[u64; 2], Window>,
    arena: OwnedFd,
    stamp: u64,
}

impl Windows {
    pub(crate) fn new(arena: OwnedFd, stamp: u64) -> Self {
        Self {
            recent: None,
            others: AHashMap::new(),
            arena,
            stamp,
        }
    }

    /// The whole region that `key` opens, if its owner still grants `right` on it.
    #[inline]
    pub(crate) fn open(&mut self, key: [u64; 2], right: Access) -> Result<Span<'_>> {
        if self.recent.as_ref().is_none_or(|window| window.key != key) {
            self.switch_to(key)?;
        }
        let window = self.recent.as_ref().ok_or(Error::InvalidKey)?;
        if Label::of(&window.mapping).secret.load(Ordering::Acquire) != key[1] {
            return Err(Error::InvalidKey);
        }
        if !window.access.contains(right) {
            return Err(Error::AccessDenied);
        }
        // SAFETY: the bytes are mapped while `self` is borrowed, and no reference to them exists.
        Ok(unsafe { Span::from_raw(window.start, window.len) })
    }

    #[cold]
    fn switch_to(&mut self, key: [u64; 2]) -> Result<()> {
        let window = match self.others.remove(&key) {
            Some(window) => window,
            None => self.map(key)?,
        };
        if self.others.len() >= MAX_MAPPED {
            self.others.clear();
        }
        if let Some(previous) = self.recent.replace(window) {
            self.others.insert(previous.key, previous);
        }
        Ok(())
    }

    fn map(&self, key @ [offset, secret]: [u64; 2]) -> Result<Window> {
        // Unlike a load, a read allocates no page where a bad key points at a hole.
        let mut label = [[0; 8]; size_of::<Label>() / 8];
        let read = rustix::io::pread(&self.arena, label.as_flattened_mut(), offset);
        let [found_secret, stamp, len, access] = label.map(u64::from_ne_bytes);
        if read.is_err() || secret == 0 || (found_secret, stamp) != (secret, self.stamp) {
            return Err(Error::InvalidKey);
        }
        let len = len as usize;
        let extent = extent(len).ok_or(Error::Protocol)?;
        let mapping = file::map(self.arena.as_fd(), offset, extent).map_err(|error| {
            tracing::warn!("{error}");
            error.kind()
        })?;
        Ok(Window {
            key,
            start: mapping.start().as_ptr().wrapping_add(page_size()),
            len,
            access: Access::from_bits_truncate(access as u8),
            mapping,
        })
    }
}
