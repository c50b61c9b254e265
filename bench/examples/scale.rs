//! Checks that ten times the load costs no more than about ten times the instructions and heap.
//!
//! It runs each load at two sizes under valgrind's callgrind, which counts only the instructions
//! under [`measured`], and so none of the software adapter's thread. Arguments filter the rows.

use std::{
    env,
    process::{Command, ExitCode},
};

use ucrux::{
    ucp::{self, CompletionQueue, Notify, Selector},
    uct::{Capabilities, Completion, Result},
};
use ucrux_gtest::{Progress, Stream, Target, heap_bytes};

/// A table that has just doubled has twice the work's share. Quadratic growth gives up to 100.
const MOST_GROWTH: f64 = 20.0;
/// Less heap than this is noise.
const LEAST_HEAP: f64 = 65_536.0;

const TRANSPORTS: [(&str, &str); 6] = [
    ("self", "memory"),
    ("shm", "memory"),
    ("tcp", "lo"),
    ("rc_verbs", "softnic0:1"),
    ("rc_mlx5", "softnic0:1"),
    ("dc_mlx5", "softnic0:1"),
];

/// Does the given number of units of work inside [`measured`].
type Load = fn(&Target, u64);

/// Each load's name, its function and the smaller of its two sizes.
const LOADS: [(&str, Load, u64); 7] = [
    ("endpoints", endpoints, 50),
    ("pending", pending, 500),
    ("regions", regions, 100),
    ("unexpected", unexpected, 1000),
    ("posted", posted, 1000),
    ("rendezvous", rendezvous, 300),
    ("peers", peers, 8),
];

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let mut is_linear = true;
    for (transport, device) in TRANSPORTS {
        for (name, load, size) in LOADS {
            let row = format!("{transport}/{name}");
            if let Ok(size) = env::var("SCALE_SIZE") {
                if arguments == [row] {
                    load(&target(transport, device), size.parse().expect("a number"));
                }
            } else if (arguments.is_empty() || arguments.iter().any(|it| row.contains(it)))
                && (name != "peers" || has_peers(&target(transport, device)))
            {
                let (usual, tenfold) = (count(&row, size), count(&row, 10 * size));
                let [time, heap] = [0, 1].map(|index| tenfold[index] / usual[index]);
                let each = usual[0] / size as f64;
                println!(
                    "{row:20} {size:5} of {each:7.0} instructions; ten times as many take {time:4.1} times the instructions and {heap:4.1} times the heap"
                );
                is_linear &= time.max(heap) <= MOST_GROWTH;
            }
        }
    }
    ExitCode::from(u8::from(!is_linear))
}

fn target(transport: &str, device: &str) -> Target {
    let target = Target::new(transport, device);
    let is_network = target.open_md(&target.context()).device().is_network;
    let devices = if is_network { device } else { "lo" };
    target
        .with("TLS", transport)
        .with("NET_DEVICES", devices)
        .with("RNDV_THRESH", "1k")
        .with("IB_RX_QUEUE_LEN", 255)
        // These follow the clock, which under valgrind would count as work.
        .with("RC_LOCAL_KEEPALIVE_INTERVAL", "inf")
        .with("RC_KEEPALIVE_INTERVAL", "inf")
        .with("RC_LINGER", 0)
        .with("TCP_LINGER", 0)
}

/// Whether the transport reaches any worker but its own.
fn has_peers(target: &Target) -> bool {
    (target.attributes().capabilities).contains(Capabilities::INTER_PROCESS)
}

/// The instructions and the heap that a row takes at `size`.
fn count(row: &str, size: u64) -> [f64; 2] {
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--callgrind-out-file=/dev/null",
            "--fair-sched=yes",
        ])
        .arg("--toggle-collect=ucrux_scale::measured")
        .args([env::current_exe().expect("it is running"), row.into()])
        .env("SCALE_SIZE", size.to_string())
        .output()
        .expect("valgrind is installed");
    let log = String::from_utf8_lossy(&output.stderr);
    let number = |label| {
        log.split(label)
            .nth(1)?
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()
    };
    match (number("Collected :"), number("Heap:")) {
        (Some(time @ 1.0..), Some(heap)) if output.status.success() => [time, heap.max(LEAST_HEAP)],
        _ => panic!("{row} failed at {size}: {log}"),
    }
}

/// `work` calls its argument when it holds the most.
#[inline(never)]
fn measured(work: &mut dyn FnMut(&dyn Fn())) {
    let before = heap_bytes();
    work(&|| eprintln!("Heap: {}", heap_bytes().saturating_sub(before)));
    std::hint::black_box(before);
}

