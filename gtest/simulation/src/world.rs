//! The state of one run, which its steps and the workers' callbacks share.

use std::{collections::BTreeMap, ops::Range};

use fastrand::Rng;
use ucrux_ucp::{
    Buffer, Callback, Claim, Completion, EndpointRef, Error, Notify, WorkerAddress, WorkerRef,
};

use crate::{
    buffers::{self, BYTES},
    model::{
        NodeId, Time,
        connections::{Connections, SideId},
        matching::Matching,
        memory::{Memory, READ_ONLY},
        messages::{MessageId, Messages},
        streams::Streams,
    },
    scenario::{Scenario, one_in},
};

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) scenario: Scenario,
    pub(crate) nodes: Vec<Node>,
    /// The operations that were accepted and are not over, by the context of their completions.
    pub(crate) unfinished: BTreeMap<Time, Unfinished>,
    pub(crate) connections: Connections,
    pub(crate) messages: Messages,
    pub(crate) matching: Matching,
    pub(crate) streams: Streams,
    pub(crate) memory: Memory,
    /// Set after the last random step. From then on no callback makes a random call either.
    pub(crate) is_winding_down: bool,
    time: Time,
}

pub(crate) struct Node {
    pub(crate) worker: WorkerRef,
    /// The full one, and the compact one.
    pub(crate) addresses: [WorkerAddress; 2],
    pub(crate) callback: Callback,
    pub(crate) claims: Vec<(Claim, MessageId)>,
}

pub(crate) struct Unfinished {
    pub(crate) name: &'static str,
    /// The side whose close must wait for it.
    pub(crate) side: Option<SideId>,
    check: Box<Check>,
}

type Check = dyn FnMut(&mut World, Completion);

impl World {
    pub(crate) fn new(rng: Rng, scenario: Scenario) -> Self {
        Self {
            rng,
            nodes: Vec::new(),
            unfinished: BTreeMap::new(),
            connections: Connections::new(&scenario),
            messages: Messages::default(),
            matching: Matching::default(),
            streams: Streams::default(),
            memory: Memory::default(),
            is_winding_down: false,
            time: 0,
            scenario,
        }
    }

    /// A time after all earlier ones.
    pub(crate) fn now(&mut self) -> Time {
        self.time += 1;
        self.time
    }

    pub(crate) fn handle(&self, side: SideId) -> EndpointRef {
        self.connections[side].handle.clone()
    }

    /// For a new operation, whose context is the time of its call.
    pub(crate) fn notify(&mut self, node: NodeId) -> (Time, Notify) {
        let now = self.now();
        (now, self.nodes[node].callback.notify(now))
    }

    /// Notes an accepted operation, and the `check` for its completions.
    pub(crate) fn expect(
        &mut self,
        context: Time,
        name: &'static str,
        side: Option<SideId>,
        check: impl FnMut(&mut Self, Completion) + 'static,
    ) {
        tracing::trace!("operation {context} is a {name} on {side:?}");
        let check = Box::new(check);
        self.unfinished
            .insert(context, Unfinished { name, side, check });
    }

    pub(crate) fn on_completion(&mut self, completion: Completion) {
        tracing::trace!("{completion:?}");
        let (context, more) = (completion.context, completion.more);
        let Some(mut operation) = self.unfinished.remove(&context) else {
            panic!("{completion:?} is of an operation that is over, or was refused");
        };
        (operation.check)(self, completion);
        if more {
            self.unfinished.insert(context, operation);
        }
    }

    /// Tells whether an operation on `side` was accepted, and checks why not.
    #[track_caller]
    pub(crate) fn is_accepted<T>(&self, side: SideId, result: Result<T, impl Into<Error>>) -> bool {
        let Err(error) = result.map_err(Into::into) else {
            return true;
        };
        let is_full = error == Error::NoResource
            && self.scenario.nodes[self.connections[side].node]
                .queues
                .is_some();
        if !is_full {
            self.connections.check_end(side, error);
        }
        false
    }

    /// Like [`is_accepted`](Self::is_accepted), for a call that acts now or not at all.
    #[track_caller]
    pub(crate) fn is_injected(&self, side: SideId, result: Result<(), Error>) -> bool {
        result != Err(Error::NoResource) && self.is_accepted(side, result)
    }

    pub(crate) fn is_datatype_failure(&self, error: Error) -> bool {
        error == Error::Io && self.scenario.datatypes_fail
    }

    pub(crate) fn some_len(&mut self) -> usize {
        buffers::some_len(&mut self.rng, self.scenario.long_share)
    }

    /// Some `len` bytes that every region has too.
    pub(crate) fn some_payload(&mut self, len: usize) -> Range<usize> {
        let start = self.rng.usize(..READ_ONLY - len);
        start..start + len
    }

    /// A buffer of any kind from which `node` sends `payload`.
    pub(crate) fn source(&mut self, node: NodeId, payload: Range<usize>) -> Buffer {
        match payload.end <= READ_ONLY && one_in(&mut self.rng, 6) {
            true => self.memory.region(node).buffer(payload).unwrap(),
            false => buffers::holding(&mut self.rng, &BYTES[payload]),
        }
    }
}
