//! Owners of libibverbs objects, for a card of any vendor.
#![allow(unsafe_code)]

mod channel;
mod device;
mod fork;
mod fork_safety;
mod gid;
mod library;
mod memory;
mod openings;
mod ordering;
mod port;
mod qp;
mod route;
mod sysfs;
mod window;

use std::{
    fmt::Display,
    io,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

pub(crate) use channel::Channel;
pub(crate) use device::{Device, with_room};
use fork::ForkGuard;
pub(crate) use fork_safety::ForkSafety;
pub(crate) use library::{Library, Needs, discover, open_port};
pub(crate) use memory::{MemoryRegion, ODP_OPERATIONS, Paging};
pub(crate) use port::{FULL_MEMBER, Port};
pub(crate) use qp::Qp;
pub(crate) use route::check_route;
use ucrux_rdma_core_sys::{Verbs, ibv_context};
use ucrux_uct::{Error, SetupError};
pub(crate) use window::{Binder, Window};

/// An open device.
pub(crate) struct Context {
    pub(crate) verbs: &'static Verbs,
    raw: NonNull<ibv_context>,
    /// Set once the device has refused to destroy something, which may therefore still be running.
    wedged: AtomicBool,
    fork_guard: Option<ForkGuard>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn as_ptr(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    /// Whether the device may still use memory that was given to a dropped object.
    pub(crate) fn is_wedged(&self) -> bool {
        self.wedged.load(Ordering::Relaxed)
    }

    /// Takes over what a verb just returned, or explains its null. `action` completes "cannot ...".
    ///
    /// # Safety
    ///
    /// `raw` is null or a new object of this device, which `destroy` destroys.
    pub(crate) unsafe fn own<T>(
        self: &Arc<Self>,
        action: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> i32,
    ) -> Result<Owned<T>, SetupError> {
        let raw = NonNull::new(raw).ok_or_else(|| failure(action, io::Error::last_os_error()))?;
        Ok(Owned {
            raw: Some(raw),
            destroy,
            context: Arc::clone(self),
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.fork_guard = None;
        // SAFETY: every object holds the context, so none is left to use it.
        unsafe { (self.verbs.close_device)(self.as_ptr()) };
    }
}

/// An object of a device. Its owner drops it before the objects that it was made from.
pub(crate) struct Owned<T> {
    /// `None` once destroyed.
    raw: Option<NonNull<T>>,
    destroy: unsafe extern "C" fn(*mut T) -> i32,
    context: Arc<Context>,
}

// SAFETY: it gives out only a raw pointer, and any thread may destroy an object.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut T {
        self.raw.expect("the object was not destroyed").as_ptr()
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.context.verbs
    }

    /// Destroys the object now. After a failure it is still there.
    pub(crate) fn destroy(&mut self) -> Result<(), Error> {
        // SAFETY: the object is live, and is forgotten once this succeeds.
        match self.raw.map(|raw| unsafe { (self.destroy)(raw.as_ptr()) }) {
            None | Some(0) => self.raw = None,
            Some(_) => return Err(Error::Io),
        }
        Ok(())
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.destroy().is_err() {
            let object = std::any::type_name::<T>();
            tracing::warn!(
                object,
                "the device refused to destroy an object; leaking it"
            );
            self.context.wedged.store(true, Ordering::Relaxed);
            std::mem::forget(Arc::clone(&self.context));
        }
    }
}

/// Checks the result of a verb that returns an error number.
pub(crate) fn check(action: impl Display, code: i32) -> Result<(), SetupError> {
    match code {
        0 => Ok(()),
        -1 => Err(failure(action, io::Error::last_os_error())),
        code => Err(failure(action, io::Error::from_raw_os_error(code.abs()))),
    }
}

/// Rings and registered memory are locked, so where that is limited, a verb's "out of memory" is
/// nearly always the limit.
pub(crate) fn failure(action: impl Display, error: io::Error) -> SetupError {
    explain(action, error, memlock_limit())
}

fn memlock_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Memlock).current
}

fn explain(action: impl Display, error: io::Error, limit: Option<u64>) -> SetupError {
    match error.raw_os_error() {
        Some(libc::EPERM) if limit.is_none() => SetupError::os(action, error),
        Some(libc::ENOMEM | libc::EPERM) => out_of_memory(format_args!("{action}: {error}"), limit),
        Some(libc::EOPNOTSUPP) => {
            let message = format!("cannot {action}: the device or its driver lacks the feature");
            SetupError::new(Error::Unsupported, message)
        }
        _ => SetupError::os(action, error),
    }
}

pub(crate) fn memlock_failure(action: impl Display) -> SetupError {
    out_of_memory(action, memlock_limit())
}

fn out_of_memory(action: impl Display, limit: Option<u64>) -> SetupError {
    let message = match limit.map(|bytes| bytes >> 10) {
        Some(limit) => format!(
            "cannot {action}; the locked-memory limit (RLIMIT_MEMLOCK) is {limit} KiB, raise it \
             with `ulimit -l unlimited`"
        ),
        None => format!(
            "cannot {action}; `ulimit -l` (RLIMIT_MEMLOCK) is not the cause, so the host, its \
             control group or the card is out of memory or queues; see the kernel's log"
        ),
    };
    SetupError::new(Error::LimitReached, message)
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<(), SetupError> {
    use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
    fcntl_getfl(descriptor)
        .and_then(|flags| fcntl_setfl(descriptor, flags | OFlags::NONBLOCK))
        .map_err(|error| SetupError::os("make the device's descriptor non-blocking", error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_memory_limit_is_blamed_only_if_there_is_one() {
        for code in [libc::ENOMEM, libc::EPERM] {
            let blames = [Some(1 << 20), None].map(|limit| {
                let error = explain("create a queue", io::Error::from_raw_os_error(code), limit);
                error.to_string().contains("raise it")
            });
            assert_eq!(blames, [true, false]);
        }
    }

    #[test]
    fn a_limit_is_named_with_its_fix() {
        for (code, fix) in [(libc::ENOMEM, "ulimit -l"), (libc::EMFILE, "ulimit -n")] {
            let error = check("create a queue", code).unwrap_err();
            assert_eq!(error.kind(), Error::LimitReached);
            assert!(error.to_string().contains(fix), "{error}");
        }
    }
}
