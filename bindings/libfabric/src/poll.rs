//! Poll sets, which say which of their completion queues and counters have news.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    rc::Rc,
};

use crate::{
    abi::*,
    c::{self, Out},
    counter::Counter,
    cq::CompletionQueue,
    domain::DomainHandle,
    error::{Errno, INVALID, Result, ensure},
    object::{AnyObject, Class, Handle, Object},
};

#[derive(Default)]
pub(crate) struct PollSet {
    /// Each with the context that it was opened with.
    members: RefCell<Vec<(Member, *mut c_void)>>,
}

impl Class for PollSet {
    type Header = fid_poll;
}

type This = Handle<PollSet>;

enum Member {
    Queue(Rc<CompletionQueue>),
    Counter(Rc<Counter>),
}

impl Member {
    fn of(set: &This, object: AnyObject) -> Result<(Self, *mut c_void)> {
        let (member, fid) = match object.get() {
            Some(Object::Queue(it)) => {
                (Self::Queue(it.within(&set.domain)?.clone()), it.header.fid)
            }
            Some(Object::Counter(it)) => (
                Self::Counter(it.within(&set.domain)?.clone()),
                it.header.fid,
            ),
            _ => return Err(INVALID),
        };
        Ok((member, fid.context))
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Queue(this), Self::Queue(other)) => Rc::ptr_eq(this, other),
            (Self::Counter(this), Self::Counter(other)) => Rc::ptr_eq(this, other),
            _ => false,
        }
    }

    fn has_news(&self) -> bool {
        match self {
            Self::Queue(queue) => !queue.is_empty(),
            Self::Counter(counter) => counter.has_changed(),
        }
    }
}

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_poll = fi_ops_poll {
    poll: poll as Slot,
    poll_add: add as Slot,
    poll_del: remove as Slot,
    ..fi_ops_poll::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    domain: &DomainHandle,
    _: *const c_void,
    out: Out<*mut This>,
) -> c_int {
    domain.enter(|domain| {
        let fid = fid::new(FI_CLASS_POLL, std::ptr::null_mut(), &BASE);
        This::open(out, fid_poll { fid, ops: &OPS }, domain, Rc::default());
        Ok(())
    })
}

unsafe extern "C" fn poll(this: &This, out: *mut *mut c_void, count: c_int) -> c_int {
    this.enter(|set| {
        // SAFETY: `fi_poll` has room for `count` contexts.
        let out = unsafe { c::room(out, count.try_into().or(Err(INVALID))?) };
        this.domain.progress();
        let members = set.members.borrow();
        let news = members.iter().filter(|(it, _)| it.has_news());
        let written = (out.iter_mut().zip(news)).map(|(out, &(_, context))| out.write(context));
        Ok(written.fold(0usize, |count, _| count + 1))
    }) as c_int
}

extern "C" fn add(this: &This, object: AnyObject, _flags: u64) -> c_int {
    this.control(|set| {
        let (new, mut members) = (Member::of(this, object)?, set.members.borrow_mut());
        let is_new = !members.iter().any(|(it, _)| it.is(&new.0));
        ensure(is_new, Errno(libc::EALREADY))?;
        members.push(new);
        Ok(())
    })
}

extern "C" fn remove(this: &This, object: AnyObject, _flags: u64) -> c_int {
    this.control(|set| {
        let (old, _) = Member::of(this, object)?;
        set.members.borrow_mut().retain(|(it, _)| !it.is(&old));
        Ok(())
    })
}
