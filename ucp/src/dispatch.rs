//! What a worker's handles share, and the only place where the user's closures run.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    rc::Rc,
};

use ucrux_config::Config;
use ucrux_uct::{self as uct, AmId, Error};

use crate::{
    ActiveMessage, PeerId,
    engine::{Delivery, Due, Engine},
    listener::Sockets,
    wire,
};

/// A handler is cloned out of its slot to run, so it may replace itself meanwhile.
pub(crate) type Handler<F> = Option<Rc<RefCell<F>>>;
pub(crate) type OnMessage = dyn FnMut(ActiveMessage<'_>);

pub(crate) struct Core {
    pub(crate) engine: RefCell<Engine>,
    /// Set while progress runs, so that it does not nest.
    pub(crate) progressing: Cell<bool>,
    pub(crate) handlers: RefCell<Handlers>,
    /// Made when the worker first listens or dials.
    pub(crate) sockets: RefCell<Option<Box<Sockets>>>,
    /// The settings, with the options that were set on the worker.
    pub(crate) config: RefCell<Config>,
}

#[derive(Default)]
pub(crate) struct Handlers {
    pub(crate) messages: Vec<Handler<OnMessage>>,
    pub(crate) error: Handler<dyn FnMut(PeerId, Error)>,
    pub(crate) peer_closed: Handler<dyn FnMut(PeerId)>,
    /// Once set, no handler is kept, since one may hold the worker and so form a cycle.
    pub(crate) closed: bool,
}

impl Core {
    /// Sets the interface's handlers. They keep the core alive until the worker drops it.
    pub(crate) fn listen_to(self: &Rc<Self>, iface: &uct::Iface) {
        for kind in (0..wire::KINDS).map(AmId::new) {
            let core = Rc::clone(self);
            match kind {
                wire::COMPACT => iface.set_am_handler(
                    kind,
                    #[inline(always)]
                    move |packet| {
                        core.handle(
                            #[inline(always)]
                            |engine| engine.on_compact(&packet),
                        );
                    },
                ),
                wire::AM => {
                    iface.set_am_handler(kind, move |packet| core.on_active(wire::AM, &packet))
                }
                wire::AM_FIRST | wire::MORE => {
                    iface.set_am_handler(kind, move |packet| core.on_active(kind, &packet))
                }
                _ => iface.set_am_handler(kind, move |packet| {
                    core.handle(|engine| engine.on_packet(kind, &packet));
                }),
            }
        }
        let core = Rc::clone(self);
        iface.set_error_handler(move |lane, cause| {
            core.engine.borrow_mut().on_lane_ended(lane, cause)
        });
        let core = Rc::clone(self);
        iface.set_peer_closed_handler(move |lane| {
            core.engine
                .borrow_mut()
                .on_lane_ended(lane, Error::PeerClosed);
        });
    }

    /// Whether a progress call has more to do than poll the transports.
    #[inline(always)]
    pub(crate) fn has_own_work(&self) -> bool {
        let has_sockets = self.sockets.borrow().is_some();
        let engine = self.engine.borrow();
        has_sockets || engine.has_chores() || !engine.due.is_empty()
    }

    /// Runs callbacks after each packet, so that one which posts a receive is in time for the next.
    #[inline(always)]
    fn handle(&self, packet: impl FnOnce(&mut Engine)) {
        let mut engine = self.engine.borrow_mut();
        packet(&mut engine);
        if !engine.due.is_empty() {
            drop(engine);
            self.run_due();
        }
    }

    #[inline(always)]
    fn on_active(self: &Rc<Self>, kind: AmId, packet: &[u8]) {
        let delivery = self.engine.borrow_mut().on_active(kind, packet);
        let Some(Delivery {
            source,
            id,
            header,
            mut bytes,
        }) = delivery
        else {
            return;
        };
        let handler = self
            .handlers
            .borrow()
            .messages
            .get(usize::from(id))
            .cloned();
        match handler.flatten() {
            Some(handler) => (handler.borrow_mut())(ActiveMessage {
                core: self,
                source,
                header,
                bytes: &mut bytes,
            }),
            None => self.engine.borrow_mut().note_unhandled(id),
        }
        if let Cow::Owned(bytes) = bytes {
            self.engine.borrow_mut().recycle(bytes);
        }
    }

    /// Runs what is due now, and returns how much that was. What it causes waits for the next call,
    /// so that this one ends.
    pub(crate) fn run_due(&self) -> usize {
        let count = self.engine.borrow().due.len();
        for _ in 0..count {
            let Some(due) = self.engine.borrow_mut().due.pop_front() else {
                break;
            };
            match due {
                Due::Completion(callback, completion) => match callback.0.try_borrow_mut() {
                    Ok(mut run) => run(completion),
                    // It serves another worker too, and is what called this one's progress.
                    Err(_) => {
                        let due = Due::Completion(callback.clone(), completion);
                        self.engine.borrow_mut().due.push_back(due);
                    }
                },
                Due::Release(callback) => drop(callback),
                Due::Ended(peer, cause) => self.announce_end(peer, cause),
            }
        }
        count
    }

    /// Runs what is due in a worker that is closed, for which no progress call will come.
    pub(crate) fn run_last(&self) {
        if self.progressing.replace(true) {
            return;
        }
        let _leave = scopeguard::guard((), |()| self.progressing.set(false));
        // A second panic would abort. A callback that is running cannot be run, however often it
        // is tried, so the rounds are counted.
        for _ in (0..8).take_while(|_| !std::thread::panicking()) {
            self.run_due();
        }
        let unrun = std::mem::take(&mut self.engine.borrow_mut().due);
        drop(unrun);
    }

    #[cold]
    fn announce_end(&self, peer: PeerId, cause: Error) {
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
}
