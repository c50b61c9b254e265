//! The protocols: all of one worker's state, behind one borrow.
//!
//! Nothing here runs or drops a user's closure. Whatever is for the user goes into a completion
//! queue, or onto [`Engine::due`] for the dispatcher to run once the borrow has ended.

mod active;
mod atomic;
mod chores;
mod close;
mod device;
mod flow;
mod hello;
mod hold;
mod lane;
mod meet;
mod order;
mod pair;
mod peer;
mod post;
mod pump;
mod receive;
mod rendezvous;
mod request;
mod select;
mod send;
mod short;
mod single_copy;
mod stash;
mod target;
mod transfer;
mod wireup;

use std::rc::{Rc, Weak};

pub(crate) use active::Delivery;
use ahash::AHashMap;
use chores::Chores;
use peer::{Peers, Phase};
pub(crate) use receive::{Arrival, Receive};
use request::Request;
use slab::Slab;
pub(crate) use transfer::Pages;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{self as uct, AmId, Counters, Error, Result, SetupError};

use crate::{
    Callback, Completion, Context, Level, Notify, PeerId, WorkerAddress, WorkerOptions,
    address::{Entry, ID_MASK},
    completion::Sink,
    dispatch::Core,
    fifo::Fifo,
    matching::{PostedQueue, UnexpectedQueue},
    wire::{self, Reader},
};

pub(crate) struct Engine {
    peers: Peers,
    /// Untagged, then tagged.
    posted: [PostedQueue<Receive>; 2],
    unexpected: [UnexpectedQueue<Arrival>; 2],
    /// What unexpected messages hold, by the measure of credit.
    unexpected_bytes: usize,
    stashes: stash::Stashes,
    receive_serial: u64,
    sends: Quota,
    receives: Quota,
    pub(crate) due: Fifo<Due>,
    chores: Chores,
    requests: Slab<Request>,
    request_serial: u32,
    /// For each slot of `requests`, what counts its operations in the transport layer.
    natives: Vec<uct::Completion>,
    /// The lane on which the last step met `NoResource`.
    blocked_lane: usize,
    /// A reassembly buffer that no handler kept.
    spare_assembly: Vec<u8>,
    by_worker: AHashMap<u64, PeerId>,
    /// One for each of the context's resources.
    ifaces: Vec<uct::Iface>,
    tallies: Tallies,
    devices: device::Devices,
    default_level: Level,
    max_inject: usize,
    pub(crate) use_device_rdma: bool,
    pub(crate) address: WorkerAddress,
    pub(crate) context: Context,
    core: Weak<Core>,
    pub(crate) closed: bool,
}

/// Something that needs the user's code.
pub(crate) enum Due {
    Completion(Callback, Completion),
    /// The last use of a callback, which was not needed.
    Release(Callback),
    Ended(PeerId, Error),
}

/// Operations in progress, and how many there may be.
struct Quota {
    used: usize,
    limit: usize,
}

#[derive(Default)]
struct Tallies {
    rendezvous: u64,
    single_copies: u64,
    emulated: u64,
    staged: u64,
    registrations: u64,
    fallbacks: u64,
    throttled: u64,
    dropped: u64,
    warned_of_unmatched: bool,
}

impl Engine {
    pub(crate) fn new(
        context: &Context,
        worker: &uct::Worker,
        options: &WorkerOptions,
    ) -> Result<Self, SetupError> {
        let resources = &context.0.resources;
        let ifaces = resources.iter().map(|it| worker.open_iface(&it.md));
        let ifaces = ifaces.collect::<Result<Vec<_>, _>>()?;
        let entries = ifaces.iter().zip(resources).map(|(iface, resource)| Entry {
            address: iface.address().clone(),
            device: iface.md().device().name.as_bytes().into(),
            auxiliary: resource.auxiliary,
        });
        let quota = |limit| Quota { used: 0, limit };
        Ok(Self {
            peers: Peers::default(),
            posted: Default::default(),
            unexpected: Default::default(),
            unexpected_bytes: 0,
            stashes: Default::default(),
            receive_serial: 0,
            sends: quota(options.send_queue),
            receives: quota(options.receive_queue),
            due: Fifo::default(),
            chores: Chores::default(),
            requests: Slab::new(),
            request_serial: 0,
            natives: Vec::new(),
            blocked_lane: 0,
            spare_assembly: Vec::new(),
            by_worker: AHashMap::new(),
            address: WorkerAddress::full(random_secret()? & ID_MASK, entries.collect()),
            ifaces,
            tallies: Tallies::default(),
            devices: Default::default(),
            default_level: context.offer().provides.level,
            max_inject: context.max_inject(),
            use_device_rdma: context.0.settings.use_device_rdma,
            context: context.clone(),
            core: Weak::new(),
            closed: false,
        })
    }

