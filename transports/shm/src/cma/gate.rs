//! How an owner stops its peers' cross-process writes at any moment.
//!
//! The kernel works through a copy's pieces in order, and stops at the first fault. So each copy
//! touches a page of the owner's, the gate, before its bytes. The owner shuts the gate by unmapping
//! it, after which a late copy does nothing, and opens a new one elsewhere.
//!
//! A write also sets its thread's mark, a byte of the owner's, before the gate, and clears it after
//! its bytes. So the owner can tell which writes are under way. All that is one system call, so a
//! paused peer does not keep the owner waiting.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed},
};

use ucrux_ucs::sys::ProcessWatch;

/// Linux gives no higher thread ids.
const THREADS: usize = 1 << 22;
/// The marks follow a flag for each so many threads, which is set once one of those has written.
const THREADS_PER_FLAG: usize = 4096;
const FLAGS: usize = THREADS / THREADS_PER_FLAG;
const WORD: usize = size_of::<u64>();

/// The bytes of the flags and the marks.
pub(super) const MARKS_LEN: usize = FLAGS + THREADS;

/// Where a thread's flag and its mark are among those.
pub(super) fn offsets_for(thread: u32) -> [usize; 2] {
    let thread = thread as usize % THREADS;
    [thread / THREADS_PER_FLAG, FLAGS + thread]
}

/// The bytes in the `len` from `offset` that are not zero, each with its offset.
fn set_bytes(marks: &[AtomicU64], offset: usize, len: usize) -> impl Iterator<Item = (usize, u8)> {
    let words = (offset..offset + len).step_by(WORD);
    let set = words
        .map(|at| (at, marks[at / WORD].load(Acquire)))
        .filter(|it| it.1 != 0);
    set.flat_map(|(at, word)| (at..).zip(word.to_ne_bytes()))
        .filter(|it| it.1 != 0)
}

/// The writes that may have passed a gate before it was shut: each mark's offset and value.
#[derive(Default)]
pub(super) struct Writes(Vec<(usize, u8)>);

impl Writes {
    pub(super) fn under_way(marks: &[AtomicU64]) -> Self {
        let of_flag =
            |(flag, _)| set_bytes(marks, FLAGS + flag * THREADS_PER_FLAG, THREADS_PER_FLAG);
        Self(set_bytes(marks, 0, FLAGS).flat_map(of_flag).collect())
    }

    /// A thread's next write has another mark, so a busy one is not waited for without end.
    pub(super) fn are_over(&mut self, marks: &[AtomicU64]) -> bool {
        self.0.retain(|&(offset, mark)| {
            let word = &marks[offset / WORD];
            if word.load(Acquire).to_ne_bytes()[offset % WORD] != mark {
                return false;
            }
            let thread = ProcessWatch::watch((offset - FLAGS) as u64);
            let is_running = thread.is_some_and(|it| it.is_running());
            if !is_running {
                let others =
                    std::array::from_fn(|at| if at == offset % WORD { 0 } else { u8::MAX });
                word.fetch_and(u64::from_ne_bytes(others), Relaxed);
            }
            is_running
        });
        self.0.is_empty()
    }
}

#[test]
fn only_a_live_threads_earlier_write_is_waited_for() {
    let marks: Vec<_> = (0..MARKS_LEN / WORD).map(|_| AtomicU64::new(0)).collect();
    let set = |thread, mark| {
        for offset in offsets_for(thread) {
            let mut bytes = marks[offset / WORD].load(Relaxed).to_ne_bytes();
            bytes[offset % WORD] = mark;
            marks[offset / WORD].store(u64::from_ne_bytes(bytes), Relaxed);
        }
    };
    set(std::process::id(), 1);
    let mut writes = Writes::under_way(&marks);
    assert!(!writes.are_over(&marks));
    set(std::process::id(), 2);
    assert!(writes.are_over(&marks));

    set(std::process::id(), 0);
    let mut dead = std::process::Command::new("true").spawn().unwrap();
    dead.wait().unwrap();
    set(dead.id(), 1);
    let mut writes = Writes::under_way(&marks);
    assert!(writes.0.len() == 1 && writes.are_over(&marks));
    assert!(Writes::under_way(&marks).0.is_empty());
}
