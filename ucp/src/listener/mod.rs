//! Connecting by socket address. The socket introduces the two workers, which then pick their paths
//! as they would from addresses. It carries their traffic only if nothing else connects them.

mod dial;
mod greeting;
mod socket;
mod sockets;

use std::{cell::RefCell, fmt, net::SocketAddr, rc::Rc};

use dial::Dial;
use greeting::{Answer, Greeting};
pub(crate) use sockets::Sockets;
use ucrux_ucs::sys::{Descriptor, Origin};
use ucrux_uct::{Error, SetupError};

use crate::{Endpoint, EndpointOptions, Worker, WorkerRef};

/// How a listener is made.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ListenerOptions {
    /// If not empty, clients with another [token](EndpointOptions::token) are rejected without the
    /// handler hearing of them. It crosses the network unencrypted.
    pub token: Vec<u8>,
}

/// Waits for clients at a socket address. Dropping it stops that, and leaves connections open.
pub struct Listener {
    worker: WorkerRef,
    key: usize,
    address: SocketAddr,
    origin: Origin,
}

/// A client that waits for an answer. Dropping this rejects it.
pub struct ConnectionRequest {
    worker: WorkerRef,
    /// `None` once answered.
    socket: Option<Descriptor>,
    client: SocketAddr,
    greeting: Greeting,
}

impl Worker {
    /// Listens at `address`, and calls `handler`, in progress, for each client. Port 0 picks a free
    /// port.
    pub fn listen(
        &self,
        address: SocketAddr,
        options: &ListenerOptions,
        handler: impl FnMut(ConnectionRequest) + 'static,
    ) -> Result<Listener, SetupError> {
        greeting::check_token(&options.token)?;
        let (socket, address) = socket::listen(address)
            .map_err(|error| SetupError::os(format_args!("listen at {address}"), error))?;
        let handler: Rc<RefCell<sockets::OnRequest>> = Rc::new(RefCell::new(handler));
        let key = self.with_sockets(|sockets| sockets.listen(socket, &options.token, &handler))?;
        Ok(Listener {
            worker: self.handle(),
            key,
            address,
            origin: Origin::current(),
        })
    }

    /// Connects to the [`Listener`] at `address`, without blocking. The endpoint can be used at
    /// once. It fails with `Rejected` if the server says no, and `Unreachable` if nobody listens.
    ///
    /// Each call makes a connection of its own.
    pub fn connect_socket(
        &self,
        address: SocketAddr,
        options: &EndpointOptions,
    ) -> Result<Endpoint, SetupError> {
        greeting::check_token(&options.token)?;
        let (peer, wire_id) = self.0.enter().expect_peer()?;
        let greeting = Greeting {
            wire_id,
            address: self.address(),
        };
        let frame = greeting.encode(&options.token);
        let endpoint = self.own(peer, options);
        let dial = |mut endpoint: Endpoint| {
            let dial = Dial::start(address, peer, frame)?;
            endpoint.socket_addresses = socket::local_address(&dial.socket).zip(Some(address));
            self.with_sockets(|it| it.dial(dial)).map(|()| endpoint)
        };
        endpoint
            .and_then(dial)
            .inspect_err(|_| self.endpoint(peer).abort())
    }

    fn with_sockets<R>(
        &self,
        action: impl FnOnce(&mut Sockets) -> Result<R, SetupError>,
    ) -> Result<R, SetupError> {
        self.0.enter().shared.deferred.poll_sockets();
        let mut sockets = self.0.sockets.borrow_mut();
        match &mut *sockets {
            Some(sockets) => action(sockets),
            none => action(none.insert(Box::new(Sockets::new(&self.transports)?))),
        }
    }
}

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// While it is paused, new clients wait in the system's queue. Those that it has taken from there
    /// still reach the handler.
    pub fn set_paused(&self, is_paused: bool) {
        if let Some(sockets) = &mut *self.worker.0.sockets.borrow_mut() {
            sockets.set_paused(self.key, is_paused);
        }
    }
}

impl ConnectionRequest {
    /// Where the client's socket is.
    pub fn client(&self) -> SocketAddr {
        self.client
    }

    /// Makes the connection. If no transport reaches the client, both sides learn so.
    pub fn accept(self) -> Result<Endpoint, SetupError> {
        let worker = self.worker.clone();
        self.accept_on(&worker)
    }

    /// Like [`accept`](Self::accept), for a worker other than the listener's.
    pub fn accept_on(mut self, worker: &WorkerRef) -> Result<Endpoint, SetupError> {
        let Greeting { wire_id, address } = self.greeting.clone();
        let mut engine = worker.0.enter();
        if let Some(socket) = &self.socket {
            socket::offer(socket, &address, false, &engine.shared);
        }
        let accepted = engine.accept_peer(wire_id, address);
        let answer = match &accepted {
            &Ok((_, wire_id)) => Answer::Accepted(Greeting {
                wire_id,
                address: engine.shared.address.clone(),
            }),
            Err(error) => Answer::Refused(SetupError::new(Error::Unreachable, error)),
        };
        drop(engine);
        let local = self.socket.as_ref().and_then(socket::local_address);
        self.answer(&answer);
        let mut endpoint = worker.own(accepted?.0, &EndpointOptions::default())?;
        endpoint.socket_addresses = local.zip(Some(self.client));
        Ok(endpoint)
    }

    /// Makes the client's endpoint fail with `Rejected`.
    pub fn reject(self) {}

    fn answer(&mut self, answer: &Answer) {
        if let Some(socket) = self.socket.take() {
            answer.send(&socket);
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            let mut sockets = self.worker.0.sockets.borrow_mut();
            let handler = sockets.as_mut().map(|sockets| sockets.stop(self.key));
            drop(sockets);
            drop(handler);
        }
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        self.answer(&Answer::Refused(Error::Rejected.into()));
    }
}

/// Leaves the token out.
impl fmt::Debug for ListenerOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenerOptions").finish_non_exhaustive()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectionRequest")
            .field(&self.client)
            .finish()
    }
}
