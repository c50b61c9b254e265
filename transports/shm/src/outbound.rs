//! The sending end of one connection.
#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    ptr,
    rc::Rc,
    sync::Arc,
};

use rustix::{io::Errno, net::SocketAddrUnix};
use ucrux_ucs::{
    copy_short,
    sys::{Interest, Poller, page_size},
};
use ucrux_uct::{
    AmId, Error, Result, SetupError,
    transport::{Commit, SendWindow},
};

use crate::{
    cma::{Cma, Party, Table},
    handshake::{
        Answer, Hello, Incoming, Patience, Socket, Token, User, peer_process, peer_user,
        watch_peer_process,
    },
    memory::{BellMemory, RingMemory, Windows},
    ring::{
        Medium, Producer, Signal,
        record::{self, HEADER},
        spaced,
    },
    stores::Stores,
};

/// How a connection ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum End {
    PeerClosed,
    PeerDied,
    /// The handshake failed or this side hung up, and the peer may well live on.
    Refused(Error),
}

/// Whom to call.
pub(crate) struct Callee {
    pub(crate) name: u64,
    pub(crate) route: SocketAddrUnix,
    pub(crate) user: Option<User>,
}

/// A call that has found no room yet, in the peer's backlog or among the files in flight.
struct Call {
    callee: Callee,
    patience: Patience,
    hello: Hello,
    ring: OwnedFd,
}

/// What the peer's welcome gave.
struct Peer {
    bell: BellMemory,
    bell_group: u8,
    last_sleep: u64,
    windows: Windows,
    loan_table: u64,
    /// Made at the first loan either way.
    cma: Option<Box<Cma>>,
}

pub(crate) struct Outbound {
    /// Its position is stale while `window` is open.
    ring: Producer<RingMemory>,
    window: SendWindow,
    is_window_spaced: bool,
    stores: Stores,
    /// One more than the longest message, or zero until the peer is sure to get the ring.
    too_long: usize,
    peer: Option<Peer>,
    call: Option<Box<Call>>,
    /// Set once; the driver reports it.
    pub(crate) end: Option<End>,
    /// Whether the driver has it among those that wait.
    pub(crate) waiting: bool,
    /// The name of the peer's interface.
    pub(crate) peer_name: u64,
    /// The ring's positions at the last sweep, and when its pages were last freed.
    swept_at: u64,
    freed_at: u64,
    index: u32,
    socket: Socket,
    process: Option<Arc<OwnedFd>>,
    poller: Rc<Poller>,
}

impl Outbound {
    pub(crate) fn open(
        (index, window): (u32, SendWindow),
        poller: &Rc<Poller>,
        callee: Callee,
        hello: Hello,
        patience: Patience,
    ) -> Result<Self, SetupError> {
        let (memory, ring) = RingMemory::create(hello.geometry)?;
        let mut outbound = Self {
            ring: Producer::new(memory),
            window,
            is_window_spaced: false,
            stores: Stores::default(),
            too_long: 0,
            peer: None,
            peer_name: callee.name,
            call: Some(Box::new(Call {
                callee,
                patience,
                hello,
                ring,
            })),
            end: None,
            waiting: false,
            swept_at: 0,
            freed_at: 0,
            index,
            socket: Socket::new()?,
            process: None,
            poller: Rc::clone(poller),
        };
        outbound.try_call()?;
        Ok(outbound)
    }

    pub(crate) fn is_calling(&self) -> bool {
        self.call.is_some() && self.end.is_none()
    }

