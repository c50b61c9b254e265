//! The library's entry point, and the fabric.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    ffi::{CStr, c_int, c_void},
    sync::Arc,
};

use crate::{
    abi::*,
    counter::Counter,
    cq::CompletionQueue,
    domain,
    eq::{self, EventQueue},
    error::{BUSY, INVALID, NO_MATCH, ensure},
    info,
    object::{Handle, array, guard},
};

/// The name of the provider, its fabric and its domain.
pub(crate) const NAME: &CStr = c"ucrux";

/// libfabric writes into the provider's description.
struct Description(UnsafeCell<fi_provider>);

// SAFETY: this library never reads or writes it.
unsafe impl Sync for Description {}

static DESCRIPTION: Description = Description(UnsafeCell::new(fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // A ceiling. The ABI only grows within a major version, and every table states its size.
    fi_version: version(2, 0xffff),
    context: [0; 4],
    name: NAME.as_ptr(),
    getinfo: info::getinfo as Slot,
    fabric: open as Slot,
    cleanup: std::ptr::null(),
}));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo's versions are numbers"),
    }
}

/// What libfabric calls after loading the library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    DESCRIPTION.0.get()
}

#[repr(C)]
pub(crate) struct Fabric {
    pub(crate) header: fid_fabric,
    /// Each domain and event queue holds a clone.
    pub(crate) users: Arc<()>,
}

const BASE: fi_ops = fi_ops {
    close: close as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_fabric = fi_ops_fabric {
    domain: domain::open as Slot,
    eq_open: eq::open as Slot,
    trywait: trywait as Slot,
    ..fi_ops_fabric::UNSUPPORTED
};

unsafe extern "C" fn open(
    attr: &fi_fabric_attr,
    out: *mut *mut Fabric,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        ensure(info::is_our_name(attr.name), NO_MATCH)?;
        let header = fid_fabric {
            fid: fid::new(FI_CLASS_FABRIC, context, &BASE),
            ops: &OPS,
            api_version: attr.api_version,
        };
        let users = Arc::default();
        *out = Box::into_raw(Box::new(Fabric { header, users }));
        Ok(())
    }) as c_int
}

unsafe extern "C" fn close(fabric: *mut Fabric) -> c_int {
    guard(|| {
        ensure(Arc::strong_count(&(*fabric).users) == 1, BUSY)?;
        drop(Box::from_raw(fabric));
        Ok(())
    }) as c_int
}

unsafe extern "C" fn trywait(_: &Fabric, objects: *const *const fid, count: c_int) -> c_int {
    guard(|| {
        let objects = array(objects, count.try_into().or(Err(INVALID))?)?;
        objects.iter().try_for_each(|&it| match (*it).fclass {
            FI_CLASS_CQ => (*it.cast::<Handle<CompletionQueue>>()).try_wait(),
            FI_CLASS_CNTR => (*it.cast::<Handle<Counter>>()).try_wait(),
            FI_CLASS_EQ => (*it.cast::<EventQueue>()).try_wait(),
            _ => Err(INVALID),
        })
    }) as c_int
}
