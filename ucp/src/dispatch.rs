//! What a worker's handles share, and the only place where the user's callbacks run.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell, RefMut},
    hint::cold_path,
    mem,
    rc::Rc,
    task::Waker,
    time::Instant,
};

use scopeguard::ScopeGuard;
use ucrux_config::Config;
use ucrux_uct::{self as uct, Error, transport::LoneMessage};

use crate::{
    ActiveMessage, Buffer, Claim, Envelope, Notify, Operation, PeerId, Rejected, WorkerRef,
    active::{Body, OnMessage},
    completion::Outcome,
    context::ResourceId,
    engine::{End, Engine, Shared, Whole},
    listener::Sockets,
    protocol::{active::Delivery, tag::acknowledge},
    report::{self, Publisher},
    request::{List, Request, Slot},
    wire::{Hello, Kind},
};

/// A handler is cloned out of its slot to run, so it may replace itself meanwhile.
pub(crate) type Handler<F> = Option<Rc<RefCell<F>>>;

pub(crate) struct AmHandler {
    pub(crate) takes_rendezvous: bool,
    pub(crate) run: RefCell<Box<OnMessage>>,
}

pub(crate) struct Core {
    pub(crate) engine: RefCell<Engine>,
    pub(crate) handlers: RefCell<Handlers>,
    /// Made when the worker first listens or dials.
    pub(crate) sockets: RefCell<Option<Box<Sockets>>>,
    /// The settings, with the options that were set on the worker.
    pub(crate) config: RefCell<Config>,
    /// The task that has armed the worker, and sleeps.
    sleeper: Cell<Option<Waker>>,
    pub(crate) publisher: RefCell<Option<Publisher>>,
}

#[derive(Default)]
pub(crate) struct Handlers {
    pub(crate) messages: Vec<Option<Rc<AmHandler>>>,
    pub(crate) error: Handler<dyn FnMut(PeerId, Error)>,
    pub(crate) peer_closed: Handler<dyn FnMut(PeerId)>,
    /// Once set, no handler is kept, since one may hold the worker and so form a cycle.
    pub(crate) closed: bool,
}

impl Core {
    pub(crate) fn new(shared: Shared) -> Rc<Self> {
        let core = Rc::new(Self {
            publisher: RefCell::new(
                shared
                    .settings()
                    .stat_interval
                    .value()
                    .and_then(Publisher::new),
            ),
            config: RefCell::new(shared.context.transports().config().clone()),
            engine: RefCell::new(Engine::new(shared)),
            handlers: RefCell::default(),
            sockets: RefCell::default(),
            sleeper: Cell::new(None),
        });
        let shared = &mut core.engine.borrow_mut().shared;
        shared.attach(Rc::downgrade(&core));
        ResourceId::present(&shared.ifaces).for_each(|(id, iface)| core.listen_to(id, iface));
        Rc::clone(&core)
    }

    /// Does what is due in the log and the report. The transports' slow work calls it.
    pub(crate) fn tick(&self, now: Instant) {
        let engine = self.engine.borrow();
        engine.shared.warnings.summarise_if_due(now);
        if let Some(publisher) = &mut *self.publisher.borrow_mut() {
            publisher.publish_if_due(now, || report::of_worker(&engine));
        }
    }

