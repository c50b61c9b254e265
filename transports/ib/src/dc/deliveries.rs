//! Which work in flight a closing interface must wait for.

use std::sync::Mutex;

use ahash::AHashMap;
use ucrux_ucs::lock;
use ucrux_uct::transport::EndpointId;

use super::notice::Contact;

/// The open DC interfaces of this process. An address does not tell whose it is.
static IN_THIS_PROCESS: Mutex<Vec<Contact>> = Mutex::new(Vec::new());

/// The peers of closed endpoints whose work may still be in flight.
pub(super) struct Deliveries {
    own: Contact,
    closed: AHashMap<EndpointId, Contact>,
}

impl Deliveries {
    pub(super) fn new(own: Contact) -> Self {
        lock(&IN_THIS_PROCESS).push(own);
        let closed = AHashMap::new();
        Self { own, closed }
    }

    /// Notes an endpoint that is closed with work in flight. `senders` are all that have some.
    pub(super) fn add_closed(
        &mut self,
        id: EndpointId,
        peer: Contact,
        senders: impl Iterator<Item = EndpointId>,
    ) {
        if self.closed.len() == self.closed.capacity() {
            let kept = senders.filter_map(|id| self.closed.remove_entry(&id));
            self.closed = kept.collect();
            let len = self.closed.len();
            self.closed.reserve(len);
        }
        self.closed.insert(id, peer);
    }

    pub(super) fn peer_of_closed(&self, id: EndpointId) -> Option<Contact> {
        self.closed.get(&id).copied()
    }

    /// The closed endpoint has lost work, so the rest must not arrive.
    pub(super) fn forget(&mut self, id: EndpointId) -> Option<Contact> {
        self.closed.remove(&id)
    }

    /// The work for `peer` will never be answered.
    pub(super) fn give_up(&mut self, peer: Contact) {
        self.closed.retain(|_, it| *it != peer);
    }

    pub(super) fn is_in_this_process(peer: Contact) -> bool {
        lock(&IN_THIS_PROCESS).contains(&peer)
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        lock(&IN_THIS_PROCESS).retain(|it| *it != self.own);
    }
}
