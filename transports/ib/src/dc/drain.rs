//! The completions of a shared DCI between its first failure and its reset.
//!
//! A flushed work request does not say whether it ran. But a stream channel is connected to one
//! target at a time, and turns to the next only when all requests to the last are acknowledged. So
//! what lies behind a failed request, from the first for another target on, never started.

use ahash::AHashMap;

use crate::{
    mlx5::Summary,
    queue::{Completed, Fault},
};

/// How far a channel got beyond its failed request.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Further requests to the target with this key may have run.
    Target(u64),
    Nowhere,
}

/// A completion that the send queue has not taken in yet.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) done: Completed,
    pub(super) never_ran: bool,
}

#[derive(Default)]
pub(super) struct Drain {
    failed_channels: AHashMap<u8, Reach>,
    /// From the first request that may be posted again. To the rest of the driver these are still in
    /// flight, so that flushes, fences and cancellations need not know of them.
    pub(super) held: Vec<Held>,
}

impl Drain {
    /// Takes each completion in turn, and tells whether its request certainly had no effect.
    pub(super) fn never_ran(&mut self, request: Summary, fault: Option<Fault>) -> bool {
        let Some(fault) = fault else {
            return false;
        };
        if fault == Fault::Flushed {
            // On a channel that has not failed, the whole queue was stopped at an unknown point.
            return match self.failed_channels.get_mut(&request.channel) {
                Some(reach) if *reach != Reach::Target(request.dc_key) => {
                    *reach = Reach::Nowhere;
                    true
                }
                _ => false,
            };
        }
        // A target carries out nothing behind a request that it refuses. It may refuse a read after
        // later requests have overtaken it, though.
        let reach = match fault {
            Fault::NotReady => Reach::Nowhere,
            Fault::Access if !request.is_read => Reach::Nowhere,
            _ => Reach::Target(request.dc_key),
        };
        self.failed_channels.insert(request.channel, reach);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::{Fault::*, *};

    /// Each request is a channel, a target and how it ended.
    fn never_ran<const N: usize>(is_read: bool, requests: [(u8, u64, Fault); N]) -> [bool; N] {
        let mut drain = Drain::default();
        requests.map(|(channel, dc_key, fault)| {
            let request = Summary {
                channel,
                dc_key,
                is_read,
            };
            drain.never_ran(request, Some(fault))
        })
    }

    #[test]
    fn nothing_ran_from_the_first_change_of_target() {
        for fault in [Silence, Local, Remote, Access] {
            let requests = [
                (0, 1, fault),
                (0, 1, Flushed),
                (0, 2, Flushed),
                (0, 1, Flushed),
            ];
            assert_eq!(never_ran(true, requests), [false, false, true, true]);
        }
    }

    #[test]
    fn nothing_ran_behind_a_refused_write_or_send() {
        for fault in [Access, NotReady] {
            assert_eq!(
                never_ran(false, [(0, 1, fault), (0, 1, Flushed)]),
                [false, true]
            );
        }
    }

    #[test]
    fn a_flush_without_a_failure_on_its_channel_proves_nothing() {
        let requests = [(0, 1, Silence), (1, 2, Flushed), (1, 3, Flushed)];
        assert_eq!(never_ran(false, requests), [false; 3]);
    }
}
