//! The table of tests.

use super::{
    Observer, Params, app,
    session::Session,
    ucp,
    uct::{self, Kind},
};
use crate::{Failure, Result};

/// One test. All but the `app_` ones are named as in `ucx_perftest`.
#[derive(Debug)]
pub struct Test {
    /// What `-t` takes.
    pub name: &'static str,
    /// What it measures.
    pub summary: &'static str,
    /// Whether an iteration is a round trip, which counts as two messages.
    pub(super) ping_pong: bool,
    /// The default of `-O`.
    pub(super) outstanding: usize,
    api: Api,
}

/// The layer that a test drives, and what it does there.
#[derive(Clone, Copy, Debug)]
enum Api {
    Uct(Kind),
    Ucp(ucp::Kind),
    App,
}

/// Every test.
#[rustfmt::skip]
pub const TESTS: &[Test] = &[
    ping_pong("app_lat", "an ordinary application's tagged message latency", Api::App),
    stream("app_bw", "an ordinary application's tagged message bandwidth and rate", 1, Api::App),
    ping_pong("am_lat", "active message latency", Api::Uct(Kind::Message)),
    ping_pong("put_lat", "put latency", Api::Uct(Kind::Put)),
    ping_pong("add_lat", "atomic add latency", Api::Uct(Kind::Add)),
    stream("get", "get latency", 1, Api::Uct(Kind::Get)),
    stream("fadd", "atomic fetch-and-add latency", 1, Api::Uct(Kind::FetchAdd)),
    stream("swap", "atomic swap latency", 1, Api::Uct(Kind::Swap)),
    stream("cswap", "atomic compare-and-swap latency", 1, Api::Uct(Kind::CompareSwap)),
    stream("am_bw", "active message bandwidth and rate", 1, Api::Uct(Kind::Message)),
    stream("put_bw", "put bandwidth and rate", 32, Api::Uct(Kind::Put)),
    stream("get_bw", "get bandwidth and rate", 32, Api::Uct(Kind::Get)),
    stream("add_mr", "atomic add rate", 1, Api::Uct(Kind::Add)),
    ping_pong("tag_lat", "tagged message latency", Api::Ucp(ucp::Kind::Tag)),
    stream("tag_bw", "tagged message bandwidth and rate", 32, Api::Ucp(ucp::Kind::Tag)),
    ping_pong("tag_sync_lat", "synchronous tagged message latency", Api::Ucp(ucp::Kind::SyncTag)),
    stream("tag_sync_bw", "synchronous tagged message bandwidth and rate", 32, Api::Ucp(ucp::Kind::SyncTag)),
    ping_pong("stream_lat", "stream latency", Api::Ucp(ucp::Kind::Stream)),
    stream("stream_bw", "stream bandwidth", 1, Api::Ucp(ucp::Kind::Stream)),
    ping_pong("ucp_am_lat", "ucp active message latency", Api::Ucp(ucp::Kind::Message)),
    stream("ucp_am_bw", "ucp active message bandwidth and rate", 32, Api::Ucp(ucp::Kind::Message)),
    ping_pong("ucp_put_lat", "ucp put latency", Api::Ucp(ucp::Kind::Put)),
    stream("ucp_put_bw", "ucp put bandwidth and rate", 32, Api::Ucp(ucp::Kind::Put)),
    stream("ucp_get", "ucp get latency", 1, Api::Ucp(ucp::Kind::Get)),
    stream("ucp_fadd", "ucp atomic fetch-and-add latency", 1, Api::Ucp(ucp::Kind::FetchAdd)),
    stream("ucp_add", "ucp atomic add rate", 1, Api::Ucp(ucp::Kind::Add)),
    stream("ucp_swap", "ucp atomic swap latency", 1, Api::Ucp(ucp::Kind::Swap)),
    stream("ucp_cswap", "ucp atomic compare-and-swap latency", 1, Api::Ucp(ucp::Kind::CompareSwap)),
];

const fn stream(name: &'static str, summary: &'static str, outstanding: usize, api: Api) -> Test {
    Test {
        name,
        summary,
        ping_pong: false,
        outstanding,
        api,
    }
}

const fn ping_pong(name: &'static str, summary: &'static str, api: Api) -> Test {
    Test {
        ping_pong: true,
        ..stream(name, summary, 1, api)
    }
}

impl Test {
    /// Whether it times an [ordinary application](crate::app), and so is not in `ucx_perftest`.
    pub fn is_application(&self) -> bool {
        matches!(self.api, Api::App)
    }

    /// How many messages of `size` bytes an iteration counts as.
    pub fn messages_per_iteration(&self, size: usize) -> u64 {
        match self.api {
            _ if self.ping_pong => 2,
            Api::App => app::window(size) as u64,
            _ => 1,
        }
    }

    /// Refuses the parameters that this test cannot use on any machine.
    pub(super) fn validate(&self, params: &Params) -> Result<()> {
        let misplaced = |flag| {
            Err(Failure::usage(format_args!(
                "{} takes no {flag}",
                self.name
            )))
        };
        match self.api {
            Api::Uct(_) | Api::Ucp(_) if params.libucp.is_some() => misplaced("--libucp"),
            Api::Uct(_) | Api::App if params.inject => misplaced("--inject"),
            Api::Uct(_) | Api::App
                if params.probe
                    || params.copies_active
                    || params.registered
                    || params.stride != 0 =>
            {
                misplaced("-U, -y, -z or -i")
            }
            Api::Uct(kind) => uct::validate(kind, params),
            Api::Ucp(kind) => ucp::validate(kind, self.ping_pong, params),
            Api::App => app::validate(params),
        }
    }

    /// Runs this side of the test.
    pub(super) fn run(&self, session: &Session<'_>, observer: Observer<'_>) -> Result<()> {
        match self.api {
            Api::Uct(kind) => uct::run(kind, session, observer),
            Api::Ucp(kind) => ucp::run(kind, session, observer),
            Api::App => app::run(session, observer),
        }
    }

    /// The test called `name`.
    pub fn named(name: &str) -> Result<&'static Self> {
        TESTS.iter().find(|test| test.name == name).ok_or_else(|| {
            let names: Vec<_> = TESTS.iter().map(|test| test.name).collect();
            let names = names.join(", ");
            Failure::usage(format_args!(
                "there is no test {name:?}; choose from: {names}"
            ))
        })
    }
}
