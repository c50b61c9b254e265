//! The GPU comparisons of the protocol layer. This process receives or gets from the peer's GPU.
#![allow(unsafe_code)]

use ucrux::{
    Cuda,
    ucp::{
        self, Access, Buffer, CompletionQueue, Endpoint, EndpointState, Hints, Memory, MemoryType,
        Notify, Page, Rejected, Worker, WorkerAddress,
    },
    uct::Context,
};
use ucrux_cuda::plain::Plain;

use super::{
    Comparison, LARGE, PAGE, Timer, check, page_offsets, pattern,
    peer::{Link, Peer},
    scattered,
    transports::{address, contents, copy_plainly, pages_between},
};
use crate::Result;

const KEEP_SENDING: u64 = 1;
const TAG: u64 = 1;

struct Side {
    endpoint: Endpoint,
    worker: Worker,
    context: ucp::Context,
    queue: CompletionQueue,
    /// Device memory that holds the pattern.
    source: Memory,
}

impl Side {
    fn connect(transports: &Context, link: &Link) -> Result<Self> {
        let mut hints = Hints::default();
        hints.memory_types.push(MemoryType::Cuda);
        let context = ucp::Context::with_hints(transports, &hints)?;
        let (worker, source) = (Worker::new(&context)?, Cuda::get()?.allocate(0, LARGE)?);
        source.write(0, &pattern(LARGE))?;
        link.send(worker.address().as_bytes())?;
        Ok(Self {
            endpoint: worker.connect(&WorkerAddress::from_bytes(&link.receive()?)?)?,
            queue: CompletionQueue::new(1),
            worker,
            context,
            source,
        })
    }

    fn run<T>(&self, start: impl FnOnce(Notify) -> Result<T, Rejected>) -> Result<()> {
        start(self.queue.notify(0)).map_err(ucp::Error::from)?;
        loop {
            if let Some(completion) = self.queue.pop() {
                return Ok(completion.result?);
            }
            self.worker.progress();
        }
    }
}

/// Offers its memory to gets and to plain calls, and always has a message of it waiting.
pub(super) fn keep_sending(transports: &Context, link: &Link) -> Result<()> {
    let side = Side::connect(transports, link)?;
    let region = side.context.register(side.source.clone(), Access::READ)?;
    let theirs = Cuda::get()?.allocate(0, LARGE)?;
    theirs.write(0, &pattern(LARGE))?;
    link.send(&region.pack_key())?;
    link.send_words(&Plain::new(Cuda::get()?)?.export(&theirs)?)?;
    while EndpointState::is_alive(side.endpoint.state())
        && side
            .run(|done| side.endpoint.send(TAG, side.source.clone(), done))
            .is_ok()
    {}
    // The other side may still have `theirs` mapped.
    link.receive().map(drop)
}

struct Between {
    key: ucp::RemoteKey,
    side: Side,
    plain: Plain,
    imported: u64,
    _peer: Peer,
}

impl Between {
    fn connect(context: &Context) -> Result<Self> {
        let peer = Peer::start(KEEP_SENDING)?;
        let (side, mut plain) = (
            Side::connect(context, &peer.link)?,
            Plain::new(Cuda::get()?)?,
        );
        Ok(Self {
            key: side.endpoint.unpack_key(&peer.link.receive()?)?,
            imported: plain.import(peer.link.receive_words()?)?,
            side,
            plain,
            _peer: peer,
        })
    }

    /// Times messages into `buffer`, which is `ours`, against plain copies from `from` into `theirs`.
    fn receive(
        &self,
        time: Timer<'_>,
        (ours, buffer): (&Memory, impl Fn() -> Buffer),
        (theirs, from): (&Memory, u64),
    ) -> Result<Comparison> {
        let (side, whole) = (&self.side, [(address(theirs), from, LARGE)]);
        // SAFETY: both buffers have that length, and lend no slice.
        let plain = &mut || unsafe { copy_plainly(&self.plain, whole) };
        let comparison = time([
            &mut || side.run(|done| side.worker.recv(TAG, buffer(), done)),
            plain,
        ])?;
        check(contents(ours)? == pattern(LARGE)).map(|()| comparison)
    }

    fn receive_on_host(
        &self,
        time: Timer<'_>,
        ours: &Memory,
        buffer: impl Fn() -> Buffer,
    ) -> Result<Comparison> {
        let (theirs, from) = (Memory::new(LARGE)?, address(&self.side.source));
        self.receive(time, (ours, buffer), (&theirs, from))
    }
}

fn device_pair() -> Result<[Memory; 2]> {
    let cuda = Cuda::get()?;
    Ok([cuda.allocate(0, LARGE)?, cuda.allocate(0, LARGE)?])
}

pub(super) fn to_device(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let (it, [ours, theirs]) = (Between::connect(context)?, device_pair()?);
    it.receive(
        time,
        (&ours, || ours.clone().into()),
        (&theirs, it.imported),
    )
}

/// A region is pinned before the clock starts.
pub(super) fn to_region(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let (it, ours) = (Between::connect(context)?, Memory::new(LARGE)?);
    let region = it.side.context.register(ours.clone(), Access::empty())?;
    it.receive_on_host(time, &ours, || {
        region.buffer(..).expect("the whole is inside")
    })
}

/// A `Memory` is pinned by its first message, which is not timed.
pub(super) fn to_memory(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let ours = Memory::new(LARGE)?;
    Between::connect(context)?.receive_on_host(time, &ours, || ours.clone().into())
}

/// Raw bytes, like a vector, are not pinned, so the driver stages them.
pub(super) fn to_raw_bytes(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let ours = Memory::new(LARGE)?;
    // SAFETY: the memory outlives the worker, and is read only after the last receive.
    let buffer = || unsafe { Buffer::from_raw(ours.as_ptr(), LARGE) };
    let it = Between::connect(context)?;
    it.receive_on_host(time, &ours, buffer)
}

pub(super) fn pages(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let (it, [ours, theirs]) = (Between::connect(context)?, device_pair()?);
    let list = page_offsets().map(|(remote, local)| Page::new(local, remote as u64, PAGE));
    let (list, side): (Vec<_>, _) = (list.collect(), &it.side);
    let get =
        |done| (side.endpoint).get_pages(ours.clone(), it.key.at(0), list.clone(), None, done);
    // SAFETY: the pages lie inside both buffers, which are device memory.
    let plain =
        &mut || unsafe { copy_plainly(&it.plain, pages_between(address(&theirs), it.imported)) };
    let comparison = time([&mut || side.run(get), plain])?;
    check(contents(&ours)? == scattered(&pattern(LARGE))).map(|()| comparison)
}
