//! Counting the bytes of operations that nobody awaits. One that is awaited holds up its own task.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use ahash::HashMap;
use ucrux_ucp::PeerId;

use crate::event::Trigger;

/// A connection with this many is not ready.
const LIMIT: usize = 8 << 20;
/// About what an operation takes beside its buffer.
const OVERHEAD: usize = 512;

#[derive(Default)]
pub(super) struct BackPressure {
    connections: HashMap<PeerId, Unawaited>,
    total: Total,
}

#[derive(Default)]
struct Unawaited {
    bytes: usize,
    waiting: Vec<Trigger<()>>,
}

/// The bytes on all connections, which can be read without the worker's lock.
#[derive(Clone, Default)]
pub(super) struct Total(Arc<AtomicUsize>);

impl Total {
    pub(super) fn leaves_all_ready(&self) -> bool {
        self.0.load(Relaxed) < LIMIT
    }
}

impl BackPressure {
    pub(super) fn new(total: Total) -> Self {
        let connections = HashMap::default();
        Self { connections, total }
    }

    pub(super) fn add(&mut self, peer: PeerId, len: usize) {
        self.connections.entry(peer).or_default().bytes += len + OVERHEAD;
        self.total.0.fetch_add(len + OVERHEAD, Relaxed);
    }

    pub(super) fn remove(&mut self, peer: PeerId, len: usize) {
        let connection = self.connections.get_mut(&peer).expect("it was added");
        connection.bytes -= len + OVERHEAD;
        self.total.0.fetch_sub(len + OVERHEAD, Relaxed);
        if connection.bytes < LIMIT {
            (connection.waiting.drain(..)).for_each(|it| it.complete(Ok(()), ()));
        }
        if connection.bytes == 0 {
            self.connections.remove(&peer);
        }
    }

    /// Completes `trigger` once the connection is below the limit.
    pub(super) fn when_ready(&mut self, peer: PeerId, trigger: Trigger<()>) {
        match self.connections.get_mut(&peer) {
            Some(Unawaited { bytes, waiting }) if *bytes >= LIMIT => {
                if waiting.len() == waiting.capacity() {
                    waiting.retain(Trigger::is_wanted);
                }
                waiting.push(trigger);
            }
            _ => trigger.complete(Ok(()), ()),
        }
    }
}
