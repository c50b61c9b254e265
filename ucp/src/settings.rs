//! The protocol layer's settings.

use std::{collections::BTreeMap, time::Duration};

use ucrux_config::{AllowList, Allowed, Auto, Bytes, Group, Limit, Settings as _, Value};
use ucrux_ucs::sys;
use ucrux_uct::Capabilities;

use crate::{
    context::Resource,
    wire::{MESSAGE_COST, WINDOWS},
};

/// The protocol layer's settings, for [`ucrux_uct::ContextBuilder::settings`].
pub const SETTINGS: &Group = Settings::GROUP;

ucrux_config::choices! {
    /// Who applies atomics.
    pub(crate) enum AtomicMode {
        /// Whoever is atomic against the target's processor.
        Cpu = "cpu" | "guess",
        /// The device wherever it can.
        Device = "device",
    }
}

ucrux_config::settings! {
    /// The protocol layer.
    pub(crate) struct Settings in [""] {
        /// The transports to use, by name or alias; `^` before the list excludes them instead.
        tls: AllowList = "all";
        /// The network devices to use. An emulated device is used only when it is named here.
        net_devices: AllowList = "all";
        /// How many peers a worker will have. With many, paths that keep state for each peer give
        /// way to those that do not.
        num_eps: Auto<Limit<usize>> = "auto";
        /// Tagged messages of this size or more wait for their receive before they move. `inter:`
        /// is for devices that reach other hosts, and `intra:` for the rest. Half of the peer's
        /// `EAGER_WINDOW` is the most that takes effect.
        rndv_thresh: Thresholds = "auto";
        /// Puts and gets of this size or more register their buffer instead of copying it.
        zcopy_thresh: Threshold = "auto";
        /// Over how many network devices a long message is striped.
        max_rndv_rails: Limit<usize> = "inf";
        /// Over how many network devices puts and gets are striped.
        max_rma_rails: Limit<usize> = "inf";
        /// Over how many network devices the packets of a message below `RNDV_THRESH` are striped.
        max_eager_rails: Limit<usize> = "inf";
        /// Whether large messages are fetched with the network device's RDMA read.
        use_device_rdma: bool = "y";
        /// `cpu` keeps all atomics on a word atomic against each other, whatever their paths.
        /// `device` lets a network device apply them without that guarantee.
        atomic_mode: AtomicMode = "cpu";
        /// How many bytes of messages a worker holds for receives that are not posted yet, before
        /// it slows their senders. With `auto`, half of one processor's share of the machine's memory
        /// or 256m, whichever is more, and at most a quarter of what the process may use.
        unexpected_budget: Auto<Bytes> = "auto";
        /// How many bytes one peer may send ahead of the receiver's leave. With `auto`, 1m or
        /// what `RNDV_THRESH` needs.
        eager_window: Auto<Bytes> = "auto", check = |size: &Auto<Bytes>| {
            let is_allowed = size.value().is_none_or(|size| WINDOWS.contains(&size.0));
            is_allowed.then_some(()).ok_or("from 64k to 1g")
        };
        /// How many messages of one peer may wait at that peer for their receives, and still be
        /// matched in any order. Its later operations wait their turn. The default is the most that
        /// it can have unfinished.
        max_unmatched: u32 = "268435456", check = |count: &u32| match count {
            0 => Err("1 or more"),
            _ => Ok(()),
        };
        /// How long connecting waits for the peer's first answer, which it gives in its progress.
        connect_timeout: Limit<Duration> = "inf";
        /// The longest active message that a worker accepts.
        am_max_size: Bytes = "2g";
        /// How often a worker updates the report that `ucrux stat` shows. It does so less often if that would
        /// take over 0.2% of its time. With `inf` it keeps none.
        stat_interval: Limit<Duration> = "500ms";
        /// The file to which a worker appends its report when it closes or the process exits, or `stdout` or
        /// `stderr`. In a file's name, `%p` stands for the process id and `%h` for the host's name.
        stat_file: String = "";
    }
}

