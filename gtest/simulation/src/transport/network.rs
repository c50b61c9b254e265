//! What all interfaces share: the virtual clock, and the packets that have arrived at each.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use fastrand::Rng;
use ucrux_config::Config;
use ucrux_ucp::{Context, SETTINGS, Worker};
use ucrux_uct::{
    self as uct, Access, Error, Memory, SetupError,
    transport::{KeyTable, Registration},
};

use super::domain::Simulated;

/// More rounds of progress calls than any workers need to come to rest.
pub(crate) const MAX_ROUNDS: usize = 200_000;

/// How one worker reaches another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryAccess {
    /// Only by asking it, as over TCP.
    None,
    /// By puts, gets and atomics that finish later, as on a card.
    Rdma,
    /// By single copies, as within a host.
    Loans,
}

/// The properties of a network.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How workers reach each other's memory.
    pub memory_access: MemoryAccess,
    /// The longest packet.
    pub max_packet: usize,
    /// How many operations an endpoint holds before it gives `NoResource`.
    pub send_queue: usize,
    /// The most ticks that an operation waits in that queue.
    pub max_delay: u32,
    /// Whether the system refuses a single copy now and then.
    pub refuses_copies: bool,
    /// Whether it claims to leave the host, so that no connection opens before its answer.
    pub is_inter_host: bool,
    /// The links between any two workers.
    pub links: Links,
}

/// The links of a network. Each worker has a device on each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// Just one.
    One,
    /// So many of one kind.
    Alike(usize),
    /// So many whose endpoints connect in pairs, and a slower one without memory access.
    PairedAndSlow(usize),
}

/// What a link does with traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Works,
    /// It holds it until it works again.
    Silent,
    /// Its endpoints fail.
    Broken,
}

impl Profile {
    /// Whether it is like a single DC port, where an idle endpoint need not notice an outage.
    pub(crate) fn is_connectionless(&self) -> bool {
        self.links == Links::One && self.is_inter_host && self.memory_access == MemoryAccess::Rdma
    }
}

impl Links {
    pub(crate) fn count(self) -> usize {
        match self {
            Self::One => 1,
            Self::Alike(count) => count,
            Self::PairedAndSlow(paired) => paired + 1,
        }
    }

    pub(crate) fn is_paired(self, link: usize) -> bool {
        matches!(self, Self::PairedAndSlow(paired) if link < paired)
    }

    pub(crate) fn is_slow(self, link: usize) -> bool {
        self == Self::PairedAndSlow(link)
    }
}

/// Where one worker is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(pub(crate) usize);

/// An active message of the transport layer.
#[derive(Clone, Debug)]
pub struct Packet {
    /// The handler that it is for.
    pub id: u8,
    /// Its payload.
    pub bytes: Vec<u8>,
}

/// A simulated network. Clones are the same network.
#[derive(Clone, Debug)]
pub struct Network {
    pub(crate) profile: Profile,
    pub(crate) keys: KeyTable,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) rng: Rng,
    pub(crate) ports: Vec<PortState>,
    /// Each link's condition, and how often it has broken.
    pub(crate) links: Vec<(Condition, u32)>,
    /// For each endpoint of a pair, whether it is connected; `None` once it is closed.
    pub(crate) halves: Vec<Option<bool>>,
    pub(crate) ticks: u32,
    /// The tick of the last event that is known to come.
    busy_until: u32,
    /// Each registration holds a clone.
    registrations: Arc<()>,
    start: Instant,
}

struct Counted {
    registration: Box<dyn Registration>,
    _count: Arc<()>,
}

#[allow(unsafe_code)]
// SAFETY: every call goes to the key table's registration.
unsafe impl Registration for Counted {
    fn pack_key(&self, key: &mut Vec<u8>) {
        self.registration.pack_key(key);
    }

    fn revoke(&mut self) -> Result<(), Error> {
        self.registration.revoke()
    }
}

#[derive(Debug)]
pub(crate) struct PortState {
    /// By link.
    pub(crate) arrived: Vec<VecDeque<Packet>>,
    /// How many operations are in its send queues, by link.
    pub(crate) unsent: Vec<usize>,
    /// Once its worker is gone, what peers see that as, and from which tick.
    pub(crate) end: Option<(Error, u32)>,
}

impl Network {
    const TICK: Duration = Duration::from_micros(1);

