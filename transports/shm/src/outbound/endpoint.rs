//! The sending end of one connection.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, rc::Rc};

use ucrux_uct::{AmId, Error, Result, SetupError, transport::EndpointId};

use super::{End, Local, call::Call, peer::Peer, peers::Peers, writer::RingWriter};
use crate::{
    cma::Cma,
    handshake::{Answer, Incoming},
    memory::{MappedRegions, RegionFiles},
    ring::{Medium, Signal},
};

/// An endpoint that sends `BUSY_CELLS` of an interface's last `RECENT_CELLS` is worth a ring.
const BUSY_CELLS: u32 = 16;
const RECENT_CELLS: u64 = 512;

pub(crate) struct Outbound {
    /// Its messages go here while it has one, and otherwise through the peer's FIFO.
    pub(super) ring: Option<RingWriter>,
    /// `None` until the welcome, if it had to call.
    pub(super) peer: Option<Rc<Peer>>,
    /// It lasts for as long as the ring that it brought is used.
    call: Option<Box<Call>>,
    /// How many cells it has sent since the interface had sent `streak_start`.
    streak: u32,
    streak_start: u64,
    /// Set once, and reported later.
    pub(super) end: Option<End>,
    /// Whether it is listed among those that wait.
    pub(super) waiting: bool,
    /// The name of the peer's interface.
    pub(super) peer_name: u64,
    regions: MappedRegions,
    /// Made at the first single copy.
    cma: Option<Box<Cma>>,
}

impl Outbound {
    /// With neither a peer nor a call, it can only be [finished](Self::finish).
    pub(super) fn new(peer_name: u64, peer: Option<Rc<Peer>>, call: Option<Call>) -> Self {
        Self {
            ring: None,
            peer,
            call: call.map(Box::new),
            streak: 0,
            streak_start: 0,
            end: None,
            waiting: false,
            peer_name,
            regions: MappedRegions::default(),
            cma: None,
        }
    }

