//! Handing active messages to the program's handlers.
//!
//! UCX runs one handler in a progress call until a stream of messages has widened that. MPICH counts on
//! it: it waits for a count of messages to *equal* a number. So the first few behind another wait here.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ffi::c_uint,
    mem, ptr,
    rc::Rc,
};

use ucrux::ucp::{ActiveMessage, Error, PeerId};

use crate::{
    abi::*,
    c::Opaque,
    held::{Data, Header},
    status::{IN_PROGRESS, OK, Status},
    worker::Entered,
};

/// With more messages than this in line, all are handed over as they come.
const MAX_WAITING: usize = 16;

#[derive(Clone, Copy)]
pub(crate) enum Callback {
    Old(AmCallback),
    New(AmRecvCallback),
}

#[derive(Clone, Copy)]
pub(crate) struct Handler {
    pub(crate) id: c_uint,
    pub(crate) callback: Callback,
    pub(crate) arg: Opaque,
    /// Whether it must be free to keep every message's data.
    pub(crate) keeps_data: bool,
}

impl Handler {
    /// `reply_to` is the source of a message that wants a reply.
    #[inline(always)]
    fn call(
        &self,
        reply_to: Option<PeerId>,
        header: &[u8],
        (data, len): (*const u8, usize),
        attributes: u64,
        worker: &Entered,
    ) -> Status {
        let reply = reply_to.map(|peer| worker.endpoints.of(peer, worker));
        match self.callback {
            Callback::Old(callback) => {
                let flags = c_uint::from(attributes != 0) * UCP_CB_PARAM_FLAG_DATA;
                callback(self.arg, data, len, reply, flags)
            }
            Callback::New(callback) => {
                let params = ucp_am_recv_param_t {
                    recv_attr: attributes | reply.map_or(0, |_| UCP_AM_RECV_ATTR_FIELD_REPLY_EP),
                    reply_ep: reply.map_or(ptr::null(), ptr::from_ref),
                };
                callback(self.arg, header.as_ptr(), header.len(), data, len, &params)
            }
        }
    }
}

/// A message whose data is [held](crate::held).
struct Kept {
    handler: Handler,
    source: PeerId,
    wants_reply: bool,
    /// Its handler may let go of the data, and still read this.
    header: Header,
    data: (*const u8, usize),
    attributes: u64,
}

impl Kept {
    fn new(
        handler: Handler,
        wants_reply: bool,
        message: ActiveMessage<'_>,
        worker: &Entered,
    ) -> Self {
        let (source, len) = (message.source(), message.body_len());
        let header = match message.header_bytes() {
            // An empty one needs no allocation.
            [] => Rc::clone(&worker.inbox.no_header),
            bytes => bytes.into(),
        };
        let (data, attributes) = if message.is_rendezvous() {
            let data = Data::AtSender(Box::new(message.into_claim()));
            (
                worker.held.keep(data, Rc::clone(&header)),
                UCP_AM_RECV_ATTR_FLAG_RNDV,
            )
        } else {
            let data = worker
                .held
                .keep_bytes(message.into_vec(), Rc::clone(&header));
            (data, UCP_AM_RECV_ATTR_FLAG_DATA)
        };
        Self {
            handler,
            source,
            wants_reply,
            header,
            data: (data, len),
            attributes,
        }
    }

    fn deliver(self, worker: &Entered) {
        let reply_to = self.wants_reply.then_some(self.source);
        let status =
            (self.handler).call(reply_to, &self.header, self.data, self.attributes, worker);
        if status != IN_PROGRESS
            && let Some(Data::AtSender(claim)) = worker.held.take(self.data.0)
            && status != OK
        {
            claim.refuse(Error::Rejected);
        }
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    waiting: RefCell<VecDeque<Kept>>,
    /// The number of the last progress call that has run a handler.
    last_call: Cell<u64>,
    /// Set by a stream of messages, until a progress call brings none.
    is_flooded: Cell<bool>,
    /// Set while the handler of a message that has waited runs.
    is_delivering: Cell<bool>,
    no_header: Header,
}

impl Inbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }

    #[inline(always)]
    pub(crate) fn receive(
        &self,
        handler: &Handler,
        wants_reply: bool,
        message: ActiveMessage<'_>,
        worker: &Entered,
    ) {
        let calls_since = worker.progress_calls() - self.last_call.get();
        self.is_flooded.update(|it| it && calls_since <= 1);
        let is_next = self.is_flooded.get() || (calls_since > 0 && self.is_empty());
        if !is_next {
            return self.hold(Kept::new(*handler, wants_reply, message, worker), worker);
        }
        self.last_call.set(worker.progress_calls());
        let body: &[u8] = &message;
        if message.is_rendezvous() || handler.keeps_data || !worker.held.is_aligned(body) {
            return Kept::new(*handler, wants_reply, message, worker).deliver(worker);
        }
        let (data, reply_to) = (
            (body.as_ptr(), body.len()),
            wants_reply.then(|| message.source()),
        );
        handler.call(reply_to, message.header_bytes(), data, 0, worker);
        // Only a rendezvous owns anything, and the compiler makes a call to find that out.
        mem::forget(message);
    }

    #[inline(never)]
    fn hold(&self, message: Kept, worker: &Entered) {
        self.waiting.borrow_mut().push_back(message);
        worker.defer();
        if self.waiting.borrow().len() > MAX_WAITING {
            self.is_flooded.set(true);
            self.deliver_all(worker);
        }
    }

    /// Hands one over, unless this progress call has done that already. Returns how many there were.
    pub(crate) fn deliver_next(&self, worker: &Entered) -> usize {
        let count = self.waiting.borrow().len();
        if self.last_call.get() != worker.progress_calls() {
            self.deliver_oldest(worker);
        }
        count
    }

    pub(crate) fn deliver_all(&self, worker: &Entered) {
        while self.deliver_oldest(worker) {}
    }

    fn deliver_oldest(&self, worker: &Entered) -> bool {
        let Some(oldest) = self.waiting.borrow_mut().pop_front() else {
            return false;
        };
        self.last_call.set(worker.progress_calls());
        self.deliver(oldest, worker);
        true
    }

    fn deliver(&self, message: Kept, worker: &Entered) {
        let was_delivering = self.is_delivering.replace(true);
        message.deliver(worker);
        self.is_delivering.set(was_delivering);
    }

    /// Deals with the waiting messages that would be given `peer`'s endpoint, which is about to close.
    /// On UCX they have been handled by now, unless it is a handler before them that closes it; then
    /// they are dropped.
    pub(crate) fn settle(&self, peer: PeerId, worker: &Entered) {
        let take_next = || {
            let mut waiting = self.waiting.borrow_mut();
            let place = (waiting.iter()).position(|it| it.source == peer && it.wants_reply)?;
            waiting.remove(place)
        };
        for message in std::iter::from_fn(take_next) {
            match self.is_delivering.get() {
                true => drop(worker.held.take(message.data.0)),
                false => self.deliver(message, worker),
            }
        }
    }

    /// Gives the waiting messages for `id` to `handler`, or drops them.
    pub(crate) fn redirect(&self, id: c_uint, handler: Option<Handler>, worker: &Entered) {
        self.waiting.borrow_mut().retain_mut(|it| {
            match handler {
                _ if it.handler.id != id => return true,
                Some(handler) => it.handler = handler,
                None => drop(worker.held.take(it.data.0)),
            }
            handler.is_some()
        });
    }
}
