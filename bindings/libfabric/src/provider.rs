//! The library's entry point, and the fabric.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    ffi::{CStr, c_int, c_void},
    sync::Arc,
};

use crate::{
    abi::*,
    c::{self, Closing, Out},
    domain, eq,
    error::{BUSY, INVALID, NO_MATCH, ensure},
    info::{self, Instances},
    object::{AnyObject, Object, guard},
};

/// The name of the provider, its fabric and its domain.
pub(crate) const NAME: &CStr = c"ucrux";

/// Whether a name, which may be left open, is that one.
pub(crate) fn is_our_name(name: Option<&CStr>) -> bool {
    name.is_none_or(|it| it == NAME)
}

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

pub(crate) static OPEN: Instances<()> = Instances::new();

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
    out: Out<*mut Fabric>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the name in a fabric's attributes is null or a string.
        ensure(is_our_name(unsafe { c::text(attr.name) }), NO_MATCH)?;
        let header = fid_fabric {
            fid: fid::new(FI_CLASS_FABRIC, context, &BASE),
            ops: &OPS,
            api_version: attr.api_version,
        };
        let users = Arc::default();
        OPEN.add(c::give(out, Fabric { header, users }), ());
        Ok(())
    }) as c_int
}

extern "C" fn close(fabric: Closing<Fabric>) -> c_int {
    guard(|| {
        ensure(Arc::strong_count(&fabric.users) == 1, BUSY)?;
        OPEN.remove(&*fabric);
        drop(fabric.take());
        Ok(())
    }) as c_int
}

unsafe extern "C" fn trywait(_: &Fabric, objects: *const AnyObject, count: c_int) -> c_int {
    guard(|| {
        // SAFETY: `fi_trywait` lists `count` open objects.
        let objects = unsafe { c::array(objects, count.try_into().or(Err(INVALID))?) }?;
        objects.iter().try_for_each(|it| match it.get() {
            Some(Object::Queue(queue)) => queue.try_wait(),
            Some(Object::Counter(counter)) => counter.try_wait(),
            Some(Object::Events(events)) => events.try_wait(),
            _ => Err(INVALID),
        })
    }) as c_int
}
