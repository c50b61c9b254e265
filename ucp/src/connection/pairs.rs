//! The wire-up of transports whose endpoints connect in pairs, one on each side.

use ucrux_uct::{self as uct, Address, Error, SetupError};

use super::{link::Lane, select::Ends, wireup::WiredLane};
use crate::{PeerId, context::ResourceId, engine::Shared, wire::PairState};

struct Pair {
    ends: Ends,
    /// `None` if it failed.
    endpoint: Option<(uct::Endpoint, Address)>,
    is_connected: bool,
    peer_is_connected: bool,
}

#[derive(Default)]
pub(super) struct Pairs {
    pairs: Vec<Pair>,
    /// Whether their states have changed since this was last cleared.
    pub(super) have_changed: bool,
}

impl Pairs {
    pub(super) fn states(&self) -> Vec<PairState<'_>> {
        let states = self.pairs.iter().map(|pair| PairState {
            sender: pair.ends.local,
            receiver: pair.ends.remote,
            is_connected: pair.is_connected,
            address: pair.endpoint.as_ref().map_or(&[], |(_, it)| it.as_bytes()),
        });
        states.collect()
    }

    /// The lane of a pair, once both of its endpoints are connected.
    pub(super) fn lane(
        &mut self,
        ends: Ends,
        peer: PeerId,
        shared: &Shared,
    ) -> Result<Option<Lane>, SetupError> {
        let pair = self.find_or_create(ends, peer, shared)?;
        let Some((endpoint, _)) = &pair.endpoint else {
            let message = "one of the two sides could not connect its endpoint; see its log";
            return Err(SetupError::new(Error::Unreachable, message));
        };
        Ok((pair.is_connected && pair.peer_is_connected).then(|| Lane::borrowing(endpoint, ends)))
    }

    /// It fails only the first time, and leaves a failed pair behind.
    fn find_or_create(
        &mut self,
        ends: Ends,
        peer: PeerId,
        shared: &Shared,
    ) -> Result<&mut Pair, SetupError> {
        if let Some(at) = self.pairs.iter().position(|pair| pair.ends == ends) {
            return Ok(&mut self.pairs[at]);
        }
        let iface = shared.iface(ends.local)?;
        self.have_changed = true;
        let pair = self.pairs.push_mut(Pair {
            ends,
            endpoint: None,
            is_connected: false,
            peer_is_connected: false,
        });
        let (endpoint, address) = iface.create_endpoint()?;
        endpoint.set_user_data(peer.to_bits());
        pair.endpoint = Some((endpoint, address));
        Ok(pair)
    }

    /// Connects our endpoint of a pair to the peer's.
    pub(super) fn learn(
        &mut self,
        theirs: &PairState<'_>,
        peer: PeerId,
        shared: &Shared,
    ) -> Result<(), SetupError> {
        let (local, remote) = (theirs.receiver, theirs.sender);
        let pair = self.find_or_create(Ends { local, remote }, peer, shared)?;
        pair.peer_is_connected |= theirs.is_connected;
        let is_settled = pair.is_connected && !theirs.address.is_empty();
        let (Some((endpoint, _)), false) = (&pair.endpoint, is_settled) else {
            return Ok(());
        };
        let connected = Address::from_bytes(theirs.address).and_then(|it| endpoint.connect_to(&it));
        pair.is_connected = connected.is_ok();
        pair.endpoint.take_if(|_| connected.is_err());
        self.have_changed = true;
        connected
    }

    /// The endpoints that are connected.
    pub(super) fn take_connected(&mut self) -> impl Iterator<Item = WiredLane> {
        let connected = self.pairs.drain(..).filter(|it| it.is_connected);
        connected.filter_map(|it| {
            Some(WiredLane {
                lane: Lane::owning(it.endpoint?.0, it.ends),
                is_usable: it.peer_is_connected,
            })
        })
    }

    /// Fails the pair that has `endpoint`, and gives its resource.
    pub(super) fn fail(&mut self, endpoint: &uct::EndpointRef) -> Option<ResourceId> {
        self.pairs.iter_mut().find_map(|pair| {
            let failed = pair.endpoint.take_if(|(it, _)| **it == *endpoint);
            failed.map(|_| pair.ends.local)
        })
    }
}
