//! The fixture's own mechanisms, without which other tests would pass in vain.

use std::{collections::BTreeSet, env, panic::catch_unwind, process::Command};

use ucrux_gtest::{Progress, Target, allocations, expected_skips, skip};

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

#[test]
fn a_skip_passes_only_as_listed() {
    let (listed, unlisted) = (
        "gtest::loopback::process::messages",
        "gtest::loopback::am::keep",
    );
    let passes = |name, case| catch_unwind(|| loopback().run(name, case)).is_ok();
    let skips: fn(&Target) = |_| skip("the transport lacks INTER_PROCESS");
    assert!(passes(listed, skips) && passes(unlisted, |_| {}));
    assert!(!passes(unlisted, skips));
    assert!(!passes(listed, |_| {}));
    assert!(!passes(listed, |_| skip("another reason")));
}

#[test]
fn every_expected_skip_names_a_test() {
    let tests = ucrux_testkit::output(Command::new(env::current_exe().unwrap()).arg("--list"));
    let tests: BTreeSet<_> = tests
        .lines()
        .filter_map(|it| it.strip_suffix(": test"))
        .collect();
    let stale = expected_skips()
        .keys()
        .filter(|name| !tests.contains(name.as_str()));
    assert_eq!(
        stale.collect::<Vec<_>>(),
        [""; 0],
        "remove these from the list"
    );
}
