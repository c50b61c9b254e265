//! What is measured: a table of cases with targets, and rows made from each transport's attributes.

use std::{fmt, time::Duration};

use ucrux::uct::{Attributes, Capabilities, Context, Device, MemoryType};

use Metric::{Bandwidth, Latency, Rate};

/// A row of the comparison with UCX: its name, metric, flags, and the ratios that it must and should
/// reach. Flags may start with `NAME=value` settings. A case without `-x` is in the survey too.
pub(super) type Case = (&'static str, Metric, &'static str, f64, f64);

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("shm_lat",   Latency,   "-t am_lat -x posix -d memory",                  1.0,  1.1),
    ("shm_rate",  Rate,      "-t am_bw -x posix -d memory",                   3.0,  6.0),
    ("shm_bw",    Bandwidth, "-t am_bw -x posix -d memory -s 8192 -D bcopy",  1.0,  1.2),
    ("self_rate", Rate,      "-l -t am_bw -x self -d memory",                 1.0,  2.0),
    ("tcp_lat",   Latency,   "-t am_lat -x tcp -d lo",                        1.05, 1.25),
    ("tcp_rate",  Rate,      "-t am_bw -x tcp -d lo",                         10.0, 30.0),
    ("tag_lat",   Latency,   "UCX_NET_DEVICES=lo -t tag_lat",                 1.0,  1.2),
    ("tag_rate",  Rate,      "UCX_NET_DEVICES=lo -t tag_bw",                  2.0,  4.0),
    ("tag_bw",    Bandwidth, "UCX_NET_DEVICES=lo -t tag_bw -s 1048576",       1.5,  2.0),
    ("tag_tcp_bw", Bandwidth, "UCX_NET_DEVICES=lo UCX_TLS=tcp -t tag_bw -s 1048576", 2.0, 3.5),
];

/// The rows that are compared with UCX at every size.
#[rustfmt::skip]
const SWEPT: &[(&str, Metric, &str)] = &[
    ("tag_lat",     Latency,   "UCX_NET_DEVICES=lo -t tag_lat"),
    ("tag_bw",      Bandwidth, "UCX_NET_DEVICES=lo -t tag_bw"),
    ("tag_tcp_lat", Latency,   "UCX_NET_DEVICES=lo UCX_TLS=tcp -t tag_lat"),
    ("tag_tcp_bw",  Bandwidth, "UCX_NET_DEVICES=lo UCX_TLS=tcp -t tag_bw"),
];

/// The size of a message when no flag gives one.
const SMALL: usize = 8;
/// The size of the survey's bandwidth rows, where the transport allows it.
const LARGE: usize = 8192;
const LARGEST_SWEPT: usize = 1 << 20;

/// The unit in which a row is shown. Each is the same speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    /// Time for each message.
    Latency,
    /// Messages each second.
    Rate,
    /// Bytes each second.
    Bandwidth,
}

/// How many times as fast as UCX a row has to be.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The least that is acceptable.
    pub must: f64,
    /// What is aimed for.
    pub goal: f64,
}

/// One line of a table: a command line that `ucrux perf` and `ucx_perftest` both take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// What filters match.
    pub name: String,
    /// The unit to show.
    pub metric: Metric,
    /// The length of a message.
    pub size: usize,
    /// Whether the device is a software model.
    pub emulated: bool,
    /// The target, in a comparison.
    pub target: Option<Target>,
    /// Settings as `NAME=value`, then the flags.
    words: Vec<String>,
}

impl Row {
    pub(super) fn of_case(&(name, metric, flags, must, goal): &Case) -> Self {
        let mut row = Self {
            name: name.into(),
            metric,
            size: SMALL,
            emulated: false,
            target: Some(Target { must, goal }),
            words: flags.split(' ').map(Into::into).collect(),
        };
        row.size = row
            .value_of("-s")
            .and_then(|size| size.parse().ok())
            .unwrap_or(SMALL);
        row
    }

    /// The same with messages of `size` bytes. It must not have a size among its flags.
    pub fn with_size(&self, size: usize) -> Self {
        let mut row = Self {
            size,
            ..self.clone()
        };
        row.words.extend(["-s".into(), size.to_string()]);
        row
    }

    /// How many iterations take `time`, at `rate` messages each second.
    pub(super) fn iterations_in(&self, time: Duration, rate: f64) -> f64 {
        let messages = if self.metric == Latency { 2.0 } else { 1.0 };
        rate / messages * time.as_secs_f64()
    }

    /// The settings and flags, as a user would type them.
    pub fn command_line(&self) -> String {
        self.words.join(" ")
    }

