//! The contract between the shared driver and a way of reaching peers.

use std::{
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{
    AmId, Capabilities, Counters, Error, Result, SetupError,
    transport::{EndpointId, Host, Reader, Readiness, Ticket},
};

use crate::{
    domain::Shape,
    flow::Flow,
    keepalive::Keepalive,
    local_peers::ProcessName,
    path::Path,
    queue::{Adapter, Buffer, Buffers, Completed, Record, Request},
    wire::Tag,
};

/// What all the endpoints of an interface share. A scheme drops it after its queues.
pub(crate) struct Resources {
    /// Bytes of gets that may still be started. At zero or below, nothing may be.
    pub(crate) reads_left: isize,
    /// Counts the fences of the whole interface.
    pub(crate) fence_beat: u64,
    pub(crate) flow: Flow,
    pub(crate) keepalive: Keepalive,
    /// This process, which peers on this host watch to notice its death.
    pub(crate) process: ProcessName,
    /// The time of the last tick, which spares the data path the clock.
    pub(crate) now: Instant,
    /// Arrivals that failed or made no sense.
    pub(crate) rx_dropped: u64,
    /// Takes the replies to atomics that nobody wants.
    pub(crate) sink: Buffer,
    pub(crate) buffers: Buffers,
    pub(crate) host: Host,
    pub(crate) path: Arc<Path>,
}

impl Resources {
    pub(crate) fn new(host: Host, path: &Arc<Path>) -> Result<Self, SetupError> {
        let mut buffers = Buffers::new(path)?;
        let reads = path.reliable.tx_num_get_bytes.value();
        Ok(Self {
            reads_left: reads
                .and_then(|bytes| bytes.0.try_into().ok())
                .unwrap_or(isize::MAX),
            fence_beat: 0,
            flow: Flow::new(path, None),
            keepalive: Keepalive::new(&path.reliable),
            process: ProcessName::of(std::process::id()),
            now: Instant::now(),
            rx_dropped: 0,
            sink: buffers.take_permanent()?,
            buffers,
            host,
            path: Arc::clone(path),
        })
    }

    /// The time, for calls outside progress, which may come long after the last tick.
    pub(crate) fn read_clock(&self) -> Instant {
        self.now.max(Instant::now())
    }

    #[inline(always)]
    pub(crate) fn may_send(&self) -> bool {
        self.reads_left > 0
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        if self.path.port.context.is_wedged() {
            self.host.leak_operations();
        }
    }
}

/// Whether an operation spends the window.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    Message,
    Memory,
}

/// The right to post one work request for an endpoint. Dropping it leaves no trace.
pub(crate) trait Permit {
    fn resources(&mut self) -> &mut Resources;

    /// Spends one message of the flow-control window, and gives the tag that the message must
    /// carry.
    fn next_tag(&mut self, id: AmId) -> Tag;

    fn post(self, request: Request<'_>, record: Option<Record>);
}

/// How endpoints get a send queue and hear of their peers. Methods without a comment are as in
/// [`IfaceDriver`](ucrux_uct::transport::IfaceDriver).
#[allow(unused_variables)]
pub(crate) trait Scheme: Sized + 'static {
    type Adapter: Adapter;
    type Settings: Send + Sync;
    type Permit<'a>: Permit;

    const CONNECTS: Capabilities;
    const LATENCY: Duration;

    fn shape(path: &Path) -> Shape;

    fn open(resources: Resources, settings: &Self::Settings) -> Result<Self, SetupError>;

    fn shared(&self) -> (&Resources, &Self::Adapter);

    fn shared_mut(&mut self) -> (&mut Resources, &mut Self::Adapter);

    fn pack_address(&self, address: &mut Vec<u8>);

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError>;

    fn connect(&mut self, id: EndpointId, peer: Reader<'_>) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    fn create_endpoint(&mut self, id: EndpointId, address: &mut Vec<u8>) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    fn pair(&mut self, id: EndpointId, partner: Reader<'_>) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    fn disconnect(&mut self, id: EndpointId);

    /// Sends a short message if nothing about it is unusual, and tells whether it did.
    #[inline(always)]
    fn send_at_once<const N: usize>(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: &[u8; N],
        payload: &[u8],
    ) -> bool {
        false
    }

    /// Takes in completions while nothing about them is unusual. Returns how many, and whether
    /// there may be more to take in or to [`serve`](Self::serve).
    #[inline(always)]
    fn reap_at_once(&mut self) -> (usize, bool) {
        (0, true)
    }

    /// The same for at most one completion, which needs no loop.
    #[inline(always)]
    fn reap_one(&mut self) -> (usize, bool) {
        (0, true)
    }

    /// The fast path: whether the endpoint can post without preparation. It may say no when it
    /// could.
    fn can_post_now(&self, id: EndpointId, traffic: Traffic) -> bool;

    /// The slow path: does what must come before the endpoint's post, or refuses it.
    fn prepare_post(&mut self, id: EndpointId, traffic: Traffic) -> Result<()>;

    /// The permit to post, once either of those two has succeeded.
    fn permit(&mut self, id: EndpointId) -> Self::Permit<'_>;

    fn flush(&mut self, id: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>>;

    fn is_flushed(&mut self) -> bool;

    /// A watched `ticket` completes once the device is done with all of the endpoint's work.
    fn cancel(&mut self, id: EndpointId, ticket: Ticket<'_>);

    fn fence(&mut self, id: EndpointId);

    fn check(&mut self, id: EndpointId);

    /// What the endpoint is waiting for, if anything.
    fn explain(&self, id: EndpointId) -> Option<&'static str>;

    fn is_answered(&self, id: EndpointId) -> bool {
        true
    }

    /// Asked only while the [`Resources`] suffice.
    fn readiness(&mut self, id: EndpointId) -> Readiness;

    fn pending_drained(&mut self, id: EndpointId) {}

    /// Notes that something came through the queue pair `qpn`. It must be cheap.
    #[inline(always)]
    fn on_arrival(&mut self, qpn: u32) {}

    /// Acts on an arrival that is not a plain message. If it is a message, it is delivered too.
    fn on_control(&mut self, tag: Tag, qpn: u32, body: &[u8]);

    /// Takes in a completion, and tells whether it was of any interest to the user.
    fn on_completion(&mut self, done: Completed) -> bool;

    /// Ends a peer of the keepalive, whose process has exited.
    fn on_death(&mut self, peer: u32);

    /// Gives free resources to whatever waits for them, and returns how many things it did. It ends
    /// each poll, so it must be cheap when nothing waits.
    fn serve(&mut self) -> usize;

    /// Does what is due at the [`Resources`]' time.
    fn tick(&mut self);

    /// When it needs a tick, apart from keepalive.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Whether work is in flight to another process that is not known to have gone. A receiver in
    /// this process may be unable to make room until the close has returned.
    fn is_delivering(&self) -> bool;

    /// How many peers have held up the notices to others by their silence.
    fn silent_peers(&self) -> u64 {
        0
    }

    /// Advances the interface's close, and returns whether it is complete. With `hurry`, goodbyes
    /// no longer wait for the sends in flight.
    fn advance_close(&mut self, hurry: bool) -> bool;

    /// Fails every endpoint and operation, since the device has died.
    fn abort(&mut self);

    fn counters(&self, id: Option<EndpointId>, counters: &mut Counters);
}
