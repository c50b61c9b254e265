//! Private fabrics that move only when stepped, so that a seed replays a run exactly.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ucrux_rdma_core_sys::ibv_device;

use crate::address::{NodeId, Port};
use crate::card::packet::{Body, Packet, Request};
use crate::card::{Card, Injected, Usage};
use crate::device::{Device, SUBSTITUTE};
use crate::options::device_name;
use crate::random::Random;
use crate::report::Report;
use crate::{LinkLayer, Model, lock};

/// Small, so that modest messages take several packets and so overtake each other.
const SEGMENT: u32 = 4096;
const STEP: Duration = Duration::from_micros(100);
/// Steps without progress after which [`Fabric::settle`] takes retries to be endless.
const MAX_IDLE_STEPS: u32 = 200;

/// Faults that strike at random. Each is a probability from 0 to below 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chaos {
    /// That a queue, or a packet and those behind it, waits for a later step.
    pub delay: f64,
    /// That a message finds no receive although one is posted.
    pub rnr: f64,
}

/// An operation about to reach its target, as [`Fabric::lose_next`] shows it.
#[derive(Debug)]
pub struct Message<'a> {
    packet: &'a Packet,
    request: &'a Request,
}

impl Message<'_> {
    /// One of `MLX5_OPCODE_*`.
    pub fn opcode(&self) -> u8 {
        self.request.opcode
    }

    /// The control segment's immediate, read as big-endian.
    pub fn immediate(&self) -> u32 {
        self.request.immediate
    }

    /// The data sent or written.
    pub fn payload(&self) -> &[u8] {
        &self.packet.payload
    }
}

