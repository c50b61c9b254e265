//! What an interface's handle, endpoints, driver and worker share.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::VecDeque,
    rc::Rc,
};

use ucrux_ucs::arbiter::Arbiter;

use super::{endpoints::Endpoints, operations::Operations};
use crate::{
    AmId, Capabilities, Completion, Counters, EndpointRef, Error, Limits, Md, Message, Result,
    callback::Callback,
    endpoint::Permission,
    pending::Queued,
    transport::{EndpointId, IfaceDriver, Inbox, SendWindows},
    worker::WorkerCore,
};

/// A user's handler of active messages.
pub(super) trait OnMessages {
    fn one(&mut self, message: Message<'_>);
    /// Has its own loop over the inbox's next run, so that the run takes one indirect call.
    fn run(&mut self, inbox: &mut Inbox, stop: &Cell<bool>);
}

impl<F: FnMut(Message<'_>)> OnMessages for F {
    fn one(&mut self, message: Message<'_>) {
        self(message);
    }

    fn run(&mut self, inbox: &mut Inbox, stop: &Cell<bool>) {
        inbox.deliver_run(stop, self);
    }
}

type OnError = dyn FnMut(&EndpointRef, Error);
type OnPeerClosed = dyn FnMut(&EndpointRef);

/// Something for the next progress call to do.
pub(super) enum Event {
    /// An operation is over.
    Completed(u32, Result<()>),
    /// The peer failed or closed, which a handler must hear.
    Ended(EndpointId),
    /// An endpoint ended with requests queued.
    LastTurns(EndpointId),
    /// Somebody waited for an endpoint's last operation.
    Drained(EndpointId, Completion),
    /// Driver calls that were due while the driver was in use.
    Disconnect(EndpointId),
    PendingDrained(EndpointId),
}

/// A count that is only ever raised.
#[derive(Default)]
pub(crate) struct Counter(Cell<u64>);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.set(self.get().wrapping_add(amount as u64));
    }

    #[inline]
    pub(super) fn get(&self) -> u64 {
        self.0.get()
    }
}

#[derive(Default)]
pub(crate) struct IfaceCounters {
    pub(crate) am_sent: Counter,
    pub(crate) am_received: Counter,
    pub(crate) am_unhandled: Counter,
    pub(crate) puts: Counter,
    pub(crate) gets: Counter,
    pub(crate) atomics: Counter,
    pub(crate) no_resource: Counter,
    pub(crate) pending_added: Counter,
    pub(crate) endpoints_failed: Counter,
}

/// Only the driver and the inbox stay borrowed while user code runs: the driver during packing,
/// and the inbox during progress, which does not nest.
pub(crate) struct IfaceCore {
    /// `None` once torn down.
    driver: RefCell<Option<Box<dyn IfaceDriver>>>,
    pub(super) endpoints: RefCell<Endpoints>,
    /// Set while queued requests wait for something that all endpoints need.
    stalled: Cell<bool>,
    pub(crate) windows: SendWindows,
    pub(crate) gathering: Cell<Permission>,
    /// The endpoint whose pending request is running.
    pub(super) running: Cell<Option<EndpointId>>,
    /// What the driver has said of the last failures, newest first.
    pub(crate) explanations: RefCell<VecDeque<(EndpointId, String)>>,
    closed: Cell<bool>,
    pub(super) needs_finish_poll: Cell<bool>,
    /// Whether its driver has `poll_one`. Its worker then never rests.
    pub(crate) is_restless: Cell<bool>,
    /// The same, unless the inbox has a batch, which comes first.
    pub(crate) polls_one: Cell<bool>,
    /// Whether the worker's descriptor includes the driver's.
    pub(super) watched: Cell<bool>,
    /// Copied from the attributes, to spare sends a pointer chase.
    pub(crate) am_limits: Limits,
    pub(crate) counters: IfaceCounters,
    pub(super) arbiter: Arbiter<Queued>,
    pub(super) operations: RefCell<Operations>,
    pub(super) events: RefCell<VecDeque<Event>>,
    /// Reports that need no callback but count as progress, such as resources returning.
    pub(super) news: Cell<usize>,
    /// Set while there may be news, events or scheduled requests.
    pub(super) has_deferred_work: Cell<bool>,
    /// How many progress calls pass it by.
    pub(crate) rest: Cell<u32>,
    pub(super) inbox: RefCell<Inbox>,
    /// Set by a handler that must not get the next message without another look: it was replaced, or
    /// has paused the delivery.
    pub(super) ends_run: Cell<bool>,
    pub(super) is_paused: Cell<bool>,
    on_message: [Callback<dyn OnMessages>; AmId::COUNT as usize],
    pub(super) on_error: Callback<OnError>,
    pub(super) on_peer_closed: Callback<OnPeerClosed>,
    pub(crate) label: Cell<u8>,
    pub(crate) md: Md,
    pub(crate) worker: Rc<WorkerCore>,
}

