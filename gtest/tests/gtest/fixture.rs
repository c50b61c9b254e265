//! The fixture's own mechanisms, without which other tests would pass in vain.

use std::panic::catch_unwind;

use ucrux_gtest::{Progress, Target, allocations};

fn loopback() -> Target {
    Target::new("self", "memory")
}

#[test]
fn allocations_are_counted() {
    assert_eq!(allocations(|| drop(std::hint::black_box(vec![1]))), 1);
}

#[test]
fn a_process_gets_the_settings() {
    let peer = loopback()
        .with("SELF_SEG_SIZE", 128)
        .process(|target, link| {
            link.send_number(target.attributes().am.max_short as u64);
        });
    assert_eq!(peer.receive_number(&()), 128);
    peer.join(&());
}

#[test]
fn a_failing_process_fails_the_test() {
    let fail = || loopback().isolated(|_, _| std::process::exit(1));
    assert!(catch_unwind(fail).is_err());
}

#[test]
fn a_paused_process_stands_still() {
    let peer = loopback()
        .peers_under(&["env"])
        .process(|_, link| link.send(&link.receive(&())));
    peer.pause();
    peer.send(b"echo");
    ().settle();
    assert_eq!(peer.try_receive(), None);
    peer.resume();
    assert_eq!(peer.receive(&()), b"echo");
}
