//! `ucrux run`: becomes another program, with ucrux preloaded in place of UCX.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::ErrorKind,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Command},
};

use ucrux_bench::{Failure, Result};
use ucrux_softnic_launcher::{append_for_loader, suits_loader};

const LIBRARY: &str = "libucp.so";
/// Where `scripts/install` puts it, under the prefix.
const INSTALLED: &str = "lib/ucrux";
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
    /// Returns only if the library is missing, so that signals and the exit status are its own.
    pub(crate) fn run(self) -> Result<()> {
        let (program, arguments) = (&self.command[0], &self.command[1..]);
        let mut command = Command::new(program);
        let library = library()?;
        if !has_system_ucx() {
            let stand_ins = library.with_file_name(STAND_INS);
            append_for_loader(&mut command, "LD_LIBRARY_PATH", [stand_ins]);
        }
        // Unlike a search path, a preload beats an RPATH and a wheel's hashed name.
        command.env("LD_PRELOAD", preloads(&library));
        for (synonyms, value) in OPEN_MPI {
            if synonyms.iter().all(|it| env::var_os(it).is_none()) {
                command.env(synonyms[0], value);
            }
        }
        let error = command.args(arguments).exec();
        // The statuses are those of a shell, and of `env`.
        let status = if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        };
        crate::report(&Failure::os(format_args!("run {program:?}"), error));
        process::exit(status)
    }
}

/// The user's preloads stay first, as a sanitizer must. A libucp among them would beat `library`, and goes.
fn preloads(library: &Path) -> OsString {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let is_kept = |it: &&OsStr| {
        (Path::new(it).file_name()).is_some_and(|name| !name.as_bytes().starts_with(b"libucp"))
    };
    let entries = inherited.as_bytes().split(|byte| b" :".contains(byte));
    let kept = entries.map(OsStr::from_bytes).filter(is_kept);
    (kept.chain([library.as_os_str()]).collect::<Vec<_>>()).join(":".as_ref())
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
    let prefix = command.ancestors().nth(2).unwrap_or(Path::new("/"));
    let places = [
        command.with_file_name(LIBRARY),
        prefix.join(INSTALLED).join(LIBRARY),
    ];
    let Some(library) = places.into_iter().find(|it| it.is_file()) else {
        return Err(Failure::new(format_args!(
            "{LIBRARY} is missing, as it is after `cargo install`; run `scripts/install {prefix:?}` in \
             ucrux's source"
        )));
    };
    if !suits_loader(&library) {
        return Err(Failure::new(format_args!(
            "the loader cannot preload {library:?}; move it and this command to a path with no \
             space, colon or dollar sign"
        )));
    }
    Ok(library)
}
