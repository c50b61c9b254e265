//! Finding or making the connection for an address, a `Hello` or a listener's client.

use ucrux_uct::{self as uct, Error, Result, SetupError};

use super::{Engine, Peer};
use crate::{
    EndpointOptions, PeerId, WorkerAddress,
    connection::{self, Connection, State},
    context::ResourceId,
    protocol::Holds,
    wire::{Hello, WireId},
};

impl Engine {
    /// Finds or makes the connection for a new endpoint to `address`.
    pub(crate) fn connect(
        &mut self,
        address: &WorkerAddress,
        options: &EndpointOptions,
    ) -> Result<PeerId, SetupError> {
        let mut is_lazy = options.lazy;
        let id = match self.peers.for_endpoint(address, options.separate) {
            Ok(id) if !self.shared.is_closed => id,
            Ok(_) => return Err(Error::Closed.into()),
            Err(ordinal) => match self.withdrawn(address, ordinal) {
                Some(withdrawn) => {
                    // Its `Hello` has left already.
                    is_lazy = false;
                    self.peers.replace(withdrawn, &self.shared)?
                }
                None => {
                    let id = self.add_located(address.clone(), ordinal)?;
                    self.peers.list(id, address.worker, ordinal);
                    self.peers.review_hold_back(id);
                    id
                }
            },
        };
        let (connection, shared) = (&mut self.peers[id].connection, &mut self.shared);
        match address.worker == shared.address.worker {
            true => connection.holds.own(),
            false => Holds::take(connection, shared),
        }
        if !is_lazy {
            connection.wire_up(shared);
        }
        Ok(id)
    }

    /// The connection that one to `address` would take over.
    fn withdrawn(&self, address: &WorkerAddress, ordinal: u32) -> Option<PeerId> {
        let newest = &self
            .peers
            .listed((address.worker, ordinal))
            .next()?
            .connection;
        (newest.is_withdrawn() && !newest.contradicts(address)).then(|| newest.peer())
    }

    fn add_located(&mut self, address: WorkerAddress, ordinal: u32) -> Result<PeerId, SetupError> {
        let id = self.peers.add(&mut self.shared)?;
        let located = self.peers[id]
            .connection
            .locate(address, ordinal, &self.shared);
        located.inspect_err(|_| self.peers.remove(id, &mut self.shared))?;
        Ok(id)
    }

    pub(crate) fn on_hello(&mut self, resource: ResourceId, packet: &[u8]) {
        let hello = Hello::read(packet).inspect_err(|error| {
            if error.kind() == Error::VersionMismatch && self.shared.count_dropped() {
                tracing::warn!("{error}");
            }
        });
        let hello = match hello {
            Ok(hello) => hello,
            Err(error) if error.kind() == Error::VersionMismatch => return,
            Err(_) => return self.shared.counters.dropped += 1,
        };
        if let Some(id) = self.withdrawn_for(&hello) {
            if !hello.is_held() {
                return (self.peers[id].connection).send_withdrawal(hello.from, &mut self.shared);
            }
            if let Err(error) = self.peers.replace(id, &self.shared) {
                return (self.shared)
                    .warn(format_args!("cannot connect to {}: {error}", hello.address));
            }
        }
        let early = (hello.alias).filter(|&it| hello.is_held() && self.peers.is_first_hold(it));
        let is_live = self.route_hello(hello, resource);
        if let (false, Some(alias)) = (is_live, early) {
            self.take_early_packets(alias, resource);
        }
    }

    /// The withdrawn connection that the sender of `hello` takes for its peer.
    fn withdrawn_for(&self, hello: &Hello<'_>) -> Option<PeerId> {
        let id = self.withdrawn(&hello.address, hello.ordinal)?;
        let link = &self.peers[id].connection.link;
        let fits = hello.to.is_none_or(|to| to == link.own_id)
            && link.remote_id().is_none_or(|from| from == hello.from);
        fits.then_some(id)
    }

    /// Sends complete on an early connection until it hears of its refusal, so their packets get a
    /// connection of their own.
    fn take_early_packets(&mut self, alias: WireId, resource: ResourceId) {
        if self.peers.free_alias(alias)
            && let Ok(id) = self.peers.add(&mut self.shared)
        {
            self.peers[id].connection.receive_only(resource);
            self.peers[id].is_unreported = true;
            self.peers.add_alias(id, alias);
            self.peers.linger(id, &mut self.shared);
        }
    }

    /// Returns whether `hello` has found a connection that had not ended.
    fn route_hello(&mut self, hello: Hello<'_>, resource: ResourceId) -> bool {
        let answered = hello.to.and_then(|to| self.with_wire_id(to));
        if let Some(id) = answered.map(|it| it.connection.peer()) {
            self.peers[id].connection.meet(hello.from, &mut self.shared);
        }
        let Some(id) = self.sender_of(&hello, resource) else {
            self.shared.counters.dropped += 1;
            self.fail_if_misaddressed(&hello);
            let unsent = connection::refuse(hello, &mut self.shared);
            self.deliver_abort(unsent);
            return false;
        };
        if let Some(alias) = hello.alias {
            self.peers.add_alias(id, alias);
        }
        let peer = &mut self.peers[id];
        let is_own = hello.address.worker == self.shared.address.worker;
        let had_ended = matches!(peer.connection.link.state, State::Ended(_));
        match peer.connection.on_hello(hello, resource, &mut self.shared) {
            // A worker takes no hold on a connection to itself.
            Ok(()) if is_own => peer.send_queued(&mut self.shared),
            Ok(()) => peer.on_hello(&mut self.shared),
            Err(error) => {
                let cause = error.kind();
                peer.connection.failure = Some(error);
                self.cut_off(id, cause);
            }
        }
        !had_ended
    }

