//! A region's label: its owner's own statement of what a key opens, on a page of the arena.
#![allow(unsafe_code)]

use std::{
    os::fd::BorrowedFd,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use ucrux_ucs::sys::{Mapping, ProcessWatch, page_size};
use ucrux_uct::{Error, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::FileRef;
use crate::word::Word;

const WORDS: usize = size_of::<Label>() / size_of::<u64>();
/// Processes start their search for a free place this many places apart, which is a cache line.
const SPREAD: usize = 8;

#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Label {
    /// The key's secret; zero once revoked.
    pub(super) secret: u64,
    /// The arena's stamp. It is in no key, so a region's contents cannot pose as a label.
    pub(super) stamp: u64,
    pub(super) len: u64,
    pub(super) access: u64,
    /// The file that has the bytes, and where. All zero if they follow the label's page.
    pub(super) file: FileRef,
    pub(super) file_offset: u64,
}

impl Label {
    /// Unlike a load, a read allocates no page where a bad key points at a hole.
    pub(super) fn read(arena: BorrowedFd<'_>, offset: u64) -> Self {
        let mut label = Self::new_zeroed();
        let _ = rustix::io::pread(arena, label.as_mut_bytes(), offset);
        label
    }

    pub(super) fn is_of_file(&self) -> bool {
        self.file != FileRef::default()
    }

    /// The bytes that it and its region take in the arena.
    pub(super) fn extent(&self) -> Option<usize> {
        let len = if self.is_of_file() {
            0
        } else {
            self.len as usize
        };
        len.checked_next_multiple_of(page_size())?
            .checked_add(page_size())
    }
}

#[repr(C)]
pub(super) struct LabelPage<W = AtomicU64, const PLACES: usize = 448> {
    label: [W; WORDS],
    /// The processes that are accessing a file's region. Its pages cannot be moved out of their reach,
    /// so revoking waits for them.
    accessors: [W; PLACES],
}

impl LabelPage {
    #[inline]
    pub(super) fn of(mapping: &Mapping) -> &Self {
        // SAFETY: a mapping is page-aligned and at least a page long, and any bits are valid.
        unsafe { mapping.start().cast().as_ref() }
    }
}

impl<W: Word, const PLACES: usize> LabelPage<W, PLACES> {
    /// The secret comes last, so that whoever sees it sees the rest.
    pub(super) fn publish(&self, label: Label) {
        let words: [u64; WORDS] = zerocopy::transmute!(label);
        (self.label.iter().zip(words).rev()).for_each(|(to, word)| to.store(word, Release));
    }

    #[inline]
    pub(super) fn check(&self, secret: u64) -> Result<()> {
        (self.label[0].load(Acquire) == secret)
            .then_some(())
            .ok_or(Error::InvalidKey)
    }

    /// The word that [`check`](Self::check) reads.
    pub(super) fn secret(&self) -> &W {
        &self.label[0]
    }

    pub(super) fn withdraw(&self) {
        self.label[0].store(0, Relaxed);
        W::full_fence();
    }

    /// Runs `access` if `secret` holds, with the process `pid` listed meanwhile.
    pub(super) fn while_listed(
        &self,
        (pid, secret): (u32, u64),
        access: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (before, after) = self.accessors.split_at(pid as usize * SPREAD % PLACES);
        let mut places = after.iter().chain(before);
        let place = places.find(|it| it.claim(pid.into())).ok_or(Error::Busy)?;
        W::full_fence();
        let result = self.check(secret).and_then(|()| access());
        place.store(0, Release);
        result
    }

    /// The processes that may not have seen the [withdrawal](Self::withdraw).
    fn accessors(&self) -> impl Iterator<Item = u64> {
        (self.accessors.iter().map(|it| it.load(Acquire))).filter(|&pid| pid != 0)
    }

    pub(super) fn is_being_accessed(&self) -> bool {
        (self.accessors().filter_map(ProcessWatch::watch)).any(|it| it.is_running())
    }
}

#[test]
fn loom_an_access_is_refused_or_waited_for() {
    use crate::word::LoomWord;

    loom::model(|| {
        let page = LabelPage::<LoomWord, 1> {
            label: Default::default(),
            accessors: Default::default(),
        };
        let shared = loom::sync::Arc::new((page, LoomWord::default()));
        let (page, bytes) = &*shared;
        page.publish(Label {
            secret: 7,
            ..Label::default()
        });
        let peer = loom::thread::spawn({
            let shared = shared.clone();
            move || (shared.0).while_listed((1, 7), || Ok(_ = shared.1.swap(1, Relaxed)))
        });
        page.withdraw();
        let revoked = (page.accessors().count() == 0).then(|| bytes.load(Relaxed));
        let _ = peer.join().unwrap();
        assert!(revoked.is_none_or(|then| then == bytes.load(Relaxed)));
    });
}
