//! Peers that a socket introduces. Each has a connection of its own, which no address leads to.

use ucrux_uct::{Result, SetupError};

use super::{Engine, Phase};
use crate::{PeerId, WorkerAddress};

impl Engine {
    /// A peer, owned by an endpoint, whose address is yet to come; and its wire id.
    pub(crate) fn expect_peer(&mut self) -> Result<(PeerId, u32)> {
        let index = self.add_peer()?;
        let peer = &mut self.peers[index];
        (peer.phase, peer.owners) = (Phase::Wiring, 1);
        Ok((peer.id, peer.wire_id))
    }

    /// Whether the peer still waits for its address.
    pub(crate) fn is_expected(&self, id: PeerId) -> bool {
        let peer = self.peers.find(id).map(|index| &self.peers[index]);
        peer.is_ok_and(|peer| peer.phase == Phase::Wiring && peer.wireup.is_none())
    }

    /// Gives an expected peer the server's answer, unless the server's `HELLO` was quicker.
    pub(crate) fn meet_peer(&mut self, id: PeerId, answer: Result<(u32, WorkerAddress)>) {
        if !self.is_expected(id) {
            return;
        }
        let introduced = answer.and_then(|(wire_id, address)| {
            let introduced = self.introduce(id.index(), wire_id, address);
            (introduced.inspect_err(|error| tracing::warn!("{error}")))
                .map_err(|error| error.kind())
        });
        if let Err(cause) = introduced {
            self.end(id.index(), cause);
        }
    }

    /// The server's side of [`expect_peer`](Self::expect_peer) and [`meet_peer`](Self::meet_peer).
    pub(crate) fn accept_peer(
        &mut self,
        wire_id: u32,
        address: WorkerAddress,
    ) -> Result<(PeerId, u32), SetupError> {
        let (id, ours) = self.expect_peer()?;
        let introduced = self.introduce(id.index(), wire_id, address);
        introduced.inspect_err(|_| self.peers.remove(id.index()))?;
        Ok((id, ours))
    }

    fn introduce(
        &mut self,
        index: usize,
        wire_id: u32,
        address: WorkerAddress,
    ) -> Result<(), SetupError> {
        self.peers[index].remote_id = wire_id;
        self.locate(index, address)?;
        self.wire_up(index);
        Ok(())
    }

    pub(crate) fn note_stranger(&mut self) {
        self.tallies.dropped += 1;
    }
}
