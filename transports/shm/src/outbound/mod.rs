//! The sending ends of an interface.
#![allow(unsafe_code)]

mod call;
mod distance;
mod endpoint;
mod peer;
mod peers;
mod remote;
mod stores;
mod writer;

use std::{mem::MaybeUninit, rc::Rc, task::Poll};

use ahash::AHashMap;
use call::Call;
use endpoint::Outbound;
use peers::Peers;
pub(crate) use remote::copy_pieces;
use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    AmId, Counters, Error, Result, SetupError,
    transport::{EndpointId, EndpointMap, Host, gather_short},
};

use crate::{
    crowding::Place,
    domain::Domain,
    handshake::IfaceAddress,
    inbound::Inbound,
    ring::{LARGE, Signal},
};

/// This side of every connection.
pub(crate) struct Local {
    /// The name of the interface.
    pub(crate) name: u64,
    pub(crate) domain: Domain,
    pub(crate) poller: Rc<Poller>,
    pub(crate) host: Host,
}

/// How a connection ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum End {
    PeerClosed,
    PeerDied,
    /// The peer was gone before it began.
    PeerAbsent,
    /// The handshake failed or this side hung up, and the peer may well live on.
    Refused(Error),
}

pub(crate) struct Endpoints {
    map: EndpointMap<Outbound>,
    /// Those that were found busy, and must be told when they no longer are.
    waiting: Vec<EndpointId>,
    /// Those that must call again, or whose end has yet to be reported; for the latter, how many
    /// cells had been published to this interface by then.
    unsettled: Vec<(EndpointId, Option<u64>)>,
    peers: Peers,
    cells_sent: u64,
    /// Whether one may have a ring to give back.
    needs_sweep: bool,
    local: Rc<Local>,
}

impl Endpoints {
    pub(crate) fn new(local: Rc<Local>) -> Self {
        Self {
            map: EndpointMap::default(),
            waiting: Vec::new(),
            unsettled: Vec::new(),
            peers: Peers::default(),
            cells_sent: 0,
            needs_sweep: false,
            local,
        }
    }

    pub(crate) fn connect(
        &mut self,
        id: EndpointId,
        to: IfaceAddress,
    ) -> Result<Poll<()>, SetupError> {
        let peer = self.peers.reach(&to, &self.local)?;
        let call = peer
            .is_none()
            .then(|| Call::new(id, to, &self.local))
            .transpose()?;
        let progress = if peer.is_some() {
            Poll::Ready(())
        } else {
            Poll::Pending
        };
        let mut outbound = Outbound::new(to.name, peer, call);
        outbound.try_call()?;
        if outbound.is_calling() {
            self.unsettled.push((id, None));
        }
        self.insert(id, outbound);
        Ok(progress)
    }

    /// Adds one whose peer is gone. It fails once that peer's last messages are delivered.
    pub(crate) fn connect_to_absent(&mut self, id: EndpointId, name: u64) {
        self.insert(id, Outbound::new(name, None, None));
        self.step(id, |outbound, _| outbound.finish(End::PeerAbsent));
    }

    fn insert(&mut self, id: EndpointId, outbound: Outbound) {
        self.map.insert(id, outbound);
        self.waiting.reserve(id.index() as usize + 1);
    }

    /// Gives the name of its peer.
    pub(crate) fn disconnect(&mut self, id: EndpointId) -> Option<u64> {
        let (name, was_waiting) = self.map.remove(id).map(|it| (it.peer_name, it.waiting))?;
        self.peers.release(name);
        if was_waiting {
            self.waiting.retain(|&waiting| waiting != id);
        }
        Some(name)
    }

    /// Runs something that may move a connection along, and passes on what came of it.
    fn step(&mut self, id: EndpointId, action: impl FnOnce(&mut Outbound, &mut Peers)) {
        let Some(outbound) = self.map.get_mut(id) else {
            return;
        };
        let (was_connected, had_ended) = (outbound.peer.is_some(), outbound.end.is_some());
        action(outbound, &mut self.peers);
        if outbound.peer.is_some() && !was_connected {
            self.local.host.connected(id);
        }
        if outbound.end.is_some() && !had_ended {
            self.unsettled.push((id, None));
        }
    }

    fn try_step(
        &mut self,
        id: EndpointId,
        action: impl FnOnce(&mut Outbound, &mut Peers) -> Result<(), SetupError>,
    ) {
        self.step(id, |outbound, peers| {
            if let Err(reason) = action(outbound, peers) {
                tracing::warn!("{reason}");
                outbound.finish(End::Refused(reason.kind()));
            }
        });
    }

