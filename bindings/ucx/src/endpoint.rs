//! `ucp_ep_h`: connecting, failing and closing.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    ffi::{CString, c_char},
    ops::Deref,
    ptr::NonNull,
    rc::Rc,
};

use ucrux::ucp::{self, CompletionQueue, EndpointOptions, EndpointRef, Error, PeerId};

use crate::{
    abi::*,
    c::{self, File, Opaque},
    call::{Call, Params},
    listener,
    request::Kind,
    status::{OK, Result, Status, StatusPtr, invalid, status_of, unsupported},
    worker::{Entered, State, Worker, read_address},
};

/// Its cells belong to the thread that has entered its worker.
pub(crate) struct Endpoint {
    handle: EndpointRef,
    pub(crate) worker: &'static Worker,
    /// `None` for one that only an active message's handler was given, to reply on.
    created: RefCell<Option<Created>>,
    /// How many of the worker's fences it has obeyed.
    pub(crate) fences: Cell<u64>,
    /// Where `ucp_stream_recv_data_nb` awaits the next bytes.
    pub(crate) stream_fetch: RefCell<Option<CompletionQueue>>,
    /// The names of transports and devices that `ucp_ep_query` has lent.
    names: RefCell<Vec<CString>>,
}

/// What a program has asked for, with `ucp_ep_create` or through a listener.
pub(crate) struct Created {
    owner: ucp::Endpoint,
    on_error: Option<extern "C" fn(Opaque, &Endpoint, Status)>,
    /// It is the error handler's argument too: UCX has one word for both.
    user_data: Opaque,
    name: Name,
}

impl From<ucp::Endpoint> for Created {
    fn from(owner: ucp::Endpoint) -> Self {
        Self {
            owner,
            on_error: None,
            user_data: Opaque::default(),
            name: c::name(None, "endpoint"),
        }
    }
}

impl Endpoint {
    pub(crate) fn user_data(&self) -> Opaque {
        (self.created.borrow().as_ref()).map_or_else(Opaque::default, |it| it.user_data)
    }

    /// Whether the worker has had no fence since its last access.
    #[inline(always)]
    pub(crate) fn has_obeyed_fences(&self, worker: &State) -> bool {
        self.fences.get() == worker.fences.get()
    }

    /// Its transport's name and its device's, which last as long as it does.
    fn path(&self) -> Option<[*const c_char; 2]> {
        let path = self.paths().messages.or_else(|| self.best_path())?;
        let mut lent = self.names.borrow_mut();
        Some([path.transport, &path.device].map(|name| {
            let name = CString::new(name).unwrap_or_default();
            let place = lent.iter().position(|it| *it == name).unwrap_or_else(|| {
                lent.push(name);
                lent.len() - 1
            });
            lent[place].as_ptr()
        }))
    }
}

impl Deref for Endpoint {
    type Target = EndpointRef;

    #[inline(always)]
    fn deref(&self) -> &EndpointRef {
        &self.handle
    }
}

/// A worker's endpoints. Each lasts until it is closed, or the worker is destroyed.
#[derive(Default)]
pub(crate) struct Endpoints(RefCell<HashMap<PeerId, Rc<Endpoint>>>);

impl Endpoints {
    pub(crate) fn watch_peers(entered: &Entered) {
        let worker = entered.worker;
        (entered.ucp).set_error_handler(move |peer, cause| report_end(worker, peer, cause));
        (entered.ucp)
            .set_peer_closed_handler(move |peer| report_end(worker, peer, Error::PeerClosed));
    }

    pub(crate) fn of(&self, peer: PeerId, entered: &Entered) -> &'static Endpoint {
        let mut all = self.0.borrow_mut();
        lend(all.entry(peer).or_insert_with(|| {
            Rc::new(Endpoint {
                handle: entered.ucp.endpoint(peer),
                worker: entered.worker,
                created: RefCell::default(),
                fences: entered.fences.clone(),
                stream_fetch: RefCell::default(),
                names: RefCell::default(),
            })
        }))
    }

    pub(crate) fn add(&self, created: Created, entered: &Entered) -> &'static Endpoint {
        let endpoint = self.of(created.owner.peer(), entered);
        endpoint.created.replace(Some(created));
        endpoint
    }

    pub(crate) fn created(&self) -> Vec<&'static Endpoint> {
        let all = self.0.borrow();
        (all.values()
            .map(lend)
            .filter(|it| it.created.borrow().is_some()))
        .collect()
    }

    fn remove(&self, peer: PeerId) -> Option<Rc<Endpoint>> {
        self.0.borrow_mut().remove(&peer)
    }
}

fn lend(endpoint: &Rc<Endpoint>) -> &'static Endpoint {
    // SAFETY: it stays in the table until the program closes it or destroys its worker.
    unsafe { &*Rc::as_ptr(endpoint) }
}