    /// Whether its transport and device, if it names any, open here.
    pub fn is_available(&self, context: &Context) -> bool {
        let named = self.value_of("-x").zip(self.value_of("-d"));
        named.is_none_or(|(transport, device)| context.open_md(transport, device).is_ok())
    }

    pub(super) fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.words.iter().map_while(|word| word.split_once('='))
    }

    pub(super) fn flags(&self) -> &[String] {
        &self.words[self.settings().count()..]
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.flags().iter().any(|flag| flag == "-l")
    }

    pub(super) fn value_of(&self, flag: &str) -> Option<&str> {
        let mut rest = self.flags().iter().skip_while(|word| *word != flag);
        rest.nth(1).map(String::as_str)
    }
}

/// The rows that have targets against UCX.
pub fn comparison_rows() -> Vec<Row> {
    CASES.iter().map(Row::of_case).collect()
}

/// The rows for [`compare_sizes`](super::compare_sizes), at their smallest size.
pub fn swept_rows() -> Vec<Row> {
    let row = |&(name, metric, flags)| Row {
        target: None,
        ..Row::of_case(&(name, metric, flags, 1.0, 1.0))
    };
    SWEPT.iter().map(row).collect()
}

/// Latency, rate and bandwidth on each route, then the cases that choose their own transport.
pub fn survey_rows(routes: &[Route]) -> Vec<Row> {
    let per_route = routes.iter().flat_map(|route| {
        let large = LARGE.min(route.attributes.am.max_bcopy);
        let wanted = [(Latency, SMALL), (Rate, SMALL), (Bandwidth, large)];
        wanted
            .into_iter()
            .filter_map(|(metric, size)| route.row(metric, size))
    });
    let layered = comparison_rows().into_iter();
    per_route
        .chain(layered.filter(|row| row.value_of("-x").is_none()))
        .collect()
}

/// A transport on a device that opens here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The transport's name.
    pub transport: &'static str,
    /// The device.
    pub device: Device,
    attributes: Attributes,
}

/// For each transport of host memory, its best real device and its best emulated one. Both ends
/// run on this host, so a loopback interface counts as best.
pub fn routes(context: &Context) -> Vec<Route> {
    let mut routes = Vec::new();
    for found in context.discover() {
        let mut devices = found.devices.unwrap_or_default();
        devices.retain(|device| device.memory_type == MemoryType::Host);
        devices.sort_by_key(|device| device.name != "lo");
        for emulated in [false, true] {
            let mut candidates = devices.iter().filter(|device| device.emulated == emulated);
            let md =
                candidates.find_map(|device| context.open_md(found.transport, &device.name).ok());
            routes.extend(md.map(|md| Route {
                transport: found.transport,
                device: md.device().clone(),
                attributes: md.attributes().clone(),
            }));
        }
    }
    routes
}

impl Route {
    /// Sizes from 8 bytes up, each four times the last, as far as the transport goes.
    pub(super) fn sweep_rows(&self, metric: Metric) -> impl Iterator<Item = Row> {
        let sizes = std::iter::successors(Some(SMALL), |size| Some(size * 4));
        let sizes = sizes.take_while(|size| *size <= LARGEST_SWEPT);
        sizes.map_while(move |size| self.row(metric, size))
    }

    /// Active messages of `size` bytes in the first layout that takes them, if any does.
    fn row(&self, metric: Metric, size: usize) -> Option<Row> {
        let limits = self.attributes.am;
        let layouts = [
            ("short", limits.max_short.min(LARGE - 1)),
            ("bcopy", limits.max_bcopy),
            ("zcopy", limits.max_zcopy),
        ];
        let (layout, _) = layouts
            .into_iter()
            .find(|(_, limit)| (SMALL..=*limit).contains(&size))?;
        let (suffix, test) = match metric {
            Latency => ("lat", "am_lat"),
            Rate => ("rate", "am_bw"),
            Bandwidth => ("bw", "am_bw"),
        };
        let mut words = Vec::new();
        if !self
            .attributes
            .capabilities
            .contains(Capabilities::INTER_PROCESS)
        {
            words.push("-l");
        }
        words.extend(["-t", test, "-x", self.transport, "-d", &self.device.name]);
        let size_word = size.to_string();
        if (size, layout) != (SMALL, "short") {
            words.extend(["-s", &size_word, "-D", layout]);
        }
        Some(Row {
            name: format!("{}_{suffix}", self.transport),
            metric,
            size,
            emulated: self.device.emulated,
            target: None,
            words: words.into_iter().map(Into::into).collect(),
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note = if self.device.emulated {
            " (emulated)"
        } else {
            ""
        };
        write!(f, "{} on {}{note}", self.transport, self.device.name)
    }
}
