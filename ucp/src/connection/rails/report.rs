//! Logging and counting each fail-over and recovery of a rail, once.

use std::mem;

use ucrux_uct::Error;

use crate::{context::ResourceId, engine::Shared};

#[derive(Default)]
pub(super) struct Report {
    /// Why the rail went down, until that is logged. It is not if the peer turns out to be gone.
    loss: Option<Error>,
    has_logged_loss: bool,
}

impl Report {
    pub(super) fn note_loss(&mut self, cause: Error) {
        self.loss = Some(cause);
    }

    /// Tells what is new of the rail from `local` to the worker `peer`.
    pub(super) fn publish(
        &mut self,
        is_up: bool,
        (local, peer): (ResourceId, u64),
        shared: &mut Shared,
    ) {
        if let Some(cause) = self.loss.take() {
            self.has_logged_loss = true;
            shared.counters.failovers += 1;
            let lane = shared.resource(local);
            tracing::warn!(
                "the lane {lane} to worker {peer:x} is down ({cause}); other lanes take its traffic"
            );
        }
        if is_up && mem::take(&mut self.has_logged_loss) {
            shared.counters.recoveries += 1;
            let lane = shared.resource(local);
            tracing::warn!("the lane {lane} to worker {peer:x} is up again");
        }
    }
}
