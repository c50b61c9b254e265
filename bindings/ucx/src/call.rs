//! What every `_nbx` call does with its `ucp_request_param_t`.
#![allow(unsafe_code)]

use std::{hint::cold_path, ops::Deref};

use ucrux::ucp::{Error, Notify};

use crate::{
    abi::*,
    datatype::Start,
    request::{Kind, Request},
    status::{Result, Status, StatusPtr},
    worker::{Entered, State, Worker},
};

pub(crate) type Params<'a> = Masked<'a, ucp_request_param_t>;

/// One operation's call, with its worker entered.
pub(crate) struct Call<'a> {
    pub(crate) entered: Entered,
    pub(crate) params: Params<'a>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(crate) fn new(worker: &'static Worker, params: Params<'a>) -> Self {
        let entered = worker.enter();
        Self { entered, params }
    }

    /// A call that takes no lock, has only the host's pointers, and may be over without a request. Each
    /// function tries that case first, and leaves all others to a second, which keeps the first short.
    #[inline(always)]
    pub(crate) fn usual(
        worker: &'static Worker,
        buffers: &[Start],
        params: Params<'a>,
    ) -> Option<Self> {
        let entered = worker.enter_simple(buffers)?;
        Some(Self { entered, params }).filter(|it| !it.needs_request())
    }

    #[inline(always)]
    pub(crate) fn has_flag(&self, flag: u32) -> bool {
        self.params.flags().get().unwrap_or(0) & flag != 0
    }

    #[inline(always)]
    fn callers_request(&self) -> Option<Request> {
        self.params.request().get().flatten()
    }

    /// Whether the operation must be over within the call, or not happen.
    #[inline(always)]
    pub(crate) fn must_not_wait(&self) -> bool {
        self.params.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0
    }

    #[inline(always)]
    pub(crate) fn needs_request(&self) -> bool {
        self.params.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0
    }

    /// The request that the operation gets if it is left [pending](Self::pending).
    #[inline(always)]
    pub(crate) fn request(&self) -> Result<Request> {
        if self.must_not_wait() {
            cold_path();
            return Err(Error::NoResource.into());
        }
        (self.ready_request()).map_or_else(|| self.requests.pool.grow(), Ok)
    }

    /// The same, if it needs no allocation.
    #[inline(always)]
    pub(crate) fn ready_request(&self) -> Option<Request> {
        (self.callers_request()).or_else(|| self.requests.pool.next())
    }

    #[inline(always)]
    pub(crate) fn pending(&self, request: Request, kind: Kind) -> StatusPtr {
        let worker = self.entered.worker;
        let pool = self.callers_request().is_none().then(|| {
            self.requests.pool.take(request);
            worker
        });
        request.start(kind, self.params, pool);
        self.entered.rouse_other_thread();
        StatusPtr::to(request.as_ptr())
    }

    /// For an operation that is over. It gets a request only if the caller insists.
    #[inline(always)]
    pub(crate) fn over(&self, kind: Kind, status: Status, info: ucp_tag_recv_info_t) -> StatusPtr {
        if self.needs_request() {
            return self.call_back_now(kind, status, info);
        }
        if let Kind::TagReceive | Kind::Length = kind {
            self.report_receive(kind, status, info);
        }
        status.into()
    }

    #[inline(always)]
    fn report_receive(&self, kind: Kind, status: Status, info: ucp_tag_recv_info_t) {
        // Open MPI ignores what a receive returns, and tests its own request.
        if let Some(request) = self.callers_request() {
            request.start(kind, self.params, None);
            request.record(status, info);
        }
        if let Some(to) = self.params.recv_info().get().filter(|it| !it.is_null()) {
            // SAFETY: it points to the member of the union that is for this kind of receive.
            unsafe {
                match kind {
                    Kind::TagReceive => to.cast::<ucp_tag_recv_info_t>().write(info),
                    _ => to.cast::<usize>().write(info.length),
                }
            }
        }
    }

    #[inline(never)]
    fn call_back_now(&self, kind: Kind, status: Status, info: ucp_tag_recv_info_t) -> StatusPtr {
        StatusPtr::of(|| {
            let request = self.request()?;
            let returned = self.pending(request, kind);
            request.finish(kind, status, info);
            Ok(returned)
        })
    }

    /// Has `start` begin an operation whose request finishes in progress.
    #[inline(always)]
    pub(crate) fn run<E: Into<Status>>(
        &self,
        kind: Kind,
        start: impl FnOnce(Notify) -> std::result::Result<(), E>,
    ) -> Result<StatusPtr> {
        let request = self.request()?;
        start(self.requests.notify(kind, request)).map_err(E::into)?;
        Ok(self.pending(request, kind))
    }
}

impl Deref for Call<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.entered
    }
}
