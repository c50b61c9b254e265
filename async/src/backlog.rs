//! A listener whose clients wait until they are asked for.

use std::{cell::RefCell, collections::VecDeque, net::SocketAddr, rc::Rc};

use ucrux_ucp::{ConnectionRequest, Listener, ListenerOptions, SetupError, Worker};

/// Each waiting client holds a descriptor, so further ones are rejected.
const MAX_WAITING: usize = 512;

pub(crate) struct Backlog {
    listener: Listener,
    waiting: Rc<RefCell<VecDeque<ConnectionRequest>>>,
}

impl Backlog {
    pub(crate) fn open(
        worker: &Worker,
        address: SocketAddr,
        options: &ListenerOptions,
    ) -> Result<Self, SetupError> {
        let waiting = Rc::<RefCell<VecDeque<_>>>::default();
        let queue = Rc::clone(&waiting);
        let listener = worker.listen(address, options, move |request| {
            if queue.borrow().len() < MAX_WAITING {
                return queue.borrow_mut().push_back(request);
            }
            tracing::warn!("rejected a client, as {MAX_WAITING} are waiting; accept them sooner");
        })?;
        Ok(Self { listener, waiting })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// The client that has waited longest.
    pub(crate) fn pop(&self) -> Option<ConnectionRequest> {
        self.waiting.borrow_mut().pop_front()
    }
}
