//! Workers, connected pairs of them, and waits for completions.

use std::{ops::Deref, rc::Rc};

use ucrux::ucp::{
    Access, Completion, CompletionQueue, Context, Endpoint, EndpointOptions, EndpointState, Error,
    Memory, Notify, PeerId, Region, RemoteKey, Result, Worker, WorkerAddress, WorkerOptions,
};
use ucrux_gtest::{Link, Log, Progress, Target, skip};

/// A target whose workers use one transport, and no network device but loopback and the model.
pub(crate) fn only(transport: &str, device: &str) -> Target {
    let devices = if device == "memory" { "lo" } else { device };
    let target = Target::new(transport, device).with("TLS", transport);
    target
        .with("NET_DEVICES", devices)
        .with("TCP_LINGER", "10ms")
}

pub(crate) fn needs_two_workers(target: &Target) {
    if target.transport() == "self" {
        skip("`self` reaches no other worker");
    }
}

/// A worker, a completion queue, and a record of the peers that ended.
pub(crate) struct Node {
    pub(crate) worker: Worker,
    pub(crate) context: Context,
    pub(crate) queue: CompletionQueue,
    pub(crate) ended: Log<(PeerId, Error)>,
}

impl Node {
    pub(crate) fn new(target: &Target) -> Self {
        Self::with_options(target, &WorkerOptions::default())
    }

    pub(crate) fn with_options(target: &Target, options: &WorkerOptions) -> Self {
        Self::on(Context::new(&target.context()).unwrap(), options)
    }

    pub(crate) fn on(context: Context, options: &WorkerOptions) -> Self {
        let worker = Worker::with_options(&context, options).unwrap();
        let ended = Log::new();
        let (failed, closed) = (ended.clone(), ended.clone());
        worker.set_error_handler(move |peer, cause| {
            assert_ne!(cause, Error::PeerClosed, "an orderly close is no failure");
            failed.push((peer, cause));
        });
        worker.set_peer_closed_handler(move |peer| closed.push((peer, Error::PeerClosed)));
        Self {
            worker,
            context,
            queue: CompletionQueue::new(usize::MAX),
            ended,
        }
    }

    pub(crate) fn notify(&self, context: u64) -> Notify {
        self.queue.notify(context)
    }

    pub(crate) fn count(&self, counter: &str) -> u64 {
        self.counters().get(counter).unwrap()
    }

    /// Asserts that no operation and no unexpected message is left.
    #[track_caller]
    pub(crate) fn assert_at_rest(&self) {
        for counter in ["sends", "receives", "requests", "unexpected_bytes"] {
            assert_eq!(self.count(counter), 0, "{counter}");
        }
        assert!(self.queue.is_empty());
    }

    /// Swaps addresses over `link`, and connects.
    pub(crate) fn connect_over(&self, link: &Link) -> Endpoint {
        link.send(self.address().as_bytes());
        let address = WorkerAddress::from_bytes(&link.receive(self)).unwrap();
        let endpoint = self.connect(&address).unwrap();
        self.wait_until(|| endpoint.state() != EndpointState::Connecting);
        link.meet(self);
        endpoint
    }
}

impl Deref for Node {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl Progress for Node {
    fn progress(&self) -> usize {
        self.worker.progress()
    }
}

/// A sender that has connected to a receiver, which on `self` is the same worker.
pub(crate) struct Duo {
    pub(crate) endpoint: Endpoint,
    pub(crate) sender: Rc<Node>,
    pub(crate) receiver: Rc<Node>,
    /// The sender's completions. The receiver's go to its own queue.
    pub(crate) sent: CompletionQueue,
}

impl Duo {
    pub(crate) fn new(target: &Target) -> Self {
        Self::with_options(target, &WorkerOptions::default())
    }

    pub(crate) fn with_options(target: &Target, options: &WorkerOptions) -> Self {
        let node = || Rc::new(Node::with_options(target, options));
        let sender = node();
        let is_alone = target.transport() == "self";
        let receiver = if is_alone { Rc::clone(&sender) } else { node() };
        let duo = Self::of(sender, receiver);
        let path = duo.endpoint.paths().messages.unwrap();
        assert_eq!(path.transport, target.transport());
        duo
    }

    pub(crate) fn of(sender: Rc<Node>, receiver: Rc<Node>) -> Self {
        let duo = Self {
            endpoint: sender.connect(&receiver.address()).unwrap(),
            sender,
            receiver,
            sent: CompletionQueue::new(usize::MAX),
        };
        duo.wait_until(|| duo.endpoint.state() != EndpointState::Connecting);
        assert_eq!(duo.endpoint.state(), EndpointState::Connected);
        duo
    }

    /// Another endpoint of the sender's, with a connection of its own.
    pub(crate) fn separate(&self) -> Endpoint {
        let mut options = EndpointOptions::default();
        options.separate = true;
        self.sender
            .connect_with(&self.receiver.address(), &options)
            .unwrap()
    }

    /// The sender's next completion.
    #[track_caller]
    pub(crate) fn next_sent(&self) -> Completion {
        self.wait_for(|| self.sent.pop())
    }

    /// The receiver's next completion.
    #[track_caller]
    pub(crate) fn next_received(&self) -> Completion {
        self.wait_for(|| self.receiver.queue.pop())
    }

    #[track_caller]
    pub(crate) fn flushed(&self) -> Result<()> {
        let done = CompletionQueue::new(1);
        self.endpoint.flush(done.notify(0))?;
        self.wait_for(|| done.pop()).result
    }

    /// A region of the receiver's, allocated or registered, and the sender's key to it.
    pub(crate) fn window(&self, len: usize, allocated: bool) -> (Region, RemoteKey) {
        let (context, access) = (&self.receiver.context, Access::READ_WRITE_ATOMIC);
        let region = match allocated {
            true => context.allocate(len, access).unwrap(),
            false => context.register(Memory::new(len).unwrap(), access).unwrap(),
        };
        let key = self.endpoint.unpack_key(&region.pack_key()).unwrap();
        (region, key)
    }

    /// Sizes around each limit of the path: inline, short, one packet, and each threshold.
    pub(crate) fn sizes(&self, target: &Target) -> Vec<usize> {
        let am = target.attributes().am;
        let threshold = self.endpoint.paths().rendezvous_threshold;
        let packets =
            [am.max_short, am.max_bcopy].map(|limit| [8, 16, 24, 40, 48].map(|head| limit - head));
        let edges = [1, 8, 32, 64, 16 << 10, threshold, 256 << 10].into_iter();
        let edges = edges.chain(packets.into_iter().flatten());
        let mut sizes: Vec<_> = edges.flat_map(|edge| edge - 1..=edge + 1).collect();
        sizes.push((1 << 20) + 5);
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// A length that is sent in one packet, one in several, and one by rendezvous.
    pub(crate) fn one_size_of_each_kind(&self) -> [usize; 3] {
        let threshold = self.endpoint.paths().rendezvous_threshold;
        [100, threshold - 1, threshold + 1000]
    }

    #[track_caller]
    pub(crate) fn assert_at_rest(&self) {
        self.wait_until(|| self.sender.count("requests") + self.receiver.count("requests") == 0);
        self.sender.assert_at_rest();
        self.receiver.assert_at_rest();
        assert!(self.sent.is_empty());
    }
}

impl Progress for Duo {
    fn progress(&self) -> usize {
        self.sender.worker.progress() + self.receiver.worker.progress()
    }
}
