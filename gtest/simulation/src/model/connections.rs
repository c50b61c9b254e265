//! The sides of connections, and the faults that excuse a failure on each.

use std::ops::{Index, IndexMut};

use ucrux_ucp::{Endpoint, EndpointRef, EndpointState, Error, PeerId};

use super::{NodeId, Time};
use crate::scenario::{Scenario, WINDOW};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SideId(pub(crate) usize);

/// A connection as one of its workers knows it.
pub(crate) struct Side {
    pub(crate) node: NodeId,
    pub(crate) remote: NodeId,
    pub(crate) handle: EndpointRef,
    pub(crate) endpoints: Vec<Endpoint>,
    /// The other side, once a message has shown which that is.
    pub(crate) partner: Option<SideId>,
    /// Whether it is known to have heard from that, and so can no longer time out.
    is_answered: bool,
    /// Since when it has had an endpoint.
    held_since: Time,
    /// Whether the partner knows of that endpoint, so that its close must change nothing.
    is_held: bool,
    /// Whether it has ever closed its last endpoint.
    pub(crate) was_closed: bool,
    pub(crate) is_aborted: bool,
    /// Whether it may have been made only to take the early packets of a connection that was refused.
    only_receives: bool,
    /// Whether it was ever made to connect, and not just lazily.
    pub(crate) is_started: bool,
}

pub(crate) struct Connections {
    sides: Vec<Side>,
    pub(crate) is_dead: Vec<bool>,
    times_out: Vec<bool>,
    /// Whether a side may send before it is answered.
    opens_early: bool,
    has_outages: bool,
    /// The peers whose end a handler was told of.
    reported: Vec<(NodeId, PeerId)>,
}

impl Connections {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        Self {
            sides: Vec::new(),
            is_dead: vec![false; scenario.nodes.len()],
            times_out: scenario.nodes.iter().map(|it| it.times_out).collect(),

            opens_early: !scenario.profile.is_inter_host,
            has_outages: scenario.has_outages(),
            reported: Vec::new(),
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = SideId> + use<> {
        (0..self.sides.len()).map(SideId)
    }

    pub(crate) fn of(&self, node: NodeId) -> Vec<SideId> {
        self.ids().filter(|&id| self[id].node == node).collect()
    }

    pub(crate) fn find(&self, node: NodeId, peer: PeerId) -> Option<SideId> {
        self.ids()
            .find(|&id| (self[id].node, self[id].handle.peer()) == (node, peer))
    }

    fn find_or_add(&mut self, node: NodeId, remote: NodeId, handle: EndpointRef) -> SideId {
        let id = self.find(node, handle.peer()).unwrap_or_else(|| {
            tracing::trace!(
                "SideId({}) is {:?} of node {node}, to {remote}",
                self.sides.len(),
                handle.peer()
            );
            self.sides.push(Side {
                node,
                remote,
                handle,
                endpoints: Vec::new(),
                partner: None,
                is_answered: false,
                held_since: Time::MAX,
                is_held: false,
                was_closed: false,
                is_aborted: false,
                only_receives: false,
                is_started: false,
            });
            SideId(self.sides.len() - 1)
        });
        assert_eq!(self[id].remote, remote, "{id:?} leads to two workers");
        id
    }

    pub(crate) fn add_endpoint(
        &mut self,
        node: NodeId,
        remote: NodeId,
        endpoint: Endpoint,
        now: Time,
    ) -> SideId {
        let id = self.find_or_add(node, remote, endpoint.handle());
        self[id].endpoints.push(endpoint);
        self[id].held_since = self[id].held_since.min(now);
        id
    }

    /// One of its endpoints, to close.
    pub(crate) fn take_endpoint(&mut self, id: SideId) -> Option<Endpoint> {
        let side = &mut self[id];
        let endpoint = side.endpoints.pop()?;
        if side.endpoints.is_empty() {
            (side.was_closed, side.is_held, side.held_since) = (true, false, Time::MAX);
        }
        Some(endpoint)
    }

    /// Notes that a message which `from` had sent at the time `sent` has come from `source`.
    pub(crate) fn pair(&mut self, from: SideId, sent: Time, source: EndpointRef) {
        let to = self.find_or_add(self[from].remote, self[from].node, source);
        // A side that has ended unmet is forgotten once its peer is dead, perhaps before that peer's
        // early packets are read.
        if self.opens_early && self.is_dead[self[from].node] {
            self[from].partner.take_if(|it| *it != to);
        }
        // Early packets that find their connection ended get one of their own, which has failed.
        let is_reset = self[to].handle.state() == EndpointState::Failed(Error::ConnectionReset);
        if self.opens_early && is_reset && self[to].partner.is_none() && self.may_fail(from) {
            (self[to].partner, self[to].only_receives) = (Some(from), true);
        }
        if self[to].only_receives {
            return assert_eq!(self[to].partner, Some(from), "{to:?} has two partners");
        }
        for (one, other) in [(from, to), (to, from)] {
            let partner = *self[one].partner.get_or_insert(other);
            assert_eq!(partner, other, "{one:?} has two partners");
        }
        self[to].is_answered = true;
        self[from].is_answered |= !self.opens_early;
        self[from].is_held |= self[from].held_since < sent && !self[to].was_closed && from != to;
    }

