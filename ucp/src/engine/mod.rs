//! One worker's state, behind one borrow. The engine owns the parts, routes packets to them, and
//! starts and ends connections.
//!
//! Nothing here reads the clock, and nothing runs or drops a user's callback: [`Core`](crate::dispatch::Core)
//! does that once the borrow has ended.

pub(crate) mod aborts;
mod connect;
mod deferred;
mod operations;
mod packets;
mod peer;
mod peers;
mod shared;
mod spare;
mod transfers;

use std::time::{Duration, Instant};

pub(crate) use deferred::End;
pub(crate) use operations::{OperationId, Origin, Unfinished};
pub(crate) use packets::Whole;
pub(crate) use peer::Peer;
pub(crate) use peers::Peers;
pub(crate) use shared::Shared;
pub(crate) use transfers::{Piece, Transfers};
use ucrux_uct::{self as uct, Counters, Error, SetupError};

use crate::{
    PeerId, Selector,
    connection::State,
    connection::UnsentAbort,
    matching::Label,
    protocol::tag::{Tags, Unexpected},
    report,
};

/// How long a peer may take to answer before that is logged, if it may take any time.
const WARN_OF_SILENCE: Duration = Duration::from_secs(120);

pub(crate) struct Engine {
    pub(crate) peers: Peers,
    pub(crate) tags: Tags,
    pub(crate) shared: Shared,
}

impl Engine {
    pub(crate) fn new(shared: Shared) -> Self {
        Self {
            peers: Peers::default(),
            tags: Tags::default(),
            shared,
        }
    }

