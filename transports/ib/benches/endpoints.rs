//! What a DC endpoint costs in memory, and whether a send costs more when there are many.
//!
//! The device is the software adapter, stepped while the clock is stopped. So the times are the
//! driver's own, for posting an 8-byte message and reaping its completion, and say nothing of a card.

#[path = "../tests/stepped/cluster.rs"]
mod cluster;

use std::time::{Duration, Instant};

use cluster::{Cluster, Node};
use ucrux_uct::{AmId, Endpoint, Pending, Step};

const ID: AmId = AmId::new(0);
const MOST: usize = 1_000_000;
const DCIS: usize = 8;
const PEERS: usize = 8;
const BUDGET: usize = 128;

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = status.split(' ').nth(1).unwrap().parse().unwrap();
    pages * ucrux_ucs::sys::page_size()
}

struct Bench {
    sender: Node,
    peers: Vec<Node>,
    cluster: Cluster,
}

impl Bench {
    /// Sends once on each endpoint, and returns the time that the sender took.
    #[inline(never)]
    fn post_and_reap(&self, endpoints: [&Endpoint; DCIS]) -> Duration {
        let start = Instant::now();
        endpoints
            .iter()
            .for_each(|endpoint| endpoint.am_short(ID, 0, &[]).unwrap());
        let posting = start.elapsed();
        // A peer starts with few receives, and a send that finds none is retried until it posts more.
        while self.cluster.fabric.step() {
            self.peers.iter().for_each(Node::progress);
        }
        let start = Instant::now();
        self.sender.worker.progress();
        posting + start.elapsed()
    }

    /// Nanoseconds a send: the median over stretches of 2,000, which visit every `stride`th
    /// endpoint. A stride that is prime to their number visits them all.
    fn cost(&self, endpoints: &[Endpoint], stride: usize) -> f64 {
        let mut next = (0..).map(|turn| &endpoints[turn * stride % endpoints.len()]);
        let stretches = endpoints.len().max(200_000) / 2000;
        let mut costs: Vec<Duration> = (0..stretches)
            .map(|_| {
                let batches = (0..2000 / DCIS).map(|_| [(); DCIS].map(|()| next.next().unwrap()));
                batches.map(|batch| self.post_and_reap(batch)).sum()
            })
            .collect();
        costs.sort_unstable();
        costs[stretches / 2].as_nanos() as f64 / 2000.0
    }

    /// The line for DCIs takes memory once it is used, so the last endpoint joins it.
    fn use_the_waiting_line(&self, endpoints: &[Endpoint]) {
        endpoints[..DCIS]
            .iter()
            .for_each(|endpoint| endpoint.am_short(ID, 0, &[]).unwrap());
        endpoints[endpoints.len() - 1]
            .pending_add(&Pending::new(|_| Step::Done))
            .unwrap();
        self.cluster.settle(&[&self.sender]);
    }
}

fn main() {
    // Grants would depend on the messages for each endpoint, which differ from row to row.
    let cluster = Cluster::new("dc_mlx5", 0, &format!("DC_NUM_DCI={DCIS} RC_FC_ENABLE=n"));
    let (sender, peers) = (cluster.node(), (0..PEERS).map(|_| cluster.node()).collect());
    let bench = Bench {
        sender,
        peers,
        cluster,
    };
    bench
        .peers
        .iter()
        .for_each(|peer| peer.iface.set_am_handler(ID, |_| {}));
    let connect = |index: usize| bench.sender.connect(&bench.peers[index % PEERS]).0;
    let mut endpoints: Vec<_> = (0..DCIS).map(connect).collect();
    bench.cluster.settle(&[&bench.sender]);
    bench.cost(&endpoints, 1);

    println!("dc_mlx5 on softnic (emulated): {DCIS} DCIs, {PEERS} peers; the driver's time alone");
    println!(
        "{:>10} {:>18} {:>18}",
        "endpoints", "ns/send, in order", "ns/send, scattered"
    );
    let before = resident_bytes();
    for count in [DCIS, 1000, 100_000, MOST] {
        endpoints.extend((endpoints.len()..count).map(connect));
        let [in_order, scattered] = [1, 618_031].map(|stride| bench.cost(&endpoints, stride));
        println!("{count:>10} {in_order:>18.1} {scattered:>18.1}");
    }
    bench.use_the_waiting_line(&endpoints);
    let each = (resident_bytes() - before).div_ceil(MOST);
    println!(
        "{each} resident bytes for each of {MOST} endpoints, the core's and the handle included"
    );

    bench.peers.iter().for_each(Node::progress);
    let received: u64 = bench
        .peers
        .iter()
        .map(|peer| peer.counter("am_received"))
        .sum();
    assert_eq!(received, bench.sender.counter("am_sent"));
    assert!(each <= BUDGET, "an endpoint may take {BUDGET} bytes");
}
