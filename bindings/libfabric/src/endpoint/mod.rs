//! Endpoints: a ucp worker, and what it is bound to.

mod atomic;
mod control;
mod message;
mod peers;
mod receive;
mod report;
mod rma;
mod send;
mod slots;
mod throttled;

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    net::SocketAddr,
    ptr,
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

pub(crate) use atomic::query_atomic;
pub(crate) use control::open;
use ucrux::ucp::{self, Claim, Listener, ListenerOptions, Worker, WorkerOptions};

use self::{
    peers::Peers,
    report::{Bindings, Routes},
    throttled::Throttled,
};
use crate::{
    abi::*,
    av::AddressVector,
    domain::Domain,
    error::{Errno, NO_MATCH, Result, ensure},
    info::{QUEUE_SIZE, Request},
    name::Name,
    object::{Class, Handle},
};

/// How long closing waits for earlier operations to leave.
const LINGER: Duration = Duration::from_secs(1);
const MIN_MULTI_RECV: usize = 64;

/// How many endpoints the process has.
static OPEN: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Endpoint {
    // The worker is dropped first, so that it says goodbye once and not on each connection, and so
    // that the routes can discard what it cancels.
    pub(crate) worker: Worker,
    peers: Rc<Peers>,
    throttled: Rc<Throttled>,
    routes: OnceCell<Routes>,
    caps: u64,
    max_inject: usize,
    /// The flags of calls that take none.
    tx_flags: Cell<u64>,
    rx_flags: Cell<u64>,
    min_multi_recv: Cell<usize>,
    bindings: RefCell<Bindings>,
    vector: OnceCell<Rc<AddressVector>>,
    /// Messages taken by `FI_PEEK | FI_CLAIM`, by context.
    claims: RefCell<HashMap<u64, Claim>>,
    _listener: Option<Listener>,
}

type This = Handle<Endpoint>;

impl Endpoint {
    fn new(domain: &Domain, request: &Request) -> Result<Self> {
        let max_inject = domain.context.max_inject();
        ensure(request.tx.inject_size <= max_inject, NO_MATCH)?;
        ensure(domain.has_hmem || !request.has_hmem(), NO_MATCH)?;
        let mut options = WorkerOptions::default();
        // An MPI spins on a full queue, so only one that was asked to be short has an end.
        let shortened = |size| Some(size).filter(|it| (1..QUEUE_SIZE).contains(it));
        options.send_queue = shortened(request.tx.size).unwrap_or(options.send_queue);
        options.receive_queue = shortened(request.rx.size).unwrap_or(options.receive_queue);
        let port = match request.source {
            Some(Name::Socket(at)) if at.port() != 0 => Some(at),
            _ => None,
        };
        options.receives_outlast_close = true;
        // Anyone may come through a port, and the caller's keys are often well known.
        options.guards_memory = port.is_some();
        let worker = Worker::with_options(&domain.context, &options)?;
        domain.waiters.watch(&worker)?;
        let peers = Rc::default();
        let listener = port.map(|at| listen(&worker, at, &peers)).transpose()?;
        OPEN.fetch_add(1, Relaxed);
        Ok(Self {
            throttled: Throttled::new(&worker),
            worker,
            peers,
            routes: OnceCell::new(),
            caps: request.caps(),
            max_inject,
            tx_flags: request.tx.op_flags.into(),
            rx_flags: request.rx.op_flags.into(),
            min_multi_recv: MIN_MULTI_RECV.into(),
            bindings: RefCell::default(),
            vector: OnceCell::new(),
            claims: RefCell::default(),
            _listener: listener,
        })
    }

    fn enable(&self) -> Result {
        if self.routes.get().is_some() {
            return Ok(());
        }
        let vector = self.vector.get().ok_or(Errno(FI_ENOAV))?;
        let sources = (self.caps & FI_SOURCE != 0).then(|| Rc::clone(&self.peers));
        let routes = Routes::new(&self.bindings.borrow(), self.caps, &sources)?;
        let names = vector.names.borrow();
        self.peers.reserve(names.len(), names.len())?;
        rma::report_remote_writes(&self.worker, self.routes.get_or_init(|| routes));
        for (index, name) in names.iter().enumerate() {
            self.peers.set(&self.worker, index, name.as_ref());
        }
        Ok(())
    }

    fn follows(&self, vector: &AddressVector) -> bool {
        self.vector.get().is_some_and(|it| ptr::eq(&**it, vector)) && self.routes.get().is_some()
    }

    /// Makes room for an entry at `index` of `vector`.
    pub(crate) fn reserve_entry(&self, vector: &AddressVector, index: usize) -> Result {
        match self.follows(vector) {
            true => self.peers.reserve(index + 1, 1),
            false => Ok(()),
        }
    }

    pub(crate) fn on_entry_changed(
        &self,
        vector: &AddressVector,
        index: usize,
        name: Option<&Name>,
    ) {
        if self.follows(vector) {
            self.peers.set(&self.worker, index, name);
        }
    }

    #[inline(always)]
    fn routes(&self) -> Result<&Routes> {
        self.routes.get().ok_or(Errno(FI_EOPBADSTATE))
    }

    /// Lets sends that asked for no completion leave, and acknowledgements that peers wait for.
    fn linger(&self) {
        let flushed = ucp::CompletionQueue::new(1);
        let mut deadline = Instant::now() + LINGER;
        let started = self.worker.flush(flushed.notify(0)).is_ok();
        while started && Instant::now() < deadline {
            self.worker.progress();
            if !flushed.is_empty() || self.worker.wait(Some(LINGER / 100)).is_err() {
                break;
            }
            // A peer that waits for either will call in again, unless this thread does that for it.
            let owes = self.throttled.delays_close(&self.worker) || self.worker.owes_acks();
            if owes && OPEN.load(Relaxed) == 1 {
                deadline = Instant::now() + LINGER;
            }
        }
    }
}

/// Accepts everyone who connects to `address`.
fn listen(worker: &Worker, address: SocketAddr, peers: &Rc<Peers>) -> Result<Listener> {
    let known = Rc::clone(peers);
    worker.set_am_handler(peers::INTRODUCTION, move |name| {
        if let Ok(bytes) = name[..].try_into() {
            known.on_introduction(bytes, &name.endpoint());
        }
    });
    let peers = Rc::clone(peers);
    let accept = move |request| {
        if let Err(error) = peers.accept(request) {
            tracing::warn!("cannot accept a peer: {error}");
        }
    };
    Ok(worker.listen(address, &ListenerOptions::default(), accept)?)
}

impl Class for Endpoint {
    type Header = fid_ep;

    fn detach(this: &Rc<Self>, domain: &Domain) -> Result {
        (domain.endpoints.borrow_mut()).retain(|it| !Rc::ptr_eq(it, this));
        if let Some(routes) = this.routes.get() {
            // libfabric discards the unfinished operations of a closed endpoint.
            routes.mute();
            this.linger();
        }
        OPEN.fetch_sub(1, Relaxed);
        Ok(())
    }
}
