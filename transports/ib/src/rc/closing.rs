//! Queue pairs that may still hold buffers of the shared receive queue.
//!
//! Only the error state returns the buffer of a message that is half in, and a card gets there some
//! time after it is asked to. A queue pair that is destroyed earlier takes the buffer with it.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{driver::Resources, queue::Ring};

/// How long to wait for a device whose driver never says that it is done.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a sleeping worker looks again.
const PERIOD: Duration = Duration::from_millis(100);

/// Oldest first, each with the time at which it is destroyed anyway.
pub(super) struct Closing<R>(VecDeque<(R, Instant)>);

impl<R> Default for Closing<R> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<R: Ring> Closing<R> {
    pub(super) fn add(&mut self, ring: R, resources: &Resources) {
        ring.qp().flush();
        self.0.push_back((ring, resources.now + DRAIN_TIMEOUT));
        self.sweep(resources);
    }

    /// Destroys those that the device is done with.
    pub(super) fn sweep(&mut self, resources: &Resources) {
        if self.0.is_empty() {
            return;
        }
        resources.path.port.shared.take_events();
        let is_done = |(ring, end): &mut (R, _)| ring.qp().is_drained() || resources.now >= *end;
        while self.0.pop_front_if(is_done).is_some() {}
    }

    pub(super) fn deadline(&self, resources: &Resources) -> Option<Instant> {
        (!self.0.is_empty()).then(|| resources.now + PERIOD)
    }
}