    #[inline]
    pub(crate) fn send_short(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        match &mut self.map[id].ring {
            Some(ring) if payload.len() < LARGE => match ring.send_short(am, header, payload) {
                Some(signal) => self.after_send(id, signal),
                None => return Err(self.busy(id)),
            },
            _ => self.gather_short(id, am, header, payload)?,
        }
        Ok(())
    }

    /// Sends a message of the short layout for which the send window does not pay.
    #[inline(never)]
    fn gather_short(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        let write = |to: &mut [MaybeUninit<u8>], _| gather_short(header, payload, to);
        // SAFETY: `write` initializes all `len` bytes.
        unsafe { self.send_with(id, am, len, write) }.map(drop)
    }

    /// Sends what `write` puts in `room` bytes, and returns its length. `write` is told whether to
    /// stream.
    ///
    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    #[inline]
    pub(crate) unsafe fn send_with(
        &mut self,
        id: EndpointId,
        am: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>], bool) -> Result<usize>,
    ) -> Result<usize> {
        let outbound = &mut self.map[id];
        // SAFETY: the caller vouches for `write`.
        let sent = unsafe {
            match &mut outbound.ring {
                Some(ring) => ring.send_with(am, room, write),
                None => outbound.send_in_cell(id, am, room, write, &mut self.cells_sent),
            }
        };
        match sent {
            Ok((len, signal)) => {
                self.after_send(id, signal);
                Ok(len)
            }
            Err(Error::NoResource) => Err(self.busy(id)),
            Err(error) => Err(error),
        }
    }

    #[inline]
    fn after_send(&mut self, id: EndpointId, signal: Signal) {
        // A sweep closes the send windows, so the first send after it comes this way.
        if !self.needs_sweep {
            self.needs_sweep = self.map[id].ring.is_some();
        }
        if signal == Signal::Wanted {
            self.attend(id);
        }
    }

    #[inline(never)]
    pub(crate) fn attend(&mut self, id: EndpointId) {
        let Some(outbound) = self.map.get_mut(id) else {
            return;
        };
        outbound.attend();
        // Without its welcome, it could not ring the bell.
        if outbound.has_answer() {
            self.hear(id);
            self.map[id].attend();
        }
    }

    fn hear(&mut self, id: EndpointId) {
        let local = Rc::clone(&self.local);
        self.try_step(id, |outbound, peers| outbound.hear(peers, &local));
    }

    /// The endpoint, once it is connected.
    #[inline]
    pub(crate) fn connected(&mut self, id: EndpointId) -> Result<&mut Outbound> {
        if self.map[id].peer.is_none() {
            self.fetch_welcome(id)?;
        }
        Ok(&mut self.map[id])
    }

    /// Reads the welcome now if it is known to be there, rather than at the next tick.
    #[cold]
    fn fetch_welcome(&mut self, id: EndpointId) -> Result<()> {
        if self.map[id].has_answer() {
            self.hear(id);
        }
        match self.map[id].peer {
            Some(_) => Ok(()),
            None => Err(self.busy(id)),
        }
    }

    #[cold]
    fn busy(&mut self, id: EndpointId) -> Error {
        if !std::mem::replace(&mut self.map[id].waiting, true) {
            self.waiting.push(id);
        }
        Error::NoResource
    }

    /// If it is not, the core is told when it may be.
    pub(crate) fn is_ready(&mut self, id: EndpointId) -> bool {
        self.map[id].is_ready() || {
            self.busy(id);
            false
        }
    }

    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    #[inline(never)]
    pub(crate) fn wake_waiting(&mut self) {
        self.waiting.retain(|&id| {
            let outbound = &mut self.map[id];
            outbound.waiting = !outbound.is_ready();
            if !outbound.waiting {
                self.needs_sweep |= outbound.may_leave_ring();
                self.local.host.writable(id);
            }
            outbound.waiting
        });
    }

    /// Asks to be woken when those that wait have room, and tells whether to sleep until then.
    pub(crate) fn arm(&mut self) -> bool {
        let mut may_sleep = true;
        self.waiting
            .iter()
            .for_each(|&id| may_sleep &= self.map[id].arm());
        may_sleep
    }

    pub(crate) fn call_ready(&mut self, index: u32) {
        self.map
            .id_at(index)
            .into_iter()
            .for_each(|id| self.hear(id));
    }

    pub(crate) fn hear_of_room(&self, peer: u64) {
        self.peers.hear_of_room(peer);
    }

    /// Ends the endpoints to the interfaces with these names, which are gone.
    pub(crate) fn lose_peers(&mut self, names: &[u64]) {
        if names.is_empty() {
            return;
        }
        let lost = names
            .iter()
            .filter_map(|&name| Some((name, self.peers.remove(name)?)));
        let ends: AHashMap<_, _> = lost.collect();
        self.finish_where(|it| {
            ends.get(&it.peer_name)
                .copied()
                .filter(|_| it.peer.is_some())
        });
    }

    /// Ends the endpoints to the interface named `peer`.
    pub(crate) fn finish_to(&mut self, peer: u64, end: End) {
        self.finish_where(|it| (it.peer_name == peer).then_some(end));
    }

    fn finish_where(&mut self, end_of: impl Fn(&Outbound) -> Option<End>) {
        for (id, outbound) in self.map.iter_mut().filter(|(_, it)| it.end.is_none()) {
            if let Some(end) = end_of(outbound) {
                outbound.finish(end);
                self.unsettled.push((id, None));
            }
        }
    }

    /// Has `peer` fail its endpoints to this interface. It takes one descriptor, briefly.
    pub(crate) fn hang_up_on(&self, peer: &IfaceAddress) {
        if let Err(reason) = call::hang_up(peer, &self.local) {
            tracing::debug!("could not hang up on a peer: {reason}");
        }
    }

    /// Asks after the process of the endpoint's peer.
    pub(crate) fn check(&mut self, id: EndpointId) {
        let outbound = &self.map[id];
        if outbound.peer.as_ref().is_some_and(|peer| peer.is_gone()) {
            self.lose_peers(&[outbound.peer_name]);
        }
    }

    pub(crate) fn are_unsettled(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// Repeats calls, and reports each end once the peer's last messages have been delivered.
    pub(crate) fn settle(&mut self, inbound: &mut Inbound) {
        if !self.are_unsettled() {
            return;
        }
        // One that has ended never gets room, and would keep every poll on its slow path.
        self.waiting.retain(|&id| {
            let outbound = &mut self.map[id];
            outbound.waiting = outbound.end.is_none();
            outbound.waiting
        });
        for (id, published) in std::mem::take(&mut self.unsettled) {
            let Some(outbound) = self.map.get(id) else {
                continue;
            };
            let Some(end) = outbound.end else {
                self.try_step(id, |outbound, _| outbound.try_call());
                self.unsettled
                    .extend(self.map[id].is_calling().then_some((id, None)));
                continue;
            };
            let (host, published) = (
                &self.local.host,
                published.unwrap_or_else(|| inbound.cells_published()),
            );
            match end {
                End::Refused(cause) => host.failed(id, cause),
                _ if inbound.has_undelivered_from(outbound.peer_name, published) => {
                    self.unsettled.push((id, Some(published)));
                }
                End::PeerClosed => host.peer_closed(id),
                End::PeerDied => host.failed(id, Error::ConnectionReset),
                End::PeerAbsent => host.failed(id, Error::Unreachable),
            }
        }
    }

    pub(crate) fn needs_sweep(&self) -> bool {
        self.needs_sweep || self.peers.has_unused()
    }

    /// Gives silent rings and unused peers back, and asks after some peers.
    pub(crate) fn sweep(&mut self) {
        self.needs_sweep = false;
        for (id, outbound) in self.map.iter_mut().filter(|(_, it)| it.end.is_none()) {
            outbound.sweep();
            self.needs_sweep |= outbound.may_leave_ring();
            self.unsettled.extend(outbound.end.map(|_| (id, None)));
        }
        let gone = self.peers.sweep();
        self.lose_peers(&gone);
    }

    /// Where the peer of an endpoint last ran.
    pub(crate) fn place_of(&self, id: EndpointId) -> Option<Place> {
        self.map[id].peer.as_ref().map(|peer| peer.place())
    }

    pub(crate) fn places(&self) -> impl Iterator<Item = Place> {
        self.peers.places()
    }

    pub(crate) fn counters(&self, counters: &mut Counters) {
        counters.push("peers", self.peers.len() as u64);
        counters.push("cells_sent", self.cells_sent);
        counters.push(
            "rings_held",
            self.map.values().filter(|it| it.ring.is_some()).count() as u64,
        );
    }
}
