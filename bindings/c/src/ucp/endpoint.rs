//! Connecting, and a connection's life.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use ucrux::ucp::{Endpoint, EndpointOptions, Listener, ListenerOptions, WorkerAddress};

use super::{
    sink::{Params, ucrux_ucp_params},
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{bytes, copy_out, create, given, invalid, text},
    status::{Failure, c_string, call, destroy, ucrux_status},
    uct::completion::status_of,
};

/// A connection to one peer, which runs both ways.
pub struct ucrux_ucp_ep(pub(super) Endpoint);

/// Waits for clients at a socket address.
pub struct ucrux_ucp_listener(Listener);

unsafe fn socket_address(address: *const c_char) -> Result<std::net::SocketAddr, Failure> {
    // SAFETY: the caller vouches for the string.
    let address = unsafe { text(address, "address") }?;
    address.parse().map_err(|_| {
        invalid(format_args!(
            "{address:?} is not like 127.0.0.1:80 or [::1]:80"
        ))
    })
}

/// Connects to a worker's address, without blocking. The endpoint can be used at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_connect(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_void,
    len: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_ep>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let address = WorkerAddress::from_bytes(unsafe { bytes(address, len) }?)?;
            Ok(ucrux_ucp_ep(given(worker, "worker")?.0.connect(&address)?))
        })
    })
}

/// Connects to a listener at an address such as `127.0.0.1:7000`, and shows it the token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_connect_socket(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_char,
    token: *const c_void,
    token_len: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_ep>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (address, token) = unsafe { (socket_address(address)?, bytes(token, token_len)?) };
            let mut options = EndpointOptions::default();
            options.token = token.to_vec();
            Ok(ucrux_ucp_ep(
                given(worker, "worker")?
                    .0
                    .connect_socket(address, &options)?,
            ))
        })
    })
}

/// Listens for clients that show the token, which may be empty. Port 0 picks a free port. `admit`,
/// unless NULL, may refuse a client by its address; `accepted` then owns the endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_listener_create(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_char,
    token: *const c_void,
    token_len: usize,
    admit: Option<extern "C" fn(arg: *mut c_void, client: *const c_char) -> bool>,
    accepted: Option<extern "C" fn(arg: *mut c_void, ep: Box<ucrux_ucp_ep>)>,
    arg: *mut c_void,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_listener>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (address, token) = unsafe { (socket_address(address)?, bytes(token, token_len)?) };
            let (accepted, mut options) =
                (given(accepted, "accepted")?, ListenerOptions::default());
            options.token = token.to_vec();
            let listener = given(worker, "worker")?
                .0
                .listen(address, &options, move |request| {
                    let client = c_string(&request.client());
                    // If accepting fails, the client is told why.
                    if admit.is_none_or(|admit| admit(arg, client.as_ptr()))
                        && let Ok(endpoint) = request.accept()
                    {
                        accepted(arg, Box::new(ucrux_ucp_ep(endpoint)));
                    }
                });
            Ok(ucrux_ucp_listener(listener?))
        })
    })
}

/// The listener's port, or a negative status.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_listener_port(listener: Option<&ucrux_ucp_listener>) -> i32 {
    call(|| Ok(i32::from(given(listener, "listener")?.0.address().port())))
}

/// Stops listening. Connections stay open.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_listener_destroy(listener: Option<Box<ucrux_ucp_listener>>) {
    destroy(listener);
}

/// Destroys the handle, and completes once the accepted operations have finished and the connection
/// has closed. If `params` is invalid, the endpoint is closed all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_close(
    ep: Option<Box<ucrux_ucp_ep>>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        given(ep, "ep")?
            .0
            .close(unsafe { Params::read(params) }?.notify());
        Ok(())
    })
}

/// Ends the connection without waiting for the peer. The handle must still be closed.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_abort(ep: Option<&ucrux_ucp_ep>) -> ucrux_status {
    call(|| {
        given(ep, "ep")?.0.abort();
        Ok(())
    })
}

/// `UCRUX_OK` while connected, `UCRUX_IN_PROGRESS` while connecting, or the cause of the end.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_state(ep: Option<&ucrux_ucp_ep>) -> ucrux_status {
    call(|| Ok(status_of(given(ep, "ep")?.0.state())))
}

/// The number by which the worker knows the peer, or zero for no endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_peer(ep: Option<&ucrux_ucp_ep>) -> u64 {
    ep.map_or(0, |ep| ep.0.peer().to_bits())
}

/// Copies a string that says which paths are used, and why the others lost. `len` counts its
/// terminator, and works as in `ucrux_ucp_worker_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_paths(
    ep: Option<&ucrux_ucp_ep>,
    buffer: *mut c_char,
    len: Option<&mut usize>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        copy_out(
            c_string(&given(ep, "ep")?.0.paths()).as_bytes_with_nul(),
            buffer.cast(),
            len,
        )
    })
}

/// Completes once the earlier puts, gets and atomics have taken effect, and the earlier messages
/// no longer depend on this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_flush(
    ep: Option<&ucrux_ucp_ep>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let params = unsafe { Params::read(params) }?;
        Ok(given(ep, "ep")?.0.flush(params.notify())?)
    })
}

/// Makes later operations take effect after earlier ones.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_fence(ep: Option<&ucrux_ucp_ep>) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.0.fence()?))
}
