//! A peer that speaks the wire format by hand, as `docs/wire-formats.md` gives it.

use std::cell::Cell;

use ucrux::{
    ucp::{Endpoint, EndpointState, WorkerAddress},
    uct::{self, Address, AmId},
};
use ucrux_gtest::{Log, Progress};

use super::fixture::{Node, only};

pub(crate) const TAGGED: u8 = 0;
pub(crate) const MESSAGE: u8 = 5;
pub(crate) const RTR: u8 = 7;
pub(crate) const DATA: u8 = 8;
pub(crate) const ACK: u8 = 9;
pub(crate) const HELLO: u8 = 14;
pub(crate) const GET: u8 = 18;
pub(crate) const SYNCHRONOUS: u8 = 20;

/// What a packet adds to the prefix of the one before it.
pub(crate) const NEXT_IN_SEQUENCE: u64 = 1 << 48;

pub(crate) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub(crate) fn word(packet: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(packet.as_chunks().0[index])
}

pub(crate) fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_le_bytes(), bytes].concat()
}

/// The address of a worker of this process with one interface.
pub(crate) fn address_of(worker: &[u8], device: &str, iface: &[u8]) -> Vec<u8> {
    let entry = [&[0], &field(device.as_bytes())[..], &field(iface)].concat();
    let process = [
        &std::process::id().to_le_bytes()[..],
        &field(rustix::system::uname().nodename().to_bytes()),
    ]
    .concat();
    let len = (WorkerAddress::PREFIX_LEN + process.len() + entry.len()) as u16;
    [b"\xa4", worker, &len.to_le_bytes(), &process, &entry].concat()
}

/// The address of the interface that `worker` has on `device`.
pub(crate) fn iface_of(worker: &WorkerAddress, device: &str) -> Address {
    let (bytes, name) = (worker.as_bytes(), field(device.as_bytes()));
    let at = bytes.windows(name.len()).position(|it| it == name).unwrap();
    let (len, rest) = bytes[at + name.len()..].split_first_chunk().unwrap();
    Address::from_bytes(&rest[..u16::from_le_bytes(*len).into()]).unwrap()
}

pub(crate) struct Mock {
    worker: uct::Worker,
    iface: uct::Iface,
    endpoint: uct::Endpoint,
    packets: [Log<Vec<u8>>; 21],
    /// For its next packet.
    pub(crate) prefix: Cell<u64>,
}

impl Mock {
    pub(crate) fn new(node: &Node) -> Self {
        Self::on(node, "shm", "memory")
    }

    pub(crate) fn on(node: &Node, transport: &str, device: &str) -> Self {
        let target = only(transport, device);
        let context = target.context();
        let worker = uct::Worker::new(&context).unwrap();
        let iface = worker.open_iface(&target.open_md(&context)).unwrap();
        let packets = std::array::from_fn(|kind| {
            let log = Log::new();
            let mut keep = log.sink();
            iface.set_am_handler(AmId::new(kind as u8), move |packet| keep(packet.to_vec()));
            log
        });
        let endpoint = iface.connect(&iface_of(&node.address(), device)).unwrap();
        Self {
            worker,
            iface,
            endpoint,
            packets,
            prefix: Cell::new(0),
        }
    }

    /// A mock that `node` has connected to.
    pub(crate) fn connected(node: &Node) -> (Self, Endpoint) {
        let mock = Self::new(node);
        let endpoint = node.connect(&mock.address()).unwrap();
        mock.prefix.set(word(&mock.next(node, HELLO), 2));
        mock.send_whole(node, HELLO, &mock.hello(4));
        (node, &mock).wait_until(|| endpoint.state() != EndpointState::Connecting);
        assert_eq!(endpoint.state(), EndpointState::Connected);
        (mock, endpoint)
    }

    pub(crate) fn address(&self) -> WorkerAddress {
        let address = address_of(b"WORKER!", "memory", self.iface.address().as_bytes());
        WorkerAddress::from_bytes(&address).unwrap()
    }

    /// The first `Hello` of a connection, in which it states `worker` as its id.
    pub(crate) fn introduction(&self, worker: &[u8], device: &str) -> Vec<u8> {
        let address = address_of(worker, device, self.iface.address().as_bytes());
        let state = words(&[4 << 32, 0, 77, 1, 1000 << 32, 1 << 20, 1 << 20, 0]);
        [state, field(&address)].concat()
    }

    /// Answers the first attempt of the node that has the id in `prefix` for it.
    pub(crate) fn hello(&self, version: u64) -> Vec<u8> {
        let halves = |low: u64, high: u64| high << 32 | low;
        let (ids, limits) = ([self.prefix.get(), 77], [1 << 20, 1 << 20]);
        let counts = [halves(1, 1), halves(0, 1000)];
        let state = words([ids, counts, limits].as_flattened());
        [
            words(&[halves(0, version)]),
            state,
            words(&[0]),
            field(self.address().as_bytes()),
        ]
        .concat()
    }

    /// Sends the next packet of its connection.
    pub(crate) fn send(&self, node: &Node, kind: u8, body: &[u8]) {
        let prefix = self.prefix.get();
        self.prefix.set(prefix.wrapping_add(NEXT_IN_SEQUENCE));
        self.send_whole(node, kind, &[&prefix.to_le_bytes(), body].concat());
    }

    /// The node runs only if there is no room otherwise.
    pub(crate) fn send_whole(&self, node: &Node, kind: u8, packet: &[u8]) {
        let send = || self.endpoint.am_bcopy(AmId::new(kind), |to| to.put(packet));
        (node, self).retry(send).unwrap();
    }

    /// The latest packet of this kind.
    pub(crate) fn next(&self, node: &Node, kind: u8) -> Vec<u8> {
        (node, self).wait_for(|| self.packets[usize::from(kind)].take().pop())
    }

    pub(crate) fn has(&self, kind: u8) -> bool {
        !self.packets[usize::from(kind)].is_empty()
    }
}

impl Progress for Mock {
    fn progress(&self) -> usize {
        self.worker.progress()
    }
}
