//! What is measured: the tables of rows, and their targets.

use std::fmt;

use ucrux::uct::Context;

use super::Route;
use crate::{Result, perf::Test};
use Metric::{Bandwidth, Latency, Rate};

/// A row of the comparison with UCX: its name, metric, flags, and the ratios that it must and should
/// reach, or zeros. Flags may start with `NAME=value` settings.
pub(super) type Case = (&'static str, Metric, &'static str, f64, f64);

/// Sends and receives with completions: an application's, and then those of `ucx_perftest`'s loops.
#[rustfmt::skip]
const ORDINARY: &[Case] = &[
    ("app_lat",      Latency,   "UCX_TLS=sm,self -t app_lat",                          1.05, 1.5),
    ("app_rate",     Rate,      "UCX_TLS=sm,self -t app_bw",                           1.3,  3.0),
    ("app_bw",       Bandwidth, "UCX_TLS=sm,self -t app_bw -s 1048576",                1.0,  1.3),
    ("app_tcp_lat",  Latency,   "UCX_NET_DEVICES=lo UCX_TLS=tcp -t app_lat",           1.0,  1.3),
    ("app_tcp_rate", Rate,      "UCX_NET_DEVICES=lo UCX_TLS=tcp -t app_bw",            10.0, 20.0),
    ("app_tcp_bw",   Bandwidth, "UCX_NET_DEVICES=lo UCX_TLS=tcp -t app_bw -s 1048576", 1.0,  1.3),
    ("tag_lat",      Latency,   "UCX_NET_DEVICES=lo -t tag_lat",                       1.0,  1.2),
    ("tag_rate",     Rate,      "UCX_NET_DEVICES=lo -t tag_bw",                        2.0,  4.0),
    ("tag_bw",       Bandwidth, "UCX_NET_DEVICES=lo -t tag_bw -s 1048576",             2.0,  3.5),
    ("tag_tcp_bw",   Bandwidth, "UCX_NET_DEVICES=lo UCX_TLS=tcp -t tag_bw -s 1048576", 3.5,  5.0),
];

#[rustfmt::skip]
const INJECTED: &[Case] = &[
    ("inject_lat",  Latency, "UCX_NET_DEVICES=lo -t tag_lat --inject", 0.0, 0.0),
    ("inject_rate", Rate,    "UCX_NET_DEVICES=lo -t tag_bw --inject",  0.0, 0.0),
];

/// The transport layer, under UCX's names. The survey makes its own such rows, for every route.
#[rustfmt::skip]
const TRANSPORTS: &[Case] = &[
    ("shm_lat",   Latency,   "-t am_lat -x posix -d memory",                  1.0,  1.3),
    ("shm_rate",  Rate,      "-t am_bw -x posix -d memory",                   3.0,  6.0),
    ("shm_bw",    Bandwidth, "-t am_bw -x posix -d memory -s 8192 -D bcopy",  1.2,  1.5),
    ("self_rate", Rate,      "-l -t am_bw -x self -d memory",                 1.0,  2.0),
    ("tcp_lat",   Latency,   "-t am_lat -x tcp -d lo",                        1.05, 1.3),
    ("tcp_rate",  Rate,      "-t am_bw -x tcp -d lo",                         3.0,  4.0),
];

/// The rows that are compared with UCX at every size.
#[rustfmt::skip]
const SWEPT: &[Case] = &[
    ("app_lat",     Latency,   "UCX_TLS=sm,self -t app_lat",                1.0, 1.3),
    ("app_bw",      Bandwidth, "UCX_TLS=sm,self -t app_bw",                 1.0, 1.3),
    ("app_tcp_lat", Latency,   "UCX_NET_DEVICES=lo UCX_TLS=tcp -t app_lat", 1.0, 1.3),
    ("app_tcp_bw",  Bandwidth, "UCX_NET_DEVICES=lo UCX_TLS=tcp -t app_bw",  1.0, 1.3),
];

pub(super) const INJECT: &str = "--inject";
/// The size of a message when no flag gives one.
pub(super) const SMALL: usize = 8;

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

/// The calls that a row's messages go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Calls {
    /// Sends and receives with completions, which a program would use first.
    Ordinary,
    /// `inject` and `try_recv`, which have no completions. UCX uses its ordinary calls.
    Inject,
    /// Those of the transport layer, which match no tags.
    Transport,
}

impl fmt::Display for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ordinary => "ordinary",
            Self::Inject => "inject",
            Self::Transport => "transport",
        })
    }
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

/// One line of a table: a command line of `ucrux perf`.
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
    pub(super) words: Vec<String>,
}

impl Row {
    pub(super) fn of_case(&(name, metric, flags, must, goal): &Case) -> Self {
        let mut row = Self {
            name: name.into(),
            metric,
            size: SMALL,
            emulated: false,
            target: (must > 0.0).then_some(Target { must, goal }),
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

    /// The calls that it uses.
    pub fn calls(&self) -> Calls {
        match (self.has_flag("-x"), self.has_flag(INJECT)) {
            (true, _) => Calls::Transport,
            (false, true) => Calls::Inject,
            (false, false) => Calls::Ordinary,
        }
    }

    /// Whether it times an [ordinary application](crate::app).
    pub fn is_application(&self) -> bool {
        self.test().is_ok_and(Test::is_application)
    }

    pub(super) fn test(&self) -> Result<&'static Test> {
        Test::named(self.value_of("-t").unwrap_or_default())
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
        self.has_flag("-l")
    }

    fn has_flag(&self, flag: &str) -> bool {
        self.flags().iter().any(|word| word == flag)
    }

    pub(super) fn value_of(&self, flag: &str) -> Option<&str> {
        let mut rest = self.flags().iter().skip_while(|word| *word != flag);
        rest.nth(1).map(String::as_str)
    }
}

fn rows_of(tables: &[&[Case]]) -> Vec<Row> {
    tables.iter().copied().flatten().map(Row::of_case).collect()
}

/// The rows that are compared with UCX, those with ordinary calls first.
pub fn comparison_rows() -> Vec<Row> {
    rows_of(&[ORDINARY, INJECTED, TRANSPORTS])
}

/// The rows for [`compare_sizes`](super::compare_sizes), at their smallest size.
pub fn swept_rows() -> Vec<Row> {
    rows_of(&[SWEPT])
}

/// The tagged messages, and then each route's rows.
pub fn survey_rows(routes: &[Route]) -> Vec<Row> {
    let mut rows = rows_of(&[ORDINARY, INJECTED]);
    rows.extend(routes.iter().flat_map(Route::rows));
    rows
}