fn report_end(worker: &'static Worker, peer: PeerId, cause: Error) {
    let worker = worker.enter();
    // A handler may close the endpoint.
    worker.inbox.deliver_all(&worker);
    let endpoint = worker.endpoints.0.borrow().get(&peer).map(lend);
    let created = endpoint.and_then(|it| Some((it, it.created.borrow().as_ref()?.on_error)));
    match created {
        Some((endpoint, Some(on_error))) => on_error(endpoint.user_data(), endpoint, cause.into()),
        Some((endpoint, None)) => endpoint.warn_of_failure(),
        _ => {}
    }
}

fn connect(worker: &Entered, params: Masked<ucp_ep_params_t>) -> Result<Created> {
    let mut options = EndpointOptions::default();
    if params.flags().get().unwrap_or(0) & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 {
        return Err(unsupported("client ids"));
    }
    if params.mask() & UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR != 0 {
        return Err(unsupported("choosing an endpoint's local socket address"));
    }
    if let Some(address) = params.sockaddr().get() {
        return Ok(worker.ucp.connect_socket(address.get()?, &options)?.into());
    }
    let Some(address) = params.address().get().flatten() else {
        return Err(invalid(
            "ucp_ep_create needs an address, a sockaddr or a conn_request",
        ));
    };
    options.separate = true;
    // A peer's death shows only once there is a connection.
    options.lazy = params.err_handler().get().is_none_or(|it| it.cb.is_none());
    Ok((worker.ucp.connect_with(&read_address(address)?, &options)?).into())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &'static Worker,
    params: Masked<ucp_ep_params_t>,
    out: c::Out<&Endpoint>,
) -> Status {
    status_of(|| {
        let request = params.conn_request().get().flatten();
        // A listener's handler holds that listener's worker first.
        let _listening = request.as_deref().map(listener::ConnRequest::enter_worker);
        let entered = worker.enter();
        let mut created = match request {
            Some(request) => request.take().accept(&entered)?,
            None => connect(&entered, params)?,
        };
        let handler = params.err_handler().get();
        created.on_error = handler.and_then(|it| it.cb);
        created.user_data =
            (params.user_data().get().or(handler.map(|it| it.arg))).unwrap_or_default();
        created.name = c::name(params.name().get(), "endpoint");
        out.write(entered.endpoints.add(created, &entered));
        entered.rouse_other_thread();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_close_nbx(endpoint: Handle, params: Params) -> StatusPtr {
    let (call, peer) = (Call::new(endpoint.worker, params), endpoint.peer());
    call.inbox.settle(peer, &call.entered);
    call.batcher.start(&call.requests);
    let is_forced = call.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
    let close = |notify| {
        let endpoint = call.endpoints.remove(peer).ok_or(Error::Closed)?;
        match endpoint.created.take() {
            Some(created) if is_forced => created.owner.close_forcibly(notify),
            Some(created) => created.owner.close_without_unmatched(notify),
            None => {
                if is_forced {
                    endpoint.abort();
                }
                endpoint.flush(notify)?;
            }
        }
        Ok::<_, Error>(())
    };
    StatusPtr::of(|| call.run(Kind::Close { is_forced }, close))
}

/// An endpoint that the call frees, and so cannot borrow.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(NonNull<Endpoint>);

impl Deref for Handle {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        // SAFETY: it is used only before the endpoint leaves the table.
        unsafe { self.0.as_ref() }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: Masked<ucp_ep_attr_t>) -> Status {
    let _entered = endpoint.worker.enter();
    let created = endpoint.created.borrow();
    attr.name()
        .set((created.as_ref()).map_or_else(|| c::name(None, "reply"), |it| it.name));
    attr.user_data().set(endpoint.user_data());
    if let Some(mut transports) = attr.transports().get() {
        let has_room = transports.num_entries > 0
            && transports.entry_size >= size_of::<ucp_transport_entry_t>();
        let path = endpoint.path().filter(|_| has_room);
        if let Some([transport_name, device_name]) = path {
            let entry = ucp_transport_entry_t {
                transport_name,
                device_name,
            };
            // SAFETY: the program gives room for at least one.
            unsafe { transports.entries.write(entry) };
        }
        transports.num_entries = path.is_some().into();
        attr.transports().set(transports);
    }
    let addresses = created.as_ref().and_then(|it| it.owner.socket_addresses());
    let (local, remote) = addresses.unzip();
    for (member, address) in [
        (attr.local_sockaddr(), local),
        (attr.remote_sockaddr(), remote),
    ] {
        match address {
            Some(address) => member.set(c::storage_of(address)),
            None if member.is_there() => return Status(UCS_ERR_NOT_CONNECTED),
            None => {}
        }
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    params: Masked<ucp_ep_evaluate_perf_param_t>,
    attr: Masked<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    let _entered = endpoint.worker.enter();
    let Some(len) = params.message_size().get() else {
        return invalid("ucp_ep_evaluate_perf needs message_size");
    };
    let Some(seconds) = endpoint.estimate_seconds(len) else {
        return Status(UCS_ERR_NOT_CONNECTED);
    };
    attr.estimated_time().set(seconds);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, to: File) {
    let _entered = endpoint.worker.enter();
    to.print_line("#\n# UCP endpoint\n#");
    for line in endpoint.paths().to_string().lines() {
        to.print_line(format_args!("#      {line}"));
    }
    to.print_line("#");
}