    /// Whether its hello has found no room yet.
    pub(super) fn is_calling(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.is_unsent())
    }

    pub(super) fn try_call(&mut self) -> Result<(), SetupError> {
        if let Some(call) = &mut self.call
            && let Some(ring) = call.try_send()?
        {
            self.ring = Some(ring);
        }
        Ok(())
    }

    /// Whether its welcome is known to be there, unread.
    pub(super) fn has_answer(&mut self) -> bool {
        self.peer.is_none() && self.ring.as_mut().is_some_and(|it| it.ring().is_claimed())
    }

    /// Handles the answer to its call, or a hang-up.
    pub(super) fn hear(&mut self, peers: &mut Peers, local: &Rc<Local>) -> Result<(), SetupError> {
        let (Some(call), Some(ring)) = (&self.call, &mut self.ring) else {
            return Ok(());
        };
        let mut answer = match call.socket.receive() {
            Incoming::Nothing => return Ok(()),
            Incoming::Packet(answer) if self.peer.is_none() => answer,
            _ => {
                let is_orderly = ring.ring().consumer_closed();
                self.finish(if is_orderly {
                    End::PeerClosed
                } else {
                    End::PeerDied
                });
                return Ok(());
            }
        };
        let welcome = Answer::decode(answer.bytes())?;
        let peer = self
            .peer
            .insert(peers.welcomed(call, welcome.owner, &mut answer, local)?);
        ring.key = welcome.ring;
        if peer.takes_all_messages() {
            self.leave_ring();
            self.call = None;
        }
        Ok(())
    }

    /// Sends what `write` puts in `room` bytes of a cell, and returns its length. `cells_sent` counts
    /// for the whole interface.
    ///
    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    #[inline(never)]
    pub(super) unsafe fn send_in_cell(
        &mut self,
        id: EndpointId,
        am: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>], bool) -> Result<usize>,
        cells_sent: &mut u64,
    ) -> Result<(usize, Signal)> {
        let peer = self
            .peer
            .as_ref()
            .filter(|_| self.end.is_none())
            .ok_or(Error::NoResource)?;
        // SAFETY: the caller vouches for `write`.
        let len = unsafe { peer.send_with(am, room, |to| write(to, false)) }?;
        *cells_sent += 1;
        if self.streak == 0 || *cells_sent - self.streak_start > RECENT_CELLS {
            (self.streak, self.streak_start) = (0, *cells_sent);
        }
        self.streak = (self.streak + 1) % BUSY_CELLS;
        if self.streak == 0 {
            self.ring = peer.claim_ring(id);
        }
        Ok((len, Signal::Unneeded))
    }

    /// Tells a receiver that is not polling the ring that it has a message.
    pub(super) fn attend(&mut self) {
        if let Some(ring) = &mut self.ring
            && ring.must_ring()
            && let Some(peer) = &self.peer
        {
            peer.ring_bell(ring.key);
        }
    }

    /// The receiver delivers what the ring holds, and then frees it.
    fn leave_ring(&mut self) {
        if let Some(mut ring) = self.ring.take() {
            ring.ring().leave();
            self.peer.iter().for_each(|peer| peer.ring_bell(ring.key));
        }
    }

    /// Whether it has one of the peer's rings, and could leave that.
    pub(super) fn may_leave_ring(&self) -> bool {
        self.ring.is_some() && self.call.is_none() && !self.waiting
    }

    /// Leaves a ring that was silent since the last sweep, and notices one that the peer has dropped.
    pub(super) fn sweep(&mut self) {
        let may_leave = self.may_leave_ring();
        match (&mut self.ring, &self.peer) {
            (Some(ring), Some(peer)) => {
                if ring.ring().consumer_closed() {
                    self.finish(peer.end());
                } else if ring.was_silent() && may_leave {
                    self.leave_ring();
                }
            }
            (None, Some(peer)) if self.waiting => peer.ask_for_cells(),
            _ => self.streak = 0,
        }
    }

    pub(super) fn finish(&mut self, end: End) {
        self.end.get_or_insert(end);
        self.leave_ring();
        self.call = None;
    }

    /// Whether any operation would be accepted.
    #[inline]
    pub(super) fn is_ready(&mut self) -> bool {
        match (&self.peer, self.ring.as_mut().map(RingWriter::ring)) {
            (Some(_), Some(ring)) => ring.has_room_for(ring.medium().geometry().max_message()),
            (Some(peer), None) => self.end.is_none() && peer.has_room(),
            (None, _) => false,
        }
    }

    /// Asks to be woken when there is room, and tells whether to sleep until then.
    pub(super) fn arm(&mut self) -> bool {
        let Some(peer) = self.peer.as_ref().filter(|_| self.end.is_none()) else {
            return true;
        };
        let is_quiet = peer.watch_for_room();
        match &mut self.ring {
            Some(ring) => ring.ring().ask_for_room(),
            None => peer.ask_for_cells(),
        }
        is_quiet && !self.is_ready()
    }

    /// The peer's regions that are mapped here, and the way to the others.
    #[inline]
    pub(super) fn regions(&mut self) -> Result<(&mut MappedRegions, &RegionFiles)> {
        let peer = self.peer.as_ref().ok_or(Error::NoResource)?;
        Ok((&mut self.regions, &peer.files))
    }

    /// Why the peer's memory was out of reach. To the system, a dead peer's is like a revoked one.
    #[cold]
    pub(super) fn explain(&self, error: SetupError) -> Error {
        tracing::debug!("could not reach a peer's region: {error}");
        match self
            .peer
            .as_ref()
            .filter(|it| it.is_gone())
            .map(|it| it.end())
        {
            Some(End::PeerClosed) => Error::PeerClosed,
            Some(_) => Error::ConnectionReset,
            None => error.kind(),
        }
    }

    pub(super) fn cma(&mut self) -> Result<&mut Cma, SetupError> {
        let peer = self.peer.as_ref().ok_or(Error::NoResource)?;
        match &mut self.cma {
            Some(cma) => Ok(cma),
            none => Ok(none.insert(Box::new(peer.open_cma()?))),
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.leave_ring();
    }
}