    /// Ends a connection, and takes no further packet from it. After any other end, what the peer
    /// had sent is still welcome.
    #[cold]
    pub(crate) fn cut_off(&mut self, id: PeerId, cause: Error) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.connection.link.stop_receiving();
            self.end(id, cause);
        }
    }

    /// Ends a connection now, and fails everything that depends on it.
    #[cold]
    pub(crate) fn end(&mut self, id: PeerId, cause: Error) {
        let (shared, peer) = (&mut self.shared, self.peers.get_mut(id));
        let Some(peer) = peer.filter(|it| !matches!(it.connection.link.state, State::Ended(_)))
        else {
            return;
        };
        Self::tell_of_end(peer, cause, shared);
        if shared.fails_receives(cause) {
            while (self.tags).withdraw(Label::Source(id), cause, &mut shared.requests) {}
        }
        if peer.connection.link.rails.is_some()
            && matches!(cause, Error::Closed | Error::PeerClosed)
        {
            shared.remember_closed(peer.connection.link.own_id);
        }
        let strands_peer = peer.connection.strands_peer(cause);
        let unsent = peer.end(cause, shared);
        if strands_peer {
            self.peers.linger(id, shared);
        }
        self.deliver_abort(unsent);
    }

    /// Sees that the log, the report and the user's handlers hear of a connection's end.
    fn tell_of_end(peer: &mut Peer, cause: Error, shared: &mut Shared) {
        let is_asked_for =
            matches!(cause, Error::Closed | Error::Canceled) || peer.connection.is_closing();
        let has_failed = !is_asked_for && cause != Error::PeerClosed;
        let has_connected =
            peer.connection.link.main().is_some() || peer.connection.link.rails.is_some();
        let failure = has_failed.then(|| peer.connection.explain_failure(cause, shared));
        match &failure {
            // A handler is told only the error, which says little about a path.
            Some(failure) if !has_connected => shared.warn(format_args!("{failure}")),
            Some(failure) => tracing::info!("{failure}"),
            None if shared.is_closed => tracing::info!(
                "the connection to {} has ended with this worker",
                peer.connection.name()
            ),
            None => tracing::info!(
                "the connection to {} has ended: {cause}",
                peer.connection.name()
            ),
        }
        if has_failed || !shared.settings().stat_file.is_empty() {
            let mut last = report::of_peer(peer, shared);
            last.state = if has_failed { "failed" } else { "closed" }.into();
            last.failure = failure.as_ref().map(ToString::to_string);
            last.lanes
                .iter_mut()
                .for_each(|it| it.state = "closed".into());
            shared.remember_end(last);
        }
        if !is_asked_for {
            let (peer, unlogged) = (peer.connection.peer(), failure.filter(|_| has_connected));
            shared.deferred.report_end(End {
                peer,
                cause,
                unlogged,
            });
        }
    }

    fn deliver_abort(&mut self, unsent: Option<UnsentAbort>) {
        if let Some(abort) = unsent {
            abort.deliver(self.peers.iter().map(|it| &it.connection), &mut self.shared);
        }
    }

    /// Ends a connection on the user's word, and drops what is left of its stream.
    pub(crate) fn abort(&mut self, id: PeerId) {
        if let Some(peer) = self.peers.get_mut(id) {
            (peer.stream).discard(&mut peer.connection, &mut self.shared);
            peer.connection.wake(&mut self.shared);
        }
        self.cut_off(id, Error::Canceled);
    }

    /// The sender of a rendezvous among them fails as `Canceled`.
    pub(crate) fn discard_from(&mut self, id: PeerId) -> usize {
        let mut count = 0;
        for any in [Selector::masked(0, 0), Selector::untagged()] {
            while let Some((_, kept)) = self.tags.claim(&any.source(id)) {
                kept.refuse(Error::Canceled, id, &mut self.peers, &mut self.shared);
                count += 1;
            }
        }
        let state = self.peers.get(id).map(|it| it.connection.link.state);
        if let Some(State::Ended(_)) = state {
            self.abort(id);
        }
        count
    }

    /// Cancels a receive. If a message has matched it and is still on its way, that goes back.
    pub(crate) fn abandon(&mut self, serial: u64) {
        let (label, requests) = (Label::Serial(serial), &mut self.shared.requests);
        if self.tags.withdraw(label, Error::Canceled, requests) {
            return;
        }
        let mut peers = self.peers.iter_mut();
        let found = peers.find_map(|peer| peer.abandon(serial, requests));
        drop(peers);
        if let Some((message, landing)) = found {
            let kept = Unexpected::of_landing(message.len, landing, &mut self.shared);
            (self.tags).put_back(message, kept, &mut self.peers, &mut self.shared);
        }
    }

    /// Does the work that no packet or transport event brings about, after a poll that found
    /// nothing if `was_idle`. Returns how much got anywhere.
    pub(crate) fn do_deferred(&mut self, now: impl Fn() -> Instant, was_idle: bool) -> usize {
        let mut done = 0;
        for id in self
            .shared
            .deferred
            .take_drained(&now, was_idle, &self.peers)
        {
            self.finish_drain(id);
            done += 1;
        }
        let timeout = self.shared.settings().connect_timeout.value();
        let patience = timeout.unwrap_or(WARN_OF_SILENCE);
        while let Some(id) = (self.shared.deferred).take_unanswered(&now, patience, &self.peers) {
            let (connection, shared) = (&mut self.peers[id].connection, &self.shared);
            let wireup = connection.wireup.as_ref().expect("it has greeted");
            let tried: Vec<_> = wireup.describe(&connection.link, shared).collect();
            let silence = format!("{} has not answered in {patience:?}", connection.name());
            let advice = format!(
                "{}. Check TLS and NET_DEVICES there, and its log",
                tried.join("; ")
            );
            if timeout.is_none() {
                shared.warn(format_args!("{silence}, and is still waited for; {advice}"));
                continue;
            }
            let story = format!("{silence}, and CONNECT_TIMEOUT has passed; {advice}");
            connection.failure = Some(SetupError::new(Error::TimedOut, story));
            self.cut_off(id, Error::TimedOut);
            done += 1;
        }
        for id in self.shared.deferred.ticks.take_due(&now) {
            if let Some(peer) = self.peers.get_mut(id) {
                peer.serve_rails(true, &mut self.shared);
            }
        }
        let is_over_budget = self.shared.budget.is_exceeded();
        for id in self.shared.deferred.take_retries(is_over_budget) {
            self.peers.review_hold_back(id);
            if let Some(peer) = self.peers.get_mut(id) {
                done += usize::from(peer.retry(&mut self.shared));
            }
        }
        for _ in 0..self.shared.deferred.woken() {
            let id = self.shared.deferred.take_woken();
            if (self.peers.get_mut(id)).is_some_and(|peer| peer.wake_up(&mut self.shared)) {
                self.peers.remove(id, &mut self.shared);
            }
            done += 1;
        }
        done += (self.shared.deferred.aborts).advance(now, &self.shared.ifaces);
        self.shared.deferred.finish();
        done
    }

    /// A card reports a failure only after all that it has acknowledged. So whatever it delivers
    /// later was never flushed, and would reach a user who has already forgotten the peer.
    fn finish_drain(&mut self, id: PeerId) {
        let link = self.peers.get(id).map(|peer| &peer.connection.link);
        if let Some((link, State::Draining(cause))) = link.map(|link| (link, link.state)) {
            let main = link
                .main()
                .map(|lane| self.shared.resource(lane.ends.local));
            match main.is_some_and(|resource| resource.is_rdma_device()) {
                true => self.cut_off(id, cause),
                false => self.end(id, cause),
            }
        }
    }

    /// Cancels everything. Returns the interfaces, to be dropped outside the engine's borrow.
    pub(crate) fn shut_down(&mut self) -> Vec<uct::Iface> {
        self.shared.is_closed = true;
        self.shared.requests.receives.close();
        self.tags.withdraw_all(&mut self.shared.requests);
        let ids: Vec<_> = self
            .peers
            .iter_mut()
            .map(|it| it.connection.peer())
            .collect();
        ids.into_iter().for_each(|id| self.end(id, Error::Canceled));
        self.shared.close()
    }

    /// Completes what waited for the interfaces to go.
    pub(crate) fn finish_shutdown(&mut self) {
        for peer in self.peers.iter_mut() {
            peer.retry(&mut self.shared);
            peer.send_queued(&mut self.shared);
        }
    }

    pub(crate) fn counters(&self) -> Counters {
        let (shared, mut counters) = (&self.shared, Counters::default());
        let operations = self.peers.iter().map(|peer| peer.operations.len());
        let rails = self
            .peers
            .iter()
            .filter_map(|it| it.connection.link.rails.as_ref());
        let retained = rails.map(|it| it.retained_bytes());
        for (name, value) in [
            ("peers", shared.peer_count as u64),
            ("sends", shared.requests.sends.used() as u64),
            ("receives", shared.requests.receives.used() as u64),
            ("requests", operations.sum::<usize>() as u64),
            ("unexpected_bytes", shared.budget.used() as u64),
            ("rendezvous", shared.counters.rendezvous),
            ("single_copies", shared.counters.single_copies),
            ("emulated", shared.counters.emulated),
            ("staged", shared.staging.count),
            ("registrations", shared.counters.registrations),
            ("fallbacks", shared.counters.fallbacks),
            ("throttled", shared.counters.throttled),
            ("dropped", shared.counters.dropped),
            ("failovers", shared.counters.failovers),
            ("recoveries", shared.counters.recoveries),
            ("retained_bytes", retained.sum::<usize>() as u64),
        ] {
            counters.push(name, value);
        }
        counters
    }
}
