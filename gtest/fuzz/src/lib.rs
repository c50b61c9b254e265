//! What the fuzz targets of ucp share. Its workers are on a simulated network, so no input reaches
//! a socket.

use ucrux_simulation::{Links, MemoryAccess, Network, Profile};
use ucrux_ucp::{Endpoint, Worker};

/// A network that delays nothing.
pub fn network(memory_access: MemoryAccess) -> Network {
    let profile = Profile {
        links: Links::One,
        memory_access,
        max_packet: 1024,
        send_queue: 4,
        max_delay: 0,
        refuses_copies: false,
        is_inter_host: false,
    };
    Network::new(profile, 0)
}

/// Two workers that serve one input after another, since making them costs far more than parsing.
pub struct Pair {
    pub network: Network,
    pub worker: Worker,
    pub peer: Worker,
}

impl Pair {
    pub fn new(memory_access: MemoryAccess) -> Self {
        let network = network(memory_access);
        let [worker, peer] = [(); 2].map(|()| Worker::new(&network.attach("").0).unwrap());
        Self {
            network,
            worker,
            peer,
        }
    }

    pub fn settle(&self) {
        self.network.settle(&[&self.worker, &self.peer]);
    }

    /// Closes `endpoint`, which must leave nothing behind for the next input.
    pub fn close(&self, endpoint: Endpoint) {
        drop(endpoint);
        self.settle();
        for worker in [&self.worker, &self.peer] {
            assert_eq!(worker.counters().get("peers"), Some(0));
        }
    }
}

/// `valid` as `changes` damage it: each of its bytes is exclusive-ored with one of those, and the
/// rest of those are appended. This reaches past random ids and secrets without a corpus.
pub fn damaged(valid: &[u8], changes: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    bytes.resize(valid.len().max(changes.len()), 0);
    (bytes.iter_mut().zip(changes)).for_each(|(byte, change)| *byte ^= change);
    bytes
}
