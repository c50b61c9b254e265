//! A connection whose sending side can be taken apart, even from inside a callback.

use std::{cell::RefCell, rc::Rc, task::Poll};

use ucrux::uct::{
    Access, Capabilities, Completion, Endpoint, EndpointRef, Error, Iface, Region, RemoteKey,
    Result, Worker,
};
use ucrux_gtest::{Connection, Entity, Log, Progress, Stream, Target};

use super::operation::Operation;

/// A part that a test may drop.
pub(crate) type Part<T> = RefCell<Option<T>>;

pub(crate) struct Scene {
    pub(crate) endpoint: Part<Endpoint>,
    pub(crate) iface: Part<Iface>,
    pub(crate) worker: Part<Rc<Worker>>,
    /// A local buffer, and the key to the receiver's region.
    pub(crate) memory: Part<(Region, RemoteKey)>,
    pub(crate) handle: EndpointRef,
    /// From the receiver to the sender.
    pub(crate) back: Connection,
    /// Two streams that the receiver listens to, with the ids 0 and 1.
    pub(crate) streams: [Stream; 2],
    pub(crate) failures: Log<(u64, Error)>,
    operations: Vec<Operation>,
    _target: Region,
    _partner: Option<Endpoint>,
    /// The receiver, unless that is the sender itself.
    pub(crate) far: Option<Entity>,
}

impl Scene {
    pub(crate) fn new(target: &Target) -> Rc<Self> {
        // A closing interface would wait for its peer, which shares the thread and so cannot run.
        let target = &match target.transport() {
            "tcp" => target.with("TCP_LINGER", "5ms"),
            _ => target.clone(),
        };
        let near = target.entity();
        let far = near
            .has(Capabilities::INTER_PROCESS)
            .then(|| target.entity());
        let (receiver, both) = (far.as_ref().unwrap_or(&near), (&near, &far));
        let streams = [0, 1].map(|id| Stream::to(receiver, id));
        let (Connection { endpoint, partner }, back) =
            (near.connect(receiver), receiver.connect(&near));
        both.wait_connected(&endpoint);
        both.wait_connected(&back);

        let region = receiver.md.allocate(64, Access::READ_WRITE_ATOMIC).unwrap();
        let (local, key) = (
            near.buffer(0, 8),
            near.md.unpack_key(&region.pack_key()).unwrap(),
        );
        let operations: Vec<_> = Operation::among(key.capabilities()).collect();
        // The first use of a key may have to wait for the target.
        if let Some(first) = operations.first() {
            first.perform(&both, &endpoint, &local, key.at(0)).unwrap();
        }
        Rc::new(Self {
            handle: endpoint.handle(),
            endpoint: Some(endpoint).into(),
            iface: Some(near.iface).into(),
            worker: Some(Rc::new(near.worker)).into(),
            memory: Some((local, key)).into(),
            failures: near.failures,
            back,
            streams,
            operations,
            _target: region,
            _partner: partner,
            far,
        })
    }

    /// Starts, without progress, one operation of each kind and then a flush, each with a
    /// completion from `done`. Returns how many are to finish later.
    pub(crate) fn start_operations(&self, mut done: impl FnMut() -> Completion) -> usize {
        let memory = self.memory.borrow();
        let (local, key) = memory.as_ref().unwrap();
        let start =
            |operation: &Operation| operation.start(&self.handle, local, key.at(0), &done());
        let mut started: Vec<_> = self.operations.iter().map(start).collect();
        started.push(self.streams[0].send(&self.handle).map(Poll::Ready));
        started.push(self.handle.flush(Some(&done())));
        let is_later = |started: &Result<Poll<()>>| match started {
            Err(Error::NoResource) => false,
            started => started.unwrap().is_pending(),
        };
        started.into_iter().filter(is_later).count()
    }

    /// Like [`start_operations`](Self::start_operations), with a record of each completion.
    pub(crate) fn start_logged(&self) -> InFlight {
        let (finished, mut completions) = (Log::new(), Vec::new());
        let count = self.start_operations(|| {
            let (log, index) = (finished.clone(), completions.len());
            completions.push(Completion::with_callback(move |end| {
                log.push((index, end.result()))
            }));
            completions[index].clone()
        });
        let open = (0..completions.len()).filter(|index| completions[*index].outstanding() == 1);
        let open: Vec<_> = open.collect();
        assert_eq!(
            open.len(),
            count,
            "exactly the pending operations are counted"
        );
        assert!(finished.is_empty(), "callbacks run only in progress");
        InFlight { open, finished }
    }

    /// Progresses only the sending side.
    pub(crate) fn sender(&self) -> Option<Rc<Worker>> {
        self.worker.borrow().clone()
    }

    /// Checks that messages still get through.
    #[track_caller]
    pub(crate) fn assert_works(&self) {
        self.streams[0].send_many(self, &self.handle, 3);
        self.wait_until(|| self.streams.iter().all(Stream::is_delivered));
        assert_eq!(self.failures.take(), []);
    }
}

impl Progress for Scene {
    fn progress(&self) -> usize {
        self.sender().progress() + self.far.progress()
    }
}

/// Operations that were started, and the callbacks that they have had.
pub(crate) struct InFlight {
    open: Vec<usize>,
    finished: Log<(usize, Result<()>)>,
}

impl InFlight {
    pub(crate) fn is_over(&self) -> bool {
        self.finished.len() >= self.open.len()
    }

    /// Asserts that each finished exactly once, successfully or with `allowed`.
    #[track_caller]
    pub(crate) fn assert_each_finished_once(&self, allowed: Result<()>) {
        let (mut indices, results): (Vec<_>, Vec<_>) = self.finished.take().into_iter().unzip();
        indices.sort_unstable();
        assert_eq!(indices, self.open);
        let as_allowed = results
            .iter()
            .all(|result| result.is_ok() || *result == allowed);
        assert!(as_allowed, "{results:?}");
    }
}
