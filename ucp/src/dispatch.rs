//! What a worker's handles share, and the only place where the user's callbacks run.

use std::{borrow::Cow, cell::RefCell, mem, rc::Rc, time::Instant};

use scopeguard::ScopeGuard;
use ucrux_config::Config;
use ucrux_uct::{self as uct, Error};

use crate::{
    ActiveMessage, Claim, PeerId, Rejected, WorkerRef,
    active::OnMessage,
    context::ResourceId,
    engine::{Engine, Shared},
    listener::Sockets,
    protocol::active::Delivery,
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
            config: RefCell::new(shared.context.transports().config().clone()),
            engine: RefCell::new(Engine::new(shared)),
            handlers: RefCell::default(),
            sockets: RefCell::default(),
        });
        let shared = &mut core.engine.borrow_mut().shared;
        shared.attach(Rc::downgrade(&core));
        ResourceId::number(&shared.ifaces).for_each(|(id, iface)| core.listen_to(id, iface));
        Rc::clone(&core)
    }

    /// Sets an interface's handlers. They keep the core alive until the worker drops the interface.
    fn listen_to(self: &Rc<Self>, resource: ResourceId, iface: &uct::Iface) {
        // Naming the kind lets the compiler keep only its branch of the routing.
        macro_rules! handle {
            ($kind:expr) => {{
                let core = Rc::clone(self);
                iface.set_am_handler(
                    $kind.id(),
                    #[inline(always)]
                    move |packet| core.on_packet($kind, resource, &packet),
                )
            }};
        }
        for &kind in Kind::ALL {
            match kind {
                Kind::Tagged => handle!(Kind::Tagged),
                Kind::TaggedData => handle!(Kind::TaggedData),
                Kind::Active => handle!(Kind::Active),
                _ => handle!(kind),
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

    /// Runs callbacks after each packet, so that one which posts a receive is in time for the next.
    #[inline(always)]
    fn on_packet(self: &Rc<Self>, kind: Kind, resource: ResourceId, packet: &[u8]) {
        let mut engine = self.engine.borrow_mut();
        match engine.on_packet(kind, resource, packet) {
            Some(delivery) => {
                drop(engine);
                self.deliver(delivery);
            }
            None => {
                let due = engine.shared.requests.take_due();
                drop(engine);
                self.call_back(due);
            }
        }
    }

    /// Runs the callbacks of `due`, and returns how many. What they cause waits for the next call,
    /// so that this one ends.
    #[inline(always)]
    pub(crate) fn call_back(&self, due: Option<List<Request>>) -> usize {
        let Some(due) = due else {
            return 0;
        };
        let mut due = scopeguard::guard(due, |rest| self.postpone(rest));
        let mut count = 0;
        while let Some(mut slot) = due.pop_front() {
            let has_run = slot.call_back();
            let requests = &mut self.engine.borrow_mut().shared.requests;
            match has_run {
                true => requests.recycle(slot),
                false => requests.complete(slot),
            }
            count += 1;
        }
        mem::forget(ScopeGuard::into_inner(due));
        count
    }

    /// Keeps the completions that a callback's panic has cut off for the next progress call.
    #[cold]
    fn postpone(&self, mut rest: List<Request>) {
        let requests = &mut self.engine.borrow_mut().shared.requests;
        let mut later = requests.take_due().unwrap_or_default();
        (rest.drain().chain(later.drain())).for_each(|slot| requests.complete(slot));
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
                    body: &mut body,
                    claim,
                });
            }
            handler => self.drop_unhandled(id, claim.filter(|_| handler.is_some())),
        }
        if let Cow::Owned(bytes) = body {
            (self.engine.borrow_mut().shared.spare).recycle_assembly(bytes);
        }
    }

    /// `refused` is a rendezvous whose handler takes only whole messages.
    #[cold]
    fn drop_unhandled(&self, id: u16, refused: Option<Claim>) {
        let is_logged = self.engine.borrow_mut().shared.count_dropped();
        let problem = match refused.map(|claim| claim.refuse(Error::Unsupported)) {
            Some(()) => "came by rendezvous; set its handler with set_am_recv_handler",
            None => "has no handler",
        };
        if is_logged {
            tracing::warn!(id, "dropped an active message that {problem}");
        }
    }

    /// The rest of a progress call whose poll found nothing if `was_idle`.
    #[inline(never)]
    pub(crate) fn do_deferred(self: &Rc<Self>, now: &dyn Fn() -> Instant, was_idle: bool) -> usize {
        let mut work = Sockets::poll(self, now);
        let mut engine = self.engine.borrow_mut();
        work += engine.do_deferred(now, was_idle);
        let due = engine.shared.requests.take_due();
        drop(engine);
        work += self.call_back(due);
        loop {
            let Some((peer, cause)) = self.engine.borrow_mut().shared.deferred.take_end() else {
                return work;
            };
            self.report_end(peer, cause);
            work += 1;
        }
    }

    #[cold]
    fn report_end(&self, peer: PeerId, cause: Error) {
        let handlers = self.handlers.borrow();
        let (error, peer_closed) = (handlers.error.clone(), handlers.peer_closed.clone());
        drop(handlers);
        match (cause, error, peer_closed) {
            (Error::PeerClosed, _, Some(handler)) => (handler.borrow_mut())(peer),
            (Error::PeerClosed, _, None) => {}
            (_, Some(handler), _) => (handler.borrow_mut())(peer, cause),
            (_, None, _) => tracing::warn!("a peer failed: {cause}"),
        }
    }

    /// Runs what is due in a worker that is closed, for which no progress call will come.
    pub(crate) fn call_back_last(&self) {
        // A second panic would abort. A callback that is running cannot be run, however often it
        // is tried, so the rounds are counted.
        for _ in (0..8).take_while(|_| !std::thread::panicking()) {
            let due = self.engine.borrow_mut().shared.requests.take_due();
            self.call_back(due);
        }
    }

    /// Takes back the slot of an operation that was refused.
    #[cold]
    pub(crate) fn reject(&self, slot: Slot, error: Error) -> Rejected {
        let (completion, notify) = self.engine.borrow_mut().shared.requests.withdraw(slot);
        drop(notify);
        let buffer = completion.buffer;
        Rejected { error, buffer }
    }
}
