//! The initiators (DCIs), and the stack of those that are free.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

use ucrux_rdma_core_sys::ibv_qp_attr;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{SetupError, transport::EndpointId};

use super::{channels::Channels, drain::Drain, plan::Plan, stack::Stack};
use crate::{
    driver::Resources,
    mlx5::{Mlx5, Mlx5Ring, Streams},
    path::Path,
    queue::{Ring, SendQueue},
    settings::{DcSettings, Policy},
};

/// Stands for the DCI of an endpoint that has none.
pub(crate) const NO_DCI: u16 = u16::MAX;

/// How many DCIs are made before any is missed.
const FIRST_DCIS: u16 = 8;

/// A DC initiator's queue.
pub(crate) struct Initiator {
    pub(crate) sq: SendQueue<Mlx5Ring>,
    pub(super) qpn: u32,
    /// From its first failure until it is drained and reset, it takes no work.
    pub(super) broken: bool,
}

impl Initiator {
    pub(super) fn new(
        adapter: &mut Mlx5,
        path: &Path,
        len: u32,
        streams: Option<Streams>,
        attributes: ibv_qp_attr,
    ) -> Result<Self, SetupError> {
        let ring = adapter.create_dci(path, len, streams)?;
        let (qpn, sq) = (ring.qp().number(), SendQueue::new(ring, path));
        let initiator = Self {
            sq,
            qpn,
            broken: false,
        };
        initiator.start(attributes).map(|()| initiator)
    }

    fn start(&self, attributes: ibv_qp_attr) -> Result<(), SetupError> {
        self.sq.ring.qp().start_dci(attributes)
    }

    pub(super) fn mark_broken(&mut self) {
        (self.broken, self.sq.available) = (true, 0);
    }

    /// Moves the queue pair to the error state, so that the device fails the work in flight.
    pub(super) fn flush_work(&mut self) {
        if !self.broken && !self.sq.is_idle() {
            self.sq.ring.qp().flush();
            self.mark_broken();
        }
    }

    /// After a completion on a broken queue: resets it once it is drained. Every work request is
    /// signalled, so no stale completion is left then. A device that refuses is given up for dead.
    pub(super) fn recover(&mut self, path: &Path, attributes: ibv_qp_attr) -> bool {
        self.mark_broken();
        if !self.sq.is_idle() {
            return false;
        }
        match self
            .sq
            .ring
            .qp()
            .reset()
            .and_then(|()| self.start(attributes))
        {
            Ok(()) => {
                self.sq.rewind();
                self.broken = false;
            }
            Err(error) => path.port.mark_failed(error),
        }
        !self.broken
    }
}

pub(crate) struct Dci {
    pub(crate) initiator: Initiator,
    /// The endpoint that holds it, or held it until it was closed.
    pub(crate) owner: Option<EndpointId>,
    /// Where its holder's turn began.
    pub(super) taken_at: u16,
    /// Present if it is shared.
    pub(super) channels: Option<Channels>,
    /// When it is shared: whose each work request in flight is, oldest first; `None` for a grant.
    pub(super) senders: VecDeque<Option<EndpointId>>,
    /// When it is shared and broken: what is known of the work on it.
    pub(super) drain: Option<Box<Drain>>,
    /// Endpoints that wait for its credits.
    pub(super) parked: VecDeque<EndpointId>,
}

pub(crate) struct Pool {
    /// The shared ones come first, and are never on the stack.
    #[allow(
        clippy::vec_box,
        reason = "a send then needs one register for its DCI, not two"
    )]
    pub(crate) dcis: Vec<Box<Dci>>,
    pub(crate) stack: Stack,
    /// The most DCIs that the stack may grow to.
    pub(crate) limit: u16,
    is_short: bool,
    /// A guess of the DCI by the low byte of its number.
    hints: [u16; 256],
    pub(super) policy: Policy,
    pub(super) quota: u16,
    random: fastrand::Rng,
}

impl Pool {
    pub(super) fn new(
        adapter: &mut Mlx5,
        path: &Path,
        plan: Plan,
        settings: &DcSettings,
    ) -> Result<Self, SetupError> {
        let mut pool = Self {
            dcis: Vec::new(),
            stack: Stack::default(),
            limit: plan.exclusive,
            is_short: false,
            hints: [0; 256],
            policy: plan.policy,
            quota: settings.quota,
            random: fastrand::Rng::with_seed(match settings.rand_dci_seed {
                0 => random_secret()?,
                seed => seed,
            }),
        };
        // An endpoint keeps a shared DCI for life, so all must be there to draw from.
        for _ in 0..plan.shared {
            pool.add_shared(adapter, path, plan.streams)?;
        }
        for _ in 0..pool.limit.min(FIRST_DCIS) {
            pool.add_exclusive(adapter, path)?;
        }
        Ok(pool)
    }

    fn add(
        &mut self,
        adapter: &mut Mlx5,
        path: &Path,
        streams: Option<Streams>,
    ) -> Result<u16, SetupError> {
        let (len, index) = (path.ib.tx_queue_len, self.dcis.len() as u16);
        let initiator = Initiator::new(adapter, path, len, streams, path.qp_attributes())?;
        self.hints[usize::from(initiator.qpn as u8)] = index;
        self.dcis.push(Box::new(Dci {
            initiator,
            owner: None,
            taken_at: 0,
            channels: None,
            senders: VecDeque::new(),
            drain: None,
            parked: VecDeque::new(),
        }));
        Ok(index)
    }

