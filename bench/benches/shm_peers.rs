//! The cost of an idle progress call on `shm`, with one silent peer and with many.

use std::{
    error::Error,
    hint::black_box,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucrux::transports::Shm;
use ucrux::uct::{AmId, Context, Worker};

const CALLS: u32 = 5_000_000;
const ID: AmId = AmId::new(0);

fn main() -> Result<(), Box<dyn Error>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    println!("silent peers  idle progress call");
    for peers in [1, 256, 1024] {
        println!("{peers:12}  {:15.1} ns", idle_call(peers)?);
    }
    Ok(())
}

/// The best of five measurements, in nanoseconds. Each peer was busy before it fell silent.
fn idle_call(peers: usize) -> Result<f64, Box<dyn Error>> {
    let context = Context::builder().transport(Shm::new()).build()?;
    let md = context.open_md("shm", "memory")?;
    let (worker, far_worker) = (Worker::new(&context)?, Worker::new(&context)?);
    let (iface, far_iface) = (worker.open_iface(&md)?, far_worker.open_iface(&md)?);
    iface.set_am_handler(ID, |_| {});
    let mut endpoints = Vec::new();
    for _ in 0..peers {
        let inward = far_iface.connect(iface.address())?;
        for number in 0..100 {
            inward.am_short(ID, number, &[])?;
            worker.progress();
        }
        endpoints.extend([inward, iface.connect(far_iface.address())?]);
        worker.progress();
        far_worker.progress();
    }
    let settled = Instant::now() + Duration::from_millis(400);
    while Instant::now() < settled {
        worker.progress();
        far_worker.progress();
    }
    let measure = |_| {
        let start = Instant::now();
        for _ in 0..CALLS {
            black_box(worker.progress());
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
    };
    Ok((0..5).map(measure).fold(f64::INFINITY, f64::min))
}
