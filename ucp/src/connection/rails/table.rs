//! A connection's rails, best first, and the one that is the main.

use std::ops::{Deref, DerefMut};

use ucrux_uct as uct;

use super::{RailId, health::Status, plan::Planned, rail::Rail};
use crate::{
    LaneState, LaneUse,
    connection::{Lane, select::Ends},
    engine::Shared,
    wire,
};

/// Sets of rails are bits of a `u32`.
const MAX_RAILS: usize = 32;

#[derive(Default)]
pub(crate) struct Table {
    rails: Vec<Rail>,
    main: Option<RailId>,
}

impl Deref for Table {
    type Target = [Rail];

    fn deref(&self) -> &[Rail] {
        &self.rails
    }
}

impl DerefMut for Table {
    fn deref_mut(&mut self) -> &mut [Rail] {
        &mut self.rails
    }
}

impl Table {
    /// Gives `None` if it is full.
    pub(super) fn add(&mut self, planned: Planned, shared: &Shared) -> Option<RailId> {
        let device = |it: Ends| shared.resource(it.local).md.device();
        let id = Some(self.len()).filter(|&it| it < MAX_RAILS)?;
        let first = (self.iter()).position(|it| device(it.ends) == device(planned.ends));
        (self.rails).push(Rail::new(planned, first.unwrap_or(id), shared));
        Some(id)
    }

    pub(super) fn find(&self, ends: Ends) -> Option<RailId> {
        self.iter().position(|it| it.ends == ends)
    }

    pub(crate) fn rail_of(&self, endpoint: &uct::EndpointRef) -> Option<RailId> {
        (self.iter()).position(|it| it.lane.as_ref().is_some_and(|it| it.endpoint == *endpoint))
    }

    /// The best rail that is active.
    pub(crate) fn main(&self) -> Option<RailId> {
        self.main
    }

    pub(crate) fn main_lane(&self) -> Option<&Lane> {
        self[self.main?].usable_lane()
    }

    /// Whether `rail` is worth striping beside the main one.
    pub(super) fn is_like_main(&self, rail: &Rail) -> bool {
        self.main
            .is_some_and(|main| rail.can_stripe_with(&self[main]))
    }

    /// Call it whenever a rail has come up or gone down.
    pub(super) fn choose_main(&mut self) {
        // Send what the old one has gathered, since nothing may follow it.
        self.main_lane().inspect(|it| it.endpoint.push());
        self.main = self.iter().position(Rail::is_active);
    }

    /// The ends of every rail that is not auxiliary.
    pub(crate) fn data_rails(&self) -> impl Iterator<Item = (RailId, Ends)> {
        let rails = self.iter().enumerate();
        rails.filter_map(|(id, it)| (!it.is_auxiliary).then_some((id, it.ends)))
    }

    /// The longest packet that every one of them takes.
    pub(super) fn max_packet(&self, shared: &Shared) -> usize {
        let longest = |(_, it): (_, Ends)| shared.resource(it.local).md.attributes().am.max_bcopy;
        (self.data_rails().map(longest).min()).unwrap_or(wire::MIN_PACKET)
    }

    /// Whether it has no way to make an access that can fail over, or has lost one.
    pub(crate) fn may_need_emulation(&self) -> bool {
        self.main.is_none_or(|main| !self[main].is_rdma)
            || self.iter().any(|it| it.health.status == Status::Down)
    }

    /// Whether an ack waits for a lane, or for room in one.
    pub(crate) fn owes_ack(&self) -> bool {
        self.iter().any(Rail::owes_ack)
    }

    pub(crate) fn describe(&self, shared: &Shared) -> Vec<LaneUse> {
        let describe = |rail: &Rail| LaneUse {
            transport: shared.resource(rail.ends.local).md.transport(),
            device: rail.device(shared).into(),
            state: match rail.health.status {
                Status::Unproved => LaneState::Unused,
                Status::Up => LaneState::Up,
                Status::Down => LaneState::Down,
            },
            bytes: rail.bytes,
        };
        let shown = self.iter().filter(|it| !it.is_auxiliary || it.bytes > 0);
        shown.map(describe).collect()
    }

    /// What its lanes are waiting for.
    pub(crate) fn waits(&self, shared: &Shared) -> impl Iterator<Item = String> {
        self.iter().filter_map(|rail| {
            let down = (rail.health.status == Status::Down)
                .then(|| "its link has failed or gone silent".into());
            let why = (rail.lane.as_ref().and_then(|it| it.endpoint.explain())).or(down)?;
            Some(format!(
                "{}/{}: {why}",
                shared.resource(rail.ends.local).md.transport(),
                rail.device(shared)
            ))
        })
    }

    /// Closes every lane.
    pub(super) fn end(&mut self) {
        for rail in &mut self.rails {
            rail.disconnect();
            rail.health.go_down();
            rail.accesses = Default::default();
        }
        self.main = None;
    }
}
