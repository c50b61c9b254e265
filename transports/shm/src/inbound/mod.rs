//! The receiving end of an interface: its FIFO, and the rings of its busy senders.
//!
//! A sender's messages stay in order as it moves between the two. A ring is read only from the cell
//! that announces it, and no cell is read while a ring that was left still holds messages.
#![allow(unsafe_code)]

mod ring;
mod rings;
mod welcomes;

use std::{
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Acquire},
};

use rings::Rings;
use ucrux_ucs::sys::{Interest, Poller};
use ucrux_uct::{
    Counters, SetupError,
    transport::{Host, Inbox},
};
use welcomes::Welcomes;

use crate::{
    domain::Domain,
    fifo::{self, Cells, Content},
    handshake::{Admission, Caller, IfaceAddress, Socket},
    memory::{Arena, FileRef, Identity, Layout, Owner, RingNotice, Segment},
    pipe::Pipe,
    ring::Consumer,
    token::Token,
};

/// The most cells per poll. The rest of the inbox is for the rings.
const FIFO_SHARE: usize = Inbox::CAPACITY / 2;

/// How a receiver may sleep.
#[derive(PartialEq, Eq)]
pub(crate) enum Sleep {
    No,
    /// A welcome must be tried again; or the heavy barrier failed, so a message in the making may
    /// wake nobody.
    Briefly,
    /// Senders wait for cells, which dead ones may hold.
    UntilReclaim,
    Soundly,
}

pub(crate) struct Inbound {
    pub(crate) rings: Rings,
    pub(crate) segment: Segment,
    fifo: fifo::Reader,
    welcomes: Welcomes,
    file: OwnedFd,
    pub(crate) pipe: Rc<Pipe>,
    arena: Arc<Arena>,
    cells_corrupt: u64,
    cells_reclaimed: u64,
}

impl Inbound {
    /// Makes an interface's segment and pipe, and gives its address.
    pub(crate) fn open(
        domain: &Domain,
        poller: &Rc<Poller>,
    ) -> Result<(Self, IfaceAddress), SetupError> {
        let pipe = Rc::new(Pipe::new()?);
        let watched = poller.add(pipe.read_end(), Token::Pipe.to_bits(), Interest::Read);
        watched.map_err(|error| SetupError::os("watch a pipe", error))?;
        let refer =
            |file| FileRef::to(file).map_err(|error| SetupError::os("identify a file", error));
        let mut identity = Identity {
            address: IfaceAddress::generate(&domain.locale)?,
            pid_namespace: domain.locale.pid_namespace,
            ring_capacity: domain.geometry.capacity(),
            max_message: domain.geometry.max_message() as u64,
            rings: domain.max_rings as u64,
            pipe: refer(pipe.write_end())?,
            arena: refer(domain.arena.file())?,
            arena_stamp: domain.arena.stamp(),
            loan_table: domain.loans.as_ref().map_or(0, |table| table.address()),
        };
        let (segment, file) = Segment::create(&mut identity)?;
        let inbound = Self {
            rings: Rings::new(domain, segment.clone(), Rc::clone(&pipe), Rc::clone(poller)),
            segment,
            fifo: fifo::Reader::new(Layout::CELLS),
            welcomes: Welcomes::new(domain.patience, Rc::clone(poller)),
            file,
            pipe,
            arena: Arc::clone(&domain.arena),
            cells_corrupt: 0,
            cells_reclaimed: 0,
        };
        Ok((inbound, identity.address))
    }

    pub(crate) fn admit(&mut self, caller: Caller) -> Admission {
        let files = [self.file.as_fd(), self.pipe.write_end(), self.arena.file()];
        self.welcomes.admit(caller, files, &mut self.rings)
    }

    /// Tries again to welcome the callers that wait, and gives `refuse` those that cannot be.
    pub(crate) fn retry_welcomes(&mut self, refuse: impl FnMut(Socket, &SetupError)) {
        let files = [self.file.as_fd(), self.pipe.write_end(), self.arena.file()];
        self.welcomes.retry(files, &mut self.rings, refuse);
    }

    /// Lends arrived messages to `inbox`, and tells whether the FIFO needs another poll.
    #[inline]
    pub(crate) fn poll(&mut self, inbox: &mut Inbox) -> bool {
        self.rings.return_credit();
        let is_fifo_busy =
            (self.fifo.is_busy() || self.segment.bell().is_rung()) && self.poll_fifo(inbox);
        self.rings.poll(inbox);
        is_fifo_busy
    }

    #[inline(never)]
    fn poll_fifo(&mut self, inbox: &mut Inbox) -> bool {
        match self.fifo.has_lent() {
            true => self.free_cells(),
            false => self.answer_bell(),
        }
        let mut is_held_back = self.fifo.has_backlog() && self.rings.are_behind();
        for _ in 0..FIFO_SHARE {
            let Some((cell, content)) = (!is_held_back).then(|| self.fifo.pop()).flatten() else {
                break;
            };
            match content {
                Content::Message(id, len) => match self.segment.payload(cell, len) {
                    // SAFETY: the bytes lie in the cell, which no sender may claim until the next poll,
                    // tick or arming frees it.
                    Some(bytes) => unsafe { inbox.push(id, bytes) },
                    None => self.count_corrupt(),
                },
                Content::Ring(key) => {
                    self.open_ring(key, self.segment.read_notice(cell));
                    is_held_back = self.rings.are_behind();
                }
                Content::Nothing => {}
            }
        }
        self.fifo.is_busy()
    }