type Matcher = Box<dyn FnMut(&Message<'_>) -> bool + Send>;

struct Node {
    device: Arc<Device>,
    is_dead: bool,
    is_paused: bool,
}

/// Packets that stay in order: one queue pair's requests to one card, or the replies to them.
struct Flow {
    key: (NodeId, NodeId, (u32, u8), bool),
    packets: VecDeque<Packet>,
}

struct State {
    link_layer: LinkLayer,
    random: Random,
    chaos: Chaos,
    now: Duration,
    /// Node `n` is at index `n - 1`.
    nodes: Vec<Node>,
    flows: Vec<Flow>,
    losses: Vec<Matcher>,
    forged_immediate: Option<u32>,
}

/// A network of adapters that shares nothing with any other, and has no thread or clock.
///
/// ```
/// use ucrux_softnic::{Fabric, LinkLayer, VERBS};
///
/// let fabric = Fabric::new(7, LinkLayer::InfiniBand);
/// let adapter = fabric.add_adapter();
/// // SAFETY: the device is alive, and the context is closed once.
/// unsafe {
///     let context = (VERBS.open_device)(adapter.device());
///     // Post work here, and poll for it between steps.
///     while fabric.step() {}
///     assert_eq!((VERBS.close_device)(context), 0);
/// }
/// assert!(fabric.violations().is_empty());
/// ```
#[derive(Clone)]
pub struct Fabric {
    state: Arc<Mutex<State>>,
    report: Arc<Report>,
}

/// One card on a [`Fabric`].
#[derive(Clone, Debug)]
pub struct Adapter {
    fabric: Fabric,
    node_id: NodeId,
    device: Arc<Device>,
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}

impl Fabric {
    /// The seed decides numbers, keys, the interleaving of queues, and where [`Chaos`] strikes.
    pub fn new(seed: u64, link_layer: LinkLayer) -> Self {
        let state = State {
            link_layer,
            random: Random::from_seed(seed),
            chaos: Chaos::default(),
            now: Duration::ZERO,
            nodes: Vec::new(),
            flows: Vec::new(),
            losses: Vec::new(),
            forged_immediate: None,
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            report: Arc::default(),
        }
    }

    /// Attaches another card. Any number of contexts may share one.
    pub fn add_adapter(&self) -> Adapter {
        self.add_adapter_of(Model::default())
    }

    /// Attaches a card of another kind.
    pub fn add_adapter_of(&self, model: Model) -> Adapter {
        let mut state = lock(&self.state);
        let node_id = state.nodes.len() as NodeId + 1;
        let port = Port {
            link_layer: state.link_layer,
            model,
            node_id,
            salt: state.random.next() as u8,
        };
        let random = Random::from_seed(state.random.next());
        let device = Device::new(
            Card::new(port, SEGMENT, random, self.report.clone()),
            &device_name(0),
            None,
            None,
        );
        state.nodes.push(Node {
            device: device.clone(),
            is_dead: false,
            is_paused: false,
        });
        Adapter {
            fabric: self.clone(),
            node_id,
            device,
        }
    }

    /// Sets the random faults of later steps.
    pub fn set_chaos(&self, chaos: Chaos) {
        lock(&self.state).chaos = chaos;
    }

    /// Has the next operation that `matches` acknowledged to its sender, but never carried out.
    /// Only sends and writes of up to 4 KiB are offered.
    pub fn lose_next(&self, matches: impl FnMut(&Message<'_>) -> bool + Send + 'static) {
        lock(&self.state).losses.push(Box::new(matches));
    }

    /// Has the next request arrive with this [`Message::immediate`] instead of its own.
    pub fn garble_next(&self, immediate: u32) {
        lock(&self.state).forged_immediate = Some(immediate);
    }

    /// Puts a queue pair, DCI or DCT in error. Returns whether there is one with that number.
    pub fn fail_qp(&self, number: u32) -> bool {
        lock(&self.state)
            .nodes
            .iter()
            .any(|node| node.device.card_to_run().break_queue_pair(number))
    }

    /// Reads doorbells, carries packets and writes completions. Without [`Chaos`], one step
    /// finishes a queue's first few operations, up to a change of target or a fence.
    ///
    /// Returns false when there is nothing left to do until more is posted.
    pub fn step(&self) -> bool {
        lock(&self.state).step(Duration::MAX)
    }

    /// Steps until `time` has passed on the fabric's clock. Other ways of stepping move that clock
    /// straight to the next timer when nothing else happens.
    pub fn run_for(&self, time: Duration) {
        let mut state = lock(&self.state);
        let end = state.now + time;
        while state.now < end && state.step(end) {}
        state.now = state.now.max(end);
    }

    /// Steps until nothing is left but retries that get nowhere, such as towards an empty queue.
    pub fn settle(&self) {
        let mut state = lock(&self.state);
        let (mut progress, mut idle_steps) = (state.progress_count(), 0);
        while idle_steps < MAX_IDLE_STEPS && state.step(Duration::MAX) {
            let before = std::mem::replace(&mut progress, state.progress_count());
            idle_steps = if progress == before {
                idle_steps + 1
            } else {
                0
            };
        }
    }

    /// The violations so far, each naming the queue, the field and the rule.
    pub fn violations(&self) -> Vec<String> {
        self.report.violations()
    }
}

impl Adapter {
    /// The device to open with [`VERBS`](crate::VERBS). It lives as long as the fabric.
    pub fn device(&self) -> *mut ibv_device {
        self.device.as_raw()
    }

    /// Runs `open` with this as the device that `get_device_list` reports on this thread.
    pub fn listed<T>(&self, open: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Device>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                SUBSTITUTE.set(self.0.take());
            }
        }
        let _restore = Restore(SUBSTITUTE.replace(Some(self.device.clone())));
        open()
    }

    /// The bytes of the regions and queues on this card.
    pub fn locked(&self) -> usize {
        lock(&self.device.card_to_run().shared.locked).bytes
    }

    /// How many regions on this card have PCIe's relaxed ordering. It changes nothing else here.
    pub fn relaxed_regions(&self) -> usize {
        let flag = ucrux_rdma_core_sys::IBV_ACCESS_RELAXED_ORDERING;
        self.device.card_to_run().shared.keys.count_with(flag)
    }

    /// Refuses regions and queues with `ENOMEM` beyond so many bytes in all, as the kernel does at
    /// `RLIMIT_MEMLOCK`. `None` lifts the limit.
    pub fn limit_locking(&self, bytes: Option<usize>) {
        lock(&self.device.card_to_run().shared.locked).limit = bytes;
    }

    /// Has the next `ibv_post_send` fail with `EINVAL`, as some providers' do in the error state.
    pub fn refuse_next_send(&self) {
        self.device.refuses_send.store(true, Ordering::Relaxed);
    }

    /// What has been asked of the card so far.
    pub fn usage(&self) -> Usage {
        self.device.card_to_run().shared.usage
    }

    /// Takes the port down or brings it back. Traffic goes on if it returns within the retry time.
    pub fn set_port_down(&self, is_down: bool) {
        self.device.card_to_run().set_port_down(is_down);
    }

    /// Stops or resumes the card. Requests to it wait, and do not time out.
    pub fn pause(&self, paused: bool) {
        lock(&self.fabric.state).nodes[usize::from(self.node_id) - 1].is_paused = paused;
    }

    /// Ends the outage that [`kill`](Self::kill) began. What has failed stays failed.
    pub fn revive(&self) {
        lock(&self.fabric.state).nodes[usize::from(self.node_id) - 1].is_dead = false;
    }

    /// Cuts the card off. Requests to it, and its own, fail after their retry time.
    pub fn kill(&self) {
        let mut state = lock(&self.fabric.state);
        let node = &mut state.nodes[usize::from(self.node_id) - 1];
        (node.is_dead, node.is_paused) = (true, false);
        state
            .flows
            .retain(|flow| flow.key.0 != self.node_id && flow.key.1 != self.node_id);
        for (node_id, node) in (1..).zip(&state.nodes) {
            for (device, lost) in [(&node.device, self.node_id), (&self.device, node_id)] {
                let mut card = device.card_to_run();
                card.lose_responder(lost);
                card.lose_requester(lost);
            }
        }
    }
}

