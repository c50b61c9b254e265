//! Requests that wait for send resources.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
};

use ucrux_ucs::arbiter::{Element, Link};

use crate::EndpointRef;

/// What a pending request did with its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// It finished, or gave up, and leaves the queue.
    Done,
    /// It sent a part. It stays first, and runs again after the other endpoints' turns.
    Again,
    /// It got `NoResource`. It stays first, and runs again when resources return.
    Blocked,
}

/// A request to run when its endpoint can send again.
///
/// Creating it allocates; queuing it, any number of times, does not. Clones are the same request.
///
/// When its endpoint fails, is cancelled or is closed, a queued request runs one last time, in
/// which its sends return the cause, and then leaves the queue whatever it returns.
#[derive(Clone)]
pub struct Pending(Rc<Node>);

type Run = dyn FnMut(&EndpointRef) -> Step;

struct Node {
    link: Link<Queued>,
    queued: Cell<bool>,
    run: RefCell<Box<Run>>,
}

impl Pending {
    /// A request that calls `run` at each of its turns.
    pub fn new(run: impl FnMut(&EndpointRef) -> Step + 'static) -> Self {
        Self(Rc::new(Node {
            link: Link::default(),
            queued: Cell::new(false),
            run: RefCell::new(Box::new(run)),
        }))
    }

    /// Whether it is in a queue. It is while it runs, too.
    pub fn is_queued(&self) -> bool {
        self.0.queued.get()
    }
}

/// Requests are equal if one is a clone of the other.
impl PartialEq for Pending {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pending {}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queued = self.is_queued();
        f.debug_struct("Pending").field("queued", &queued).finish()
    }
}

/// A request as the arbiter holds it. Keeping this type private keeps the link out of users' reach.
#[derive(Clone, Debug)]
pub(crate) struct Queued(Pending);

impl Queued {
    pub(crate) fn new(request: &Pending) -> Self {
        request.0.queued.set(true);
        Self(request.clone())
    }

    /// A request is in one queue and marked as queued while it runs, so this never nests.
    pub(crate) fn run(&self, endpoint: &EndpointRef) -> Step {
        (self.0.0.run.borrow_mut())(endpoint)
    }

    pub(crate) fn release(&self) -> Pending {
        self.0.0.queued.set(false);
        self.0.clone()
    }
}

impl Element for Queued {
    fn link(&self) -> &Link<Self> {
        &self.0.0.link
    }
}
