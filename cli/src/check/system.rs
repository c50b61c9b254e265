//! What a bug report needs to say of this host.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use rustix::process::{Resource, getrlimit};
use ucrux::uct::Context;

/// The files of a card, and of each of its ports, in sysfs.
const CARD_FACTS: [&str; 3] = ["hca_type", "board_id", "fw_ver"];
const PORT_FACTS: [&str; 3] = ["state", "link_layer", "rate"];

/// Gives whole lines.
pub(super) fn describe(context: &Context) -> String {
    let (system, limit) = (rustix::system::uname(), |it| getrlimit(it).current);
    let [locked, files] = [
        limit(Resource::Memlock).map(|it| it >> 10),
        limit(Resource::Nofile),
    ]
    .map(|it| it.map_or("unlimited".into(), |it| it.to_string()));
    let mut lines = vec![format!(
        "Linux {} on {}, ulimit -l {locked}, ulimit -n {files}",
        system.release().to_string_lossy(),
        env::consts::ARCH
    )];
    for found in context.discover() {
        lines.extend(
            (found.devices.err()).map(|why| format!("{} is missing: {why}", found.transport)),
        );
    }
    for card in folders(Path::new("/sys/class/infiniband")) {
        lines.push(format!("card {}", facts(&card, CARD_FACTS)));
        lines.extend(
            folders(&card.join("ports")).map(|it| format!("  port {}", facts(&it, PORT_FACTS))),
        );
    }
    let variables =
        env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let settings = variables.filter(|it| it.starts_with("UCRUX_") || it.starts_with("UCX_"));
    lines.extend(settings.map(|it| it.escape_debug().to_string()));
    lines.into_iter().map(|it| it + "\n").collect()
}

fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path())
}

fn facts(folder: &Path, files: [&str; 3]) -> String {
    let facts = files
        .iter()
        .filter_map(|it| fs::read_to_string(folder.join(it)).ok());
    let facts: Vec<_> = facts.map(|it| it.trim().to_owned()).collect();
    format!(
        "{}: {}",
        folder.file_name().unwrap_or_default().display(),
        facts.join(", ")
    )
}
