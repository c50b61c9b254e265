//! Random traffic and faults among eight or more peers, with queues and windows down to nothing.
//!
//! `SIMULATION_SEEDS=first..end` chooses the seeds. A failure prints the one that replays it.

mod line;
mod world;

use std::{env, ops::Range, panic};

use world::World;

fn pick<T: Copy>(random: &mut fastrand::Rng, options: &[T]) -> T {
    options[random.usize(..options.len())]
}

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(range) = env::var("SIMULATION_SEEDS") else {
        return usual;
    };
    let bounds = range
        .split_once("..")
        .and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    let (first, end) = bounds.expect("SIMULATION_SEEDS is a range, such as 0..1000");
    first..end
}

fn simulate(transport: &'static str, usual: Range<u64>) {
    for seed in seeds(usual) {
        if let Err(cause) = panic::catch_unwind(|| World::new(transport, seed).run()) {
            eprintln!("replay this with SIMULATION_SEEDS={seed}..{}", seed + 1);
            panic::resume_unwind(cause);
        }
    }
}

#[test]
fn dc() {
    simulate("dc_mlx5", 0..300);
}

#[test]
fn rc() {
    simulate("rc_mlx5", 0..100);
}

#[test]
fn a_seed_replays_its_run() {
    for seed in 0..6 {
        let run = || World::new("dc_mlx5", seed).run();
        assert_eq!(run(), run());
    }
}
