//! Times how soon a worker notices a killed peer on this host, and what it costs while it sleeps.
//!
//! It exits with 1 if either is past its bound. Run it on an idle machine.

use std::{
    env,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    process::{Pid, Signal, kill_process},
    time::{ClockId, clock_gettime},
};
use ucrux::uct::Endpoint;
use ucrux_gtest::{Entity, Process, Progress, Target};

const MOST_DELAY: Duration = Duration::from_millis(100);
const MOST_PERCENT: f64 = 1.0;

/// Milliseconds from connecting to each kill, spread over the RDMA transports' round of probes.
const KILL_DELAYS: [u64; 4] = [5, 17, 30, 42];
/// How long the cost of sleeping is measured, and a death is waited for.
const WINDOW: Duration = Duration::from_secs(1);

/// The software adapter comes last, since its thread outlives its users.
const TRANSPORTS: [(&str, &str); 5] = [
    ("shm", "memory"),
    ("tcp", "lo"),
    ("rc_verbs", "softnic0:1"),
    ("rc_mlx5", "softnic0:1"),
    ("dc_mlx5", "softnic0:1"),
];

fn main() -> ExitCode {
    if env::args().nth(1).is_some_and(|it| it == "peer_entry") {
        ucrux_gtest::peer_main();
        return ExitCode::SUCCESS;
    }
    println!("          slowest notice, ms    asleep, % of a core");
    println!("          polling   sleeping    worker    process");
    let mut is_within = true;
    for (transport, device) in TRANSPORTS {
        let target = Target::new(transport, device).with("IB_RX_QUEUE_LEN", 255);
        let delays = [false, true].map(|sleeps| {
            let delays = KILL_DELAYS.map(|moment| notice(&target, sleeps, moment));
            delays.into_iter().fold(Duration::ZERO, Duration::max)
        });
        let [worker, process] = cost_of_sleeping(&target);
        let [polling, sleeping] = delays.map(|delay| delay.as_secs_f64() * 1e3);
        println!("{transport:9} {polling:7.1} {sleeping:10.1} {worker:9.2} {process:10.2}");
        is_within &= delays.iter().all(|delay| *delay <= MOST_DELAY) && worker < MOST_PERCENT;
    }
    if !is_within {
        eprintln!("the bounds are {MOST_DELAY:?}, and {MOST_PERCENT}% for the worker's thread");
    }
    ExitCode::from(u8::from(!is_within))
}

/// A worker with an endpoint to an idle process.
fn connect(target: &Target) -> (Entity, Endpoint, Process) {
    let entity = target.entity();
    let peer = target.process(|target, link| {
        let entity = target.entity();
        let _endpoint = entity.connect_over(link);
        link.receive(&entity);
    });
    let endpoint = entity.connect_over(&peer);
    (entity, endpoint, peer)
}

/// Runs the worker until its error handler has, or for `span`.
fn watch(entity: &Entity, sleeps: bool, span: Duration) {
    let end = Instant::now() + span;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        let work = entity.progress();
        if !entity.failures.is_empty() {
            return;
        }
        if work == 0 && sleeps {
            entity.worker.wait(Some(left)).unwrap();
        }
    }
}

/// The time from `SIGKILL` to the error handler, or about [`WINDOW`] if that never runs.
fn notice(target: &Target, sleeps: bool, moment: u64) -> Duration {
    let (entity, _endpoint, peer) = connect(target);
    let pid = Pid::from_raw(peer.id() as i32).expect("a process has an id");
    // Another thread kills, so that the worker really is polling or asleep at that moment.
    let killer = thread::spawn(move || {
        thread::sleep(Duration::from_millis(moment));
        let killed = Instant::now();
        kill_process(pid, Signal::KILL).unwrap();
        killed
    });
    watch(&entity, sleeps, WINDOW);
    let noticed = Instant::now();
    let delay = noticed.checked_duration_since(killer.join().unwrap());
    delay.expect("the endpoint failed while its peer lived")
}

/// The percentage of a core that the worker's thread uses, and that the whole process does. They
/// differ by the software adapter's thread, which does a card's work.
fn cost_of_sleeping(target: &Target) -> [f64; 2] {
    let (entity, _endpoint, _peer) = connect(target);
    let used = || {
        let clocks = [ClockId::ThreadCPUTime, ClockId::ProcessCPUTime];
        clocks.map(|clock| Duration::try_from(clock_gettime(clock)).unwrap())
    };
    let (start, before) = (Instant::now(), used());
    watch(&entity, true, WINDOW);
    let (after, elapsed) = (used(), start.elapsed());
    assert_eq!(entity.failures.take(), []);
    [0, 1].map(|index| 100.0 * (after[index] - before[index]).div_duration_f64(elapsed))
}