    #[cold]
    fn open_ring(&mut self, key: usize, notice: RingNotice) {
        if key >= self.segment.layout.rings || self.rings.is_open(key) {
            return self.count_corrupt();
        }
        let sender = (notice.sender, notice.obeys_barrier != 0);
        (self.rings).open(key, Consumer::new(self.segment.ring(key)), sender, None);
    }

    #[cold]
    fn count_corrupt(&mut self) {
        self.cells_corrupt += 1;
        if self.cells_corrupt.is_power_of_two() {
            tracing::warn!(
                count = self.cells_corrupt,
                "dropped a damaged cell of the shm FIFO"
            );
        }
    }

    fn answer_bell(&mut self) {
        if !self.segment.bell().is_rung() {
            return;
        }
        let news = self.segment.bell().answer();
        news.groups().for_each(|group| self.rings.look_at(group));
        if !self.fifo.take(&self.segment, news) {
            self.count_corrupt();
        }
    }

    /// No handler may be running.
    fn free_cells(&mut self) {
        self.fifo.free_lent(&self.segment);
        self.answer_bell();
        if self.fifo.must_announce_room() {
            self.pipe.announce_room();
        }
    }

    /// After a poll, has the core watch for the next message if it can.
    #[inline]
    pub(crate) fn watch(&mut self, host: &Host) {
        if let Some((watched, reply_to)) = self.rings.watched() {
            // SAFETY: only a call to the driver moves or drops a ring or the segment, and for the
            // message see `InboundRing::lend`.
            unsafe { host.watch(watched, reply_to) };
        }
    }

    /// How many cells senders have published so far.
    pub(crate) fn cells_published(&mut self) -> u64 {
        self.answer_bell();
        self.fifo.taken()
    }

    /// Whether handlers have yet to see a message from the interface named `sender`, which was gone
    /// when so many cells were `published`.
    pub(crate) fn has_undelivered_from(&mut self, sender: u64, published: u64) -> bool {
        self.fifo.popped() < published || self.rings.have_messages_from(sender)
    }

    /// Whether messages are on their way to handlers, or have just got there.
    pub(crate) fn is_delivering(&mut self) -> bool {
        self.answer_bell();
        self.fifo.is_busy() || self.rings.have_work()
    }

    pub(crate) fn stop_polling_silent_rings(&mut self) {
        self.rings.sweep();
    }

    /// Takes back the cells and rings that dead senders hold. No handler may be running.
    pub(crate) fn reclaim(&mut self) {
        let is_gone = |owner| owner != 0 && Owner(owner).is_gone(self.file.as_fd());
        let claimed = self.fifo.claimed(&self.segment);
        let cells: Vec<_> = claimed.filter(|&(_, owner)| is_gone(owner)).collect();
        let owners = self.segment.ring_owners().iter().enumerate();
        let rings: Vec<_> = owners
            .filter(|(_, it)| is_gone(it.load(Acquire)))
            .map(|it| it.0)
            .collect();
        // Whatever they published before they died is to be delivered.
        self.answer_bell();
        for (cell, _) in cells {
            self.cells_reclaimed += u64::from(self.fifo.reclaim(cell));
        }
        for key in rings {
            if self.rings.is_open(key) {
                self.rings.end(key);
            } else if !self.fifo.has_backlog() {
                // SAFETY: it is not open, so nothing of it is lent.
                unsafe { self.segment.free_ring(key) };
            }
        }
        self.free_cells();
    }

    /// Makes every sender wake this side, and tells whether it is safe to sleep. No handler may be
    /// running.
    pub(crate) fn arm(&mut self) -> Sleep {
        self.rings.return_credit();
        if self.fifo.has_lent() {
            self.free_cells();
        }
        if self.fifo.has_backlog() || self.rings.have_work() {
            return Sleep::No;
        }
        let settled = self.rings.stop_polling(|_, _| true);
        self.rings.sleeps += 1;
        if !self.segment.bell().fall_asleep(self.rings.sleeps) || self.rings.have_work() {
            Sleep::No
        } else if !settled || self.welcomes.are_waiting() {
            Sleep::Briefly
        } else if self.fifo.owes_room() {
            Sleep::UntilReclaim
        } else {
            Sleep::Soundly
        }
    }

    pub(crate) fn wake_up(&self) {
        self.segment.bell().wake_up();
    }

    pub(crate) fn counters(&self, counters: &mut Counters) {
        self.rings.counters(counters);
        counters.push("cells_received", self.fifo.popped());
        counters.push(
            "cells_claimed",
            self.fifo.claimed(&self.segment).count() as u64,
        );
        counters.push("cells_corrupt", self.cells_corrupt);
        counters.push("cells_reclaimed", self.cells_reclaimed);
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.segment.close();
    }
}