impl State {
    fn progress_count(&self) -> u64 {
        self.nodes
            .iter()
            .map(|node| node.device.card_to_run().shared.progress_count)
            .sum()
    }

    fn node(&self, node_id: NodeId) -> Option<&Node> {
        self.nodes
            .get(usize::from(node_id).checked_sub(1)?)
            .filter(|node| !node.is_dead)
    }

    /// The clock skips no further than `limit`.
    fn step(&mut self, limit: Duration) -> bool {
        self.now += STEP;
        let (mut is_busy, mut next_timer) = (false, None);
        for index in 0..self.nodes.len() {
            if self.nodes[index].is_paused {
                continue;
            }
            let device = self.nodes[index].device.clone();
            let mut card = device.card_to_run();
            let progress_count = card.shared.progress_count;
            card.shared.now = self.now;
            card.advance(|| {
                let is_held = self.random.chance(self.chaos.delay);
                is_busy |= is_held;
                is_held
            });
            is_busy |= !card.shared.outbox.is_empty();
            self.collect(&mut card);
            is_busy |= card.shared.progress_count != progress_count;
            next_timer = next_timer.into_iter().chain(card.next_timer()).min();
        }
        is_busy |= self.deliver();
        if let Some(time) = next_timer.filter(|_| !is_busy) {
            self.now = self.now.max(time.min(limit));
        }
        is_busy || next_timer.is_some()
    }

    /// Puts what a card has sent on the wire.
    fn collect(&mut self, card: &mut Card) {
        while !card.shared.outbox.is_empty() {
            for packet in std::mem::take(&mut card.shared.outbox) {
                if self.node(packet.from).and(self.node(packet.to)).is_none() {
                    card.lose_responder(packet.to);
                    continue;
                }
                let source = (packet.requester, packet.channel);
                let key = (packet.from, packet.to, source, packet.is_reply());
                match self.flows.iter_mut().find(|flow| flow.key == key) {
                    Some(flow) => flow.packets.push_back(packet),
                    None => self.flows.push(Flow {
                        key,
                        packets: [packet].into(),
                    }),
                }
            }
        }
    }

    /// Delivers packets from random flows until each is empty or delayed.
    fn deliver(&mut self) -> bool {
        // Flows before this index wait for another step. New packets join them there, in order.
        let (mut waiting, mut is_busy) = (0, false);
        while waiting < self.flows.len() {
            let index = waiting + self.random.below((self.flows.len() - waiting) as u64) as usize;
            let node = self
                .node(self.flows[index].key.1)
                .filter(|node| !node.is_paused);
            let device = node.map(|node| node.device.clone());
            is_busy |= device.is_some();
            let Some(device) = device.filter(|_| !self.random.chance(self.chaos.delay)) else {
                self.flows.swap(index, waiting);
                waiting += 1;
                continue;
            };
            let Some(mut packet) = self.flows[index].packets.pop_front() else {
                continue;
            };
            if self.flows[index].packets.is_empty() {
                self.flows.swap_remove(index);
            }
            let injected = self.inject(&mut packet);
            let mut card = device.card_to_run();
            card.receive(packet, injected);
            self.collect(&mut card);
        }
        is_busy
    }

    fn inject(&mut self, packet: &mut Packet) -> Injected {
        if let Body::Request(request) = &mut packet.body {
            request.immediate = self.forged_immediate.take().unwrap_or(request.immediate);
        }
        let Body::Request(request) = &packet.body else {
            return Injected::Nothing;
        };
        let message = Message { packet, request };
        let is_whole = packet.payload.len() == request.total as usize;
        if is_whole
            && let Some(index) = self.losses.iter_mut().position(|matches| matches(&message))
        {
            drop(self.losses.remove(index));
            Injected::Loss
        } else if self.random.chance(self.chaos.rnr) {
            Injected::NoReceive
        } else {
            Injected::Nothing
        }
    }
}
