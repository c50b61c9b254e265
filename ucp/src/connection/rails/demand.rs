//! Which rails a kind of traffic is striped over, and when it is worth connecting them.

use smallvec::SmallVec;

use super::{RailId, Traffic, health::Status, rail::Rail, table::Table};
use crate::{context::ResourceId, engine::Shared};

/// Once long transfers add up to this, the rails that they could be striped over are connected.
const STRIPE_FROM: usize = 1 << 20;

/// Rails, best first.
pub(super) type Stripe = SmallVec<[RailId; 8]>;

/// By [`Traffic`]: over how many rails it may be striped, and how many bytes of it there have been.
pub(super) struct Demand {
    limits: [usize; 4],
    bytes: [usize; 4],
}

impl Demand {
    pub(super) fn new(shared: &Shared) -> Self {
        let settings = shared.settings();
        let limits = [
            settings.max_eager_rails,
            settings.max_rndv_rails,
            settings.max_rma_rails,
        ];
        let [eager, rendezvous, rma] = limits.map(|it| it.unwrap_or(usize::MAX).max(1));
        Self {
            limits: [1, eager, rendezvous, rma],
            bytes: [0; 4],
        }
    }

    pub(super) fn note(&mut self, traffic: Traffic, len: usize) {
        self.bytes[traffic as usize] = self.bytes[traffic as usize].saturating_add(len);
    }

    /// The rails over which `traffic` is striped, of those that `is_eligible` takes: one on each device.
    pub(super) fn stripe(
        &self,
        rails: &[Rail],
        traffic: Traffic,
        is_eligible: impl Fn(RailId, &Rail) -> bool,
    ) -> Stripe {
        let mut chosen = Stripe::new();
        for (id, rail) in rails.iter().enumerate() {
            let joins = chosen.len() < self.limits[traffic as usize]
                && chosen
                    .first()
                    .is_none_or(|&best| rail.can_stripe_with(&rails[best]))
                && chosen
                    .iter()
                    .all(|&it| rails[it].first_on_device != rail.first_on_device);
            if !rail.is_auxiliary && joins && is_eligible(id, rail) {
                chosen.push(id);
            }
        }
        chosen
    }

    /// The same among the rails that are up.
    pub(super) fn active(&self, rails: &[Rail], traffic: Traffic) -> Stripe {
        self.stripe(rails, traffic, |_, it| it.health.is_up())
    }

    /// The rails on which to offer a rendezvous. A card's is worth a registration only once it is proved.
    pub(super) fn serving(&self, table: &Table, can_serve: impl Fn(ResourceId) -> bool) -> Stripe {
        let is_hopeful =
            |it: &Rail| it.health.is_up() || (!it.is_rdma && it.health.status == Status::Unproved);
        self.stripe(table, Traffic::Rendezvous, |_, it| {
            is_hopeful(it) && table.is_like_main(it) && can_serve(it.ends.local)
        })
    }

    /// A bit for each rail that the traffic so far calls for.
    pub(super) fn wanted(&self, rails: &Table) -> u32 {
        let is_heavy = |&it: &Traffic| self.bytes[it as usize] >= STRIPE_FROM;
        let mut wanted = 0;
        for traffic in [Traffic::Eager, Traffic::Rendezvous, Traffic::Rma]
            .into_iter()
            .filter(is_heavy)
        {
            // A rail that has not answered is tried again, and does not count against the limit.
            let is_hopeful = |it: &Rail| it.health.is_up() || it.health.is_untried();
            let hopeful = self.stripe(rails, traffic, |_, it| {
                rails.is_like_main(it) && is_hopeful(it)
            });
            let mute = (0..rails.len())
                .filter(|&id| rails.is_like_main(&rails[id]) && !is_hopeful(&rails[id]));
            wanted = hopeful
                .into_iter()
                .chain(mute)
                .fold(wanted, |bits, id| bits | 1 << id);
        }
        wanted
    }
}