    /// A network without workers.
    pub fn new(profile: Profile, seed: u64) -> Self {
        let state = State {
            rng: Rng::with_seed(seed),
            ports: Vec::new(),
            links: vec![(Condition::Works, 0); profile.links.count()],
            halves: Vec::new(),
            ticks: 0,
            busy_until: 0,
            registrations: Arc::default(),
            start: Instant::now(),
        };
        Self {
            profile,
            keys: KeyTable::default(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// A context for one worker, on a new port. `settings` is a list of `NAME=value`.
    pub fn attach(&self, settings: &str) -> (Context, Port) {
        let mut config = Config::default();
        let devices = (0..self.profile.links.count()).map(|link| format!("wire{link}"));
        config.set("NET_DEVICES", devices.collect::<Vec<_>>().join(","));
        for setting in settings.split_whitespace() {
            let (name, value) = setting.split_once('=').expect("NAME=value");
            config.set(name, value);
        }
        let (network, port) = (self.clone(), Port(self.state().ports.len()));
        let links = self.profile.links.count();
        self.state().ports.push(PortState {
            arrived: vec![VecDeque::new(); links],
            unsent: vec![0; links],
            end: None,
        });
        let builder = uct::Context::builder().config(config).settings(SETTINGS);
        let transports = builder
            .transport(Simulated {
                network,
                port,
                link: 0,
            })
            .build();
        (Context::new(&transports.unwrap()).unwrap(), port)
    }

    /// Advances the virtual clock by so many microseconds, and returns its time.
    pub fn advance(&self, ticks: u32) -> Instant {
        let mut state = self.state();
        state.ticks += ticks;
        state.start + Self::TICK * state.ticks
    }

    /// Cuts a worker off, as if its process had been killed. What it has not sent yet is lost.
    pub fn kill(&self, port: Port) {
        self.end(port, Error::ConnectionReset);
    }

    /// Whether nothing more will happen unless a worker makes it.
    pub fn is_quiet(&self) -> bool {
        let state = self.state();
        let mut live = state.ports.iter().filter(|port| port.end.is_none());
        state.busy_until <= state.ticks
            && live.all(|port| {
                port.arrived.iter().all(VecDeque::is_empty) && port.unsent.iter().all(|&it| it == 0)
            })
    }

    /// Calls progress until nothing more happens.
    ///
    /// # Panics
    ///
    /// If that never comes.
    pub fn settle(&self, workers: &[&Worker]) {
        for _ in 0..MAX_ROUNDS {
            let (was_quiet, now) = (self.is_quiet(), self.advance(1));
            let work: usize = workers.iter().map(|it| it.progress_at(now)).sum();
            if work == 0 && was_quiet && self.is_quiet() {
                return;
            }
        }
        panic!("livelock: the workers never come to rest");
    }

    /// How many registrations and loans exist.
    pub fn registrations(&self) -> usize {
        Arc::strong_count(&self.state().registrations) - 1
    }

    /// Whether no context, worker or region of this network is left.
    pub fn is_unused(&self) -> bool {
        Arc::strong_count(&self.state) == 1
    }

    /// Takes the packets that wait at `port` away from its worker.
    pub fn intercept(&self, port: Port) -> VecDeque<Packet> {
        std::mem::take(&mut self.state().ports[port.0].arrived[0])
    }

    /// Makes a packet arrive at `port`.
    pub fn deliver(&self, port: Port, packet: Packet) {
        self.deliver_on(0, port, packet);
    }

    pub(crate) fn deliver_on(&self, link: usize, port: Port, packet: Packet) {
        self.state().ports[port.0].arrived[link].push_back(packet);
    }

    pub(crate) fn set_condition(&self, link: usize, condition: Condition) {
        tracing::trace!("link {link}: {condition:?}");
        let (current, breaks) = &mut self.state().links[link];
        (*current, *breaks) = (
            condition,
            *breaks + u32::from(condition == Condition::Broken),
        );
    }

    pub(crate) fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        Ok(Box::new(Counted {
            registration: self.keys.register(memory, access)?,
            _count: Arc::clone(&self.state().registrations),
        }))
    }

    pub(crate) fn end(&self, port: Port, cause: Error) {
        let end = (cause, self.some_time_later());
        self.state().ports[port.0].end.get_or_insert(end);
    }

    /// The tick for an event. The network is not quiet before then.
    pub(crate) fn some_time_later(&self) -> u32 {
        let mut state = self.state();
        let tick = state.ticks + state.rng.u32(..=self.profile.max_delay);
        state.busy_until = state.busy_until.max(tick);
        tick
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