impl Settings {
    /// The credit that each peer gets. An eager message may take half of it.
    pub(crate) fn window(&self) -> usize {
        const USUAL: usize = 1 << 20;
        let Thresholds { intra, inter } = self.rndv_thresh;
        let longest = intra.0.max(inter.0).unwrap_or(0);
        let needed = longest.saturating_add(MESSAGE_COST).saturating_mul(2);
        let auto = needed.clamp(USUAL, *WINDOWS.end());
        self.eager_window.unwrap_or(Bytes(auto)).0
    }

    /// A host often has a worker for each processor, and all of them may fill their budgets.
    pub(crate) fn budget(&self) -> usize {
        let auto = || {
            (sys::memory_per_processor() / 2)
                .max(256 << 20)
                .min(sys::memory_limit() / 4)
        };
        self.unexpected_budget.value().map_or_else(auto, |it| it.0)
    }

    pub(crate) fn stated_peers(&self) -> Option<usize> {
        self.num_eps.value().map(|it| it.unwrap_or(usize::MAX))
    }
}

/// The size from which a protocol is used, unless the choice is left to the path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Threshold(pub(crate) Option<usize>);

impl Value for Threshold {
    fn parse(text: &str) -> Option<Self> {
        let stated = Auto::<Limit<Bytes>>::parse(text)?.value();
        Some(Self(stated.map(|it| it.unwrap_or(Bytes(usize::MAX)).0)))
    }

    fn expected() -> String {
        format!("auto, inf, or {}", Bytes::expected())
    }

    fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
        Bytes::nearest(text, allowed)
    }
}

/// A threshold within a host, and one between hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Thresholds {
    intra: Threshold,
    inter: Threshold,
}

impl Thresholds {
    pub(crate) fn on(self, resource: &Resource) -> Option<usize> {
        match resource.has(Capabilities::INTER_HOST) {
            true => self.inter.0,
            false => self.intra.0,
        }
    }

    /// The key and the value of each item. The key of one that has none is empty.
    fn items(text: &str) -> impl Iterator<Item = (&str, &str)> {
        let items = text.split(',').filter(|item| !item.trim().is_empty());
        let pairs = items.map(|item| item.split_once(':').unwrap_or(("", item)));
        pairs.map(|(key, value)| (key.trim(), value.trim()))
    }
}

impl Value for Thresholds {
    fn parse(text: &str) -> Option<Self> {
        let (mut intra, mut inter, mut other) = (None, None, None);
        for (key, value) in Self::items(text) {
            let place = match key.to_ascii_lowercase().as_str() {
                "intra" => &mut intra,
                "inter" => &mut inter,
                "" => &mut other,
                _ => return None,
            };
            // Otherwise `65,536` would be read as 536.
            place
                .replace(Threshold::parse(value)?)
                .is_none()
                .then_some(())?;
        }
        intra.or(inter).or(other)?;
        let other = other.unwrap_or(Threshold(None));
        Some(Self {
            intra: intra.unwrap_or(other),
            inter: inter.unwrap_or(other),
        })
    }

    fn expected() -> String {
        format!(
            "{}; or two, as in intra:8k,inter:64k",
            Threshold::expected()
        )
    }

    /// UCX keeps the last value of each key.
    fn nearest(text: &str, allowed: Allowed<'_>) -> Option<String> {
        let last: BTreeMap<_, _> = Self::items(text).collect();
        let spell = |(key, value)| {
            let value = match Threshold::parse(value) {
                Some(_) => value.into(),
                None => Threshold::nearest(value, allowed)?,
            };
            match key {
                "" => Some(value),
                "intra" | "inter" => Some(format!("{key}:{value}")),
                _ => None,
            }
        };
        let items: Option<Vec<_>> = last.into_iter().map(spell).collect();
        Some(items?.join(","))
    }
}
