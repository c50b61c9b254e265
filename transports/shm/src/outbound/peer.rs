//! Another interface, as all of this one's endpoints to it share it.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use rustix::{fs::OFlags, io::Errno, process::geteuid};
use ucrux_ucs::sys::{Interest, ProcessWatch};
use ucrux_uct::{AmId, Error, Result, SetupError, transport::EndpointId};

use super::{End, Local, call::Call, writer::RingWriter};
use crate::{
    bell::LastSleep,
    cma::{Cma, refused},
    crowding::Place,
    fifo::{Cells, Content},
    handshake::{IfaceAddress, Received},
    memory::{Identity, Owner, RegionFiles, RingNotice, Segment, Window, proc_link},
    pipe,
    token::Token,
};

/// What its pipe is watched for, besides its end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Room {
    Unwatched,
    /// Its news of room are heard, although none was asked for since the last.
    Watched,
    Wanted,
}

pub(super) struct Peer {
    segment: Segment,
    /// What this side signs its claims with, and the cells that it uses.
    owner: Owner,
    window: Window,
    last_sleep: LastSleep,
    pipe: OwnedFd,
    room: Cell<Room>,
    address: IfaceAddress,
    /// Its process, if that is this user's and in this pid namespace.
    pid: Option<u32>,
    loan_table: u64,
    pub(super) files: RegionFiles,
    local: Rc<Local>,
}

