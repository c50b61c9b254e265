//! Addresses that lose their pages between two messages.

use std::{
    fs::File,
    io::{Read, Write},
    num::NonZeroUsize,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{WaitOptions, waitpid},
};
use ucrux::ucp::{Error, Memory};
use ucrux_gtest::{Target, contents, logged, payload};

use super::{
    LEN, Pages, assert_carries, duo, pages::REPLACEMENTS, registrations, reuse::monitors, transfer,
};
use crate::suite::guest::fork;

pub(super) fn new_pages_at_the_same_address_are_used(target: &Target) {
    let duo = duo(target);
    for (name, replace) in REPLACEMENTS {
        for side in 0..2 {
            println!("{name} on side {side}");
            let (pages, mut expected) = (Pages::pair(), registrations(&duo).map(|it| it + 1));
            (0..2).for_each(|seed| assert_carries(&duo, &pages, seed));
            assert_eq!(registrations(&duo), expected);
            replace(pages[side]);
            assert_carries(&duo, &pages, 2);
            expected[side] += 1;
            assert_eq!(registrations(&duo), expected);
        }
    }
}

pub(super) fn a_heap_that_shrinks_and_grows_is_followed(target: &Target) {
    let duo = duo(target);
    let pages = [Pages::by_brk(), Pages::new()];
    for seed in 1..=3 {
        assert_carries(&duo, &pages, seed);
        assert_carries(&duo, &pages, !seed);
        assert_eq!(registrations(&duo), [seed, 1]);
        pages[0].renew_by_brk();
    }
}

pub(super) fn a_fork_harms_neither_side(target: &Target) {
    let (parents, pages) = (duo(target), Pages::pair());
    assert_carries(&parents, &pages, 0);
    let (mut near, mut far) = UnixStream::pair().unwrap();
    let child = fork(|| {
        far.read_exact(&mut [0]).unwrap();
        assert!(pages.iter().all(|it| it.read() == payload(0, LEN)));
        let own = duo(target);
        for seed in 1..=2 {
            assert_carries(&own, &pages, seed);
            assert_carries(&own, &pages, !seed);
            assert_eq!(registrations(&own), [seed; 2]);
            pages.into_iter().for_each(REPLACEMENTS[0].1);
        }
    });
    // A write would copy any page that the child still shared.
    assert_carries(&parents, &pages, 1);
    near.write_all(&[0]).unwrap();
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_carries(&parents, &pages, 2);
    assert_eq!(registrations(&parents), [1, 1]);
}

fn memory_file() -> (File, Pages) {
    let file = File::from(memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(LEN as u64).unwrap();
    let pages = Pages::of_file(file.as_raw_fd());
    (file, pages)
}

/// Takes the file's pages from its mappings, of which the kernel tells nobody.
fn renew(file: &File) {
    file.set_len(0).unwrap();
    file.set_len(LEN as u64).unwrap();
}

pub(super) fn a_files_pages_are_not_cached(target: &Target) {
    let target = target.with("RCACHE_INVALIDATION", "userfaultfd");
    let (lenient, (file, shared)) = (duo(&target), memory_file());
    let pages = [shared, Pages::new()];
    let log = logged(|| {
        for seed in 0..3 {
            assert_carries(&lenient, &pages, seed);
            renew(&file);
        }
    });
    assert_eq!(registrations(&lenient), [3, 1]);
    assert_eq!(log.matches("file-backed memory").count(), 1, "{log}");

    let strict = duo(&target.with("STRICT", "y"));
    (strict
        .endpoint
        .send(1, shared.buffer(), strict.sent.notify(0)))
    .unwrap();
    assert_eq!(strict.next_sent().result, Err(Error::Unsupported));
}

pub(super) fn read_only_pages_are_not_cached(target: &Target) {
    let (duo, pages) = (duo(target), Pages::pair());
    pages[0].set_writable(false);
    transfer(&duo, pages[0].buffer(), pages[1].buffer());
    pages[0].set_writable(true);
    assert_carries(&duo, &pages, 0);
    assert_eq!(registrations(&duo), [2, 1]);
}

pub(super) fn without_invalidation_only_own_memory_is_cached(target: &Target) {
    let (duo, pages) = (
        duo(&target.with("RCACHE_INVALIDATION", "none")),
        Pages::pair(),
    );
    let log = logged(|| (0..3).for_each(|seed| assert_carries(&duo, &pages, seed)));
    assert_eq!(registrations(&duo), [3, 3]);
    assert_eq!(log.matches("RCACHE_INVALIDATION").count(), 2, "{log}");

    pages.into_iter().for_each(Pages::unmap);
    for round in 1..=2 {
        let [from, into] = pages.map(|it| {
            Memory::new_at(NonZeroUsize::new(it.addresses().start).unwrap(), LEN).unwrap()
        });
        for seed in [round, !round] {
            from.write(0, &payload(seed, LEN)).unwrap();
            transfer(&duo, from.clone().into(), into.clone().into());
            assert!(contents(&into) == payload(seed, LEN));
        }
        assert_eq!(registrations(&duo), [3 + round; 2]);
    }
    assert_eq!(monitors(), 0);
}

pub(super) fn on_demand_paging_needs_no_events(target: &Target) {
    let target = target.with("SOFTNIC_DEVICES", "cx5+pin");
    let (duo, (file, shared)) = (
        duo(&target.with("RCACHE_INVALIDATION", "odp")),
        memory_file(),
    );
    let pages = [shared, Pages::new()];
    for (seed, (_, replace)) in (0..).zip(REPLACEMENTS) {
        assert_carries(&duo, &pages, seed);
        renew(&file);
        replace(pages[1]);
    }
    assert_eq!((registrations(&duo), monitors()), ([1, 1], 0));
}

/// Where the kernel has guard regions, only a card that pages on demand may keep a registration.
pub(super) fn by_default_a_guard_region_leaves_nothing_stale(target: &Target) {
    for (card, has_odp) in [("cx5+pin", true), ("cx5+pin+no_odp", false)] {
        let target = (target.with("SOFTNIC_DEVICES", card)).with("RCACHE_INVALIDATION", "all");
        let (duo, pages, mut was_guarded) = (duo(&target), Pages::pair(), false);
        let log = logged(|| {
            for seed in 0..3 {
                assert_carries(&duo, &pages, seed);
                was_guarded = pages[seed as usize % 2].guard_and_unguard();
            }
        });
        let is_cached = has_odp || !was_guarded;
        assert_eq!(registrations(&duo), [if is_cached { 1 } else { 3 }; 2]);
        assert_eq!(
            log.contains("RCACHE_INVALIDATION=userfaultfd"),
            !is_cached,
            "{log}"
        );
    }
}
