//! Interfaces: the public handle here, and the core behind it in the submodules.

mod endpoints;
mod operations;
mod progress;
mod queues;
mod state;

use std::{fmt, os::fd::BorrowedFd, rc::Rc, task::Poll};

pub(crate) use state::{Counter, IfaceCore};

use crate::{
    Address, AmId, Attributes, Capabilities, Counters, Endpoint, EndpointRef, Error, Md, Message,
    Result, SetupError,
    transport::{Host, envelope::Kind},
    worker::WorkerCore,
};

/// One transport on one device, driven by one worker: it receives messages and owns endpoints.
///
/// Dropping it closes its endpoints and drops its handlers. Unfinished operations complete as
/// `Canceled` in the next progress call; [`flush`](Self::flush) first to let them finish.
pub struct Iface {
    core: Rc<IfaceCore>,
    address: Address,
}

/// Which ways a new connection may take, on a transport that the kernel routes.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// Any that reaches the peer.
    Any,
    /// Only those between the two interfaces' own devices.
    OwnDevice,
}

impl Iface {
    pub(crate) fn open(worker: &Rc<WorkerCore>, md: &Md) -> Result<Self, SetupError> {
        let core = Rc::new(IfaceCore::new(worker, md));
        let driver = md.driver().open_iface(Host(Rc::clone(&core)))?;
        let mut body = Vec::new();
        driver.pack_address(&mut body);
        core.install(driver);
        let address = Address(md.format().seal(Kind::Iface, &body).into());
        Ok(Self { core, address })
    }

    pub(crate) fn core(&self) -> &Rc<IfaceCore> {
        &self.core
    }

    /// Sets the number by which a higher layer knows it.
    #[doc(hidden)]
    pub fn set_label(&self, label: u8) {
        self.core.label.set(label);
    }

    /// The memory domain it was opened on.
    pub fn md(&self) -> &Md {
        &self.core.md
    }

    /// What it can do.
    pub fn attributes(&self) -> &Attributes {
        self.core.md.attributes()
    }

    /// The address to give to peers.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// An address for where room is scarce. It may lack routes that the full one has.
    pub fn short_address(&self) -> Result<Address> {
        let mut body = Vec::new();
        self.core.driver()?.pack_short_address(&mut body);
        Ok(Address(self.md().format().seal(Kind::Iface, &body).into()))
    }

    /// Fails, with the reason, if the interface at `peer` is out of this one's reach. It sends
    /// nothing, so the peer may still turn out to be gone.
    pub fn check_reachable(&self, peer: &Address) -> Result<(), SetupError> {
        let peer = self.md().format().unseal(Kind::Iface, peer.as_bytes())?;
        self.core.driver()?.check_reachable(peer)
    }

    /// Whether traffic to the interface at `peer` would never leave this host, although it could.
    #[doc(hidden)]
    pub fn stays_in_host(&self, peer: &Address) -> bool {
        let peer = self.md().format().unseal(Kind::Iface, peer.as_bytes());
        peer.is_ok_and(|peer| self.core.driver().is_ok_and(|it| it.stays_in_host(peer)))
    }

    /// Opens an endpoint to the interface at `peer`, without blocking. It can be used at once:
    /// while it is connecting, operations are accepted or give `NoResource`.
    ///
    /// The peer needs no endpoint to receive. Needs [`Capabilities::CONNECT_TO_IFACE`].
    pub fn connect(&self, peer: &Address) -> Result<Endpoint, SetupError> {
        self.connect_by(peer, Routing::Any)
    }

    /// The same, by the ways that `routing` allows.
    #[doc(hidden)]
    pub fn connect_by(&self, peer: &Address, routing: Routing) -> Result<Endpoint, SetupError> {
        let advice = "pair endpoints with create_endpoint and connect_to";
        self.require(Capabilities::CONNECT_TO_IFACE, advice)?;
        let peer = self.md().format().unseal(Kind::Iface, peer.as_bytes())?;
        let (endpoint, connected) = self.core.add_endpoint(|driver, id| match routing {
            Routing::Any => driver.connect(id, peer),
            Routing::OwnDevice => driver.connect_on_own_device(id, peer),
        })?;
        self.core.mark_paired(endpoint.id, connected);
        Ok(endpoint)
    }

    /// Whether it can [`adopt`](Self::adopt) a socket.
    #[doc(hidden)]
    pub fn can_adopt(&self) -> bool {
        self.core.driver().is_ok_and(|driver| driver.can_adopt())
    }