impl IfaceCore {
    pub(super) fn new(worker: &Rc<WorkerCore>, md: &Md) -> Self {
        Self {
            driver: RefCell::default(),
            endpoints: RefCell::default(),
            stalled: Cell::new(false),
            windows: SendWindows::new(md.attributes().am.max_short),
            gathering: Cell::new(Permission::None),
            running: Cell::new(None),
            explanations: RefCell::default(),
            closed: Cell::new(false),
            needs_finish_poll: Cell::new(true),
            is_restless: Cell::new(false),
            polls_one: Cell::new(false),
            watched: Cell::new(false),
            am_limits: md.attributes().am,
            counters: IfaceCounters::default(),
            arbiter: Arbiter::default(),
            operations: RefCell::default(),
            events: RefCell::new(VecDeque::with_capacity(64)),
            news: Cell::new(0),
            has_deferred_work: Cell::new(false),
            rest: Cell::new(0),
            inbox: RefCell::new(Inbox::new()),
            ends_run: Cell::new(false),
            is_paused: Cell::new(false),
            on_message: Default::default(),
            on_error: Callback::default(),
            on_peer_closed: Callback::default(),
            label: Cell::new(0),
            md: md.clone(),
            worker: Rc::clone(worker),
        }
    }

    pub(super) fn install(&self, driver: Box<dyn IfaceDriver>) {
        self.needs_finish_poll.set(driver.needs_finish_poll());
        self.is_restless.set(driver.has_poll_one());
        self.driver.replace(Some(driver));
    }

    /// The driver: `NoResource` inside a packing callback, `Closed` after teardown.
    #[inline]
    pub(crate) fn driver(&self) -> Result<RefMut<'_, dyn IfaceDriver>> {
        if !self.is_restless.get() {
            self.end_rest();
        }
        self.borrow_driver()
    }

    /// Like [`driver`](Self::driver), for a caller that has ended the rest and the watch.
    #[inline]
    pub(super) fn borrow_driver(&self) -> Result<RefMut<'_, dyn IfaceDriver>> {
        let driver = self.driver.try_borrow_mut();
        let driver = driver.map_err(|_| Error::NoResource)?;
        RefMut::filter_map(driver, Option::as_deref_mut).map_err(|_| Error::Closed)
    }

    /// Has the next progress call poll it. Deferred work, and any use of the driver, does this.
    #[inline]
    pub(super) fn end_rest(&self) {
        self.rest.set(0);
        self.worker.rest.end();
        self.worker.watch.end(self);
    }

    #[inline]
    pub(super) fn am_handler(&self, id: AmId) -> &Callback<dyn OnMessages> {
        &self.on_message[usize::from(id.get() % AmId::COUNT)]
    }

    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.stalled.get()
    }

    pub(super) fn set_stalled(&self, stalled: bool) {
        if self.stalled.replace(stalled) != stalled {
            self.windows.set_blocked(stalled);
        }
    }

    /// A closed interface keeps no handler, since one may hold the interface and so form a cycle.
    pub(super) fn set_handler<F: ?Sized>(&self, slot: &Callback<F>, handler: Box<F>) {
        slot.set((!self.is_closed()).then_some(handler));
    }

    pub(super) fn post(&self, event: Event) {
        self.events.borrow_mut().push_back(event);
        self.note_deferred_work();
    }

    #[inline(always)]
    pub(crate) fn has_deferred_work(&self) -> bool {
        self.has_deferred_work.get()
    }

    #[inline]
    pub(super) fn note_deferred_work(&self) {
        self.has_deferred_work.set(true);
        self.end_rest();
    }

    /// Why an operation outside the attributes' limits is refused.
    #[cold]
    pub(crate) fn beyond_limits(&self, operation: Capabilities) -> Error {
        if self.md.attributes().capabilities.contains(operation) {
            Error::TooLong
        } else {
            Error::Unsupported
        }
    }

    pub(super) fn counters(&self) -> Counters {
        let (own, mut counters) = (&self.counters, Counters::default());
        for (name, counter) in [
            ("am_sent", &own.am_sent),
            ("am_received", &own.am_received),
            ("am_unhandled", &own.am_unhandled),
            ("puts", &own.puts),
            ("gets", &own.gets),
            ("atomics", &own.atomics),
            ("no_resource", &own.no_resource),
            ("pending_added", &own.pending_added),
            ("endpoints_failed", &own.endpoints_failed),
        ] {
            counters.push(name, counter.get());
        }
        counters.push("fallbacks", self.md.setup().fallbacks_taken());
        counters
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.get()
    }

    /// Refuses all further work at once. The driver goes when no message or packer is using it.
    pub(crate) fn close(&self) {
        if self.closed.replace(true) {
            return;
        }
        let _section = self.worker.enter();
        self.close_endpoints();
        self.worker.tidy_soon();
        self.on_message.iter().for_each(|handler| handler.set(None));
        self.on_error.set(None);
        self.on_peer_closed.set(None);
    }

    pub(crate) fn drop_driver(&self) {
        let Some(driver) = self.driver.take() else {
            return;
        };
        self.end_rest();
        self.inbox.replace(Inbox::new());
        if let Some(descriptor) = driver.descriptor() {
            self.worker.alarm.unwatch(descriptor);
        }
        drop(driver);
        self.cancel_operations();
    }

    /// Whether it is torn down and owes no callback.
    pub(crate) fn is_finished(&self) -> bool {
        self.driver.borrow().is_none() && self.events.borrow().is_empty() && self.arbiter.is_idle()
    }
}
