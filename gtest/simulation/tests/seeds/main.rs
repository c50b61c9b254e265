//! Runs the simulation. `SIMULATION_SEEDS=0..100000` picks the seeds, and `SIMULATION_SEEDS=7` replays
//! one with a trace.

mod allocator;

use std::{env, panic};

use ucrux_simulation::{Totals, simulate};

/// After so many failures, the other seeds are not run.
const MAX_FAILURES: usize = 10;

/// Runs one seed, adds to `sums`, and tells whether it has freed all that it allocated.
fn frees_all(seed: u64, sums: &mut Totals) -> bool {
    let before = allocator::in_use();
    for (name, count) in simulate(seed) {
        *sums.entry(name).or_default() += count;
    }
    allocator::in_use() == before
}

fn check(seed: u64, sums: &mut Totals) {
    // What a process allocates once, at its first use, does not show in a second run.
    assert!(
        frees_all(seed, sums) || frees_all(seed, sums),
        "memory has leaked"
    );
}

#[test]
fn every_seed_keeps_the_promises() {
    let chosen = env::var("SIMULATION_SEEDS").unwrap_or("0..300".into());
    let number = |text: &str| text.parse::<u64>().expect("a seed, or a range of them");
    let mut sums = Totals::new();
    let Some((start, end)) = chosen.split_once("..") else {
        let trace = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        let trace = trace
            .without_time()
            .with_level(false)
            .with_target(false)
            .with_test_writer();
        tracing::subscriber::with_default(trace.finish(), || simulate(number(&chosen)));
        return check(number(&chosen), &mut sums);
    };
    let fails = |&seed: &u64| {
        let has_failed =
            panic::catch_unwind(panic::AssertUnwindSafe(|| check(seed, &mut sums))).is_err();
        has_failed
            .then(|| eprintln!("to replay that, set SIMULATION_SEEDS={seed}"))
            .is_some()
    };
    let failed: Vec<_> = (number(start)..number(end))
        .filter(fails)
        .take(MAX_FAILURES)
        .collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    println!("{sums:?}");
    assert!(sums.values().all(|&sum| sum > 0), "a path was never taken");
}

#[test]
fn a_seed_decides_its_run() {
    for seed in 0..20 {
        assert_eq!(simulate(seed), simulate(seed));
    }
}
