//! Which transports and devices `TLS` and `NET_DEVICES` select, in lists written for UCX.

use ucrux_ucs::logging::warn_once;
use ucrux_uct::{Device, Discovery, MemoryType};

use crate::settings::Settings;

/// Transports that only UCX has, and the family that reaches the same peers here.
const STAND_INS: [(&[&str], &str); 3] = [
    (&["ud", "ud_v", "ud_x", "ud_verbs", "ud_mlx5"], "ib"),
    (&["srd"], "tcp"),
    (&["xpmem"], "shm"),
];

/// Two transports in UCX, and aliases of one here. Whoever excludes one of them keeps the other.
const TWINS: [&str; 2] = ["posix", "sysv"];

pub(crate) struct Selection<'a> {
    settings: &'a Settings,
    discovered: &'a [Discovery],
    /// The transports that `TLS` lists or excludes.
    names: Vec<&'a str>,
    /// The families that are listed in place of transports that only UCX has.
    stand_ins: Vec<&'static str>,
}

fn has(names: &[&str], name: &str) -> bool {
    names.iter().any(|it| it.eq_ignore_ascii_case(name))
}

fn goes_by(found: &Discovery, name: &str) -> bool {
    has(&[found.transport], name) || has(found.aliases, name)
}

/// A port answers to its own name, such as `mlx5_0:1`, and to its card's.
fn names_of(device: &Device) -> [&str; 2] {
    let name = device.name.as_str();
    [name, name.split_once(':').map_or(name, |(card, _)| card)]
}

impl<'a> Selection<'a> {
    pub(crate) fn new(settings: &'a Settings, discovered: &'a [Discovery]) -> Self {
        // In UCX a backslash says that the name is no alias.
        let names = settings.tls.names().map(|it| it.trim_start_matches('\\'));
        let mut selection = Self {
            settings,
            discovered,
            names: names.collect(),
            stand_ins: Vec::new(),
        };
        if settings.tls.excludes() {
            if !TWINS.iter().all(|twin| has(&selection.names, twin)) {
                selection.names.retain(|name| !has(&TWINS, name));
            }
            return selection;
        }
        for (absent, family) in STAND_INS {
            let is_listed = |it| goes_by(it, family) && selection.lists(it);
            let is_wanted = absent.iter().any(|name| has(&selection.names, name));
            if is_wanted && !discovered.iter().any(is_listed) {
                selection.stand_ins.push(family);
            }
        }
        selection
    }

    pub(crate) fn lists(&self, found: &Discovery) -> bool {
        let mut names = self.names.iter().chain(&self.stand_ins);
        names.any(|name| goes_by(found, name)) != self.settings.tls.excludes()
    }

    /// Whether `TLS` lists it by a name that no other transport has.
    pub(crate) fn singles_out(&self, found: &Discovery) -> bool {
        let is_its_alone = |name: &&str| {
            (self.discovered.iter())
                .all(|it| goes_by(it, name) == (it.transport == found.transport))
        };
        !self.settings.tls.excludes() && self.names.iter().any(is_its_alone)
    }

    pub(crate) fn allows(&self, device: &Device) -> bool {
        let (list, names) = (&self.settings.net_devices, names_of(device));
        match device.emulated {
            true => !list.excludes() && list.allows_any(&names),
            false if !device.is_network || device.memory_type != MemoryType::Host => true,
            false => list.allows_any(&names),
        }
    }

    /// Warns of names that select nothing, in one line. They are no error, since a cluster's
    /// environment may list transports and devices that only some hosts, or only UCX, have.
    pub(crate) fn warn_of_unknown_names(&self) {
        let (
            Settings {
                tls, net_devices, ..
            },
            mut parts,
        ) = (self.settings, Vec::new());
        let mut transports = self.names.clone();
        transports.retain(|name| !self.discovered.iter().any(|it| goes_by(it, name)));
        if !tls.excludes() && !transports.is_empty() {
            parts.push(format!(
                "TLS names {transports:?}, which are no transports here"
            ));
        }
        parts.extend(self.stand_ins.iter().map(|it| format!("{it} stands in")));
        let present = || {
            self.discovered
                .iter()
                .flat_map(|it| it.devices.iter().flatten())
        };
        let mut devices: Vec<_> = net_devices.names().collect();
        devices.retain(|name| !present().any(|it| has(&names_of(it), name)));
        if !net_devices.excludes() && !devices.is_empty() {
            parts.push(format!(
                "NET_DEVICES names {devices:?}, which are no devices here"
            ));
        }
        if !parts.is_empty() {
            warn_once(format_args!(
                "{}; `ucrux info` lists what there is",
                parts.join("; ")
            ));
        }
    }
}