    /// Ends the connection that `hello` answers, if its address was not the answering worker's. No
    /// other answer would ever come.
    fn fail_if_misaddressed(&mut self, hello: &Hello<'_>) {
        let answered = hello.to.and_then(|to| self.with_wire_id(to));
        if let Some(connection) = answered.map(|peer| &peer.connection)
            && connection.is_unanswered()
            && connection.contradicts(&hello.address)
        {
            tracing::warn!(
                "{} has answered at an address that is not its own; pass exactly the bytes \
                 that the peer produced",
                hello.address
            );
            let id = connection.peer();
            self.cut_off(id, Error::Unreachable);
        }
    }

    /// The peer whose connection has this side's wire id `id`.
    fn with_wire_id(&mut self, id: WireId) -> Option<&Peer> {
        let peer = self.peers.at(id.index()).map(|it| &*it);
        peer.filter(|it| it.connection.link.own_id == id)
    }

    /// The connection that a `Hello` continues, or else a new one.
    fn sender_of(&mut self, hello: &Hello<'_>, resource: ResourceId) -> Option<PeerId> {
        let transport = self.shared.resource(resource).md.transport();
        (hello.address.entries()).find(|(_, entry)| entry.address.transport() == transport)?;
        let fits = |connection: &&Connection| {
            let is_listening = match connection.link.state {
                State::Ended(_) => connection.is_unmet(),
                State::Draining(cause) => cause != Error::Closed && hello.alias.is_some(),
                _ => true,
            };
            is_listening
                && connection
                    .link
                    .remote_id()
                    .is_none_or(|id| id == hello.from)
                && !connection.contradicts(&hello.address)
        };
        if let Some(to) = hello.to {
            let named = self.with_wire_id(to).map(|peer| &peer.connection);
            return named.filter(fits).map(Connection::peer);
        }
        let key = (hello.address.worker, hello.ordinal);
        let listed = || self.peers.listed(key).map(|peer| &peer.connection);
        // The peer takes the first `Hello` that it gets for its own connection's, so do the same.
        let oldest = listed()
            .filter(|it| it.holds_back_next())
            .filter(fits)
            .last();
        if let Some(connection) = oldest.or(listed().next().filter(fits)) {
            return Some(connection.peer());
        }
        // The address that an endpoint was given counts for more than a stranger's word.
        let is_posing = listed()
            .next()
            .is_some_and(|it| it.contradicts(&hello.address) && it.holds.is_owned());
        let id = self.peers.add(&mut self.shared).ok()?;
        if !is_posing {
            self.peers.list(id, hello.address.worker, hello.ordinal);
        }
        Some(id)
    }

    /// Handles the end of any transport endpoint.
    pub(crate) fn on_lane_ended(&mut self, endpoint: &uct::EndpointRef, cause: Error) {
        let id = PeerId::from_bits(endpoint.user_data());
        if let Some(peer) = id.and_then(|id| self.peers.get_mut(id)) {
            (peer.connection).on_lane_ended(endpoint, cause, &mut self.shared);
        }
    }

    /// An owned connection to a listener, whose address is yet to come; and its wire id. No address
    /// leads to it.
    pub(crate) fn expect_peer(&mut self) -> Result<(PeerId, WireId), SetupError> {
        let id = self.peers.add(&mut self.shared)?;
        let connection = &mut self.peers[id].connection;
        connection.holds.own();
        Ok((id, connection.link.own_id))
    }

    /// Whether the connection still waits for its peer's address.
    pub(crate) fn is_expected(&self, id: PeerId) -> bool {
        let connection = self.peers.get(id).map(|peer| &peer.connection);
        connection.is_some_and(|it| it.wireup.is_none() && it.link.ensure_alive().is_ok())
    }

    /// Gives an expected connection the listener's answer, unless the server's `Hello` was quicker.
    pub(crate) fn meet_peer(
        &mut self,
        id: PeerId,
        answer: Result<(WireId, WorkerAddress), SetupError>,
    ) {
        if !self.is_expected(id) {
            return;
        }
        if let Err(error) =
            answer.and_then(|(wire_id, address)| self.introduce(id, wire_id, address))
        {
            let cause = error.kind();
            self.peers[id].connection.failure = Some(error);
            self.end(id, cause);
        }
    }

    /// The server's side of [`expect_peer`](Self::expect_peer) and [`meet_peer`](Self::meet_peer).
    pub(crate) fn accept_peer(
        &mut self,
        wire_id: WireId,
        address: WorkerAddress,
    ) -> Result<(PeerId, WireId), SetupError> {
        let (id, ours) = self.expect_peer()?;
        let introduced = self.introduce(id, wire_id, address);
        introduced.inspect_err(|_| self.peers.remove(id, &mut self.shared))?;
        Ok((id, ours))
    }

    fn introduce(
        &mut self,
        id: PeerId,
        wire_id: WireId,
        address: WorkerAddress,
    ) -> Result<(), SetupError> {
        let connection = &mut self.peers[id].connection;
        connection.link.learn_remote_id(wire_id);
        connection.locate(address, 0, &self.shared)?;
        connection.wire_up(&mut self.shared);
        Ok(())
    }
}
