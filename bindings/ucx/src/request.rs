//! Requests: where C finds an operation's outcome.
//!
//! The pointer that C holds is the start of its private area, and this library's header lies just before.
//! The memory is a pool's, or else the caller's, which may vanish once the status is stored.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::{self, NonNull},
    rc::Rc,
    sync::atomic::{AtomicI8, Ordering},
};

use ucrux::ucp::{self, Buffer, Completion, Error, Notify, Selector};

use crate::{
    abi::*,
    atomic::write_reply,
    c::{self, Opaque, Out},
    datatype,
    status::{IN_PROGRESS, OK, Result, Status, invalid},
    worker::{State, Worker},
};

pub(crate) const HEADER_LEN: usize = size_of::<Header>();
pub(crate) const DEBUG_STRING: &str = "a request of ucrux";

/// Any of the callbacks. As in UCX, one that takes fewer arguments ignores the rest.
pub(crate) type Callback = extern "C" fn(Request, Status, *const c_void, *const c_void);

/// What a request reports besides its status.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Plain,
    TagReceive,
    /// How many bytes were received.
    Length,
    /// An atomic, whose word goes to the reply buffer.
    Fetch(NonNull<u8>),
    /// A put or a get of a [batch](crate::batch), after this other one.
    Batched(Option<Request>),
    /// A close, which succeeds if the peer has left first; if forced, always.
    Close {
        is_forced: bool,
    },
}

#[repr(C)]
struct Header {
    kind: Kind,
    callback: Cell<Option<Callback>>,
    user_data: Opaque,
    /// Set with the final status.
    info: Cell<MaybeUninit<ucp_tag_recv_info_t>>,
    /// The worker whose pool it is from.
    pool: Option<&'static Worker>,
    /// Whether the program has let go of it unfinished.
    is_released: Cell<bool>,
    status: AtomicI8,
}

/// A header, and then a private area. The header is valid from [`start`](Self::start) on.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Request(NonNull<Header>);

pub(crate) const NO_INFO: ucp_tag_recv_info_t = ucp_tag_recv_info_t {
    sender_tag: 0,
    length: 0,
};

impl Request {
    /// # Safety
    ///
    /// `pointer` must be a request's.
    pub(crate) unsafe fn from_raw(pointer: *mut u8) -> Self {
        // SAFETY: no request is null.
        Self(unsafe { NonNull::new_unchecked(pointer.cast()) })
    }