    /// Borrows the engine for a call that may leave work to progress. Arming does not cover that work.
    #[inline(always)]
    pub(crate) fn enter(&self) -> RefMut<'_, Engine> {
        self.take_sleeper().into_iter().for_each(Waker::wake);
        self.engine.borrow_mut()
    }

    /// The usual send does not [enter](Self::enter). With its queue suspended it takes a path that does.
    pub(crate) fn set_sleeper(&self, task: Waker) {
        if self.sleeper.replace(Some(task)).is_none() {
            self.engine.borrow().shared.requests.sends.suspend();
        }
    }

    #[inline(always)]
    pub(crate) fn take_sleeper(&self) -> Option<Waker> {
        let task = self.sleeper.take()?;
        cold_path();
        self.engine.borrow().shared.requests.sends.resume();
        Some(task)
    }

    /// Sets an interface's handlers. They keep the core alive until the worker drops the interface.
    fn listen_to(self: &Rc<Self>, resource: ResourceId, iface: &uct::Iface) {
        iface.set_label(resource.0);
        // Naming the kind lets the compiler keep only its branch of the routing.
        macro_rules! handle {
            ($kind:expr, $handler:ident) => {{
                let core = Rc::clone(self);
                iface.set_am_handler(
                    $kind.id(),
                    #[inline(always)]
                    move |packet| core.$handler($kind, resource, &packet),
                )
            }};
        }
        for &kind in Kind::ALL {
            match kind {
                Kind::Tagged => handle!(Kind::Tagged, on_message),
                Kind::TaggedData => handle!(Kind::TaggedData, on_message),
                Kind::Untagged => handle!(Kind::Untagged, on_message),
                Kind::Active => handle!(Kind::Active, on_packet),
                Kind::Stream => handle!(Kind::Stream, on_packet),
                Kind::Synchronous => handle!(Kind::Synchronous, on_message),
                Kind::Ack => handle!(Kind::Ack, on_ack),
                Kind::Sequenced | Kind::Probe | Kind::RailAck | Kind::Pair => {
                    handle!(kind, on_rails_packet)
                }
                _ => handle!(kind, on_any_packet),
            }
        }
        let core = Rc::clone(self);
        iface.set_am_handler(Hello::ID, move |packet| {
            core.engine.borrow_mut().on_hello(resource, &packet);
        });
        let core = Rc::clone(self);
        iface.set_error_handler(move |lane, cause| {
            core.engine.borrow_mut().on_lane_ended(lane, cause);
        });
        let core = Rc::clone(self);
        iface.set_peer_closed_handler(move |lane| {
            (core.engine.borrow_mut()).on_lane_ended(lane, Error::PeerClosed);
        });
    }

    /// Makes a progress call in which no transport needs a poll: there is one send to report, or
    /// one message to deliver, or neither. Returns how many things happened, and whether that was all.
    /// Listeners wait for the next full call, which comes with the transports' slow work at the latest.
    #[inline(always)]
    pub(crate) fn progress_at_rest(
        self: &Rc<Self>,
        transports: &mut uct::Progress<'_>,
    ) -> (usize, bool) {
        if !transports.is_resting() {
            return (0, false);
        }
        // Through `self`, the pointer would be read again after every store.
        let core: &Self = self;
        let cell = &core.engine;
        let mut engine = cell.borrow_mut();
        if engine.shared.requests.has_due() {
            let Some(sent) = engine.shared.requests.take_lone_sent() else {
                return (0, false);
            };
            report(cell, engine, sent, Outcome::Sent);
            return (1, transports.is_silent());
        }
        if transports.is_silent() {
            return (0, true);
        }
        let Some(message) = transports.take_message() else {
            return (0, false);
        };
        let resource = ResourceId(message.label());
        if message.id != Kind::Tagged.id() {
            cold_path();
            drop(engine);
            match message.id == Kind::Active.id() {
                true => self.on_active(resource, message.bytes),
                false => message.deliver(),
            }
        } else if !core.receive(engine, Kind::Tagged, resource, message.bytes) {
            cold_path();
            message.deliver();
        }
        (1, true)
    }

    /// Handles what a card has brought alone. A tagged message is spared the call of its handler.
    #[inline(always)]
    pub(crate) fn on_lone_message(self: &Rc<Self>, message: LoneMessage<'_>) {
        match message.id == Kind::Tagged.id() {
            true => self.on_message(Kind::Tagged, ResourceId(message.label()), message.bytes),
            false => message.deliver(),
        }
    }

    /// Whether this progress call should not poll, since the program is working through its unexpected
    /// messages. A poll would add a whole batch for the few that it took, and it would never catch up.
    /// Unfinished sends need the poll, though.
    #[inline(always)]
    pub(crate) fn should_skip_poll(&self) -> bool {
        let Engine { tags, shared, .. } = &mut *self.engine.borrow_mut();
        tags.take_draining() && shared.requests.sends.used() == 0
    }

    #[inline(always)]
    fn has_due(&self) -> bool {
        self.engine.borrow_mut().shared.requests.has_due()
    }

    /// The rest of a progress call, in which the transports did `work`.
    #[inline(always)]
    pub(crate) fn finish_progress(
        self: &Rc<Self>,
        work: usize,
        now: &dyn Fn() -> Instant,
    ) -> usize {
        let engine = self.engine.borrow_mut();
        if engine.shared.deferred.needs_turn(now) {
            drop(engine);
            work + self.do_deferred(now, work == 0)
        } else if engine.shared.requests.has_due() {
            drop(engine);
            work + self.call_back_due()
        } else {
            work
        }
    }

    /// Handles a packet that is a whole message for a receive.
    #[inline(always)]
    fn on_message(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        let core: &Self = self;
        let engine = core.engine.borrow_mut();
        // Callbacks that are due already come first.
        if engine.shared.requests.has_due() {
            drop(engine);
        } else if core.receive(engine, kind, resource, packet) {
            return;
        }
        self.on_any_packet(kind, resource, packet);
    }

    #[inline(never)]
    fn on_active(self: &Rc<Self>, resource: ResourceId, packet: &[u8]) {
        self.on_packet(Kind::Active, resource, packet);
    }

    #[inline(always)]
    fn on_ack(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        let mut engine = self.engine.borrow_mut();
        // Callbacks that are due already come first.
        let is_next = !engine.shared.requests.has_due();
        match is_next
            .then(|| engine.accept_ack(resource, packet))
            .flatten()
        {
            Some(sent) if sent.is_direct() => report(&self.engine, engine, sent, Outcome::Sent),
            Some(sent) => engine.shared.requests.complete_send(sent),
            None => {
                drop(engine);
                self.on_any_packet(kind, resource, packet);
            }
        }
    }

    /// Handles a whole message's packet if the engine [accepts](Engine::accept) it, and tells whether it did.
    /// `engine` is the borrow of its own.
    #[inline(always)]
    fn receive(
        &self,
        mut engine: RefMut<'_, Engine>,
        kind: Kind,
        resource: ResourceId,
        packet: &[u8],
    ) -> bool {
        let cell = &self.engine;
        let Some((
            Whole {
                envelope,
                ack,
                payload,
            },
            source,
        )) = engine.accept(kind, resource, packet)
        else {
            return false;
        };
        let Engine {
            peers,
            tags,
            shared,
        } = &mut *engine;
        let filled = tags.fill_posted(envelope, payload, source, &mut shared.requests);
        if let Some((receive, message)) = filled {
            if ack.is_some() {
                acknowledge(ack, &mut peers[source].connection, shared);
            }
            report(cell, engine, receive, Outcome::Received(message));
            return true;
        }
        cold_path();
        drop(engine);
        match kind {
            Kind::Tagged => self.match_tagged(envelope.tag, source, payload),
            _ => self.match_any(
                Whole {
                    envelope: Envelope { ..envelope },
                    ack,
                    payload,
                },
                source,
            ),
        }
        true
    }

    #[inline(never)]
    fn match_tagged(&self, tag: u64, source: PeerId, payload: &[u8]) {
        let (envelope, ack) = (Envelope::tagged(tag), None);
        self.match_whole(
            Whole {
                envelope,
                ack,
                payload,
            },
            source,
        );
    }

    #[inline(never)]
    fn match_any(&self, whole: Whole<'_>, source: PeerId) {
        self.match_whole(whole, source);
    }

    #[inline(always)]
    fn match_whole(&self, whole: Whole<'_>, source: PeerId) {
        (self.engine.borrow_mut()).match_whole(whole, source);
        if self.has_due() {
            self.call_back_due();
        }
    }

    #[cold]
    #[inline(never)]
    fn on_any_packet(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        self.on_packet(kind, resource, packet);
    }

    #[inline(always)]
    fn on_packet(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        self.route(
            #[inline(always)]
            |engine| engine.on_packet(kind, resource, packet),
        );
    }

    #[inline(never)]
    fn on_rails_packet(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        let taken = self
            .engine
            .borrow_mut()
            .on_rails_packet(kind, resource, packet);
        let Some((peer, next)) = taken else {
            return;
        };
        if let Some((kind, body)) = next {
            self.route(|engine| engine.on_ordered(peer, kind, body));
        }
        // Any packet will do, so a handler's panic leaves these only until the peer next probes.
        loop {
            let Some((kind, body)) = self.engine.borrow_mut().take_overtaker(peer) else {
                return;
            };
            self.route(|engine| engine.on_ordered(peer, kind, &body));
        }
    }

    /// Runs callbacks after each packet, so that one which posts a receive is in time for the next.
    #[inline(always)]
    fn route<'a>(self: &Rc<Self>, handle: impl FnOnce(&mut Engine) -> Option<Delivery<'a>>) {
        // The callback of a send comes before the handler of its reply.
        if self.has_due() {
            self.call_back_due();
        }
        let delivery = handle(&mut self.engine.borrow_mut());
        match delivery {
            Some(delivery) => self.deliver(delivery),
            None if self.has_due() => _ = self.call_back_due(),
            None => {}
        }
    }

    /// Runs the callbacks that are due, and returns how many. What they cause waits for the next
    /// call, so that this one ends.
    #[inline(never)]
    fn call_back_due(&self) -> usize {
        let Some(due) = self.engine.borrow_mut().shared.requests.take_due() else {
            return 0;
        };
        let mut due = scopeguard::guard(due, |rest| self.postpone(rest));
        let mut count = 0;
        while let Some(mut slot) = due.pop_front() {
            match slot.report_due() {
                true => {
                    self.engine.borrow_mut().shared.requests.recycle(slot);
                    count += 1;
                }
                false => self.engine.borrow_mut().shared.requests.postpone(slot),
            }
        }
        mem::forget(ScopeGuard::into_inner(due));
        count
    }

    /// Keeps the completions that a callback's panic has cut off for the next progress call.
    #[cold]
    fn postpone(&self, mut rest: List<Request>) {
        let requests = &mut self.engine.borrow_mut().shared.requests;
        let mut later = requests.take_due().unwrap_or_default();
        (rest.drain().chain(later.drain())).for_each(|slot| requests.postpone(slot));
    }

    #[inline(always)]
    fn deliver(self: &Rc<Self>, delivery: Delivery<'_>) {
        let Delivery {
            source,
            handler: id,
            word,
            header,
            mut body,
            rendezvous,
        } = delivery;
        let handlers = self.handlers.borrow();
        let handler = handlers.messages.get(usize::from(id)).cloned().flatten();
        drop(handlers);
        let claim = rendezvous.map(|it| Claim::new(WorkerRef(Rc::clone(self)), it.0, it.1));
        match handler {
            Some(handler) if claim.is_none() || handler.takes_rendezvous => {
                (handler.run.borrow_mut())(ActiveMessage {
                    core: self,
                    source,
                    word,
                    header: &header,
                    body: match &mut body {
                        Cow::Borrowed(bytes) => Body::InPacket(bytes),
                        Cow::Owned(bytes) => Body::Assembled(bytes),
                    },
                    claim,
                });
            }
            handler => self.drop_unhandled((source, id), handler.is_some(), claim),
        }
        if let Cow::Owned(bytes) = body {
            (self.engine.borrow_mut().shared.spare).recycle_assembly(bytes);
        }
    }

    /// If it `has_handler`, that takes only whole messages.
    #[cold]
    fn drop_unhandled(
        &self,
        (source, id): (PeerId, u16),
        has_handler: bool,
        rendezvous: Option<Claim>,
    ) {
        let is_logged = self.engine.borrow_mut().shared.count_dropped();
        let (problem, error) = match has_handler {
            true => (
                "came by rendezvous; set its handler with set_am_recv_handler",
                Error::Unsupported,
            ),
            false => ("has no handler", Error::InvalidArgument),
        };
        if let Some(claim) = rendezvous {
            claim.refuse(error);
        }
        let engine = self.engine.borrow();
        if let Some(peer) = engine.peers.get(source).filter(|_| is_logged) {
            tracing::warn!(
                id,
                "dropped an active message that {problem}; it is from {}",
                peer.connection.name()
            );
        }
    }

    /// `was_idle` tells whether the transports found nothing.
    #[inline(never)]
    fn do_deferred(self: &Rc<Self>, now: &dyn Fn() -> Instant, was_idle: bool) -> usize {
        let mut work = Sockets::poll(self, now);
        work += self.engine.borrow_mut().do_deferred(now, was_idle);
        work += self.call_back_due();
        loop {
            let Some(end) = self.engine.borrow_mut().shared.deferred.take_end() else {
                return work;
            };
            self.report_end(end);
            work += 1;
        }
    }

    #[cold]
    fn report_end(
        &self,
        End {
            peer,
            cause,
            unlogged,
        }: End,
    ) {
        let handlers = self.handlers.borrow();
        let (error, peer_closed) = (handlers.error.clone(), handlers.peer_closed.clone());
        drop(handlers);
        match (cause, error, peer_closed) {
            (Error::PeerClosed, _, Some(handler)) => (handler.borrow_mut())(peer),
            (Error::PeerClosed, _, None) => {}
            (_, Some(handler), _) => (handler.borrow_mut())(peer, cause),
            (_, None, _) => {
                if let Some(failure) = unlogged {
                    self.engine.borrow().shared.warn(format_args!("{failure}"));
                }
            }
        }
    }

    /// Runs what is due in a worker that is closed, for which no progress call will come.
    pub(crate) fn call_back_last(&self) {
        // A second panic would abort.
        while !std::thread::panicking() && self.call_back_due() > 0 {}
    }

    pub(crate) fn acquire(&self, operation: Operation, buffer: Buffer, notify: Notify) -> Slot {
        (self.engine.borrow_mut().shared.requests).acquire(operation, buffer, notify)
    }

    /// Takes back the slot of an operation that was refused.
    #[cold]
    pub(crate) fn reject(&self, slot: Slot, error: Error) -> Rejected {
        let (buffer, _sink) = self.engine.borrow_mut().shared.requests.withdraw(slot);
        Rejected { error, buffer }
    }
}

/// Ends the `borrow` of `engine`, and runs the callback of a request that is reported directly.
#[inline(always)]
#[allow(unsafe_code)]
fn report(engine: &RefCell<Engine>, borrow: RefMut<'_, Engine>, mut slot: Slot, outcome: Outcome) {
    drop(borrow);
    let is_reported = slot.report(outcome);
    // SAFETY: `borrow` was the only one, and any that the callback made has ended with it.
    let requests = unsafe { &mut (*engine.as_ptr()).shared.requests };
    match is_reported {
        true => requests.recycle(slot),
        false => requests.postpone(slot),
    }
}
