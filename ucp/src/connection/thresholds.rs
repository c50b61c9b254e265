//! The lengths at which a connection's messages change protocol.

use ucrux_uct::Capabilities;

use super::{Link, State};
use crate::{
    context::ResourceId,
    engine::Shared,
    wire::{self, MESSAGE_COST},
};

/// The length from which a rendezvous costs less than copying does: usually, and where it pins pages,
/// as a card's registration and a copy between processes do.
const RENDEZVOUS_FROM: usize = 128 << 10;
const PINNING_RENDEZVOUS_FROM: usize = 256 << 10;
/// The same where a card's registrations are cached.
const CACHED_RENDEZVOUS_FROM: usize = 64 << 10;

/// All are zero until the connection opens.
#[derive(Default)]
pub(crate) struct Thresholds {
    /// Messages shorter than this are eager and fit in one packet. It is zero unless the connection is
    /// open, and not closing.
    pub(crate) short_below: usize,
    /// The same, or zero if the lane gathers messages.
    pub(crate) at_once_below: usize,
    pub(crate) rendezvous_from: usize,
    /// An eager message must be shorter than this, which is half of the peer's window.
    pub(crate) eager_below: usize,
    /// The longest eager active message that the peer takes.
    pub(crate) am_max_size: usize,
}

impl Thresholds {
    /// For a peer with these `limits`, reached through `main`. No message is short yet.
    pub(super) fn new(limits: wire::Limits, main: ResourceId, shared: &Shared) -> Self {
        let resource = shared.resource(main);
        let usual = match resource.is_rdma_device() || resource.has(Capabilities::LOANS) {
            true if resource.md.has_cache() => CACHED_RENDEZVOUS_FROM,
            true => PINNING_RENDEZVOUS_FROM,
            false => RENDEZVOUS_FROM,
        };
        let stated = shared.settings().rndv_thresh.on(resource);
        let eager_below = limits.window / 2 - MESSAGE_COST;
        Self {
            rendezvous_from: stated.unwrap_or(usual).min(eager_below),
            eager_below,
            am_max_size: limits.am_max_size,
            ..Self::default()
        }
    }

    /// Lets the messages that fit in one of `link`'s packets be short, if that is open.
    pub(super) fn allow_short(&mut self, link: &Link) {
        self.short_below = match link.state {
            State::Open => (self.rendezvous_from).min(link.room::<wire::Message>() + 1),
            _ => 0,
        };
        self.at_once_below = if link.gathers { 0 } else { self.short_below };
    }

    /// Sends every message down the general path, which checks the connection's state.
    pub(super) fn forbid_short(&mut self) {
        (self.short_below, self.at_once_below) = (0, 0);
    }
}
