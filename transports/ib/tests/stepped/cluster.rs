//! Interfaces on a private fabric that moves only when it is stepped. The benchmarks use it too.
#![allow(dead_code, reason = "each user needs a part")]

use std::{rc::Rc, time::Duration};

use ucrux_config::Config;
use ucrux_ib::{DcMlx5, RcMlx5, RcVerbs, testing::Internals};
use ucrux_softnic::{Adapter, Fabric, LinkLayer, SOFTNIC};
use ucrux_uct::{Capabilities, Context, Endpoint, Iface, Md, SetupError, Worker};

pub(crate) const TRANSPORTS: [&str; 3] = ["dc_mlx5", "rc_mlx5", "rc_verbs"];

/// An interface with a worker of its own. Its clock stands still by itself.
pub(crate) struct Node {
    pub(crate) iface: Iface,
    pub(crate) worker: Rc<Worker>,
    pub(crate) md: Md,
    pub(crate) adapter: Adapter,
}

impl Node {
    pub(crate) fn inside(&self) -> Internals<'_> {
        Internals(&self.iface)
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.iface.counters().get(name).expect("a known counter")
    }

    /// Progresses until nothing happens, so that the outcome does not depend on the real clock.
    pub(crate) fn progress(&self) {
        while self.worker.progress() > 0 {}
    }

    pub(crate) fn pass_time(&self, time: Duration) {
        self.inside().advance_to(self.inside().now() + time);
    }

    /// An endpoint to `peer`, and the peer's end where they come in pairs.
    pub(crate) fn connect(&self, peer: &Self) -> (Endpoint, Option<Endpoint>) {
        let capabilities = self.md.attributes().capabilities;
        if capabilities.contains(Capabilities::CONNECT_TO_IFACE) {
            return (self.iface.connect(peer.iface.address()).unwrap(), None);
        }
        let (endpoint, near) = self.iface.create_endpoint().unwrap();
        let (partner, far) = peer.iface.create_endpoint().unwrap();
        endpoint.connect_to(&far).unwrap();
        partner.connect_to(&near).unwrap();
        (endpoint, Some(partner))
    }
}

pub(crate) struct Cluster {
    pub(crate) fabric: Fabric,
    transport: &'static str,
    context: Context,
}

impl Cluster {
    /// `settings` is a list of `NAME=value`. Odd seeds give RoCE.
    pub(crate) fn new(transport: &'static str, seed: u64, settings: &str) -> Self {
        let mut config = Config::default();
        config.set("DC_RAND_DCI_SEED", seed | 1 << 63);
        // Nothing steps the fabric while a domain opens, so a trial would get no answer.
        config.set("RC_MASKED_ATOMICS", "n");
        for setting in settings.split_whitespace() {
            let (name, value) = setting.split_once('=').unwrap();
            config.set(name, value);
        }
        let builder = Context::builder()
            .transport(DcMlx5::with_emulator(&SOFTNIC))
            .transport(RcMlx5::with_emulator(&SOFTNIC))
            .transport(RcVerbs::with_emulator(&SOFTNIC));
        let link_layer = [LinkLayer::InfiniBand, LinkLayer::Ethernet][seed as usize % 2];
        Self {
            fabric: Fabric::new(seed, link_layer),
            transport,
            context: builder.config(config).build().unwrap(),
        }
    }

    pub(crate) fn node(&self) -> Node {
        self.node_on(&self.fabric.add_adapter())
    }

    /// A node on a device such as `cx4+no_dc`.
    pub(crate) fn node_of(&self, model: &str) -> Node {
        self.node_on(&self.fabric.add_adapter_of(model.parse().unwrap()))
    }

    pub(crate) fn open_md(&self, adapter: &Adapter) -> Result<Md, SetupError> {
        self.open_md_of(self.transport, adapter)
    }

    pub(crate) fn open_md_of(&self, transport: &str, adapter: &Adapter) -> Result<Md, SetupError> {
        adapter.listed(|| self.context.open_md(transport, "softnic0:1"))
    }

    pub(crate) fn node_on(&self, adapter: &Adapter) -> Node {
        let md = self.open_md(adapter).unwrap();
        let worker = Rc::new(Worker::new(&self.context).unwrap());
        let iface = worker.open_iface(&md).unwrap();
        let (fabric, mut steps) = (self.fabric.clone(), 0..100);
        Internals(&iface).set_stepper(move || {
            fabric.step();
            steps.next().is_some()
        });
        Node {
            iface,
            worker,
            md,
            adapter: adapter.clone(),
        }
    }

    /// Lets `time` pass for the fabric and `nodes` alike.
    pub(crate) fn run_for(&self, time: Duration, nodes: &[&Node]) {
        const SLICE: Duration = Duration::from_millis(10);
        for _ in 0..time.div_duration_f64(SLICE).ceil() as u32 {
            self.fabric.run_for(SLICE);
            for node in nodes {
                node.pass_time(SLICE);
                node.progress();
            }
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
    }

    /// Runs the fabric and `nodes` for long enough that whatever can happen does.
    pub(crate) fn settle(&self, nodes: &[&Node]) {
        for _ in 0..20 {
            self.fabric.settle();
            nodes.iter().for_each(|node| node.progress());
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
    }
}
