//! One mapped and registered range, cut into blocks of one class.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use super::SizeClass;
use crate::sys::Mapping;
use crate::{Error, Result};

pub(super) type Register<K> = dyn FnMut(NonNull<u8>, usize) -> Result<K> + Send;

pub(super) struct Region<K> {
    /// Declared before `pages`, so that it deregisters them while they are still mapped.
    pub(super) key: K,
    pages: Mapping,
    pub(super) class: SizeClass,
    pub(super) blocks: u32,
    /// Blocks from this index on have never been handed out, and are on no free list.
    carved: AtomicU32,
}

impl<K> Region<K> {
    /// Maps and registers the whole blocks that fit in `size` bytes.
    pub(super) fn new(class: SizeClass, size: usize, register: &mut Register<K>) -> Result<Self> {
        let blocks = u32::try_from(size / class.size()).map_err(|_| Error::InvalidArgument)?;
        let pages = Mapping::anonymous(blocks as usize * class.size());
        let pages = pages.map_err(|_| Error::OutOfMemory)?;
        Ok(Self {
            key: register(pages.start(), pages.size())?,
            pages,
            class,
            blocks,
            carved: AtomicU32::new(0),
        })
    }

    /// The index of a block that has never been used.
    pub(super) fn carve(&self) -> Option<u32> {
        let next = |carved: u32| (carved < self.blocks).then(|| carved + 1);
        let order = Ordering::Relaxed;
        self.carved.fetch_update(order, order, next).ok()
    }

    pub(super) fn carved(&self) -> u32 {
        self.carved.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn block(&self, index: u32) -> *mut u8 {
        debug_assert!(index < self.blocks);
        let offset = index as usize * self.class.size();
        self.pages.start().as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn contains(&self, address: *const u8) -> bool {
        address.addr().wrapping_sub(self.pages.start().addr().get()) < self.pages.size()
    }
}
