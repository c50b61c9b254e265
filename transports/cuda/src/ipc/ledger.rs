//! The shared memory in which an exporter and its importers tell each other what is in use.
//!
//! An importer claims a label and then reads its secret; the exporter clears the secret and then
//! looks for claims. All four steps are sequentially consistent, so either the importer is refused
//! or the exporter sees it.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::*},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    process::{Pid, PidfdFlags, pidfd_open},
};
use ucrux_ucs::sys::Mapping;
use ucrux_ucs::sys::ProcessWatch;
use ucrux_uct::{Access, Error, SetupError};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::driver::api::IpcHandle;

pub(super) const LABELS: usize = 1 << 16;
const CLAIMS: usize = 1 << 16;
/// A claim is a process id of 22 bits, then that process's [`birthmark`], and then its subject. Two
/// allocations with the same bits only keep each other longer.
const MARK_BITS: u32 = 18;
const SUBJECT_BITS: u32 = 24;

/// Tells a process from earlier ones with its id; zero if unknown. From Linux 6.9 on a pidfd's inode
/// is the process's own, and before that all have the same.
fn birthmark(pid: u64) -> u64 {
    let descriptor =
        Pid::from_raw(pid as i32).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    let status = descriptor.and_then(|it| fs::fstat(it).ok());
    status.map_or(0, |it| 1 + it.st_ino % ((1 << MARK_BITS) - 1))
}

/// Whether the process runs that a claim names, in the bits above its subject.
fn is_running(claimant: u64) -> bool {
    let (pid, mark) = (claimant >> MARK_BITS, claimant % (1 << MARK_BITS));
    ProcessWatch::watch(pid).is_some_and(|it| it.is_running())
        && (mark == 0 || [0, mark].contains(&birthmark(pid)))
}

#[repr(C)]
struct Layout {
    /// No claim lies at or above this index.
    claims_end: AtomicU64,
    /// Zero where free.
    claims: [AtomicU64; CLAIMS],
    labels: [Label; LABELS],
}

#[repr(C)]
struct Label {
    /// Zero unless the label is valid.
    secret: AtomicU64,
    /// An [`Export`].
    words: [AtomicU64; 15],
}

/// A label's index and secret: what a key or an address holds.
pub(super) type Pass = [u64; 2];

/// What a label says about a region.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Export {
    /// The bits of an [`Access`].
    pub(super) access: u64,
    pub(super) len: u64,
    /// Where the region starts in its allocation.
    pub(super) offset: u64,
    /// The allocation's address in the exporter.
    pub(super) base: u64,
    pub(super) buffer: u64,
    pub(super) gpu_uuid: [u64; 2],
    pub(super) handle: IpcHandle,
}

impl Export {
    pub(super) fn allows(&self, right: Access) -> bool {
        Access::from_bits_truncate(self.access as u8).contains(right)
    }
}

/// What can be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Subject {
    /// A label, for a copy in flight.
    Label(u64),
    /// An allocation, for a mapping of it.
    Buffer(u64),
}

impl Subject {
    fn to_bits(self) -> u64 {
        let bits = match self {
            Self::Label(index) => index << 1,
            Self::Buffer(id) => id << 1 | 1,
        };
        bits % (1 << SUBJECT_BITS)
    }
}

pub(super) struct Ledger {
    mapping: Mapping,
    /// This process, as its claims name it.
    claimant: u64,
}

