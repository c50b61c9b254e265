//! `ucp_listener_h` and `ucp_conn_request_h`.
#![allow(unsafe_code)]

use std::net::SocketAddr;

use ucrux::ucp::{self, ConnectionRequest, ListenerOptions};

use crate::{
    abi::*,
    c::{self, Closing, Out},
    endpoint::Created,
    status::{OK, Result, Status, invalid, status_of},
    worker::{Entered, Worker},
};

struct Listener {
    ucp: ucp::Listener,
    worker: &'static Worker,
    address: SocketAddr,
}

pub(crate) struct ConnRequest {
    ucp: ConnectionRequest,
    /// The listener's.
    worker: &'static Worker,
}

impl ConnRequest {
    pub(crate) fn enter_worker(&self) -> Entered {
        self.worker.enter()
    }

    /// Connects the client to `worker`, which need not be the listener's.
    pub(crate) fn accept(self, worker: &Entered) -> Result<Created> {
        Ok(self.ucp.accept_on(&worker.ucp)?.into())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: &'static Worker,
    params: Masked<ucp_listener_params_t>,
    out: Out<&Listener>,
) -> Status {
    let accepted = (params.accept_handler().get()).and_then(|it| Some((it.cb?, it.arg)));
    let requested = (params.conn_handler().get()).and_then(|it| Some((it.cb?, it.arg)));
    let handler = move |ucp| {
        let (request, entered) = (ConnRequest { ucp, worker }, worker.enter());
        if let Some((callback, arg)) = requested {
            callback(c::give(request), arg);
        } else if let (Ok(created), Some((callback, arg))) = (request.accept(&entered), accepted) {
            callback(entered.endpoints.add(created, &entered), arg);
        }
    };
    status_of(|| {
        let (Some(address), true) = (
            params.sockaddr().get(),
            accepted.is_some() != requested.is_some(),
        ) else {
            return Err(invalid(
                "a listener needs a sockaddr, and exactly one of the two handlers",
            ));
        };
        let entered = worker.enter();
        let ucp = (entered.ucp).listen(address.get()?, &ListenerOptions::default(), handler)?;
        out.write(c::give(Listener {
            address: ucp.address(),
            ucp,
            worker,
        }));
        worker.wakeup.rouse_other_thread();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Closing<Listener>) {
    let _entered = listener.worker.enter();
    drop(listener.take().ucp);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: &Listener, attr: Masked<ucp_listener_attr_t>) -> Status {
    attr.sockaddr().set(c::storage_of(listener.address));
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(_: *const Listener, request: Closing<ConnRequest>) -> Status {
    let _entered = request.enter_worker();
    request.take().ucp.reject();
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: &ConnRequest,
    attr: Masked<ucp_conn_request_attr_t>,
) -> Status {
    attr.client_address()
        .set(c::storage_of(request.ucp.client()));
    // No client can send one.
    attr.client_id().set(0);
    OK
}
