//! A worker's listening sockets, and the introductions that are under way.

use std::{
    cell::RefCell,
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use rustix::io::Errno;
use slab::Slab;
use ucrux_ucs::sys::{Descriptor, Interest, Poller, SpareDescriptor, scheduler_tick};
use ucrux_uct::{self as uct, Error, SetupError};

use super::{
    ConnectionRequest,
    dial::Dial,
    greeting::{self, Answer, GREETING_TIME, Greeting},
    socket,
};
use crate::{WorkerRef, dispatch::Core, engine::Engine, wire};

/// How many clients may be connected without having greeted. More push out the oldest.
const MAX_CALLERS: usize = 256;
/// Until the oldest has had this long, more wait in the backlog. A busy process that starts a burst of
/// clients would otherwise have them push each other out until they give up.
const GRACE: Duration = Duration::from_secs(1);
/// How long a listener rests when it cannot accept: at the open-file limit, or with too many callers.
const REST: Duration = Duration::from_millis(100);

pub(super) type OnRequest = dyn FnMut(ConnectionRequest);
/// A request, and the handler that is to get it.
type Heard = (Weak<RefCell<OnRequest>>, ConnectionRequest);

pub(crate) struct Sockets {
    poller: Poller,
    entries: Slab<Entry>,
    /// When they were last polled. That costs a system call, so a busy worker does it rarely.
    last_tick: Option<u64>,
}

enum Entry {
    Listening(Listening),
    /// A client of the listener with this key, and its frame so far.
    Caller {
        socket: Descriptor,
        client: SocketAddr,
        listener: usize,
        frame: Vec<u8>,
        deadline: Instant,
    },
    Dialing(Dial),
}

struct Listening {
    socket: Descriptor,
    token: Vec<u8>,
    handler: Rc<RefCell<OnRequest>>,
    rests_until: Option<Instant>,
    /// The poller has the socket unless it rests or is paused.
    is_paused: bool,
    /// Since when it has failed to accept.
    fails_since: Option<Instant>,
    spare: SpareDescriptor,
}

impl Listening {
    fn watch(&mut self, poller: &Poller, key: usize, now: impl Fn() -> Instant) {
        let added = poller.add(&self.socket, key as u64, Interest::Read);
        self.rests_until = added.err().map(|_| now() + REST);
    }
}

impl Entry {
    fn socket(&self) -> BorrowedFd<'_> {
        match self {
            Self::Listening(listening) => listening.socket.as_fd(),
            Self::Caller { socket, .. } | Self::Dialing(Dial { socket, .. }) => socket.as_fd(),
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Listening(listening) => listening.rests_until.filter(|_| !listening.is_paused),
            Self::Caller { deadline, .. } => Some(*deadline),
            Self::Dialing(_) => None,
        }
    }
}

impl Sockets {
    pub(super) fn new(worker: &uct::Worker) -> Result<Self, SetupError> {
        let poller = Poller::new()?;
        worker.watch(poller.as_fd())?;
        Ok(Self {
            poller,
            entries: Slab::new(),
            last_tick: None,
        })
    }

    fn add(&mut self, entry: Entry, interest: Interest) -> io::Result<usize> {
        let key = self.entries.vacant_key();
        self.poller.add(entry.socket(), key as u64, interest)?;
        Ok(self.entries.insert(entry))
    }

    fn remove(&mut self, key: usize) -> Entry {
        let entry = self.entries.remove(key);
        self.poller.remove(entry.socket());
        entry
    }

    pub(super) fn listen(
        &mut self,
        socket: Descriptor,
        token: &[u8],
        handler: &Rc<RefCell<OnRequest>>,
    ) -> Result<usize, SetupError> {
        let listening = Listening {
            socket,
            token: token.into(),
            handler: Rc::clone(handler),
            rests_until: None,
            is_paused: false,
            fails_since: None,
            spare: SpareDescriptor::new().map_err(|error| SetupError::os("listen", error))?,
        };
        let added = self.add(Entry::Listening(listening), Interest::Read);
        added.map_err(|error| SetupError::os("watch a listening socket", error))
    }

