//! The ucp program of `scripts/count-instructions`, which explains the method.

use std::{
    env,
    hint::black_box,
    time::{Duration, Instant},
};

use ucrux::{
    config::Config,
    transports::Shm,
    ucp::{self, Callback, CompletionQueue, Context, Endpoint, Worker},
    uct,
};
use ucrux_bench::{
    Failure, Result,
    app::{self, Messages, Sink, WORD},
};

const USAGE: &str = "usage: ucp_instructions callback|queue MESSAGES IDLE_PEERS";
/// Long enough for a worker's timers to find that the peers have fallen silent.
const WARM_UP: Duration = Duration::from_millis(500);

/// The slots of the two buffers.
const SENT: usize = 0;
const RECEIVED: usize = 1;

/// Both ends of a connection.
struct Pair<'a> {
    workers: [&'a Worker; 2],
    endpoints: [Endpoint; 2],
}

impl<'a> Pair<'a> {
    fn connect(one: &'a Worker, other: &'a Worker) -> Result<Self> {
        Ok(Self {
            workers: [one, other],
            endpoints: [
                one.connect(&other.address())?,
                other.connect(&one.address())?,
            ],
        })
    }

    /// Passes one message at a time, in each direction by turns.
    #[inline(always)]
    fn exchange(&self, messages: &Messages<impl Sink>, count: u64) -> Result<()> {
        for number in 0..count {
            let (from, to) = (number as usize % 2, 1 - number as usize % 2);
            let tag = app::tag(number / 2);
            messages.receive(self.workers[to], tag, RECEIVED)?;
            messages.send(&self.endpoints[from], tag, SENT, number)?;
            loop {
                self.workers[to].progress();
                if messages.are_complete() {
                    break;
                }
                self.workers[from].progress();
                if messages.are_complete() {
                    break;
                }
            }
            messages.result()?;
            messages.check(RECEIVED, WORD, number)?;
        }
        Ok(())
    }
}

#[inline(never)]
fn counted(pair: &Pair<'_>, messages: &Messages<impl Sink>, count: u64) -> Result<()> {
    pair.exchange(messages, count)
}

#[inline(never)]
fn uncounted(pair: &Pair<'_>, messages: &Messages<impl Sink>, count: u64) -> Result<()> {
    // Two functions with the same code would be merged into one.
    black_box(pair).exchange(messages, count)
}

fn shm_context(config: Config) -> Result<Context> {
    let builder = uct::Context::builder().settings(ucp::SETTINGS);
    let transports = builder.transport(Shm::new()).config(config).build()?;
    Ok(Context::new(&transports)?)
}

fn run<S: Sink>(count: u64, idle_peers: u64) -> Result<()> {
    let mut config = Config::from_env()?;
    let context = shm_context(config.clone())?;
    let messages = Messages::<S>::new([WORD; 2]);
    let measured = [Worker::new(&context)?, Worker::new(&context)?];
    for worker in &measured {
        app::post_standing_receive(worker)?;
    }

    // Valgrind's address space is too small for every peer to have a table of loans.
    config.set("SHM_SINGLE_COPY", "n");
    let peers_context = shm_context(config)?;
    let peers = (0..idle_peers).map(|_| Worker::new(&peers_context));
    let peers = peers.collect::<Result<Vec<_>, _>>()?;
    // Each trades a message with both measured workers, and then stays connected.
    let mut idle = Vec::new();
    for peer in &peers {
        for worker in &measured {
            let pair = Pair::connect(worker, peer)?;
            uncounted(&pair, &messages, 2)?;
            idle.push(pair);
        }
    }

    let pair = Pair::connect(&measured[0], &measured[1])?;
    let started = Instant::now();
    while started.elapsed() < WARM_UP {
        uncounted(&pair, &messages, 1000)?;
    }
    counted(&pair, &messages, count)?;

    // The count means nothing if the peers were dropped meanwhile.
    idle.iter()
        .try_for_each(|pair| uncounted(pair, &messages, 2))
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [sink, count, idle_peers] = &arguments[..] else {
        return Err(Failure::usage(USAGE));
    };
    let number = |text: &str| text.parse().map_err(|_| Failure::usage(USAGE));
    let run = match sink.as_str() {
        "callback" => run::<Callback>,
        "queue" => run::<CompletionQueue>,
        _ => return Err(Failure::usage(USAGE)),
    };
    run(number(count)?, number(idle_peers)?)
}