    /// Hands the ring to the peer's socket. It waits there with its messages even if this process
    /// exits before the peer has looked.
    fn try_call(&mut self) -> Result<(), SetupError> {
        let Some(call) = &self.call else {
            return Ok(());
        };
        let failed = |error: std::io::Error| match Errno::from_io_error(&error) {
            Some(
                Errno::CONNREFUSED | Errno::NOENT | Errno::PIPE | Errno::CONNRESET | Errno::SRCH,
            ) => {
                let message = "nothing listens at this shm address; the peer has closed or exited, \
                               or does not share this SHM_SOCKET_DIR; get its current address";
                SetupError::new(Error::Unreachable, message)
            }
            _ => SetupError::os("connect over shm", error),
        };
        match rustix::net::connect(&self.socket, &call.callee.route) {
            Ok(()) => {}
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Err(error) => return Err(failed(error.into())),
        }
        let listener = peer_user(&self.socket).map_err(failed)?;
        if call.callee.user.is_some_and(|user| !user.is(listener)) {
            let message = "another user listens at this shm address, so the peer has closed or \
                           exited; get its current address";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        self.process = watch_peer_process(&self.socket)
            .map_err(failed)?
            .map(Arc::new);
        let watch = |fd, token: Token| self.poller.add(fd, token.to_bits(), Interest::Read);
        watch(self.socket.as_fd(), Token::Endpoint(self.index)).map_err(failed)?;
        if let Some(process) = &self.process {
            watch(process.as_fd(), Token::PeerProcess(self.index)).map_err(failed)?;
        }
        match self.socket.send(&call.hello.encode(), &[call.ring.as_fd()]) {
            // A peer that has hung up already may have said why, which the next read finds.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            // A silent caller would be taken for a stranger, so hang up and call again later.
            Err(Errno::TOOMANYREFS) => {
                self.unwatch();
                self.process = None;
                self.socket = Socket::new()?;
                return self.call.as_mut().expect("it is calling").patience.wait();
            }
            Err(error) => return Err(failed(error.into())),
        }
        self.too_long = call.hello.geometry.max_message() + 1;
        self.call = None;
        Ok(())
    }

    pub(crate) fn retry_call(&mut self) {
        if let Err(reason) = self.try_call() {
            self.refused(&reason);
        }
    }

    /// The ring, brought up to date with what the core has written in the send window.
    #[inline]
    fn ring(&mut self) -> &mut Producer<RingMemory> {
        self.ring.skip(self.window.close());
        &mut self.ring
    }

    /// Sends a short message, and opens the send window for the next ones.
    pub(crate) fn send_short(&mut self, id: AmId, header: u64, payload: &[u8]) -> Option<Signal> {
        let len = size_of::<u64>() + payload.len();
        if len >= self.too_long || !self.ring().prepare_for(len) {
            return None;
        }
        let ring = &mut self.ring;
        let to = ring
            .medium()
            .payload(ring.position(), HEADER, len)
            .cast::<u64>();
        // SAFETY: the length is within the ring's limit, the room is ours until it is published,
        // and a payload is aligned to eight bytes.
        unsafe {
            to.write(header.to_le());
            copy_short(payload, to.add(1).cast());
        }
        let signal = ring.publish(id, len);
        self.open_window(false);
        Some(signal)
    }

    /// The window must be closed.
    #[inline]
    fn open_window(&mut self, is_spaced: bool) {
        let ring = &self.ring;
        let (offset, len, commit): (_, _, Commit) = match is_spaced {
            true => (spaced::OFFSET, ring.spaced_room(), spaced::commit),
            false => (
                HEADER,
                ring.prepared().saturating_sub(HEADER),
                record::commit,
            ),
        };
        let first = ring.medium().record(ring.position()).wrapping_add(offset);
        let (room, attention) = (ptr::slice_from_raw_parts_mut(first, len), ring.attention());
        // SAFETY: the room is ours and aligned. Every other use of it, and dropping it, closes the
        // window first.
        unsafe { (self.window).open(room, commit, ptr::from_ref(attention).cast()) };
        self.is_window_spaced = is_spaced;
    }

    /// Sends what `write` puts in `room` bytes of the ring, and returns its length. `write` is told
    /// whether to stream.
    ///
    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    #[inline]
    pub(crate) unsafe fn send_with(
        &mut self,
        id: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>], bool) -> Result<usize>,
    ) -> Result<(usize, Signal)> {
        if room >= self.too_long || !self.ring().has_room_for(room) {
            return Err(Error::NoResource);
        }
        let sent = self.ring.publish_with(id, |ring, position, offset| {
            // SAFETY: the length is within the ring's limit, and the room is ours until published.
            let to =
                unsafe { &mut *(ring.payload(position, offset, room) as *mut [MaybeUninit<u8>]) };
            self.stores.write(|streams| write(to, streams))
        })?;
        if spaced::LENGTHS.contains(&sent.0) {
            self.ring.expect(sent.0);
            self.open_window(true);
        }
        Ok(sent)
    }

    /// Tells a receiver that is not polling the ring that it has a message.
    pub(crate) fn attend(&mut self) {
        // The last message may not have suited the window, so let the next choose anew.
        if self.is_window_spaced {
            self.ring();
        }
        if !self.ring.must_ring() {
            return;
        }
        self.fetch_welcome();
        if let Some(peer) = &mut self.peer
            && peer.bell.ring(peer.bell_group, &mut peer.last_sleep)
        {
            self.socket.wake_peer();
        }
    }

    pub(crate) fn is_welcomed(&self) -> bool {
        self.peer.is_some()
    }

    /// Reads the welcome now if it is known to be there, rather than at the next tick.
    pub(crate) fn fetch_welcome(&mut self) {
        if self.peer.is_none() && self.ring.is_claimed() {
            self.socket_ready();
        }
    }

    /// Handles the peer's answer, a wake-up or a hang-up.
    pub(crate) fn socket_ready(&mut self) {
        if self.end.is_some() || self.call.is_some() {
            return;
        }
        if self.peer.is_some() {
            if !self.socket.take_wake_ups() {
                self.peer_gone();
            }
            return;
        }
        let mut answer = match self.socket.receive() {
            Incoming::Nothing => return,
            Incoming::HungUp => return self.peer_gone(),
            Incoming::Packet(answer) => answer,
        };
        let peer = Answer::decode(answer.bytes()).and_then(|welcome| {
            Ok(Peer {
                bell: BellMemory::map(answer.take_file()?.as_fd())?,
                bell_group: welcome.bell_group,
                last_sleep: 0,
                windows: Windows::new(answer.take_file()?, welcome.arena_stamp),
                loan_table: welcome.loan_table,
                cma: None,
            })
        });
        match peer {
            Ok(peer) => self.peer = Some(peer),
            Err(reason) => self.refused(&reason),
        }
    }

    pub(crate) fn peer_gone(&mut self) {
        let closed = self.ring.consumer_closed();
        self.finish(if closed {
            End::PeerClosed
        } else {
            End::PeerDied
        });
    }

    fn refused(&mut self, reason: &SetupError) {
        tracing::warn!("{reason}");
        self.finish(End::Refused(reason.kind()));
    }

    /// Hanging up makes a peer that lives on deliver what the ring holds, and drop it.
    pub(crate) fn finish(&mut self, end: End) {
        self.end.get_or_insert(end);
        self.unwatch();
        self.socket.hang_up();
    }

    fn unwatch(&self) {
        self.poller.remove(&self.socket);
        self.process.iter().for_each(|fd| self.poller.remove(fd));
    }

    /// The loans between this side, whose name and table are `own`, and a peer that has welcomed it.
    pub(crate) fn cma(&mut self, own: (u64, &Rc<Table>)) -> Result<&mut Cma, SetupError> {
        let peer = self.peer.as_mut().ok_or(Error::NoResource)?;
        if peer.cma.is_none() {
            let process = peer_process(&self.socket, self.process.as_ref())?;
            let party = Party {
                name: self.peer_name,
                table: peer.loan_table,
            };
            let own = (own.0, Rc::clone(own.1));
            peer.cma = Some(Box::new(Cma::new(own, party, process)?));
        }
        Ok(peer.cma.as_mut().expect("just made"))
    }

    /// The peer's regions, once it has welcomed this side.
    #[inline]
    pub(crate) fn windows(&mut self) -> Option<&mut Windows> {
        self.peer.as_mut().map(|peer| &mut peer.windows)
    }

    /// Whether any operation would be accepted.
    #[inline]
    pub(crate) fn is_ready(&mut self) -> bool {
        let longest = self.ring.medium().geometry().max_message();
        self.peer.is_some() && self.ring().has_room_for(longest)
    }

    /// Asks to be woken when the ring has room, and tells whether to sleep until then.
    pub(crate) fn arm(&mut self) -> bool {
        self.ring.ask_for_room();
        !self.is_ready()
    }

    /// Whether the ring may hold more than its first page or two.
    pub(crate) fn needs_sweep(&self) -> bool {
        self.ring.position() - self.freed_at > page_size() as u64 && self.end.is_none()
    }

    /// Frees the pages of a ring that has been empty since the last sweep.
    pub(crate) fn sweep(&mut self) {
        let position = self.ring().position();
        let silent = std::mem::replace(&mut self.swept_at, position) == position;
        if silent && self.needs_sweep() && self.ring.is_drained() {
            // SAFETY: the consumer has released every record.
            unsafe { self.ring.medium().discard_records() };
            self.freed_at = position;
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.window.close();
        self.unwatch();
    }
}