impl Peer {
    /// Opens its segment through `/proc`. `None` if that takes a call instead, which will also tell
    /// what is wrong, if anything.
    pub(super) fn attach(
        address: &IfaceAddress,
        local: &Rc<Local>,
    ) -> Result<Option<Self>, SetupError> {
        let unless_refused = |opened| match opened {
            Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                Err(SetupError::os("connect over shm", error))
            }
            opened => Ok(opened.ok()),
        };
        let (locale, pid) = (&local.domain.locale, address.pid);
        if !locale.uses_proc_link || pid == 0 {
            return Ok(None);
        }
        let is_wanted = |name| name == address.name;
        let file = proc_link::open_segment((pid, address.segment), locale.pid_namespace, is_wanted);
        let Some(file) = unless_refused(file)? else {
            return Ok(None);
        };
        let identity = Identity::read(file.as_fd())?;
        let segment = Segment::map(file.as_fd(), &identity)?;
        drop(file);
        if identity.address.secret != address.secret || segment.is_closed() {
            return Ok(None);
        }
        let Some(pipe) = unless_refused(identity.pipe.open_beside_segment(pid, OFlags::WRONLY))?
        else {
            return Ok(None);
        };
        let way = (Owner::this_process(), Some(pid), None);
        Self::new(*address, (segment, &identity, pipe), way, local).map(Some)
    }

    /// From the files that came with the welcome of `call`.
    pub(super) fn welcomed(
        call: &Call,
        owner: Owner,
        files: &mut Received,
        local: &Rc<Local>,
    ) -> Result<Self, SetupError> {
        let (file, pipe, arena) = (files.take_file()?, files.take_file()?, files.take_file()?);
        let identity = Identity::read(file.as_fd())?;
        let segment = Segment::map(file.as_fd(), &identity)?;
        let listener = call.socket.listener();
        let (pid, user) = listener.map_err(|error| SetupError::os("identify a peer", error))?;
        // With another user, a privileged process would copy on a lesser one's word.
        let is_alike = user == geteuid().as_raw()
            && identity.pid_namespace == local.domain.locale.pid_namespace;
        let way = (owner, (is_alike && pid != 0).then_some(pid), Some(arena));
        Self::new(call.callee, (segment, &identity, pipe), way, local)
    }

    fn new(
        address: IfaceAddress,
        (segment, identity, pipe): (Segment, &Identity, OwnedFd),
        (owner, pid, passed_arena): (Owner, Option<u32>, Option<OwnedFd>),
        local: &Rc<Local>,
    ) -> Result<Self, SetupError> {
        let watched =
            (local.poller).add(&pipe, Token::Peer(address.name).to_bits(), Interest::HangUp);
        watched.map_err(|error| SetupError::os("watch a peer's pipe", error))?;
        Ok(Self {
            window: segment.take_window(),
            segment,
            owner,
            last_sleep: LastSleep::default(),
            pipe,
            room: Cell::new(Room::Unwatched),
            pid,
            loan_table: identity.loan_table,
            files: RegionFiles {
                pid: pid.filter(|_| local.domain.locale.uses_proc_link && address.pid != 0),
                passed_arena,
                arena: identity.arena,
                stamp: identity.arena_stamp,
            },
            address,
            local: Rc::clone(local),
        })
    }

    /// Whether a new endpoint to `address` can use it at once.
    pub(super) fn serves(&self, address: &IfaceAddress) -> bool {
        self.address.secret == address.secret
            && self.takes_all_messages()
            && !self.segment.is_closed()
    }

    /// Whether its cells and rings hold this side's longest message.
    pub(super) fn takes_all_messages(&self) -> bool {
        self.segment.layout.geometry.max_message() >= self.local.domain.geometry.max_message()
    }

    /// Sends what `write` puts in `room` bytes of a cell, and returns its length.
    ///
    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    pub(super) unsafe fn send_with(
        &self,
        id: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<usize>,
    ) -> Result<usize> {
        let cells = self.segment.layout.cells_for(room, self.window);
        let cell = self
            .segment
            .claim(cells, self.owner.0)
            .ok_or(Error::NoResource)?;
        // The cell goes to the receiver even if `write` fails or panics.
        let mut content = scopeguard::guard(Content::Nothing, |content| {
            self.segment.publish(cell, content);
            self.wake_if_asleep();
        });
        let to = self
            .segment
            .payload(cell, room)
            .expect("the cell was chosen for it");
        // SAFETY: the cell is ours until it is published.
        let len = write(unsafe { &mut *(to as *mut [MaybeUninit<u8>]) })?;
        *content = Content::Message(id, len);
        Ok(len)
    }

    /// Whether a cell is free for the longest message.
    pub(super) fn has_room(&self) -> bool {
        let longest = self.local.domain.geometry.max_message();
        self.segment
            .has_free(self.segment.layout.cells_for(longest, self.window))
    }

    /// Takes one of its rings for `endpoint`, if one is free.
    pub(super) fn claim_ring(&self, endpoint: EndpointId) -> Option<RingWriter> {
        let notice = RingNotice {
            sender: self.local.name,
            obeys_barrier: self.local.domain.barrier.is_some().into(),
        };
        let start =
            |key, memory| RingWriter::new(key, memory, self.local.host.send_window(endpoint));
        let ring = self
            .segment
            .claim_ring((self.owner.0, self.window), notice, start);
        self.wake_if_asleep();
        ring
    }

    pub(super) fn ring_bell(&self, key: usize) {
        self.segment.bell().ring(key);
        self.wake_if_asleep();
    }

    /// Asks to hear when cells are free. It is woken for that, since dead senders may hold them.
    pub(super) fn ask_for_cells(&self) {
        self.segment.bell().ask_for_room();
        self.wake_if_asleep();
    }

    #[inline]
    fn wake_if_asleep(&self) {
        if self.segment.bell().must_wake(&self.last_sleep) {
            pipe::wake(self.pipe.as_fd());
        }
    }

    /// Makes its news of room end this side's sleep. False if that has caused one event at once.
    pub(super) fn watch_for_room(&self) -> bool {
        let was_watched = self.room.replace(Room::Wanted) != Room::Unwatched;
        if !was_watched {
            self.watch(Interest::WriteEdge);
        }
        was_watched
    }

    pub(super) fn hear_of_room(&self) {
        if self.room.replace(Room::Watched) != Room::Wanted {
            self.room.set(Room::Unwatched);
            self.watch(Interest::HangUp);
        }
    }

    fn watch(&self, interest: Interest) {
        // Changing a watch allocates nothing, and so cannot fail.
        let _ = (self.local.poller).modify(
            &self.pipe,
            Token::Peer(self.address.name).to_bits(),
            interest,
        );
    }

    pub(super) fn unwatch(&self) {
        self.local.poller.remove(&self.pipe);
    }

    /// How it ended, once it has.
    pub(super) fn end(&self) -> End {
        match self.segment.is_closed() {
            true => End::PeerClosed,
            false => End::PeerDied,
        }
    }

    /// Its pipe does not tell, while a child that ran no fork handlers keeps that open.
    pub(super) fn is_gone(&self) -> bool {
        let process = self.pid.and_then(|pid| ProcessWatch::watch(pid.into()));
        self.segment.is_closed() || process.is_some_and(|it| !it.is_running())
    }

    pub(super) fn place(&self) -> Place {
        Place::read(self.segment.place())
    }

    pub(super) fn open_cma(&self) -> Result<Cma, SetupError> {
        let why = "the peer belongs to another user or pid namespace";
        Cma::new(
            self.local.name,
            self.pid.ok_or_else(|| refused(why))?,
            self.loan_table,
        )
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.unwatch();
    }
}
