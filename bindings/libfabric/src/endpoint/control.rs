//! The calls that set an endpoint up and ask about it.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    rc::Rc,
};

use super::{Endpoint, This, atomic, message, rma};
use crate::{
    abi::*,
    c::{self, Out},
    domain::{Domain, DomainHandle},
    error::{Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::{Info, RX_FLAGS, Request, TX_FLAGS},
    object::{AnyObject, Object},
};

/// The provider's own option, a `bool`: the setting `USE_DEVICE_RDMA`.
const OPT_USE_DEVICE_RDMA: c_int = -(0x0c7 << 16);
/// A `bool` that the headers have from release 1.18.
const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
/// The version of the API from which those two options exist.
const DEVICE_OPTIONS_SINCE: u32 = version(1, 18);

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    bind: bind as Slot,
    control: control as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_ep = fi_ops_ep {
    cancel: cancel as Slot,
    getopt: getopt as Slot,
    setopt: setopt as Slot,
    ..fi_ops_ep::UNSUPPORTED
};

const NAMES: fi_ops_cm = fi_ops_cm {
    getname: getname as Slot,
    ..fi_ops_cm::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    domain: &DomainHandle,
    info: Option<&Info>,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    domain.enter(|domain| {
        ensure(info.is_some(), INVALID)?;
        let endpoint = Rc::new(Endpoint::new(domain, &Request::read(info)?)?);
        let header = fid_ep {
            fid: fid::new(FI_CLASS_EP, context, &BASE),
            ops: &OPS,
            cm: &NAMES,
            msg: &message::UNTAGGED,
            rma: &rma::OPS,
            tagged: &message::TAGGED,
            atomic: &atomic::OPS,
            collective: &fi_ops_collective::UNSUPPORTED,
        };
        domain.endpoints.borrow_mut().push(Rc::clone(&endpoint));
        This::open(out, header, domain, endpoint);
        Ok(())
    })
}

extern "C" fn bind(this: &This, other: AnyObject, flags: u64) -> c_int {
    this.control(|endpoint| {
        ensure(endpoint.routes.get().is_none(), Errno(FI_EOPBADSTATE))?;
        let (mut bindings, domain) = (endpoint.bindings.borrow_mut(), &this.domain);
        match other.get().ok_or(INVALID)? {
            Object::Queue(queue) => bindings.add_queue(queue.within(domain)?, flags),
            Object::Counter(counter) => bindings.add_counter(counter.within(domain)?, flags),
            Object::Vector(vector) => {
                let vector = Rc::clone(vector.within(domain)?);
                endpoint.vector.set(vector).or(Err(INVALID))
            }
            Object::Events(_) => Ok(()),
        }
    })
}

unsafe extern "C" fn control(this: &This, command: c_int, argument: *mut u64) -> c_int {
    this.control(|endpoint| match command {
        FI_ENABLE => endpoint.enable(),
        FI_GETOPSFLAG | FI_SETOPSFLAG => {
            // SAFETY: the argument of these two commands is a word of flags.
            let flags = unsafe { argument.as_mut() }.ok_or(INVALID)?;
            let (defaults, allowed) = match *flags & (FI_SEND | FI_RECV) {
                FI_SEND => (&endpoint.tx_flags, TX_FLAGS),
                FI_RECV => (&endpoint.rx_flags, RX_FLAGS),
                _ => return Err(INVALID),
            };
            if command == FI_GETOPSFLAG {
                *flags = defaults.get();
                return Ok(());
            }
            ensure(
                *flags & !(allowed | FI_SEND | FI_RECV) == 0,
                Errno(FI_EBADFLAGS),
            )?;
            defaults.set(*flags & allowed);
            Ok(())
        }
        #[cfg(feature = "testing")]
        crate::testing::PANIC => panic!("a test asked for this panic"),
        _ => Err(NOT_OFFERED),
    })
}

extern "C" fn cancel(this: &This, context: u64) -> isize {
    this.enter(|endpoint| {
        // A receive that has matched, or any other operation, simply completes.
        endpoint.worker.cancel_by_context(context);
        Ok(())
    })
}

/// Copies `value` as far as it fits, and sets `len` to its length.
///
/// # Safety
///
/// `out` must be null, or have room for `len` bytes.
unsafe fn answer(value: &[u8], out: *mut u8, len: &mut usize) -> Result {
    // SAFETY: the caller vouches for the room.
    let fits = c::copy_out(value, unsafe { c::room(out, *len) });
    *len = value.len();
    ensure(fits, Errno(FI_ETOOSMALL))
}

unsafe extern "C" fn getname(this: &This, out: *mut u8, len: &mut usize) -> c_int {
    this.control(|endpoint| {
        let address = endpoint.worker.compact_address()?;
        // SAFETY: `fi_getname` has a buffer of `len` bytes.
        unsafe { answer(address.as_bytes(), out, len) }
    })
}

enum Setting {
    MinMultiRecv,
    UseDeviceRdma,
    CudaApiPermitted,
}

impl Setting {
    /// The option, if the caller's version of the API has it.
    fn find(domain: &Domain, level: c_int, name: c_int) -> Result<Self> {
        let is_recent = domain.api >= DEVICE_OPTIONS_SINCE;
        match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Ok(Self::MinMultiRecv),
            (FI_OPT_ENDPOINT, OPT_USE_DEVICE_RDMA) if is_recent => Ok(Self::UseDeviceRdma),
            (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED) if is_recent && domain.has_hmem => {
                Ok(Self::CudaApiPermitted)
            }
            _ => Err(Errno(libc::ENOPROTOOPT)),
        }
    }
}

unsafe extern "C" fn getopt(
    this: &This,
    level: c_int,
    name: c_int,
    out: *mut u8,
    len: &mut usize,
) -> c_int {
    this.control(|endpoint| {
        let value: &[u8] = match Setting::find(&this.domain, level, name)? {
            Setting::MinMultiRecv => &endpoint.min_multi_recv.get().to_ne_bytes(),
            Setting::UseDeviceRdma => &[endpoint.worker.uses_device_rdma().into()],
            Setting::CudaApiPermitted => &[true.into()],
        };
        // SAFETY: `fi_getopt` has a buffer of `len` bytes.
        unsafe { answer(value, out, len) }
    })
}

unsafe extern "C" fn setopt(
    this: &This,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    this.control(|endpoint| {
        // SAFETY: `fi_setopt` has a value of `len` bytes.
        let value = unsafe { c::array(value, len) }?;
        match (Setting::find(&this.domain, level, name)?, value) {
            (Setting::MinMultiRecv, bytes) => {
                let least = usize::from_ne_bytes(bytes.try_into().or(Err(INVALID))?);
                endpoint.min_multi_recv.set(least);
            }
            (Setting::UseDeviceRdma, &[value]) => {
                endpoint.worker.set_use_device_rdma(value != 0)?
            }
            // Device bytes that no card moves are copied by the driver.
            (Setting::CudaApiPermitted, &[value]) => ensure(value != 0, Errno(libc::EOPNOTSUPP))?,
            (Setting::UseDeviceRdma | Setting::CudaApiPermitted, _) => return Err(INVALID),
        }
        Ok(())
    })
}
