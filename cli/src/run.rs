//! `ucrux run`: becomes another program, with ucrux preloaded in place of UCX.

use std::{env, ffi::OsString, fs, os::unix::process::CommandExt, path::PathBuf, process::Command};

use ucrux_bench::{Failure, Result};
use ucrux_softnic_launcher::{append_for_loader, suits_loader};

const LIBRARY: &str = "libucp.so";
/// The directory with libucs, libucm and libuct.
const STAND_INS: &str = "ucx-stand-ins";

/// Open MPI takes UCX only for certain cards, and Debian's never. Each is set unless the user has
/// set it, under any of its names.
const OPEN_MPI: [(&[&str], &str); 4] = [
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_osc"], "sm,ucx"),
    (
        &["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls"],
        "any",
    ),
    (
        &[
            "OMPI_MCA_opal_common_ucx_devices",
            "OMPI_MCA_pml_ucx_devices",
        ],
        "any",
    ),
];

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
        let library = library()?;
        if !has_system_ucx() {
            let stand_ins = library.with_file_name(STAND_INS);
            append_for_loader(&mut command, "LD_LIBRARY_PATH", [stand_ins]);
        }
        // Unlike a search path, a preload beats an RPATH and a wheel's hashed name.
        append_for_loader(&mut command, "LD_PRELOAD", [library]);
        for (synonyms, value) in OPEN_MPI {
            if synonyms.iter().all(|it| env::var_os(it).is_none()) {
                command.env(synonyms[0], value);
            }
        }
        let error = command.args(arguments).exec();
        Err(Failure::os(format_args!("run {program:?}"), error))
    }
}

/// A real libucs must not be hidden, since UCC and UCX's tools need much more of it.
fn has_system_ucx() -> bool {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    cache
        .split(|&byte| byte == 0)
        .any(|name| name.ends_with(b"libucs.so.0"))
}

/// The loader passes over a preload that it cannot find, and the job would then run on UCX.
fn library() -> Result<PathBuf> {
    let command = env::current_exe().map_err(|error| Failure::os("find this command", error))?;
    let library = command.with_file_name(LIBRARY);
    if !library.is_file() {
        return Err(Failure::new(format_args!(
            "{library:?} is missing; run `cargo build --release` in ucrux's source, and keep the \
             library beside this command"
        )));
    }
    if !suits_loader(&library) {
        return Err(Failure::new(format_args!(
            "the loader cannot preload {library:?}; move it and this command to a path with no \
             space, colon or dollar sign"
        )));
    }
    Ok(library)
}
