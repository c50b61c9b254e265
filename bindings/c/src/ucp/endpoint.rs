//! Connecting, and a connection's life.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use ucrux::ucp::{
    Endpoint, EndpointOptions, EndpointRef, Listener, ListenerOptions, PeerId, WorkerAddress,
};

use super::{
    params::{Params, ucrux_ucp_params},
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{Extensible, bytes, copy_out, create, given, invalid, parameters, text},
    engine::running,
    status::{Failure, c_string, call, destroy, ucrux_status},
    uct::completion::status_of,
};

/// Sends nothing until the endpoint is used, or a receive names its peer.
pub const UCRUX_EP_LAZY: u64 = 1;
/// Gives the endpoint a connection of its own, which can be aborted while others to the same worker
/// carry on. Without it, all endpoints between two workers share one.
pub const UCRUX_EP_SEPARATE: u64 = 2;

/// A connection to one peer, which runs both ways.
pub struct ucrux_ucp_ep(pub(super) EndpointRef, Option<Endpoint>);

impl From<Endpoint> for ucrux_ucp_ep {
    fn from(owner: Endpoint) -> Self {
        Self(owner.handle(), Some(owner))
    }
}

/// How an endpoint is connected.
#[repr(C)]
pub struct ucrux_ucp_ep_params {
    /// The size of this struct.
    pub size: usize,
    /// `UCRUX_EP_` flags.
    pub flags: u64,
    /// What to show to a listener that asks for a token.
    pub token: *const c_void,
    /// Its length.
    pub token_len: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_ep_params {}

unsafe fn options(params: *const ucrux_ucp_ep_params) -> Result<EndpointOptions, Failure> {
    // SAFETY: the caller vouches for the struct.
    let params = unsafe { parameters(params) }?;
    if params.flags & !(UCRUX_EP_LAZY | UCRUX_EP_SEPARATE) != 0 {
        return Err(invalid("`flags` is not made of UCRUX_EP_ flags"));
    }
    let mut options = EndpointOptions::default();
    options.lazy = params.flags & UCRUX_EP_LAZY != 0;
    options.separate = params.flags & UCRUX_EP_SEPARATE != 0;
    // SAFETY: the caller vouches for the token too.
    options.token = unsafe { bytes(params.token, params.token_len) }?.to_vec();
    Ok(options)
}

/// How a listener treats clients.
#[repr(C)]
pub struct ucrux_ucp_listener_params {
    /// The size of this struct.
    pub size: usize,
    /// Is given each new connection, and owns its endpoint. It may not be NULL.
    pub accepted: Option<extern "C" fn(arg: *mut c_void, ep: Box<ucrux_ucp_ep>)>,
    /// May refuse a client by its address, before that.
    pub admit: Option<extern "C" fn(arg: *mut c_void, client: *const c_char) -> bool>,
    /// The argument of both.
    pub arg: *mut c_void,
    /// What clients must show. It is not encrypted.
    pub token: *const c_void,
    /// Its length.
    pub token_len: usize,
}

// SAFETY: it starts with its size, and is integers and nullable pointers without padding.
unsafe impl Extensible for ucrux_ucp_listener_params {}

/// Waits for clients at a socket address.
pub struct ucrux_ucp_listener(Listener);

unsafe fn socket_address(address: *const c_char) -> Result<std::net::SocketAddr, Failure> {
    // SAFETY: the caller vouches for the string.
    let address = unsafe { text(address, "address") }?;
    Ok(ucrux_ucs::sys::resolve(address)?)
}

/// Connects to a worker's address, without blocking. The endpoint can be used at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_connect(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_void,
    len: usize,
    params: *const ucrux_ucp_ep_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_ep>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (address, options) = unsafe { (bytes(address, len)?, options(params)?) };
            let address = WorkerAddress::from_bytes(address)?;
            Ok(running(worker)?.connect_with(&address, &options)?.into())
        })
    })
}

/// Connects to a listener at an address such as `node1:7000`. Only looking up a name blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_connect_socket(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_char,
    params: *const ucrux_ucp_ep_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_ep>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (address, options) = unsafe { (socket_address(address)?, options(params)?) };
            Ok(running(worker)?.connect_socket(address, &options)?.into())
        })
    })
}

/// Makes a handle to the connection with `peer`, such as the source of a message, to answer on. It
/// does not keep the connection open, so destroy it rather than closing it.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_of_peer(
    worker: Option<&ucrux_ucp_worker>,
    peer: u64,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_ep>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let peer = PeerId::from_bits(peer).ok_or_else(|| invalid("no peer is 0"))?;
            Ok(ucrux_ucp_ep(running(worker)?.endpoint(peer), None))
        })
    })
}

/// Listens for clients at an address such as `0.0.0.0:7000`. Port 0 picks a free port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_listener_create(
    worker: Option<&ucrux_ucp_worker>,
    address: *const c_char,
    params: *const ucrux_ucp_listener_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_listener>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (address, params) = unsafe { (socket_address(address)?, parameters(params)?) };
            let (accepted, admit, arg) = (
                given(params.accepted, "accepted")?,
                params.admit,
                params.arg,
            );
            let mut options = ListenerOptions::default();
            // SAFETY: as above.
            options.token = unsafe { bytes(params.token, params.token_len) }?.to_vec();
            let listener = running(worker)?.listen(address, &options, move |request| {
                let client = c_string(&request.client());
                // If accepting fails, the client is told why.
                if admit.is_none_or(|admit| admit(arg, client.as_ptr()))
                    && let Ok(endpoint) = request.accept()
                {
                    accepted(arg, Box::new(endpoint.into()));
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
/// has closed. After a failure the handle is destroyed all the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_close(
    ep: Option<Box<ucrux_ucp_ep>>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    call(|| {
        let not_ours = || invalid("a handle from ucrux_ucp_ep_of_peer cannot close the connection");
        let owner = given(ep, "ep")?.1.ok_or_else(not_ours)?;
        // SAFETY: the header's contract on pointers.
        owner.close(unsafe { Params::read(params) }?.notify());
        Ok(())
    })
}

/// Like `ucrux_ucp_ep_close`, without a completion.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_destroy(ep: Option<Box<ucrux_ucp_ep>>) {
    destroy(ep);
}

/// Ends the connection without waiting for the peer. The handle must still be destroyed.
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
/// no longer depend on this process. So it waits for the peer to receive a long message.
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

/// Like `ucrux_ucp_ep_flush`, for the puts, gets and atomics alone. It waits for no receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_ep_flush_memory(
    ep: Option<&ucrux_ucp_ep>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { Ok((given(ep, "ep")?.0).flush_memory(Params::read(params)?.notify())?) })
}

/// Makes later operations take effect after earlier ones.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_ep_fence(ep: Option<&ucrux_ucp_ep>) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.0.fence()?))
}