    /// Offers a TCP socket as a last way to the interface at `peer`, which must be offered the other
    /// end. Connect before the next progress call, and do not use the socket after that.
    #[doc(hidden)]
    pub fn adopt(&self, socket: BorrowedFd<'_>, peer: &Address) -> Result<(), SetupError> {
        let peer = self.md().format().unseal(Kind::Iface, peer.as_bytes())?;
        self.core.driver()?.adopt(socket, peer)
    }

    /// Creates one endpoint of a pair, and its address. Each side gives the other's address to
    /// [`EndpointRef::connect_to`]. Needs [`Capabilities::CONNECT_TO_ENDPOINT`].
    pub fn create_endpoint(&self) -> Result<(Endpoint, Address), SetupError> {
        self.require(Capabilities::CONNECT_TO_ENDPOINT, "use connect")?;
        let mut body = Vec::new();
        let (endpoint, ()) =
            (self.core).add_endpoint(|driver, id| driver.create_endpoint(id, &mut body))?;
        let address = self.md().format().seal(Kind::Endpoint, &body);
        Ok((endpoint, Address(address.into())))
    }

    /// Makes the interface at `peer` hear of a failure, when no endpoint to it can be opened to say so.
    #[doc(hidden)]
    pub fn hang_up(&self, peer: &Address, cause: Error) -> Result<(), SetupError> {
        let peer = self.md().format().unseal(Kind::Iface, peer.as_bytes())?;
        self.core.driver()?.hang_up(peer, cause)
    }

    fn require(&self, capability: Capabilities, advice: &str) -> Result<(), SetupError> {
        if self.attributes().capabilities.contains(capability) {
            return Ok(());
        }
        let message = format!(
            "{} does not connect that way; {advice}",
            self.md().transport()
        );
        Err(SetupError::new(Error::Unsupported, message))
    }

    /// Calls `handler` with each message for `id`. One endpoint's messages arrive in order. A
    /// message without a handler is dropped, logged and counted as `am_unhandled`.
    pub fn set_am_handler(&self, id: AmId, handler: impl FnMut(Message<'_>) + 'static) {
        self.core.ends_run.set(true);
        (self.core).set_handler(self.core.am_handler(id), Box::new(handler));
    }

    /// Removes the handler for `id`.
    pub fn clear_am_handler(&self, id: AmId) {
        self.core.ends_run.set(true);
        self.core.am_handler(id).set(None);
    }

    /// In a handler, asks that the messages behind this one wait for the next progress call.
    #[doc(hidden)]
    pub fn pause_delivery(&self) {
        self.core.ends_run.set(true);
        self.core.is_paused.set(true);
    }

    /// Calls `handler` once for each endpoint that fails. Without one, failures are logged.
    pub fn set_error_handler(&self, handler: impl FnMut(&EndpointRef, Error) + 'static) {
        self.core
            .set_handler(&self.core.on_error, Box::new(handler));
    }

    /// Calls `handler` once for each endpoint whose peer closes in good order.
    pub fn set_peer_closed_handler(&self, handler: impl FnMut(&EndpointRef) + 'static) {
        let slot = &self.core.on_peer_closed;
        self.core.set_handler(slot, Box::new(handler));
    }

    /// Whether every accepted operation of every endpoint has finished, as for
    /// [`EndpointRef::flush`]. Until then, progress and ask again. Pending requests that have not
    /// run are not waited for.
    pub fn flush(&self) -> Result<Poll<()>> {
        let flushed = self.core.driver()?.flush_iface()?;
        Ok(if self.core.has_operations() {
            Poll::Pending
        } else {
            flushed
        })
    }

    /// Does [`EndpointRef::fence`] on every endpoint.
    pub fn fence(&self) -> Result<()> {
        self.core.driver()?.fence(None)
    }

    /// The interface's counters: the core's, then the transport's own.
    pub fn counters(&self) -> Counters {
        let mut counters = self.core.counters();
        if let Ok(driver) = self.core.driver() {
            driver.counters(None, &mut counters);
        }
        counters
    }
}

impl Drop for Iface {
    fn drop(&mut self) {
        if !self.core.worker.origin.is_inherited() {
            self.core.close();
        }
    }
}

impl fmt::Debug for Iface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Iface").field(self.md()).finish()
    }
}
