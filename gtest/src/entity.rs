//! The parties to a test, and their connections.

use std::{ops::Deref, rc::Rc};

use ucrux::uct::{
    Access, Address, AmId, Capabilities, Context, Endpoint, EndpointRef, EndpointState, Error,
    Iface, Md, Region, RemoteKey, Worker,
};

use crate::{Link, Log, Progress, payload, target};

/// One party: an interface with its own worker, memory domain and context.
#[derive(Debug)]
pub struct Entity {
    /// The interface.
    pub iface: Iface,
    /// Its worker.
    pub worker: Worker,
    /// Its memory domain.
    pub md: Md,
    /// Its context.
    pub context: Context,
    /// Each call of the error handler: the endpoint's user data, and the cause.
    pub failures: Log<(u64, Error)>,
    /// Each call of the peer-closed handler: the endpoint's user data.
    pub peer_closes: Log<u64>,
    paired: bool,
}

impl Entity {
    pub(crate) fn new(md: Md, context: Context, prefer_pairs: bool) -> Self {
        let worker = Worker::new(&context).unwrap();
        let iface = worker.open_iface(&md).unwrap();
        let (failures, peer_closes) = (Log::new(), Log::new());
        let log = failures.clone();
        iface.set_error_handler(move |endpoint, cause| log.push((endpoint.user_data(), cause)));
        let log = peer_closes.clone();
        iface.set_peer_closed_handler(move |endpoint| log.push(endpoint.user_data()));
        let capabilities = md.attributes().capabilities;
        Self {
            paired: prefer_pairs || !capabilities.contains(Capabilities::CONNECT_TO_IFACE),
            iface,
            worker,
            md,
            context,
            failures,
            peer_closes,
        }
    }

    /// Another entity on the same memory domain, so that keys and regions suit both.
    pub fn sibling(&self) -> Self {
        Self::new(self.md.clone(), self.context.clone(), self.paired)
    }

    /// Whether the transport has all of `capabilities`.
    pub fn has(&self, capabilities: Capabilities) -> bool {
        self.md.attributes().capabilities.contains(capabilities)
    }

    /// Skips the case unless the transport has all of `capabilities`.
    pub fn require(&self, capabilities: Capabilities) {
        target::require(self.md.attributes().capabilities, capabilities);
    }

    /// Whether its endpoints are made in pairs.
    pub fn is_paired(&self) -> bool {
        self.paired
    }

    /// The interface's counter `name`.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        self.iface.counters().get(name).expect("a known counter")
    }

    /// Keeps a copy of each message for `id`.
    pub fn record(&self, id: AmId) -> Log<Vec<u8>> {
        let messages = Log::new();
        let log = messages.clone();
        self.iface
            .set_am_handler(id, move |message| log.push(message.to_vec()));
        messages
    }

    /// A region for local use that holds `payload(seed, len)`.
    pub fn buffer(&self, seed: u64, len: usize) -> Region {
        let memory = payload(seed, len).into();
        self.md.register(memory, Access::empty()).unwrap()
    }

    /// Starts to connect to `peer`, without progress.
    pub fn connect(&self, peer: &Self) -> Connection {
        if !self.paired {
            let (endpoint, partner) = (self.iface.connect(peer.iface.address()).unwrap(), None);
            return Connection { endpoint, partner };
        }
        let (endpoint, near) = self.iface.create_endpoint().unwrap();
        let (partner, far) = peer.iface.create_endpoint().unwrap();
        endpoint.connect_to(&far).unwrap();
        partner.connect_to(&near).unwrap();
        let partner = Some(partner);
        Connection { endpoint, partner }
    }

    /// Connects to the entity at the other end of `link`, which calls this too. When it returns,
    /// both endpoints are connected.
    #[track_caller]
    pub fn connect_over(&self, link: &Link) -> Endpoint {
        let exchange = |address: &Address| {
            link.send(address.as_bytes());
            Address::from_bytes(&link.receive(self)).unwrap()
        };
        let endpoint = if self.paired {
            let (endpoint, address) = self.iface.create_endpoint().unwrap();
            endpoint.connect_to(&exchange(&address)).unwrap();
            endpoint
        } else {
            self.iface.connect(&exchange(self.iface.address())).unwrap()
        };
        self.wait_connected(&endpoint);
        link.meet(self);
        endpoint
    }
}

/// An endpoint, to which it dereferences.
#[derive(Debug)]
pub struct Connection {
    /// The endpoint.
    pub endpoint: Endpoint,
    /// The peer's end, where endpoints come in pairs.
    pub partner: Option<Endpoint>,
}

impl Deref for Connection {
    type Target = EndpointRef;

    fn deref(&self) -> &EndpointRef {
        &self.endpoint
    }
}

/// Two entities, or on `self` the same one twice, and an endpoint from one to the other.
#[derive(Debug)]
pub struct Pair {
    /// From the sender to the receiver.
    pub endpoint: Endpoint,
    /// The receiver's end, where endpoints come in pairs.
    pub partner: Option<Endpoint>,
    /// The side that receives, or is the target. It closes first, so the sender need not linger.
    pub receiver: Rc<Entity>,
    /// The side that sends, or initiates.
    pub sender: Rc<Entity>,
}

impl Pair {
    /// Connects the two, and waits until that is done.
    #[track_caller]
    pub fn new(sender: Rc<Entity>, receiver: Rc<Entity>) -> Self {
        let Connection { endpoint, partner } = sender.connect(&receiver);
        (&sender, &receiver).wait_connected(&endpoint);
        Self {
            endpoint,
            partner,
            sender,
            receiver,
        }
    }

    /// The same two entities with another endpoint.
    #[track_caller]
    pub fn another(&self) -> Self {
        Self::new(Rc::clone(&self.sender), Rc::clone(&self.receiver))
    }

    /// The same two entities in the opposite roles, with another endpoint.
    #[track_caller]
    pub fn reversed(&self) -> Self {
        Self::new(Rc::clone(&self.receiver), Rc::clone(&self.sender))
    }

    /// `len` zeroed bytes of the receiver, on which the sender may do anything.
    pub fn window(&self, len: usize) -> Window {
        self.expose(
            self.receiver
                .md
                .allocate(len, Access::READ_WRITE_ATOMIC)
                .unwrap(),
        )
    }

    /// Gives the sender the key of a region of the receiver.
    pub fn expose(&self, region: Region) -> Window {
        let key = self.sender.md.unpack_key(&region.pack_key()).unwrap();
        Window { key, region }
    }

    /// Asserts that neither side saw a failure.
    #[track_caller]
    pub fn assert_healthy(&self) {
        assert_eq!(self.sender.failures.take(), []);
        assert_eq!(self.receiver.failures.take(), []);
        assert_eq!(self.endpoint.state(), EndpointState::Connected);
    }
}

/// A region of a target, and the initiator's key to it.
#[derive(Debug)]
pub struct Window {
    /// The initiator's key.
    pub key: RemoteKey,
    /// The target's region.
    pub region: Region,
}