    fn add_exclusive(&mut self, adapter: &mut Mlx5, path: &Path) -> Result<(), SetupError> {
        self.add(adapter, path, None)
            .map(|index| self.stack.add(index))
    }

    fn add_shared(
        &mut self,
        adapter: &mut Mlx5,
        path: &Path,
        streams: Option<Streams>,
    ) -> Result<(), SetupError> {
        let index = self.add(adapter, path, streams)?;
        let dci = &mut self[index];
        dci.channels = Some(Channels::new(streams.map_or(1, Streams::count)));
        // A short send never allocates, so there is room for every sender from the start.
        dci.senders.reserve(dci.initiator.sq.capacity as usize + 2);
        Ok(())
    }

    /// Notes that an endpoint or a grant found no DCI.
    pub(super) fn note_shortage(&mut self) {
        self.is_short = self.stack.len() < self.limit.into();
    }

    /// Whether [`grow`](Self::grow) may have something to do.
    pub(super) fn is_short(&self) -> bool {
        self.is_short
    }

    /// Adds a DCI if one was missed since the last call, and none has come free. That takes commands to
    /// the card's firmware, so it is left to ticks.
    pub(super) fn grow(&mut self, adapter: &mut Mlx5, path: &Path) {
        if std::mem::take(&mut self.is_short)
            && self.next_free().is_none()
            && let Err(error) = self.add_exclusive(adapter, path)
        {
            self.limit = self.stack.len() as u16;
            tracing::warn!(
                "{} makes do with {} DCIs: {error}",
                path.port.name,
                self.limit
            );
        }
    }

    /// The DCI that a new endpoint starts with.
    pub(super) fn assign(&mut self) -> u16 {
        match self.policy {
            Policy::Random | Policy::HwDcs => self.random.u16(..self.dcis.len() as u16),
            Policy::Dcs | Policy::DcsQuota | Policy::DcsHybrid => NO_DCI,
        }
    }

    /// Whether this is the shared DCI for endpoints that find none free.
    pub(super) fn is_overflow(&self, index: u16) -> bool {
        self.policy == Policy::DcsHybrid && index == 0
    }

    /// That DCI, if there is one and it has room.
    pub(super) fn overflow(&self) -> Option<u16> {
        (self.is_overflow(0) && self[0].initiator.sq.has_room()).then_some(0)
    }

    /// The DCI that [`take`](Self::take) would give.
    #[inline(always)]
    pub(super) fn next_free(&self) -> Option<u16> {
        Some(self.stack.peek()).filter(|&index| index != NO_DCI)
    }

    pub(super) fn take(&mut self, owner: Option<EndpointId>) -> Option<u16> {
        let index = self.next_free()?;
        self.stack.pop();
        self[index].begin_turn(owner);
        Some(index)
    }

    /// The DCI with queue pair number `qpn`, unless another's has the same low byte.
    #[inline(always)]
    pub(super) fn guess(&self, qpn: u32) -> u16 {
        self.hints[usize::from(qpn as u8)]
    }

    pub(super) fn find(&self, qpn: u32) -> Option<u16> {
        let mut candidates = [self.guess(qpn)]
            .into_iter()
            .chain(0..self.dcis.len() as u16);
        candidates.find(|&index| self[index].initiator.qpn == qpn)
    }

    /// The endpoints, open or closed, that have work in flight. One may come several times.
    pub(super) fn senders(&self) -> impl Iterator<Item = EndpointId> {
        let busy = self.dcis.iter().filter(|dci| !dci.initiator.sq.is_idle());
        busy.flat_map(|dci| dci.senders.iter().chain([&dci.owner]))
            .flatten()
            .copied()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.dcis.iter().all(|dci| dci.initiator.sq.is_idle())
    }
}

impl Dci {
    #[inline(always)]
    pub(super) fn is_shared(&self) -> bool {
        self.channels.is_some()
    }

    /// Notes whose the next work request is, and returns its channel. `None` stands for a grant.
    #[inline(always)]
    pub(super) fn admit(&mut self, sender: Option<EndpointId>, resources: &Resources) -> u8 {
        let Some(channels) = &mut self.channels else {
            return 0;
        };
        let channel = channels.of(sender);
        self.initiator.sq.fence_beat = channels.take_beat(channel, resources);
        self.senders.push_back(sender);
        channel
    }

    /// Has the endpoint's next work request wait for earlier ones.
    pub(super) fn fence(&mut self, id: EndpointId, resources: &Resources) {
        match &mut self.channels {
            Some(channels) => channels.fence(id, resources),
            None => self.initiator.sq.fence(resources),
        }
    }

    /// The endpoint whose probe would follow stalled work on its channel.
    pub(super) fn stalled_sender(&self) -> Option<EndpointId> {
        match &self.channels {
            Some(channels) if channels.len() > 1 => *self.senders.front()?,
            Some(_) => *self.senders.back()?,
            None => self.owner,
        }
    }

    #[inline(always)]
    pub(super) fn begin_turn(&mut self, owner: Option<EndpointId>) {
        (self.owner, self.taken_at) = (owner, self.initiator.sq.next());
    }
}

impl Index<u16> for Pool {
    type Output = Dci;

    #[inline(always)]
    fn index(&self, index: u16) -> &Dci {
        &self.dcis[usize::from(index)]
    }
}

impl IndexMut<u16> for Pool {
    #[inline(always)]
    fn index_mut(&mut self, index: u16) -> &mut Dci {
        &mut self.dcis[usize::from(index)]
    }
}