    /// Its partner, or else all that may be.
    pub(crate) fn partners(&self, id: SideId) -> impl Iterator<Item = &Side> {
        let side = &self[id];
        let may_be = move |it: &Side| {
            side.partner.is_none()
                && it.partner.is_none()
                && (it.node, it.remote) == (side.remote, side.node)
        };
        self.sides
            .iter()
            .filter(move |it| it.partner == Some(id) || may_be(it))
    }

    /// Whether the other worker may have broken the connection off, or never have had it.
    pub(crate) fn is_broken(&self, id: SideId) -> bool {
        let side = &self[id];
        let is_partner_answered = side.partner.is_some_and(|it| self[it].is_answered);
        self.is_dead[side.remote]
            || self.has_outages
            || side.only_receives
            || self.partners(id).any(|it| it.is_aborted)
            || (self.times_out[side.node] && !side.is_answered)
            || (self.times_out[side.remote] && !is_partner_answered)
    }

    /// Whether the other worker may have ended the connection in any way.
    pub(crate) fn is_given_up(&self, id: SideId) -> bool {
        self.is_broken(id) || (!self[id].is_held && self.partners(id).any(|it| it.was_closed))
    }

    /// Whether its own worker has ended it without waiting.
    pub(crate) fn is_cut_off(&self, id: SideId) -> bool {
        self[id].is_aborted || self.is_dead[self[id].node]
    }

    /// Whether what it has accepted may fail, or get lost.
    pub(crate) fn may_fail(&self, id: SideId) -> bool {
        self.is_given_up(id) || self.is_cut_off(id)
    }

    /// Whether any connection of `node` may fail, also one that no message has shown it.
    pub(crate) fn any_may_fail(&self, node: NodeId) -> bool {
        let mut sides = self
            .ids()
            .filter(|&id| self[id].node == node || self[id].remote == node);
        self.is_dead[node]
            || self.has_outages
            || sides.any(|id| self.may_fail(id) || self[id].was_closed)
    }

    /// Checks an error of an operation that it has accepted.
    #[track_caller]
    pub(crate) fn check_failure(&self, id: SideId, error: Error) {
        assert!(
            self.may_fail(id) && error != Error::Protocol,
            "{id:?} has no cause for {error:?}"
        );
    }

    /// Checks an error that says that the connection is over.
    #[track_caller]
    pub(crate) fn check_end(&self, id: SideId, error: Error) {
        if !(self[id].was_closed && error == Error::Closed) {
            self.check_failure(id, error);
        }
    }

    /// Checks a call of the error handler or the peer-closed handler.
    pub(crate) fn on_end(&mut self, node: NodeId, peer: PeerId, cause: Error) {
        tracing::trace!("node {node} hears that {peer:?} has ended: {cause:?}");
        assert!(
            !self.reported.contains(&(node, peer)),
            "an end was reported twice"
        );
        self.reported.push((node, peer));
        match self.find(node, peer) {
            Some(id) => self.check_failure(id, cause),
            None => assert_ne!(cause, Error::Protocol),
        }
    }

    /// Checks that every end has been heard of, and that no credit is missing.
    pub(crate) fn check_at_rest(&self) {
        for id in self.ids().filter(|&id| !self.is_cut_off(id)) {
            let (side, state) = (&self[id], self[id].handle.state());
            let is_reported = self.reported.contains(&(side.node, side.handle.peer()));
            let partner = side.partner.map(|it| &self[it]);
            match state {
                EndpointState::Connecting => assert!(!side.is_started, "{id:?} never connects"),
                EndpointState::Connected => {
                    assert!(!self.is_dead[side.remote], "{id:?} has missed a death");
                    let Some(partner) = partner else { continue };
                    assert_eq!(partner.handle.state(), state, "the partner of {id:?}");
                    let credit =
                        side.handle.credit().unwrap().0 + partner.handle.credit().unwrap().1;
                    assert_eq!(credit, WINDOW, "the credit of {id:?}");
                }
                _ => assert!(
                    is_reported || side.was_closed,
                    "{id:?} is {state:?} without a report"
                ),
            }
        }
    }
}

impl Index<SideId> for Connections {
    type Output = Side;

    fn index(&self, id: SideId) -> &Side {
        &self.sides[id.0]
    }
}

impl IndexMut<SideId> for Connections {
    fn index_mut(&mut self, id: SideId) -> &mut Side {
        &mut self.sides[id.0]
    }
}
