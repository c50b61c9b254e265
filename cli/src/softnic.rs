//! `ucrux softnic`: becomes another program, with the software adapter preloaded.

use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

use ucrux::config::Config;
use ucrux_bench::{Failure, Result};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// Returns only if the program does not start, so that signals and the exit status are its own.
    pub(crate) fn run(self) -> Result<()> {
        let (program, arguments) = (&self.command[0], &self.command[1..]);
        let mut command = Command::new(program);
        ucrux_softnic_launcher::prepare(&mut command, &Config::from_env()?.read()?)
            .map_err(Failure::new)?;
        let error = command.args(arguments).exec();
        Err(Failure::os(format_args!("run {program:?}"), error))
    }
}
