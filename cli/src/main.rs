//! The `ucrux` command. A subcommand is a module with its `Args` and their `run`.

mod bench;
mod check;
mod config;
mod info;
mod output;
mod perf;
mod run;
mod softnic;
mod stat;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use ucrux::{config::Config, uct::Context};
use ucrux_bench::Result;

use output::{listing, print};

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Measures and inspects the transports of ucrux.
#[derive(Parser)]
#[command(name = "ucrux", version)]
enum Command {
    /// Run a program that was built for UCX, and its children, on ucrux
    Run(run::Args),
    /// Measure every transport that works here, or compare with UCX
    Bench(bench::Args),
    /// Run one test between a server and a client, with ucx_perftest's flags
    Perf(Box<perf::Args>),
    /// Show a running process's peers, paths, traffic and what is waiting for what
    Stat(stat::Args),
    /// Try each transport and device, alone or against a second host, and say what to fix
    Check(check::Args),
    /// List transports, devices and limits, and why any is missing
    Info(info::Args),
    /// List every setting, its value and where that came from
    Config(config::Args),
    /// The other process of `bench --vs cuda`
    #[command(hide = true)]
    GpuPeer,
    /// The other process of `check`
    #[command(hide = true)]
    CheckPeer,
    /// Run any program with the software adapter in place of libibverbs and libmlx5
    Softnic(softnic::Args),
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Run(args) => args.run(),
            Self::Bench(args) => args.run(),
            Self::Perf(args) => args.run(),
            Self::Stat(args) => listing(args.run()),
            Self::Check(args) => args.run(),
            Self::CheckPeer => check::serve_parent(&context()?),
            Self::Info(args) => listing(args.run()),
            Self::Config(args) => listing(args.run()),
            Self::GpuPeer => ucrux_bench::suite::serve_gpu_peer(&context()?),
            Self::Softnic(args) => args.run(),
        }
    }
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(command) => command.run(),
        Err(help) if !help.use_stderr() => listing(print(help)),
        Err(error) => {
            let _ = error.print();
            return BAD_USAGE.into();
        }
    };
    let Err(failure) = outcome else {
        return ExitCode::SUCCESS;
    };
    report(&failure);
    ExitCode::from(if failure.is_usage() {
        BAD_USAGE
    } else {
        FAILED
    })
}

fn report(failure: &ucrux_bench::Failure) {
    let _ = io::stderr().write_all(format!("error: {failure}\n").as_bytes());
}

/// Starts the log, and gives every transport with the environment's settings.
fn context() -> Result<Context> {
    let config = Config::from_env()?;
    ucrux_ucs::logging::init(&config)?;
    Ok(ucrux::builder().config(config).build()?)
}
