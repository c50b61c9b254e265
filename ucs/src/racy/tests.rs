//! The hand-written copies and atomics, against the standard library's.

use std::{
    fmt::Debug,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use super::{Word, copy};
use crate::copy_short;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Buffer([u8; 192]);

fn counting() -> Buffer {
    Buffer(std::array::from_fn(|index| index as u8 + 1))
}

/// Every length up to 130, from and to every alignment up to 16.
fn every_shape() -> impl Iterator<Item = (usize, usize, usize)> {
    (0..=130).flat_map(|len| (0..16).flat_map(move |from| (8..24).map(move |to| (len, from, to))))
}

/// Checks that `copy` moves the bytes and touches no others.
fn check_apart(copy: impl Fn(&[u8], &mut [u8])) {
    let source = counting();
    for (len, from, to) in every_shape() {
        let (mut actual, mut expected) = (Buffer([0; _]), Buffer([0; _]));
        copy(&source.0[from..][..len], &mut actual.0[to..]);
        expected.0[to..][..len].copy_from_slice(&source.0[from..][..len]);
        assert!(actual.0 == expected.0, "{len} bytes from {from} to {to}");
    }
}

#[test]
fn short_copies() {
    // SAFETY: `to` is at least as long as `from`.
    check_apart(|from, to| unsafe { copy_short(from, to.as_mut_ptr()) });
}

#[test]
fn racy_copies() {
    // SAFETY: `to` is at least as long as `from`.
    check_apart(|from, to| unsafe { copy(from.as_ptr(), to.as_mut_ptr(), from.len()) });
}

#[test]
fn overlapping_copies() {
    let original = counting();
    for (len, from, to) in every_shape() {
        let (mut actual, mut expected) = (original, original);
        let start = actual.0.as_mut_ptr();
        // SAFETY: both ranges lie inside the buffer.
        unsafe { copy(start.add(from), start.add(to), len) };
        expected.0.copy_within(from..from + len, to);
        assert!(actual.0 == expected.0, "{len} bytes from {from} to {to}");
    }
}

fn check_word<W: Word + Debug + From<u8>>(max: W) {
    let [one, two, guard] = [1, 2, 77].map(W::from);
    let mut words = [guard; 3];
    let at = &raw mut words[1];
    // SAFETY: `at` is an aligned word of the array.
    unsafe {
        W::store(at, max);
        assert_eq!(W::load(at), max);
        assert_eq!(W::fetch_add(at, two), max);
        assert_eq!(W::compare_swap(at, two, max), one);
        assert_eq!(W::compare_swap(at, one, two), one);
    }
    assert_eq!(words, [guard, two, guard]);
}

#[test]
fn words_wrap_and_keep_to_their_width() {
    check_word(u32::MAX);
    check_word(u64::MAX);
}

#[test]
fn concurrent_additions_are_not_lost() {
    let counter = AtomicU64::new(0);
    // SAFETY: the word is aligned, and outlives the threads.
    let add = || (0..200_000).for_each(|_| _ = unsafe { u64::fetch_add(counter.as_ptr(), 1) });
    thread::scope(|scope| drop([scope.spawn(add), scope.spawn(add)]));
    assert_eq!(counter.load(Ordering::Relaxed), 400_000);
}

#[test]
fn streaming_copies_exactly_the_range_at_any_alignment() {
    let source: Vec<u8> = (1..=255).cycle().take(400).collect();
    for (offset, len) in
        (0..=64).flat_map(|offset| [0, 1, 63, 64, 65, 300].map(|len| (offset, len)))
    {
        let (mut found, mut wanted) = ([0; 400], [0; 400]);
        wanted[offset..][..len].copy_from_slice(&source[3..][..len]);
        // SAFETY: both ranges lie in their arrays.
        unsafe { super::stream(source[3..].as_ptr(), found[offset..].as_mut_ptr(), len) };
        assert_eq!(found, wanted);
    }
}

#[test]
fn zeroing_keeps_to_its_words() {
    for count in [0, 1, 9, 600] {
        let (mut found, mut wanted) = ([7; 602], [7; 602]);
        wanted[1..][..count].fill(0);
        // SAFETY: the words lie in the array.
        unsafe { super::zero_words(found[1..].as_mut_ptr(), count) };
        assert_eq!(found, wanted);
    }
}