impl Ledger {
    /// An empty ledger, and its file. Only the pages in use take memory.
    pub(super) fn create(name: &str) -> Result<(Self, OwnedFd), SetupError> {
        let failed = |error| SetupError::os("create a sealed memory file (memfd_create)", error);
        let size = size_of::<Layout>() as u64;
        // Going past the limit would raise SIGXFSZ.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize);
        if limit.current.is_some_and(|limit| size > limit) {
            let message = format!("cuda_ipc needs a file of {size} bytes; raise `ulimit -f`");
            return Err(SetupError::new(Error::LimitReached, message));
        }
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let file = file.map_err(failed)?;
        fs::ftruncate(&file, size).map_err(failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed)?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub(super) fn map(file: BorrowedFd<'_>) -> Result<Self, SetupError> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = size_of::<Layout>();
        if !sealed || !fs::fstat(file).is_ok_and(|status| status.st_size as usize == size) {
            let message = "the peer's cuda_ipc ledger is not sealed, or has the wrong size";
            return Err(SetupError::new(Error::Protocol, message));
        }
        let (mapping, pid) = (Mapping::shared(file, 0, size), std::process::id().into());
        Ok(Self {
            mapping: mapping.map_err(|error| SetupError::os("map shared memory", error))?,
            claimant: pid << MARK_BITS | birthmark(pid),
        })
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is aligned, long enough and cannot shrink. Any bits are valid.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    pub(super) fn publish(&self, [index, secret]: Pass, export: &Export) {
        let label = &self.layout().labels[index as usize];
        let words: [u64; 15] = transmute!(*export);
        for (place, word) in label.words.iter().zip(words) {
            place.store(word, Relaxed);
        }
        label.secret.store(secret, SeqCst);
    }

    pub(super) fn withdraw(&self, index: u64) {
        self.layout().labels[index as usize].secret.store(0, SeqCst);
    }

    pub(super) fn is_valid(&self, [index, secret]: Pass) -> bool {
        let label = self.layout().labels.get(index as usize);
        secret != 0 && label.is_some_and(|label| label.secret.load(SeqCst) == secret)
    }

    /// What a valid label says. That stays true while the claim lives.
    pub(super) fn open(self: &Rc<Self>, pass: Pass) -> Result<(Export, Claim), Error> {
        let claim = self.claim(Subject::Label(pass[0]))?;
        if !self.is_valid(pass) {
            return Err(Error::InvalidKey);
        }
        let words = self.layout().labels[pass[0] as usize].words.each_ref();
        Ok((transmute!(words.map(|word| word.load(Relaxed))), claim))
    }

    pub(super) fn claim(self: &Rc<Self>, subject: Subject) -> Result<Claim, Error> {
        let (layout, claim) = (
            self.layout(),
            self.claimant << SUBJECT_BITS | subject.to_bits(),
        );
        let take = |place: &AtomicU64| {
            place.load(Relaxed) == 0 && place.compare_exchange(0, claim, SeqCst, Relaxed).is_ok()
        };
        let index = layout.claims.iter().position(take);
        let index = index.ok_or(Error::LimitReached)?;
        layout.claims_end.fetch_max(index as u64 + 1, SeqCst);
        let ledger = Rc::clone(self);
        Ok(Claim { ledger, index })
    }

    /// Whether a running process claims `subject`. The claims of dead ones are struck out.
    pub(super) fn is_claimed(&self, subject: Subject) -> bool {
        let layout = self.layout();
        let end = layout.claims_end.load(SeqCst) as usize;
        layout.claims.iter().take(end).any(|place| {
            let claim = place.load(SeqCst);
            if claim == 0 || claim % (1 << SUBJECT_BITS) != subject.to_bits() {
                return false;
            }
            let running = is_running(claim >> SUBJECT_BITS);
            if !running {
                let _ = place.compare_exchange(claim, 0, SeqCst, Relaxed);
            }
            running
        })
    }
}

/// Tells the exporter that something is in use, until it is dropped or this process dies.
pub(super) struct Claim {
    ledger: Rc<Ledger>,
    index: usize,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.ledger.layout().claims[self.index].store(0, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::FileExt};

    use super::*;

    /// Other releases map the same file, so a change here needs a new format version.
    #[test]
    fn golden_layout() {
        let (ledger, file) = Ledger::create("golden").unwrap();
        let (ledger, file) = (Rc::new(ledger), File::from(file));
        let export = Export {
            access: (Access::READ | Access::WRITE).bits().into(),
            len: 4,
            offset: 5,
            base: 6,
            buffer: 7,
            gpu_uuid: [8, 9],
            handle: IpcHandle([10, 11, 12, 13, 14, 15, 16, 17]),
        };
        ledger.publish([1, 2], &export);
        let _claims = [Subject::Label(1), Subject::Buffer(7)].map(|it| ledger.claim(it).unwrap());
        let word = |index: u64| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, index * 8).unwrap();
            u64::from_ne_bytes(bytes)
        };
        let pid = u64::from(std::process::id());
        let claimant = pid << 42 | birthmark(pid) << 24;
        assert_eq!([0, 1, 2].map(word), [2, claimant | 2, claimant | 15]);
        assert!((65_553..65_569).map(word).eq(2..18));
        assert_eq!(file.metadata().unwrap().len(), 8_912_904);
    }

    #[test]
    fn a_claim_does_not_pass_to_the_next_process_with_its_id() {
        let (pid, subject) = (u64::from(std::process::id()), Subject::Buffer(7));
        let own = birthmark(pid);
        let earlier = if own == 1 { 2 } else { 1 };
        // A mark that either side cannot find leaves only the id to go by.
        for (mark, holds) in [(own, true), (0, true), (earlier, own == 0)] {
            let (mut ledger, _file) = Ledger::create("reused").unwrap();
            ledger.claimant = pid << MARK_BITS | mark;
            let ledger = Rc::new(ledger);
            let _claim = ledger.claim(subject).unwrap();
            assert_eq!(ledger.is_claimed(subject), holds);
        }
    }
}
