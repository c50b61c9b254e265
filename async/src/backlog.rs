//! A listener whose clients wait until they are asked for.

use std::{
    cell::{OnceCell, RefCell},
    collections::VecDeque,
    net::SocketAddr,
    rc::Rc,
};

use ucrux_ucp::{ConnectionRequest, Listener, ListenerOptions, SetupError, Worker};

/// Each client that waits here holds a descriptor, so further ones wait in the system's queue.
const MAX_WAITING: usize = 128;

pub(crate) struct Backlog(Rc<Clients>);

#[derive(Default)]
struct Clients {
    listener: OnceCell<Listener>,
    waiting: RefCell<VecDeque<ConnectionRequest>>,
}

impl Backlog {
    pub(crate) fn open(
        worker: &Worker,
        address: SocketAddr,
        options: &ListenerOptions,
    ) -> Result<Self, SetupError> {
        let clients = Rc::<Clients>::default();
        let weak = Rc::downgrade(&clients);
        let listener = worker.listen(address, options, move |request| {
            if let Some(clients) = weak.upgrade() {
                clients.change(|waiting| waiting.push_back(request));
            }
        })?;
        clients.listener.get_or_init(|| listener);
        Ok(Self(clients))
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.listener().address()
    }

    /// The client that has waited longest.
    pub(crate) fn pop(&self) -> Option<ConnectionRequest> {
        self.0.change(VecDeque::pop_front)
    }
}

impl Clients {
    fn listener(&self) -> &Listener {
        self.listener.get().expect("set before any client comes")
    }

    fn change<T>(&self, action: impl FnOnce(&mut VecDeque<ConnectionRequest>) -> T) -> T {
        let mut waiting = self.waiting.borrow_mut();
        let outcome = action(&mut waiting);
        self.listener().set_paused(waiting.len() >= MAX_WAITING);
        outcome
    }
}
