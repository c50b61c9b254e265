//! A shared worker, with its unfinished operations, its endpoints and its listeners.

use ahash::HashMap;
use slab::Slab;
use ucrux_ucp::{
    Buffer, Completion, CompletionQueue, Endpoint, Notify, Operation, PeerId, ReceiveId, Rejected,
    Worker,
};

use super::{WorkerHandle, back_pressure::BackPressure, listener::Reception};
use crate::event::{Home, Spares, Trigger};

/// Dropping it completes every operation.
pub(super) struct Host {
    pub(super) worker: Worker,
    /// The endpoints that handles keep open.
    pub(super) endpoints: Slab<Endpoint>,
    /// By numbers that are never used again.
    pub(super) listeners: HashMap<u64, Reception>,
    pub(super) back_pressure: BackPressure,
    pub(super) spares: Spares<Completion>,
    /// By their events' ids, which are their contexts too.
    running: HashMap<u64, (Trigger<Completion>, Started)>,
    /// Unlike a callback it has each completion at once, so a receive that is abandoned is never between
    /// the worker and its event.
    completions: CompletionQueue,
}

/// What must be known of an unfinished operation.
pub(super) enum Started {
    Receive(ReceiveId),
    #[cfg(feature = "tokio")]
    StreamReceive(PeerId),
    /// An operation on a connection, with a buffer of `len` bytes.
    Transfer {
        peer: PeerId,
        len: usize,
    },
    /// The same, once its event is dropped.
    Unawaited {
        peer: PeerId,
        len: usize,
    },
    Close {
        /// The peer whose messages are discarded afterwards.
        discards: Option<PeerId>,
        /// Keeps the worker from stopping under it.
        worker: Option<WorkerHandle>,
    },
    Other,
}

impl Host {
    pub(super) fn new(worker: Worker, home: Home<Completion>, back_pressure: BackPressure) -> Self {
        Self {
            worker,
            endpoints: Slab::new(),
            listeners: HashMap::default(),
            back_pressure,
            spares: Spares::new(home),
            running: HashMap::default(),
            completions: CompletionQueue::new(usize::MAX),
        }
    }

    /// Has `start` begin the operation of `trigger`'s event.
    pub(super) fn start(
        &mut self,
        (operation, buffer): (Operation, Buffer),
        trigger: Trigger<Completion>,
        start: impl FnOnce(&mut Self, Buffer, Notify) -> Result<Started, Rejected>,
    ) {
        let id = trigger.id();
        match start(self, buffer, self.completions.notify(id)) {
            Ok(started) => drop(self.running.insert(id, (trigger, started))),
            Err(refusal) => refuse(operation, refusal, trigger),
        }
    }

    /// Returns how many things happened.
    pub(super) fn progress(&mut self) -> usize {
        let work = self.worker.progress() + self.collect();
        for listener in self.listeners.values_mut() {
            listener.pair(&mut self.endpoints);
        }
        work
    }

    /// Gives the completions to their events, and returns how many there were.
    pub(super) fn collect(&mut self) -> usize {
        let mut count = 0;
        #[cfg_attr(not(feature = "tokio"), allow(unused_mut))]
        while let Some(mut completion) = self.completions.pop() {
            count += 1;
            let Some((trigger, started)) = self.running.remove(&completion.context) else {
                continue;
            };
            match started {
                Started::Unawaited { peer, len } => self.back_pressure.remove(peer, len),
                Started::Close {
                    discards: Some(peer),
                    ..
                } => drop(self.worker.discard_from(peer)),
                // A worker that stops cancels its writes, so that is no end of file.
                #[cfg(feature = "tokio")]
                Started::StreamReceive(peer)
                    if completion.result == Err(ucrux_ucp::Error::PeerClosed)
                        && !self.worker.endpoint(peer).has_stream_ended() =>
                {
                    completion.result = Err(ucrux_ucp::Error::ConnectionReset);
                }
                _ => {}
            }
            let unwanted = self.spares.finish(trigger, completion.result, completion);
            unwanted.into_iter().for_each(|it| self.put_back(it));
        }
        count
    }

    /// Follows the drop of an event that was not complete.
    pub(super) fn abandon(&mut self, id: u64) {
        if let Some((_, started)) = self.running.get_mut(&id) {
            match *started {
                Started::Receive(receive) => self.worker.abandon(receive),
                Started::Transfer { peer, len } => {
                    self.back_pressure.add(peer, len);
                    *started = Started::Unawaited { peer, len };
                }
                Started::Close { ref mut worker, .. } => {
                    drop(worker.take_if(|it| !it.is_on_tokio()))
                }
                _ => {}
            }
        }
    }

    /// Gives the message in `completion`, if it has one, to the next receive.
    pub(super) fn put_back(&self, completion: Completion) {
        if let Err(error) = self.worker.put_back(completion) {
            tracing::warn!("a dropped receive has lost its message: {error}");
        }
    }
}

/// Completes an operation that did not start, and gives its buffer back.
pub(super) fn refuse(operation: Operation, refusal: Rejected, trigger: Trigger<Completion>) {
    let mut completion = refusal.into_completion(operation);
    completion.context = trigger.id();
    trigger.complete(completion.result, completion);
}

impl Drop for Host {
    fn drop(&mut self) {
        // Each says goodbye, unless it has unfinished operations.
        self.endpoints.clear();
        self.worker.close();
        self.collect();
    }
}
