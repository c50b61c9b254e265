//! The watch on memory, apart from any card.

use std::thread;

use ucrux_gtest::Target;
use ucrux_testkit::{check_pinning_and_watching, skip};
use ucrux_ucs::sys::unmaps::{Unmaps, Watch, end_unused_watches};

use super::Pages;

fn isolated(role: ucrux_gtest::Role) {
    match check_pinning_and_watching() {
        Ok(()) => Target::new("self", "memory").isolated(role),
        Err(reason) => skip(reason),
    }
}

/// The kernel frees the address before it sends the event.
#[test]
fn an_address_that_another_thread_is_still_unmapping_is_not_trusted() {
    isolated(|_, _| {
        let (pages, mut unmaps) = (Pages::new(), Unmaps::default());
        for _ in 0..300 {
            let watch = Watch::new(pages.addresses()).unwrap();
            unmaps.by_ref().for_each(drop);
            assert!(watch.holds());
            let unmapper = thread::spawn(move || pages.unmap());
            while !pages.try_to_map_again() {}
            // With the new pages watched too, only the event tells the difference.
            Watch::new(pages.addresses()).unwrap();
            assert!(!watch.holds() || unmaps.any(|it| it.contains(&pages.addresses().start)));
            unmapper.join().unwrap();
        }
    });
}

#[test]
fn watching_a_part_of_a_mapping_does_not_split_it() {
    isolated(|_, _| {
        let pages = Pages::new();
        let start = pages.addresses().start + super::LEN / 2;
        let watch = Watch::new(start..start + 1).unwrap();
        pages.move_to(Pages::new(), 0);
        assert!(!watch.holds());
    });
}

#[test]
fn a_mapping_is_watched_until_its_last_watch_is_gone_wherever_it_has_moved() {
    isolated(|_, _| {
        let [pages, elsewhere] = [(); 2].map(|()| Pages::apart());
        let start = pages.addresses().start;
        let [first, twin, last] =
            [0, 0, super::LEN / 2].map(|it| Watch::new(start + it..start + it + 1).unwrap());
        for gone in [first, last] {
            drop(gone);
            end_unused_watches();
            assert!(pages.are_watched() && twin.holds());
        }
        pages.move_to(elsewhere, 0);
        assert!(elsewhere.are_watched());
        drop(twin);
        end_unused_watches();
        assert!(!elsewhere.are_watched());
    });
}