    pub(crate) fn as_ptr(self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    /// The word by which its operation's completion finds it.
    #[inline(always)]
    fn context(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: C passes only requests that were started, and that still exist.
        unsafe { self.0.sub(1).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn start(
        self,
        kind: Kind,
        params: Masked<ucp_request_param_t>,
        pool: Option<&'static Worker>,
    ) {
        let header = Header {
            kind,
            callback: Cell::new(params.cb().get().flatten()),
            user_data: params.user_data().get().unwrap_or_default(),
            info: Cell::new(MaybeUninit::uninit()),
            pool,
            is_released: Cell::new(false),
            status: AtomicI8::new(UCS_INPROGRESS),
        };
        // SAFETY: there is room for a header before it, which nothing else uses.
        unsafe { self.0.sub(1).write(header) };
    }

    #[inline(always)]
    pub(crate) fn status(self) -> Status {
        Status(self.header().status.load(Ordering::Acquire))
    }

    #[inline(always)]
    fn outcome(self) -> Option<(Status, ucp_tag_recv_info_t)> {
        let status = Some(self.status()).filter(|&it| it != IN_PROGRESS)?;
        // SAFETY: `record` has stored it before the status.
        Some((status, unsafe { self.header().info.get().assume_init() }))
    }

    /// Stores the outcome without calling back.
    #[inline(always)]
    pub(crate) fn record(self, status: Status, info: ucp_tag_recv_info_t) {
        self.header().info.set(MaybeUninit::new(info));
        self.header().status.store(status.0, Ordering::Release);
    }

    /// Call it with the worker entered.
    #[inline(always)]
    pub(crate) fn finish(self, kind: Kind, status: Status, info: ucp_tag_recv_info_t) {
        #[cold]
        fn finish_released(request: Request, status: Status, tag: u64, length: usize) {
            let (pool, info) = (
                request.header().pool,
                ucp_tag_recv_info_t {
                    sender_tag: tag,
                    length,
                },
            );
            request.call_back(request.header().kind, status, info);
            pool.inspect(|worker| worker.enter().requests.pool.give_back(request));
        }
        match self.header().is_released.get() {
            true => finish_released(self, status, info.sender_tag, info.length),
            false => self.call_back(kind, status, info),
        }
    }

    #[inline(always)]
    fn call_back(self, kind: Kind, status: Status, info: ucp_tag_recv_info_t) {
        let header = self.header();
        let (callback, user_data) = (header.callback.get(), header.user_data.0.cast_const());
        let first = match kind {
            Kind::TagReceive => header.info.as_ptr().cast_const().cast(),
            Kind::Length => ptr::without_provenance(info.length),
            _ => user_data,
        };
        self.record(status, info);
        if let Some(callback) = callback {
            callback(self, status, first, user_data);
        }
    }

    /// Finishes the batch that it is the last of, in order.
    pub(crate) fn finish_batch(self, status: Status) {
        let earlier = |it: &Self| match it.header().kind {
            Kind::Batched(earlier) => earlier,
            _ => None,
        };
        let batch: Vec<_> = std::iter::successors(Some(self), earlier).collect();
        (batch.into_iter().rev()).for_each(|it| it.finish(Kind::Plain, status, NO_INFO));
    }

    fn of(completion: &Completion) -> Self {
        // SAFETY: an operation's context is its request, which lasts until it is finished.
        unsafe {
            Self::from_raw(ptr::with_exposed_provenance_mut(
                completion.context as usize,
            ))
        }
    }

    #[inline(always)]
    fn release(self, keeps_callback: bool) {
        #[cold]
        fn release_shared(request: Request, worker: &'static Worker, keeps_callback: bool) {
            request.release_to(&worker.enter(), keeps_callback);
        }
        if let Some(worker) = self.header().pool {
            match worker.enter_unshared() {
                Some(entered) => self.release_to(&entered, keeps_callback),
                None => release_shared(self, worker, keeps_callback),
            }
        }
    }

    #[inline(always)]
    fn release_to(self, worker: &State, keeps_callback: bool) {
        let header = self.header();
        if self.status() != IN_PROGRESS {
            return worker.requests.pool.give_back(self);
        }
        std::hint::cold_path();
        header.is_released.set(true);
        header.callback.update(|it| it.filter(|_| keeps_callback));
    }
}

impl Kind {
    /// What C is told of `completion`. A generic datatype is finished by then.
    #[inline(always)]
    pub(crate) fn outcome(self, completion: Completion) -> (Status, ucp_tag_recv_info_t) {
        let result = match (self, datatype::finish(completion.buffer, completion.result)) {
            (Self::Close { is_forced: true }, _) => Ok(()),
            (Self::Close { .. }, _) if completion.result == Err(Error::PeerClosed) => Ok(()),
            (Self::Fetch(reply), Ok(())) => {
                // SAFETY: the reply buffer is as wide as the atomic, and lasts until it is over.
                unsafe { write_reply(reply, completion.len, completion.fetched) };
                Ok(())
            }
            (_, result) => result,
        };
        let info = ucp_tag_recv_info_t {
            sender_tag: completion.message.map_or(0, |it| it.envelope.tag()),
            length: match (self, completion.message) {
                (Self::TagReceive, Some(message)) => message.len,
                _ => completion.len,
            },
        };
        (result.err().unwrap_or(OK), info)
    }
}

/// What a program keeps in each request.
#[derive(Clone, Copy)]
pub(crate) struct PrivateArea {
    /// With the header.
    layout: Layout,
    init: Option<extern "C" fn(Request)>,
    cleanup: Option<extern "C" fn(Request)>,
}

impl PrivateArea {
    pub(crate) fn new(params: Masked<ucp_params_t>) -> Result<Self> {
        // The private area then starts a cache line.
        const _: () = assert!(HEADER_LEN == 64);
        let len = params.request_size().get().unwrap_or(0);
        let layout = Layout::from_size_align(len.saturating_add(HEADER_LEN), HEADER_LEN);
        Ok(Self {
            layout: layout.map_err(|_| invalid(format_args!("request_size is {len}; use less")))?,
            init: params.request_init().get().flatten(),
            cleanup: params.request_cleanup().get().flatten(),
        })
    }
}

/// Requests never move, and reuse leaves their private areas alone.
pub(crate) struct Pool {
    area: PrivateArea,
    /// A free request's header holds only the next free one.
    first_free: Cell<Option<Request>>,
    all: RefCell<Vec<Request>>,
}

impl Pool {
    /// The request that [`take`](Self::take) will give.
    #[inline(always)]
    pub(crate) fn next(&self) -> Option<Request> {
        self.first_free.get()
    }

    #[inline(always)]
    pub(crate) fn take(&self, next: Request) {
        // SAFETY: `give_back` wrote the link.
        self.first_free.set(unsafe { next.0.sub(1).cast().read() });
    }

    #[inline(always)]
    fn give_back(&self, request: Request) {
        // SAFETY: the header is the pool's again.
        unsafe { (request.0.sub(1).cast()).write(self.first_free.replace(Some(request))) };
    }

    /// Makes a request that is the [next](Self::next).
    #[cold]
    pub(crate) fn grow(&self) -> Result<Request> {
        // SAFETY: the layout has at least a header.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(self.area.layout) });
        // SAFETY: likewise.
        let request = Request(unsafe { start.ok_or(Error::OutOfMemory)?.cast().add(1) });
        self.all.borrow_mut().push(request);
        if let Some(init) = self.area.init {
            init(request);
        }
        self.give_back(request);
        Ok(request)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            if let Some(cleanup) = self.area.cleanup {
                cleanup(request);
            }
            // SAFETY: `grow` allocated it, and requests end with their worker.
            unsafe { alloc::dealloc(request.0.sub(1).cast().as_ptr(), self.area.layout) };
        }
    }
}

/// A worker's requests, and the callbacks by which completions reach them.
pub(crate) struct Requests {
    pub(crate) pool: Pool,
    /// The usual kinds each have one, which is compiled for that alone.
    plain: ucp::Callback,
    received: ucp::Callback,
    any: ucp::Callback,
    is_disowned: Rc<Cell<bool>>,
}

impl Requests {
    pub(crate) fn new(area: PrivateArea) -> Self {
        let is_disowned = Rc::new(Cell::new(false));
        let [for_plain, for_received, for_any] = [(); 3].map(|()| Rc::clone(&is_disowned));
        Self {
            pool: Pool {
                area,
                first_free: Cell::new(None),
                all: RefCell::default(),
            },
            plain: ucp::Callback::new(
                #[inline(always)]
                move |it| finish_unless(&for_plain, Some(Kind::Plain), it),
            ),
            received: ucp::Callback::new(
                #[inline(always)]
                move |it| finish_unless(&for_received, Some(Kind::TagReceive), it),
            ),
            any: ucp::Callback::new(move |it| finish_unless(&for_any, None, it)),
            is_disowned,
        }
    }

    /// Has an operation's completion finish `request`.
    #[inline(always)]
    pub(crate) fn notify(&self, kind: Kind, request: Request) -> Notify {
        let callback = match kind {
            Kind::Plain => &self.plain,
            Kind::TagReceive => &self.received,
            _ => &self.any,
        };
        callback.notify(request.context())
    }

    /// Posts a receive that finishes `request`, if that is [the usual case](ucp::WorkerRef::try_post).
    #[inline(always)]
    pub(crate) fn try_post(
        &self,
        on: &ucp::WorkerRef,
        selector: Selector,
        buffer: Buffer,
        request: Request,
    ) -> bool {
        on.try_post(selector, buffer, &self.received, request.context())
    }

    /// Leaves alone the requests that the worker's end cancels. The caller's own may be gone.
    pub(crate) fn disown(&self) {
        self.is_disowned.set(true);
    }

    /// What [`disown`](Self::disown) sets.
    pub(crate) fn disowned(&self) -> Rc<Cell<bool>> {
        Rc::clone(&self.is_disowned)
    }
}

/// Without a `kind`, the request tells its own.
#[inline(always)]
fn finish_unless(is_disowned: &Cell<bool>, kind: Option<Kind>, completion: Completion) {
    if completion.result.is_ok() || !is_disowned.get() {
        let request = Request::of(&completion);
        let kind = kind.unwrap_or_else(|| request.header().kind);
        let (status, info) = kind.outcome(completion);
        match kind {
            Kind::Batched(_) => request.finish_batch(status),
            _ => request.finish(kind, status, info),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Request) -> Status {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Request) -> c_int {
    (request.status() != IN_PROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Request, info: Option<Out<ucp_tag_recv_info_t>>) -> Status {
    let Some((status, received)) = request.outcome() else {
        return IN_PROGRESS;
    };
    if let (Some(info), Kind::TagReceive) = (info, request.header().kind) {
        info.write(received);
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(
    request: Request,
    info: Out<ucp_tag_recv_info_t>,
) -> Status {
    ucp_request_test(request, Some(info))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Request, len: Out<usize>) -> Status {
    request.outcome().map_or(IN_PROGRESS, |(status, info)| {
        len.write(info.length);
        status
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Request, attr: Masked<ucp_request_attr_t>) -> Status {
    if let Some(start) = attr.debug_string().get() {
        let Some(len) = attr.debug_string_size().get() else {
            return invalid("ucp_request_query needs debug_string_size beside debug_string");
        };
        // SAFETY: the program gives that much room.
        c::copy_text(DEBUG_STRING, unsafe { c::array_mut(start.cast(), len) });
    }
    attr.status().set(request.status());
    attr.mem_type().set(UCS_MEMORY_TYPE_UNKNOWN);
    OK
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_request_free(request: Request) {
    request.release(false);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Request) {
    request.release(true);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &'static Worker, request: Request) {
    let worker = worker.enter();
    if request.status() == IN_PROGRESS
        && let Kind::TagReceive = request.header().kind
        && worker.ucp.take_back(request.context()).is_some()
    {
        request.finish(Kind::TagReceive, Error::Canceled.into(), NO_INFO);
    }
}
