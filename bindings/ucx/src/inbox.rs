//! Handing active messages to the program's handlers.
//!
//! UCX runs one handler in a progress call until a stream of messages has widened that. MPICH counts on
//! it: it waits for a count of messages to *equal* a number. So the first few behind another wait here.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ffi::c_uint,
    ptr,
};

use ucrux::ucp::{ActiveMessage, PeerId};

use crate::{
    abi::*,
    c::Opaque,
    held::Data,
    status::{IN_PROGRESS, Status},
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
struct Kept<Header> {
    handler: Handler,
    reply_to: Option<PeerId>,
    header: Header,
    data: (*const u8, usize),
    attributes: u64,
}

impl<'a, Header: From<&'a [u8]> + AsRef<[u8]>> Kept<Header> {
    fn new(
        handler: Handler,
        reply_to: Option<PeerId>,
        message: ActiveMessage<'a>,
        worker: &Entered,
    ) -> Self {
        let (header, len) = (message.header_bytes().into(), message.body_len());
        let (data, attributes) = if message.is_rendezvous() {
            let data = Data::AtSender(Box::new(message.into_claim()));
            (worker.held.keep(data), UCP_AM_RECV_ATTR_FLAG_RNDV)
        } else {
            let data = worker.held.keep_bytes(message.into_vec());
            (data, UCP_AM_RECV_ATTR_FLAG_DATA)
        };
        Self {
            handler,
            reply_to,
            header,
            data: (data, len),
            attributes,
        }
    }

    fn deliver(self, worker: &Entered) {
        let (header, data) = (self.header.as_ref(), self.data);
        if (self.handler).call(self.reply_to, header, data, self.attributes, worker) != IN_PROGRESS
        {
            worker.held.take(data.0);
        }
    }
}

#[derive(Default)]
pub(crate) struct Inbox {
    waiting: RefCell<VecDeque<Kept<Box<[u8]>>>>,
    /// The number of the last progress call that has run a handler.
    last_call: Cell<u64>,
    /// Set by a stream of messages, until a progress call brings none.
    is_flooded: Cell<bool>,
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
        let reply_to = wants_reply.then(|| message.source());
        let calls_since = worker.progress_calls() - self.last_call.get();
        self.is_flooded.update(|it| it && calls_since <= 1);
        let is_next = self.is_flooded.get() || (calls_since > 0 && self.is_empty());
        if !is_next {
            return self.hold(Kept::new(*handler, reply_to, message, worker), worker);
        }
        self.last_call.set(worker.progress_calls());
        let body: &[u8] = &message;
        if message.is_rendezvous() || handler.keeps_data || !worker.held.is_aligned(body) {
            return Kept::<&[u8]>::new(*handler, reply_to, message, worker).deliver(worker);
        }
        let data = (body.as_ptr(), body.len());
        handler.call(reply_to, message.header_bytes(), data, 0, worker);
    }

    #[inline(never)]
    fn hold(&self, message: Kept<Box<[u8]>>, worker: &Entered) {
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
        oldest.deliver(worker);
        true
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
