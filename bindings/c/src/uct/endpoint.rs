//! Endpoints: their life, ordering and queues.

use std::{
    cell::Cell,
    ffi::{c_char, c_void},
    mem::MaybeUninit,
    ptr,
};

use ucrux::uct::{Address, Endpoint};

use super::{
    completion::{status_of, ucrux_uct_completion, ucrux_uct_pending, unwrap},
    iface::ucrux_uct_iface,
};
use crate::{
    arguments::{bytes, copy_out, given, invalid, read_counter},
    status::{Failure, call, destroy, ucrux_status},
};

/// A connection to one peer.
pub struct ucrux_uct_ep {
    pub(super) endpoint: Endpoint,
    /// For one of a pair.
    address: Option<Address>,
    user_data: Cell<*mut c_void>,
}

/// Makes an endpoint whose user data is its handle, by which the error handler names it.
fn open(
    out: Option<&mut MaybeUninit<*mut ucrux_uct_ep>>,
    make: impl FnOnce() -> Result<(Endpoint, Option<Address>), Failure>,
) -> ucrux_status {
    call(|| {
        let out = given(out, "out")?.write(ptr::null_mut());
        let (endpoint, address) = make()?;
        let handle = endpoint.handle();
        *out = Box::into_raw(Box::new(ucrux_uct_ep {
            endpoint,
            address,
            user_data: Cell::default(),
        }));
        handle.set_user_data(out.expose_provenance() as u64);
        Ok(())
    })
}

/// Connects to a peer's interface, without blocking. Needs `UCRUX_CAP_CONNECT_TO_IFACE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_ep_connect(
    iface: Option<&ucrux_uct_iface>,
    address: *const c_void,
    len: usize,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_ep>>,
) -> ucrux_status {
    open(out, || {
        // SAFETY: the header's contract on pointers.
        let address = Address::from_bytes(unsafe { bytes(address, len) }?)?;
        let endpoint = given(iface, "iface")?.0.connect(&address)?;
        Ok((endpoint, None))
    })
}

/// Makes one endpoint of a pair. Needs `UCRUX_CAP_CONNECT_TO_ENDPOINT`.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_create(
    iface: Option<&ucrux_uct_iface>,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_ep>>,
) -> ucrux_status {
    open(out, || {
        let (endpoint, address) = given(iface, "iface")?.0.create_endpoint()?;
        Ok((endpoint, Some(address)))
    })
}

/// Copies the address of one endpoint of a pair, as `ucrux_uct_iface_address` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_ep_address(
    ep: Option<&ucrux_uct_ep>,
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> ucrux_status {
    call(|| {
        let unpaired = || invalid("only an endpoint from ucrux_uct_ep_create has an address");
        let address = given(ep, "ep")?.address.as_ref().ok_or_else(unpaired)?;
        // SAFETY: the header's contract on pointers.
        unsafe { copy_out(address.as_bytes(), buffer, len) }
    })
}

/// Connects one endpoint of a pair to the other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_ep_connect_to(
    ep: Option<&ucrux_uct_ep>,
    address: *const c_void,
    len: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let address = Address::from_bytes(unsafe { bytes(address, len) }?)?;
        Ok(given(ep, "ep")?.endpoint.connect_to(&address)?)
    })
}

/// Closes the endpoint. Accepted messages are still delivered, and other operations still complete.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_destroy(ep: Option<Box<ucrux_uct_ep>>) {
    destroy(ep);
}

/// `UCRUX_OK` while connected, `UCRUX_IN_PROGRESS` while connecting, or the cause of the end.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_state(ep: Option<&ucrux_uct_ep>) -> ucrux_status {
    call(|| Ok(status_of(given(ep, "ep")?.endpoint.state())))
}

/// Stores a pointer with the endpoint, for an error handler to find its owner by.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_set_user_data(
    ep: Option<&ucrux_uct_ep>,
    value: *mut c_void,
) -> ucrux_status {
    call(|| given(ep, "ep").map(|ep| ep.user_data.set(value)))
}

/// The stored pointer, which is NULL at first and for no endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_user_data(ep: Option<&ucrux_uct_ep>) -> *mut c_void {
    ep.map_or(ptr::null_mut(), |ep| ep.user_data.get())
}

/// Reads a counter, such as `pending`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_ep_counter(
    ep: Option<&ucrux_uct_ep>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { read_counter(&given(ep, "ep")?.endpoint.counters(), name, value) })
}

/// Finishes once all earlier operations have. `done` may be NULL, here and elsewhere.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_flush(
    ep: Option<&ucrux_uct_ep>,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.endpoint.flush(unwrap(done))?))
}

/// Gives up on the earlier operations, and finishes once their memory can no longer be touched.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_cancel(
    ep: Option<&ucrux_uct_ep>,
    done: Option<&ucrux_uct_completion>,
) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.endpoint.cancel(unwrap(done))?))
}

/// Makes later operations take effect after earlier ones.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_fence(ep: Option<&ucrux_uct_ep>) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.endpoint.fence()?))
}

/// Probes the peer now.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_check(ep: Option<&ucrux_uct_ep>) -> ucrux_status {
    call(|| Ok(given(ep, "ep")?.endpoint.check()?))
}

/// Queues a request. `UCRUX_ERR_BUSY` means that the endpoint can send now, so do that instead.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_pending_add(
    ep: Option<&ucrux_uct_ep>,
    request: Option<&ucrux_uct_pending>,
) -> ucrux_status {
    call(|| {
        Ok(given(ep, "ep")?
            .endpoint
            .pending_add(&given(request, "request")?.0)?)
    })
}

/// Removes the queued requests without running them.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_ep_pending_purge(ep: Option<&ucrux_uct_ep>) -> ucrux_status {
    call(|| {
        given(ep, "ep")?.endpoint.pending_purge(drop);
        Ok(())
    })
}
