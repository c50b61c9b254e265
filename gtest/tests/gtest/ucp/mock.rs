//! A peer that speaks the wire format by hand, as `docs/ucp.md` gives it, over shared memory.

use ucrux::{
    ucp::{Endpoint, EndpointState, WorkerAddress},
    uct::{self, Address, AmId},
};
use ucrux_gtest::{Log, Progress};

use super::fixture::{Node, only};

pub(crate) const COMPACT: u8 = 0;
pub(crate) const MESSAGE: u8 = 1;
pub(crate) const CLEAR: u8 = 5;
pub(crate) const DATA: u8 = 6;
pub(crate) const GET: u8 = 12;
pub(crate) const HELLO: u8 = 14;

pub(crate) fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub(crate) fn word(packet: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(packet.as_chunks().0[index])
}

pub(crate) fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_le_bytes(), bytes].concat()
}

/// What comes before the interface's address, in that of a worker with only shared memory.
pub(crate) const ADDRESS_HEAD: &[u8] = b"\xa1WORKER!\x01\x00\x06\x00memory";

pub(crate) struct Mock {
    worker: uct::Worker,
    iface: uct::Iface,
    endpoint: uct::Endpoint,
    packets: [Log<Vec<u8>>; 19],
    /// The number by which the node knows it.
    wire_id: u32,
}

impl Mock {
    pub(crate) fn new(node: &Node) -> Self {
        let target = only("shm", "memory");
        let context = target.context();
        let worker = uct::Worker::new(&context).unwrap();
        let iface = worker.open_iface(&target.open_md(&context)).unwrap();
        let packets = std::array::from_fn(|kind| {
            let log = Log::new();
            let mut keep = log.sink();
            iface.set_am_handler(AmId::new(kind as u8), move |packet| keep(packet.to_vec()));
            log
        });
        let address = Address::from_bytes(&node.address().as_bytes()[ADDRESS_HEAD.len() + 2..]);
        let endpoint = iface.connect(&address.unwrap()).unwrap();
        Self {
            worker,
            iface,
            endpoint,
            packets,
            wire_id: 0,
        }
    }

    /// A mock that `node` has connected to.
    pub(crate) fn connected(node: &Node) -> (Self, Endpoint) {
        let mut mock = Self::new(node);
        let address = mock.address();
        let endpoint = node.connect(&address).unwrap();
        mock.wire_id = word(&mock.next(node, HELLO), 1) as u32;
        let state = words(&[77, 1, 1, 0, 1 << 20, 1 << 20, 1000]);
        mock.send(node, HELLO, 1, &[state, field(address.as_bytes())].concat());
        (node, &mock).wait_until(|| endpoint.state() != EndpointState::Connecting);
        assert_eq!(endpoint.state(), EndpointState::Connected);
        (mock, endpoint)
    }

    pub(crate) fn address(&self) -> WorkerAddress {
        let entry = field(self.iface.address().as_bytes());
        WorkerAddress::from_bytes(&[ADDRESS_HEAD, &entry].concat()).unwrap()
    }

    /// Sends a packet. The node runs only if there is no room otherwise.
    pub(crate) fn send(&self, node: &Node, kind: u8, argument: u32, body: &[u8]) {
        let packet = [&self.wire_id.to_le_bytes(), &argument.to_le_bytes(), body].concat();
        let send = || {
            self.endpoint
                .am_bcopy(AmId::new(kind), |to| to.put(&packet))
        };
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
