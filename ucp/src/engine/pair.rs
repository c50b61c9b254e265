//! The wire-up of transports whose endpoints connect in pairs, one on each side.

use ucrux_uct::{self as uct, Address, Error, Result, SetupError};

use super::{Engine, hello::PairState, lane::Lane};

pub(super) struct Pair {
    pub(super) ends: (usize, usize),
    /// `None` if it failed.
    pub(super) endpoint: Option<(uct::Endpoint, Address)>,
    is_connected: bool,
    peer_is_connected: bool,
}

impl Pair {
    pub(super) fn state(&self) -> PairState<'_> {
        PairState {
            ends: self.ends,
            is_connected: self.is_connected,
            address: self.endpoint.as_ref().map_or(&[], |(_, it)| it.as_bytes()),
        }
    }
}

impl Engine {
    /// The lane of a pair, once both of its endpoints are connected.
    pub(super) fn paired_lane(
        &mut self,
        index: usize,
        ends: (usize, usize),
    ) -> Result<Option<Lane>, SetupError> {
        let pair = self.pair(index, ends)?;
        let Some((endpoint, _)) = &pair.endpoint else {
            let message = "one of the two sides could not connect its endpoint; see its log";
            return Err(SetupError::new(Error::Unreachable, message));
        };
        let handle = (pair.is_connected && pair.peer_is_connected).then(|| endpoint.handle());
        Ok(handle.map(|handle| Lane::new(handle, None, &self.ifaces[ends.0], ends)))
    }

    /// Finds or makes a pair. It fails only the first time, and leaves a failed pair behind.
    fn pair(&mut self, index: usize, ends: (usize, usize)) -> Result<&mut Pair, SetupError> {
        let peer = &mut self.peers[index];
        let wireup = peer.wireup.as_mut().expect("the peer was located");
        if let Some(at) = wireup.pairs.iter().position(|pair| pair.ends == ends) {
            return Ok(&mut wireup.pairs[at]);
        }
        wireup.owes_hello = true;
        let pair = wireup.pairs.push_mut(Pair {
            ends,
            endpoint: None,
            is_connected: false,
            peer_is_connected: false,
        });
        let (endpoint, address) = self
            .ifaces
            .get(ends.0)
            .ok_or(Error::Protocol)?
            .create_endpoint()?;
        endpoint.set_user_data(peer.id.to_bits());
        pair.endpoint = Some((endpoint, address));
        Ok(pair)
    }

    pub(super) fn learn_pair(
        &mut self,
        index: usize,
        ends: (usize, usize),
        is_connected: bool,
        address: &[u8],
    ) {
        let changed = self.pair(index, ends).and_then(|pair| {
            pair.peer_is_connected |= is_connected;
            let (Some((endpoint, _)), false) =
                (&pair.endpoint, pair.is_connected && !address.is_empty())
            else {
                return Ok(false);
            };
            let connected = Address::from_bytes(address).and_then(|it| endpoint.connect_to(&it));
            pair.is_connected = connected.is_ok();
            pair.endpoint.take_if(|_| connected.is_err());
            connected.map(|()| true)
        });
        match changed {
            Ok(changed) => self.wireup(index).owes_hello |= changed,
            Err(error) => self.wireup(index).give_up(ends.0, error),
        }
    }
}
