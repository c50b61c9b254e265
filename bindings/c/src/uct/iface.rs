//! Interfaces and their handlers.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
    ptr,
};

use ucrux::uct::{Address, AmId, EndpointRef, Error, Iface};

use super::{endpoint::ucrux_uct_ep, md::ucrux_uct_md, worker::ucrux_uct_worker};
use crate::{
    arguments::{bytes, copy_out, create, given, invalid, read_counter},
    engine::running,
    status::{Failure, call, code, destroy, ucrux_status},
};

/// One transport on one device, driven by one worker.
pub struct ucrux_uct_iface(pub(super) Iface);

pub(super) fn am_id(id: u8) -> Result<AmId, Failure> {
    id.try_into()
        .map_err(|_| invalid(format_args!("an active message's id is below 32, not {id}")))
}

/// Opens an interface on a domain.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_open(
    worker: Option<&ucrux_uct_worker>,
    md: Option<&ucrux_uct_md>,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_iface>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            Ok(ucrux_uct_iface(
                running(worker)?.open_iface(&given(md, "md")?.0)?,
            ))
        })
    })
}

/// Closes the interface and its endpoints, whose handles must still be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_destroy(iface: Option<Box<ucrux_uct_iface>>) {
    destroy(iface);
}

/// Copies the address for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the
/// address's length, also when that is too long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_iface_address(
    iface: Option<&ucrux_uct_iface>,
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { copy_out(given(iface, "iface")?.0.address().as_bytes(), buffer, len) })
}

/// `UCRUX_OK` if the interface at a peer's address is within reach. It sends nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_iface_check_reachable(
    iface: Option<&ucrux_uct_iface>,
    address: *const c_void,
    len: usize,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let address = Address::from_bytes(unsafe { bytes(address, len) }?)?;
        Ok(given(iface, "iface")?.0.check_reachable(&address)?)
    })
}

/// Calls `handler` with each message for `id`; NULL removes it. The bytes last until it returns.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_set_am_handler(
    iface: Option<&ucrux_uct_iface>,
    id: u8,
    handler: Option<extern "C" fn(arg: *mut c_void, data: *const c_void, len: usize)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let (iface, id) = (&given(iface, "iface")?.0, am_id(id)?);
        match handler {
            Some(handler) => iface.set_am_handler(id, move |message| {
                handler(arg, message.as_ptr().cast(), message.len())
            }),
            None => iface.clear_am_handler(id),
        }
        Ok(())
    })
}

/// Calls `handler` once for each endpoint that fails, and with `UCRUX_ERR_PEER_CLOSED` for each
/// whose peer closes in good order. NULL ignores them.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_set_error_handler(
    iface: Option<&ucrux_uct_iface>,
    handler: Option<extern "C" fn(arg: *mut c_void, ep: *mut ucrux_uct_ep, cause: ucrux_status)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let iface = &given(iface, "iface")?.0;
        let report = move |endpoint: &EndpointRef, cause| {
            let ep = ptr::with_exposed_provenance_mut(endpoint.user_data() as usize);
            if let Some(handler) = handler {
                handler(arg, ep, code(cause));
            }
        };
        iface.set_error_handler(report);
        iface.set_peer_closed_handler(move |endpoint| report(endpoint, Error::PeerClosed));
        Ok(())
    })
}

/// `UCRUX_OK` once every accepted operation has finished; until then `UCRUX_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_flush(iface: Option<&ucrux_uct_iface>) -> ucrux_status {
    call(|| Ok(given(iface, "iface")?.0.flush()?))
}

/// Fences every endpoint.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_iface_fence(iface: Option<&ucrux_uct_iface>) -> ucrux_status {
    call(|| Ok(given(iface, "iface")?.0.fence()?))
}

/// Reads a counter, such as `am_sent`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_iface_counter(
    iface: Option<&ucrux_uct_iface>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { read_counter(&given(iface, "iface")?.0.counters(), name, value) })
}