    /// Closes a listener and its callers. Returns what holds its handler, for the caller to drop.
    pub(super) fn stop(&mut self, key: usize) -> impl Sized + use<> {
        let is_its =
            |entry: &Entry| matches!(entry, Entry::Caller { listener, .. } if *listener == key);
        for caller in self.keys(is_its) {
            self.remove(caller);
        }
        self.remove(key)
    }

    pub(super) fn set_paused(&mut self, key: usize, is_paused: bool) {
        if let Entry::Listening(listening) = &mut self.entries[key]
            && std::mem::replace(&mut listening.is_paused, is_paused) != is_paused
            && listening.rests_until.is_none()
        {
            match is_paused {
                true => self.poller.remove(&listening.socket),
                false => listening.watch(&self.poller, key, Instant::now),
            }
        }
    }

    fn keys(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<usize> {
        let entries = self.entries.iter().filter(|(_, entry)| wanted(entry));
        entries.map(|(key, _)| key).collect()
    }

    pub(super) fn dial(&mut self, dial: Dial) -> Result<(), SetupError> {
        self.last_tick = None;
        let added = self.add(Entry::Dialing(dial), Interest::Write);
        (added.map(drop)).map_err(|error| SetupError::os("watch a socket to a listener", error))
    }

    /// Prepares for sleep, and returns when that must end.
    pub(crate) fn arm(&mut self) -> Option<Instant> {
        self.last_tick = None;
        self.entries
            .iter()
            .filter_map(|(_, entry)| entry.deadline())
            .min()
    }

    /// Does what the sockets allow, runs listeners' handlers, and returns how many things happened.
    pub(crate) fn poll(core: &Rc<Core>, now: &dyn Fn() -> Instant) -> usize {
        let mut borrowed = core.sockets.borrow_mut();
        let Some(sockets) = borrowed.as_mut().filter(|it| !it.entries.is_empty()) else {
            return 0;
        };
        let tick = Some(scheduler_tick());
        if std::mem::replace(&mut sockets.last_tick, tick) == tick {
            return 0;
        }
        let mut engine = core.engine.borrow_mut();
        let now = now();
        let mut requests = sockets.expire(now, core, &mut engine);
        let ready = sockets.poller.ready();
        let work = ready.len() + requests.len();
        for key in ready.map(|ready| ready.token as usize) {
            match sockets.entries.get(key) {
                Some(Entry::Listening(_)) => sockets.accept(key, now, &mut engine),
                Some(Entry::Caller { .. }) => requests.extend(sockets.hear(key, core, &mut engine)),
                Some(Entry::Dialing(_)) => sockets.follow_dial(key, now, &mut engine),
                None => {}
            }
        }
        sockets.last_tick.take_if(|_| work > 0);
        drop((engine, borrowed));
        for (handler, request) in requests {
            // An earlier request's handler may have dropped the listener.
            if let Some(handler) = handler.upgrade() {
                (handler.borrow_mut())(request);
            }
        }
        work
    }

    /// Gives the requests of the callers whose greetings came while this side made no calls.
    fn expire(&mut self, now: Instant, core: &Rc<Core>, engine: &mut Engine) -> Vec<Heard> {
        let mut requests = Vec::new();
        let is_over = |entry: &Entry| match entry {
            Entry::Dialing(dial) => !engine.is_expected(dial.peer),
            _ => entry.deadline().is_some_and(|deadline| deadline <= now),
        };
        for key in self.keys(is_over) {
            match &mut self.entries[key] {
                Entry::Listening(listening) => listening.watch(&self.poller, key, || now),
                Entry::Caller { .. } => {
                    requests.extend(self.hear(key, core, engine));
                    if self.entries.contains(key) {
                        self.turn_away(key, engine);
                    }
                }
                Entry::Dialing(_) => drop(self.remove(key)),
            }
        }
        requests
    }

    fn turn_away(&mut self, key: usize, engine: &mut Engine) {
        self.remove(key);
        engine.shared.counters.dropped += 1;
    }

    fn accept(&mut self, key: usize, now: Instant, engine: &mut Engine) {
        let callers = self.keys(|entry| matches!(entry, Entry::Caller { .. }));
        let deadlines = (callers.iter()).filter_map(|&it| Some((self.entries[it].deadline()?, it)));
        let crowded_out = deadlines.min().filter(|_| callers.len() >= MAX_CALLERS);
        let Entry::Listening(listening) = &mut self.entries[key] else {
            return;
        };
        if crowded_out.is_some_and(|(deadline, _)| deadline + GRACE > now + GREETING_TIME) {
            self.poller.remove(&listening.socket);
            return listening.rests_until = Some(now + REST);
        }
        let (socket, client) = match socket::accept(&listening.socket) {
            Ok(accepted) => accepted,
            Err(Errno::AGAIN | Errno::CONNABORTED) => return,
            Err(error) => {
                let since = *listening.fails_since.get_or_insert_with(|| {
                    tracing::warn!("{}", SetupError::os("accept a client", error));
                    now
                });
                if now >= since + SpareDescriptor::PATIENCE {
                    let refusal = Answer::Refused(Error::LimitReached.into()).encode();
                    listening.spare.turn_away(&listening.socket, &refusal);
                    listening.fails_since = None;
                }
                self.poller.remove(&listening.socket);
                return listening.rests_until = Some(now + REST);
            }
        };
        listening.fails_since = None;
        if let Some((_, oldest)) = crowded_out {
            self.turn_away(oldest, engine);
        }
        let caller = Entry::Caller {
            socket,
            client,
            listener: key,
            frame: Vec::new(),
            deadline: now + GREETING_TIME,
        };
        // The client sees its socket close.
        let _ = self.add(caller, Interest::Read);
    }

    fn hear(&mut self, key: usize, core: &Rc<Core>, engine: &mut Engine) -> Option<Heard> {
        let Entry::Caller { socket, frame, .. } = &mut self.entries[key] else {
            return None;
        };
        match greeting::read_frame(socket, frame) {
            Ok(true) => {}
            Ok(false) => return None,
            Err(_) => {
                self.turn_away(key, engine);
                return None;
            }
        }
        let Entry::Caller {
            socket,
            client,
            listener,
            frame,
            ..
        } = self.remove(key)
        else {
            return None;
        };
        let Entry::Listening(listening) = &self.entries[listener] else {
            return None;
        };
        let greeting = Greeting::decode(&frame, &listening.token).inspect_err(|why| {
            if why.kind() == Error::VersionMismatch {
                tracing::warn!(
                    "{}",
                    wire::other_version(
                        &format!("the client at {client}"),
                        greeting::version(&frame)
                    )
                );
            }
            Answer::Refused(why.clone()).send(&socket);
            engine.shared.counters.dropped += 1;
        });
        let request = ConnectionRequest {
            greeting: greeting.ok()?,
            worker: WorkerRef(Rc::clone(core)),
            socket: Some(socket),
            client,
        };
        Some((Rc::downgrade(&listening.handler), request))
    }

    fn follow_dial(&mut self, key: usize, now: Instant, engine: &mut Engine) {
        let Entry::Dialing(mut dial) = self.remove(key) else {
            return;
        };
        let peer = dial.peer;
        let next = match dial.advance(now) {
            Ok(Some(server)) => {
                socket::offer(&dial.socket, &server.address, true, &engine.shared);
                return engine.meet_peer(peer, Ok((server.wire_id, server.address)));
            }
            Ok(None) => Ok((dial, Interest::Read)),
            Err(cause) => dial.again(cause, now).map(|dial| (dial, Interest::Write)),
        };
        let watched = next.and_then(|(dial, interest)| {
            (self.add(Entry::Dialing(dial), interest))
                .map_err(|error| SetupError::os("watch a socket to a listener", error))
        });
        if let Err(cause) = watched {
            engine.meet_peer(peer, Err(cause));
        }
    }
}
