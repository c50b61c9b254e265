//! Handles, the domain's lock, and the barrier that stops panics.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    marker::PhantomData,
    rc::Rc,
};

use crate::{
    abi::*,
    av::AddressVector,
    c::{self, Closing, Out},
    counter::Counter,
    cq::CompletionQueue,
    domain::Domain,
    eq::EventQueue,
    error::{BUSY, Errno, Result, ensure},
};

/// What a call gives when it succeeds: nothing, or a count.
pub(crate) trait Success {
    fn value(self) -> isize;
}

impl Success for () {
    #[inline]
    fn value(self) -> isize {
        0
    }
}

impl Success for usize {
    #[inline]
    fn value(self) -> isize {
        self as isize
    }
}

/// Runs `call`, and gives its result as C expects it. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub(crate) fn guard<S: Success>(call: impl FnOnce() -> Result<S>) -> isize {
    ucrux_ucs::ffi::guard(
        #[inline(always)]
        || call().map_or_else(|Errno(number)| -(number as isize), S::value),
        || -(FI_EOTHER as isize),
    )
}

/// The state of one class of a domain's objects.
pub(crate) trait Class: Sized {
    /// The structure that C sees, which starts with a `fid`.
    type Header;

    /// Undoes what the domain knows of the object, or refuses to have it closed.
    fn detach(_this: &Rc<Self>, _domain: &Domain) -> Result {
        Ok(())
    }
}

/// An object of a domain. Its reference counts and state are touched only under the domain's lock.
#[repr(C)]
pub(crate) struct Handle<T: Class> {
    pub(crate) header: T::Header,
    pub(crate) domain: Rc<Domain>,
    pub(crate) state: Rc<T>,
}

impl<T: Class> Handle<T> {
    /// Gives C a new object.
    pub(crate) fn open(out: Out<*mut Self>, header: T::Header, domain: &Rc<Domain>, state: Rc<T>) {
        let domain = Rc::clone(domain);
        let handle = Self {
            header,
            domain,
            state,
        };
        c::give(out, handle);
    }

    /// Runs `call` on the object with the domain to itself.
    #[inline(always)]
    pub(crate) fn enter<S: Success>(&self, call: impl FnOnce(&T) -> Result<S>) -> isize {
        guard(
            #[inline(always)]
            move || match self.domain.is_undisturbed() {
                true => call(&self.state),
                false => self.in_turn(call),
            },
        )
    }

    /// The same for a control call.
    pub(crate) fn control<S: Success>(&self, call: impl FnOnce(&T) -> Result<S>) -> c_int {
        guard(|| {
            let _turn = self.domain.take_control();
            call(&self.state)
        }) as c_int
    }

    #[inline(never)]
    fn in_turn<R>(&self, call: impl FnOnce(&T) -> R) -> R {
        let _turn = self.domain.take_turn();
        call(&self.state)
    }

    /// Its state, for another object of `domain` to keep.
    pub(crate) fn within(&self, domain: &Rc<Domain>) -> Result<&Rc<T>> {
        ensure(Rc::ptr_eq(&self.domain, domain), Errno(FI_EDOMAIN))?;
        Ok(&self.state)
    }

    /// The slot `close`. An object that another is bound to stays open.
    pub(crate) extern "C" fn close(this: Closing<Self>) -> c_int {
        // SAFETY: the domain's own handle keeps it alive, and is closed only after this returns.
        // Cloning the `Rc` instead would touch its count outside the lock.
        let domain = unsafe { &*Rc::as_ptr(&this.domain) };
        guard(|| {
            let _turn = domain.take_control();
            T::detach(&this.state, domain)?;
            ensure(Rc::strong_count(&this.state) == 1, BUSY)?;
            drop(this.take());
            Ok(())
        }) as c_int
    }
}

/// An argument that is null, or any of this provider's open objects. It has no constructor.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct AnyObject<'a>(*const fid, PhantomData<&'a fid>);

/// The objects that can be bound, polled or waited on.
pub(crate) enum Object<'a> {
    Queue(&'a Handle<CompletionQueue>),
    Counter(&'a Handle<Counter>),
    Vector(&'a Handle<AddressVector>),
    Events(&'a EventQueue),
}

impl<'a> AnyObject<'a> {
    pub(crate) fn get(self) -> Option<Object<'a>> {
        // SAFETY: an object starts with its `fid`, and each class is given to one type only.
        unsafe {
            Some(match self.0.as_ref()?.fclass {
                FI_CLASS_CQ => Object::Queue(&*self.0.cast()),
                FI_CLASS_CNTR => Object::Counter(&*self.0.cast()),
                FI_CLASS_AV => Object::Vector(&*self.0.cast()),
                FI_CLASS_EQ => Object::Events(&*self.0.cast()),
                _ => return None,
            })
        }
    }
}

impl fid {
    pub(crate) fn new(fclass: usize, context: *mut c_void, ops: &'static fi_ops) -> Self {
        Self {
            fclass,
            context,
            ops,
        }
    }
}
