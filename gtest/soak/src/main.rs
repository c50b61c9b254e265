//! Mixed, checked traffic between processes that pause, leave, die and restart.
//!
//! The [`supervisor`] starts this program again as each [`member`], and disturbs them. Members send
//! to each other through the public protocol layer, and check every byte. Each round ends at a
//! checkpoint, where all traffic must have arrived and the members say what they hold.

mod child;
mod data;
mod member;
mod ports;
mod protocol;
mod supervisor;
mod usage;

use std::{error::Error, process::ExitCode, time::Duration};

use clap::Parser;

/// What ends a run: a broken promise of the library, or a failure of the harness.
type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Runs checked traffic between processes that pause, leave, die and restart.
#[derive(Debug, Parser)]
struct Options {
    /// The transport. `tcp` uses loopback, and the RDMA ones the software adapter.
    #[arg(short = 'x', long, default_value = "shm",
          value_parser = ["shm", "tcp", "dc_mlx5", "rc_mlx5", "rc_verbs"])]
    transport: String,
    /// Gives the software adapter two ports, and takes either down now and then.
    #[arg(long)]
    flap: bool,
    /// Fixes the settings and each random choice, but not the processes' timing.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How long to go on starting rounds, of which there are at least three.
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    /// How many processes run at a time.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(3..=64))]
    processes: u64,
    /// The processor time that the processes share, in hundredths of a core.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pace: u32,
    /// After how many seconds a checkpoint that is not reached counts as a hang.
    #[arg(long, default_value_t = 30)]
    deadline: u32,
    /// Run as the member with this number.
    #[arg(long, hide = true)]
    member: Option<u64>,
}

impl Options {
    fn deadline(&self) -> Duration {
        Duration::from_secs(self.deadline.into())
    }

    fn print_failure(&self, error: &dyn Error) {
        let who = (self.member).map_or("supervisor".into(), |id| format!("member {id}"));
        let (transport, seed) = (&self.transport, self.seed);
        eprintln!("FAILED on {transport} with seed {seed}: {who}: {error}");
    }
}

/// Ends the run with a message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+).into());
        }
    }};
}
use ensure;

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = match options.member {
        Some(id) => member::run(id, &options),
        None => supervisor::run(&options),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    options.print_failure(&*error);
    ExitCode::FAILURE
}
