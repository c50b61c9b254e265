//! The UCX to compare with.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Row, child::Child, rows::INJECT};
use crate::{Failure, Result};

const UCX_PERFTEST: &str = "ucx_perftest";
/// What UCX 1.13 calls the device `memory` of the transport `self`.
const OLD_SELF_DEVICE: &str = "memory0";

/// An installation of UCX.
#[derive(Clone, Debug)]
pub struct Ucx {
    perftest: PathBuf,
    libucp: Option<PathBuf>,
    has_old_self_device: bool,
}

impl Ucx {
    /// The one whose `ucx_perftest` is at `path`, or else on `PATH`.
    pub fn find(path: Option<&Path>) -> Result<Self> {
        let folders = env::var_os("PATH").unwrap_or_default();
        let mut on_path = env::split_paths(&folders).map(|folder| folder.join(UCX_PERFTEST));
        let found = match path {
            Some(path) => path.is_file().then(|| Path::new(".").join(path)),
            None => on_path.find(|candidate| candidate.is_file()),
        };
        let perftest = found.ok_or_else(|| {
            let place = path.map_or("on PATH".into(), |path| format!("at {}", path.display()));
            Failure::new(format_args!(
                "there is no {UCX_PERFTEST} {place}; install UCX, or give the program's path to \
                 --ucx-perftest"
            ))
        })?;
        Ok(Self {
            libucp: libucp_of(&perftest),
            has_old_self_device: has_self_device(&perftest, OLD_SELF_DEVICE),
            perftest,
        })
    }

    /// Where its `ucx_perftest` is.
    pub fn path(&self) -> &Path {
        &self.perftest
    }

    /// The version that the `ucx_info` beside that program gives.
    pub fn version(&self) -> Option<String> {
        let mut command = Command::new(self.perftest.with_file_name("ucx_info"));
        command.arg("-v");
        let output = output_of(command)?;
        let mut words = output.lines().next()?.split([' ', '=']);
        let is_version =
            |word: &&str| word.contains('.') && word.split('.').all(|n| n.parse::<u32>().is_ok());
        words.find(is_version).map(Into::into)
    }

    pub(super) fn libucp(&self) -> Result<&Path> {
        self.libucp.as_deref().ok_or_else(|| {
            let path = self.perftest.display();
            Failure::new(format_args!("{path} loads no libucp to run this row on"))
        })
    }

    /// `ucx_perftest` with the flags of `row`. It has only its ordinary calls.
    pub(super) fn perftest(&self, row: &Row) -> Command {
        let mut command = Command::new(&self.perftest);
        command.args(row.flags().iter().filter(|flag| *flag != INJECT));
        if self.has_old_self_device && row.value_of("-x") == Some("self") {
            command.args(["-d", OLD_SELF_DEVICE]);
        }
        command
    }
}

/// Asks the dynamic loader, as `ldd` does, so that every row runs on the same release.
fn libucp_of(perftest: &Path) -> Option<PathBuf> {
    let mut command = Command::new(perftest);
    command.env("LD_TRACE_LOADED_OBJECTS", "1");
    let output = output_of(command)?;
    let (_, rest) = output.split_once("libucp.so.0 => ")?;
    Some(rest.lines().next()?.rsplit_once(" (")?.0.into())
}

fn has_self_device(perftest: &Path, device: &str) -> bool {
    let mut command = Command::new(perftest);
    command.args(["-l", "-t", "am_bw", "-n", "1", "-x", "self", "-d", device]);
    output_of(command).is_some()
}

fn output_of(command: Command) -> Option<String> {
    Child::spawn(command).and_then(Child::finish).ok()
}
