//! Completion counters.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    os::fd::AsFd,
    rc::Rc,
};

use crate::{
    abi::*,
    c::Out,
    domain::DomainHandle,
    error::{Errno, INVALID, NOT_OFFERED, Result, ensure},
    object::{Class, Handle, guard},
    wait::{self, Deadline, Waiter},
};

#[derive(Default)]
pub(crate) struct Counter {
    successes: Cell<u64>,
    failures: Cell<u64>,
    /// Both values as the caller last saw them.
    seen: Cell<(u64, u64)>,
    waiter: Option<Rc<Waiter>>,
}

impl Class for Counter {
    type Header = fid_cntr;
}

type This = Handle<Counter>;

impl Counter {
    #[inline]
    pub(crate) fn count(&self, succeeded: bool) {
        let count = if succeeded {
            &self.successes
        } else {
            &self.failures
        };
        count.update(|it| it.wrapping_add(1));
    }

    /// Whether it has moved since the caller last read it, or asked this.
    pub(crate) fn has_changed(&self) -> bool {
        self.seen.replace(self.values()) != self.values()
    }

    fn values(&self) -> (u64, u64) {
        (self.successes.get(), self.failures.get())
    }
}

impl This {
    pub(crate) fn try_wait(&self) -> Result {
        let counter = &self.state;
        let waiter = counter.waiter.as_ref().ok_or(INVALID)?;
        let has_changed = || counter.has_changed();
        self.domain.locked(|| waiter.arm(&self.domain, has_changed))
    }

    fn read(&self) -> (u64, u64) {
        let mut values = (0, 0);
        self.enter(|counter| {
            self.domain.progress();
            values = counter.values();
            counter.seen.set(values);
            Ok(())
        });
        values
    }

    fn change(&self, change: impl FnOnce(&Counter)) -> c_int {
        self.enter(|counter| {
            change(counter);
            Ok(())
        }) as c_int
    }
}

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    control: control as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_cntr = fi_ops_cntr {
    read: read as Slot,
    readerr: readerr as Slot,
    add: add as Slot,
    set: set as Slot,
    wait: wait as Slot,
    adderr: adderr as Slot,
    seterr: seterr as Slot,
    ..fi_ops_cntr::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    domain: &DomainHandle,
    attr: Option<&fi_cntr_attr>,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    domain.enter(|domain| {
        let attr = or_zeros(attr);
        ensure(attr.events == FI_CNTR_EVENTS_COMP, NOT_OFFERED)?;
        ensure(attr.flags == 0, INVALID)?;
        let counter = Counter {
            waiter: Waiter::new(domain, attr.wait_obj)?,
            ..Counter::default()
        };
        let fid = fid::new(FI_CLASS_CNTR, context, &BASE);
        This::open(out, fid_cntr { fid, ops: &OPS }, domain, Rc::new(counter));
        Ok(())
    })
}

extern "C" fn control(this: &This, command: c_int, out: Option<Out<c_int>>) -> c_int {
    guard(|| wait::query(this.state.waiter.as_ref().map(AsFd::as_fd), command, out)) as c_int
}

extern "C" fn read(this: &This) -> u64 {
    this.read().0
}

extern "C" fn readerr(this: &This) -> u64 {
    this.read().1
}

extern "C" fn add(this: &This, value: u64) -> c_int {
    this.change(|it| it.successes.update(|old| old.wrapping_add(value)))
}

extern "C" fn adderr(this: &This, value: u64) -> c_int {
    this.change(|it| it.failures.update(|old| old.wrapping_add(value)))
}

extern "C" fn set(this: &This, value: u64) -> c_int {
    this.change(|it| it.successes.set(value))
}

extern "C" fn seterr(this: &This, value: u64) -> c_int {
    this.change(|it| it.failures.set(value))
}

extern "C" fn wait(this: &This, threshold: u64, timeout: c_int) -> c_int {
    let (counter, domain) = (&this.state, &this.domain);
    guard(|| {
        let waiter = counter.waiter.as_ref().ok_or(INVALID)?;
        let failures = domain.locked(|| counter.failures.get());
        let is_reached = || counter.successes.get() >= threshold;
        let is_over = || is_reached() || counter.failures.get() != failures;
        let in_time = waiter.block(domain, &Deadline::after(timeout), is_over);
        ensure(in_time, Errno(libc::ETIMEDOUT))?;
        ensure(domain.locked(is_reached), Errno(FI_EAVAIL))
    }) as c_int
}
