//! Joining a burst of puts or gets into one list of pages, which takes one system call, one kernel
//! launch or a few packets where each would take its own. NIXL moves a cache's pages like that.

use std::{
    cell::{Cell, RefCell},
    ptr,
};

use ucrux::ucp::{Access, Buffer, EndpointRef, Error, Page, Place};

use crate::{
    call::Call,
    datatype::{Start, contiguous_len},
    endpoint::Endpoint,
    memory::Memh,
    request::{Kind, Request, Requests},
    rkey::Rkey,
    status::StatusPtr,
};

/// A batch starts once it has this many pages or bytes, so that it moves while the next is filled.
const MAX_PAGES: usize = 512;
const MAX_LEN: usize = 2 << 20;

/// What the accesses of a batch have in common. The handles outlast their operations.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    /// `WRITE` for puts, and `READ` for gets.
    right: Access,
    memh: *const Memh,
    rkey: *const Rkey,
}

struct Batch {
    route: Route,
    endpoint: EndpointRef,
    local: Buffer,
    remote: Place,
    pages: Vec<Page>,
    len: usize,
    /// It leads to the earlier ones, and finishes them with itself.
    last: Option<Request>,
}

#[derive(Default)]
pub(crate) struct Batcher {
    open: RefCell<Option<Batch>>,
    /// The last request of each batch that could not start, and why.
    refused: RefCell<Vec<(Request, Error)>>,
    /// How many progress calls there had been at the last access.
    last_access: Cell<u64>,
}

impl Batcher {
    /// Takes an access that names its registration, unless it is the first since a progress call. That
    /// one may be alone, and must not wait. With `None`, the access goes by itself, and so gets any error.
    pub(crate) fn add(
        &self,
        right: Access,
        (start, count): (Start, usize),
        endpoint: &Endpoint,
        (address, rkey): (u64, &Rkey),
        call: &Call,
    ) -> Option<StatusPtr> {
        let memh = call.params.memh().get().flatten()?;
        if self.last_access.replace(call.progress_calls()) != call.progress_calls() {
            return None;
        }
        // A page that is refused would fail the others too.
        let len = contiguous_len(count, call.params)?;
        let local = memh.offset_of(start.as_ptr(), len)?;
        let remote = rkey.offset_for(endpoint, right, address, len)?;
        let route = Route {
            right,
            memh: ptr::from_ref(memh),
            rkey: ptr::from_ref(rkey),
        };
        if (self.open.borrow().as_ref()).is_some_and(|it| it.route != route) {
            self.start(&call.requests);
        }
        // This may run the program's `request_init`, which may call this library; so borrow afterwards.
        let request = call.request().ok()?;
        let mut open = self.open.borrow_mut();
        let batch = match &mut *open {
            Some(batch) => batch,
            none => none.insert(Batch {
                route,
                endpoint: EndpointRef::clone(endpoint),
                local: memh.region.buffer(..).ok()?,
                remote: rkey.start().to_place(),
                pages: Vec::new(),
                len: 0,
                last: None,
            }),
        };
        batch.pages.push(Page::new(local, remote, len));
        batch.len += len;
        let returned = call.pending(request, Kind::Batched(batch.last.replace(request)));
        let is_full = batch.pages.len() == MAX_PAGES || batch.len >= MAX_LEN;
        drop(open);
        call.defer();
        if is_full {
            self.start(&call.requests);
        }
        Some(returned)
    }

    /// Starts the open batch, and tells whether there was one.
    #[inline]
    pub(crate) fn start(&self, requests: &Requests) -> bool {
        let is_open = self.open.borrow().is_some();
        if is_open && let Some(batch) = self.open.take() {
            self.refused
                .borrow_mut()
                .extend(batch.start(requests).err());
        }
        is_open
    }

    pub(crate) fn has_refused(&self) -> bool {
        !self.refused.borrow().is_empty()
    }

    /// Call it in progress. Returns how many batches that was.
    pub(crate) fn fail_refused(&self) -> usize {
        let fail = |(last, cause): (Request, Error)| last.finish_batch(cause.into());
        self.refused.take().into_iter().map(fail).count()
    }
}

impl Batch {
    fn start(self, requests: &Requests) -> Result<(), (Request, Error)> {
        let last = self.last.expect("it has a page");
        let (remote, notify) = (
            self.remote.remote(),
            requests.notify(Kind::Batched(None), last),
        );
        let started = match self.route.right {
            Access::WRITE => {
                (self.endpoint).put_pages(self.local, remote, self.pages, None, notify)
            }
            _ => (self.endpoint).get_pages(self.local, remote, self.pages, None, notify),
        };
        started.map_err(|rejected| (last, rejected.error))
    }
}