/// Opens endpoints, sends and flushes on each, and closes them oldest first.
fn endpoints(target: &Target, count: u64) {
    let pair = target.pair();
    pair.receiver
        .iface
        .set_am_handler(ucrux::uct::AmId::new(0), |_| {});
    measured(&mut |at_peak| {
        let (stream, flushed) = (Stream::new(0), Completion::new());
        let all: Vec<_> = (0..count)
            .map(|_| pair.sender.connect(&pair.receiver))
            .collect();
        for each in &all {
            stream.send_many(&pair, &each.endpoint, 1);
            let _ = pair.retry(|| each.endpoint.flush(Some(&flushed))).unwrap();
        }
        pair.finish(&flushed).unwrap();
        at_peak();
    });
}

fn pending(target: &Target, count: u64) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.block(&pair.endpoint, &stream.request(Result::unwrap));
    measured(&mut |at_peak| {
        for _ in 0..count {
            pair.endpoint
                .pending_add(&stream.request(Result::unwrap))
                .unwrap();
        }
        at_peak();
        pair.flush(&pair.endpoint).unwrap();
        pair.wait_until(|| stream.is_delivered());
    });
}

fn regions(target: &Target, count: u64) {
    let pair = target.pair();
    measured(&mut |at_peak| {
        let windows: Vec<_> = (0..count).map(|_| pair.window(64)).collect();
        for window in &windows {
            pair.retry(|| pair.endpoint.put_short(&[1], window.key.at(0)))
                .unwrap();
        }
        pair.flush(&pair.endpoint).unwrap();
        at_peak();
    });
}

/// A worker of the protocol layer.
struct Party(ucp::Worker);

impl Progress for Party {
    fn progress(&self) -> usize {
        self.0.progress()
    }
}

fn parties(target: &Target, count: u64) -> Vec<Party> {
    let context = ucp::Context::new(&target.context()).unwrap();
    (0..count)
        .map(|_| Party(ucp::Worker::new(&context).unwrap()))
        .collect()
}

/// Messages of `len` bytes, which are received in the opposite order, `early` or late.
fn reversed(target: &Target, count: u64, len: usize, early: bool) {
    let both = &parties(target, if has_peers(target) { 2 } else { 1 })[..];
    let (sender, receiver) = (&both[0].0, &both[both.len() - 1].0);
    let endpoint = sender.connect(&receiver.address()).unwrap();
    both.retry(|| endpoint.inject(u64::MAX, &[])).unwrap();
    measured(&mut |at_peak| {
        let received = CompletionQueue::new(usize::MAX);
        let post = || {
            for tag in (0..count).rev() {
                receiver
                    .recv(tag, vec![0; len], received.notify(0))
                    .unwrap();
            }
            at_peak();
        };
        early.then(post);
        for tag in 0..count {
            endpoint.send(tag, vec![1; len], Notify::none()).unwrap();
            both.progress();
        }
        if !early {
            both.wait_for(|| receiver.peek(count - 1));
            post();
        }
        both.wait_until(|| received.len() as u64 == count);
    });
}

fn unexpected(target: &Target, count: u64) {
    reversed(target, count, 8, false);
}

fn posted(target: &Target, count: u64) {
    reversed(target, count, 8, true);
}

fn rendezvous(target: &Target, count: u64) {
    reversed(target, count, 2000, false);
}

/// One worker connects to each peer, posts receives for it, sends to it, and aborts the endpoint.
fn peers(target: &Target, count: u64) {
    let all = parties(target, count + 1);
    let (hub, others) = all.split_first().expect("there is one more");
    measured(&mut |at_peak| {
        let failed = CompletionQueue::new(usize::MAX);
        let mut endpoints = Vec::new();
        for other in others {
            let endpoint = hub.0.connect(&other.0.address()).unwrap();
            for tag in 0..100 {
                let selector = Selector::tag(tag).source(endpoint.peer());
                hub.0.recv(selector, Vec::new(), failed.notify(0)).unwrap();
            }
            endpoint.send(0, vec![1], Notify::none()).unwrap();
            (hub, other).wait_for(|| other.0.peek(0));
            endpoints.push(endpoint);
        }
        at_peak();
        endpoints.into_iter().for_each(|endpoint| endpoint.abort());
        hub.wait_until(|| failed.len() as u64 == 100 * count);
    });
}
