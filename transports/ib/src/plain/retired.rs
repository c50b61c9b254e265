//! Queue pairs that are closed but not yet destroyed.
//!
//! Many drivers delete a queue pair's unpolled completions with it. That would lose messages that
//! had arrived, and their buffers would never return to the shared receive queue.

use std::cell::RefCell;

use crate::verbs::Qp;

pub(super) struct Retired {
    /// Each with the most arrivals that may come before its last one.
    waiting: RefCell<Vec<(Qp, usize)>>,
    receive_buffers: usize,
}

impl Retired {
    pub(super) fn new(receive_buffers: usize) -> Self {
        Self {
            waiting: RefCell::default(),
            receive_buffers,
        }
    }

    /// Stops `qp`, so that it takes no more buffers.
    pub(super) fn add(&self, qp: Qp) {
        qp.flush();
        (self.waiting.borrow_mut()).push((qp, self.receive_buffers));
    }

    /// Takes note of a poll that gave `count` arrivals, and `drained` the queue or not.
    #[inline]
    pub(super) fn note_poll(&self, count: usize, drained: bool) {
        let mut waiting = self.waiting.borrow_mut();
        if !waiting.is_empty() {
            waiting.retain_mut(|(_, ahead)| {
                *ahead = ahead.saturating_sub(count);
                *ahead > 0 && !drained
            });
        }
    }
}