    /// Makes the interfaces report to `core`, which owns this engine.
    pub(crate) fn attach(&mut self, core: &Rc<Core>) {
        self.core = Rc::downgrade(core);
        self.ifaces.iter().for_each(|iface| core.listen_to(iface));
    }

    /// Handles any packet but those that carry active messages.
    pub(crate) fn on_packet(&mut self, kind: AmId, packet: &[u8]) {
        if kind == wire::HELLO {
            return self.on_hello(Reader(packet));
        }
        self.with_sender(packet, |engine, peer, argument, body| match kind {
            wire::MESSAGE => engine.on_message(peer, argument, body),
            wire::CLEAR => engine.on_clear(peer, argument, body),
            wire::SHARE => engine.on_share(peer, body),
            wire::WRITTEN => engine.on_written(peer, argument, body),
            wire::DATA => engine.on_data(peer, argument, body),
            wire::ACK => engine.on_ack(peer, argument, body),
            wire::PING => engine.on_ping(peer, argument, body),
            wire::CREDIT => engine.on_credit(peer, argument, body),
            wire::SERVED => engine.on_served(peer, argument),
            wire::HOLD => engine.on_hold(peer, argument),
            wire::PUT => engine.on_put(peer, argument, body),
            wire::GET => engine.on_get(peer, body),
            wire::ATOMIC => engine.on_atomic(peer, argument, body),
            wire::GOODBYE => engine.on_goodbye(peer, argument),
            _ => Err(Error::Protocol),
        });
    }

    /// Gives `handle` a packet's sender, argument and body. If it fails, so does the peer.
    #[inline(always)]
    fn with_sender<'a, R>(
        &mut self,
        packet: &'a [u8],
        handle: impl FnOnce(&mut Self, usize, u32, Reader<'a>) -> Result<R>,
    ) -> Option<R> {
        let mut body = Reader(packet);
        let header = body.word().unwrap_or(0);
        let Some(peer) = self.peers.by_wire_id(header as u32) else {
            self.tallies.dropped += 1;
            return None;
        };
        let handled = handle(self, peer, (header >> 32) as u32, body);
        handled.map_err(|error| self.cut_off(peer, error)).ok()
    }

    /// Hands a completion to the user.
    #[inline(always)]
    pub(crate) fn complete(&mut self, notify: Notify, mut completion: Completion) {
        completion.context = notify.context;
        let is_wanted = !notify.errors_only || completion.result.is_err();
        match notify.sink {
            Sink::Queue(queue) if is_wanted => queue.push_with(|| completion),
            Sink::Callback(callback) if is_wanted => {
                self.due.push_back(Due::Completion(callback, completion));
            }
            Sink::Callback(callback) if Rc::strong_count(&callback.0) == 1 => {
                self.due.push_back(Due::Release(callback));
            }
            _ => {}
        }
    }

    pub(crate) fn note_unhandled(&mut self, id: u16) {
        self.tallies.dropped += 1;
        if self.tallies.dropped.is_power_of_two() {
            tracing::warn!(id, "dropped an active message that has no handler");
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        let tallies = &self.tallies;
        for (name, value) in [
            ("peers", self.peers.count() as u64),
            ("sends", self.sends.used as u64),
            ("receives", self.receives.used as u64),
            ("requests", self.requests.len() as u64),
            ("unexpected_bytes", self.unexpected_bytes as u64),
            ("rendezvous", tallies.rendezvous),
            ("single_copies", tallies.single_copies),
            ("emulated", tallies.emulated),
            ("staged", tallies.staged),
            ("registrations", tallies.registrations),
            ("fallbacks", tallies.fallbacks),
            ("throttled", tallies.throttled),
            ("dropped", tallies.dropped),
        ] {
            counters.push(name, value);
        }
        counters
    }

    /// The peers that traffic has been, or is waiting to be, exchanged with.
    pub(crate) fn active_peers(&self) -> Vec<PeerId> {
        let is_active = |phase| matches!(phase, Phase::Wiring | Phase::Open);
        let peers = self.peers.iter().filter(|it| is_active(it.phase));
        peers.map(|peer| peer.id).collect()
    }
}
