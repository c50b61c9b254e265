//! Buffers that are used again.

use std::fs;

use ucrux::ucp::{Buffer, Memory};
use ucrux_gtest::{Progress, Target, contents, payload};

use super::{LEN, Pages, assert_carries, duo, registrations, transfer};

pub(super) fn a_buffer_of_any_kind_is_registered_once(target: &Target) {
    let kinds: [fn() -> Buffer; 3] = [
        || Pages::new().buffer(),
        || vec![0; LEN].into(),
        || Memory::new(LEN).unwrap().into(),
    ];
    for new in kinds {
        let (duo, [mut from, mut into]) = (duo(target), [new(), new()]);
        for seed in 0..5 {
            from.store(&payload(seed, LEN)).unwrap();
            [from, into] = transfer(&duo, from, into);
        }
        assert!(into.into_vec() == payload(4, LEN));
        assert_eq!(registrations(&duo), [1, 1]);
    }
}

pub(super) fn messages_in_flight_share_a_registration(target: &Target) {
    let (duo, [from, into]) = (duo(target), Pages::pair());
    for _ in 0..8 {
        (duo.endpoint.send(1, from.buffer(), duo.sent.notify(0))).unwrap();
    }
    for _ in 0..8 {
        (duo.receiver.recv(1, into.buffer(), duo.receiver.notify(0))).unwrap();
        duo.next_received().result.unwrap();
        duo.next_sent().result.unwrap();
    }
    assert_eq!(registrations(&duo), [1, 1]);
}

pub(super) fn puts_and_gets_use_the_cache(target: &Target) {
    let (duo, local) = (duo(target), Pages::new());
    let (region, key) = duo.window(LEN, false);
    for seed in 0..3 {
        local.write(&payload(seed, LEN));
        (duo.endpoint
            .put(local.buffer(), key.at(0), duo.sent.notify(0)))
        .unwrap();
        duo.next_sent().result.unwrap();
        duo.flushed().unwrap();
        assert!(contents(&region) == payload(seed, LEN));

        // A part of what is registered needs nothing more.
        let part = local.buffer().slice(LEN / 4..).unwrap();
        (duo.endpoint.get(part, key.at(0), duo.sent.notify(0))).unwrap();
        duo.next_sent().result.unwrap();
        assert!(local.read()[LEN / 4..] == payload(seed, LEN)[..LEN - LEN / 4]);
    }
    assert_eq!(registrations(&duo), [1, 0]);
}

pub(super) fn monitors() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|it| fs::read_to_string(it.ok()?.path().join("comm")).ok());
    names.filter(|it| it.trim() == "ucrux-unmaps").count()
}

pub(super) fn only_the_programs_memory_takes_a_thread(target: &Target) {
    let duo = duo(target);
    transfer(&duo, vec![1; 100].into(), vec![0; 100].into());
    let [from, into] = [(); 2].map(|()| Memory::new(LEN).unwrap().into());
    transfer(&duo, from, into);
    assert_eq!((registrations(&duo), monitors()), ([1, 1], 0));
    assert_carries(&duo, &Pages::pair(), 0);
    assert_eq!(monitors(), 1);
}

pub(super) fn a_watch_ends_with_its_registration(target: &Target) {
    let duo = duo(&target.with("RCACHE_MAX_REGIONS", 2));
    let [evicted, kept] = [(); 2].map(|()| [Pages::apart(), Pages::apart()]);
    assert_carries(&duo, &evicted, 0);
    assert!(evicted.iter().all(|it| it.are_watched()));
    assert_carries(&duo, &kept, 1);
    duo.wait_until(|| !evicted.iter().any(|it| it.are_watched()));
    assert!(kept.iter().all(|it| it.are_watched()));
    drop(duo);
    assert!(!kept.iter().any(|it| it.are_watched()));
}

pub(super) fn it_can_be_turned_off(target: &Target) {
    let duo = duo(&target.with("RCACHE_ENABLE", "n").with("STRICT", "y"));
    let pages = Pages::pair();
    (0..3).for_each(|seed| assert_carries(&duo, &pages, seed));
    assert_eq!((registrations(&duo), monitors()), ([3, 3], 0));
}
