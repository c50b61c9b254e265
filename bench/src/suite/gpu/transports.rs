//! The GPU comparisons of the transport layer.
#![allow(unsafe_code)]

use std::task::Poll;

use ucrux::{
    Cuda,
    uct::{
        self, Access, Address, Completion, Context, Endpoint, Iface, Md, Memory, Piece, Region,
        RemoteKey, Worker,
    },
};
use ucrux_cuda::plain::Plain;

use super::{
    Comparison, LARGE, PAGE, Timer, check, page_offsets, pattern,
    peer::{Link, Peer},
    scattered,
};
use crate::Result;

const OFFER_MEMORY: u64 = 0;

pub(super) fn address(memory: &Memory) -> u64 {
    memory.as_ptr().expose_provenance() as u64
}

pub(super) fn contents(memory: &Memory) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes)?;
    Ok(bytes)
}

/// Copies each `(to, from, len)` with a call of its own, and then waits.
///
/// # Safety
///
/// The ranges must be valid, and free of references.
pub(super) unsafe fn copy_plainly(
    plain: &Plain,
    copies: impl IntoIterator<Item = (u64, u64, usize)>,
) -> Result<()> {
    // SAFETY: the caller vouches for the ranges.
    let started = copies
        .into_iter()
        .try_for_each(|(to, from, len)| unsafe { plain.copy(to, from, len) });
    Ok(plain.wait().and(started)?)
}

/// The plain side of a row of pages.
pub(super) fn pages_between(to: u64, from: u64) -> impl Iterator<Item = (u64, u64, usize)> {
    page_offsets().map(move |(source, target)| (to + target as u64, from + source as u64, PAGE))
}

/// An interface, and device memory that holds the pattern.
struct Sender {
    md: Md,
    worker: Worker,
    iface: Iface,
    source: Region,
    done: Completion,
}

impl Sender {
    fn open(context: &Context, transport: &str, len: usize) -> Result<Self> {
        let (md, worker) = (context.open_md(transport, "cuda")?, Worker::new(context)?);
        let source = md.allocate(len, Access::empty())?;
        source.write(0, &pattern(len))?;
        let (iface, done) = (worker.open_iface(&md)?, Completion::new());
        Ok(Self {
            md,
            worker,
            iface,
            source,
            done,
        })
    }

    fn wait(&self, started: uct::Result<Poll<()>>) -> Result<()> {
        started.map(drop)?;
        loop {
            if let Poll::Ready(result) = self.done.status() {
                return Ok(result?);
            }
            self.worker.progress();
        }
    }

    fn put(&self, endpoint: &Endpoint, key: &RemoteKey) -> Result<()> {
        self.wait(endpoint.put_zcopy(&[self.source.iov(..)?], key.at(0), Some(&self.done)))
    }
}

/// Offers one buffer to ucrux and another to plain calls, and later says whether the first holds
/// the pattern: whole, or in scattered pages.
pub(super) fn offer_memory(context: &Context, link: &Link) -> Result<()> {
    let [len] = link.receive_words()?;
    let (md, worker) = (context.open_md("cuda_ipc", "cuda")?, Worker::new(context)?);
    let (iface, cuda) = (worker.open_iface(&md)?, Cuda::get()?);
    let (ours, theirs) = (
        md.allocate(len as usize, Access::WRITE)?,
        cuda.allocate(0, len as usize)?,
    );
    link.send(iface.address().as_bytes())?;
    link.send(&ours.pack_key())?;
    link.send_words(&Plain::new(cuda)?.export(&theirs)?)?;
    let [in_pages] = link.receive_words()?;
    let whole = pattern(len as usize);
    let expected = if in_pages == 0 {
        whole
    } else {
        scattered(&whole)
    };
    link.send_words(&[(contents(&ours)? == expected).into()])?;
    link.receive().map(drop)
}

/// A sender's two ways into a peer's memory.
struct Between {
    key: RemoteKey,
    endpoint: Endpoint,
    sender: Sender,
    plain: Plain,
    imported: u64,
    peer: Peer,
}

impl Between {
    fn connect(context: &Context, len: usize) -> Result<Self> {
        let peer = Peer::start(OFFER_MEMORY)?;
        peer.link.send_words(&[len as u64])?;
        let sender = Sender::open(context, "cuda_ipc", len)?;
        let mut plain = Plain::new(Cuda::get()?)?;
        Ok(Self {
            endpoint: sender
                .iface
                .connect(&Address::from_bytes(&peer.link.receive()?)?)?,
            key: sender.md.unpack_key(&peer.link.receive()?)?,
            imported: plain.import(peer.link.receive_words()?)?,
            sender,
            plain,
            peer,
        })
    }

    fn check(&self, in_pages: bool) -> Result<()> {
        self.peer.link.send_words(&[in_pages.into()])?;
        check(self.peer.link.receive_words()? == [1])
    }
}

pub(super) fn ipc<const LEN: usize>(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let it = Between::connect(context, LEN)?;
    let whole = [(it.imported, address(&it.sender.source), LEN)];
    // SAFETY: both buffers have that length, and are device memory.
    let plain = &mut || unsafe { copy_plainly(&it.plain, whole) };
    let comparison = time([&mut || it.sender.put(&it.endpoint, &it.key), plain])?;
    it.check(false).map(|()| comparison)
}

pub(super) fn pages(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let it = Between::connect(context, LARGE)?;
    let pieces = page_offsets().map(|(local, remote)| Piece {
        local,
        remote,
        len: PAGE,
    });
    let (pieces, sender): (Vec<_>, _) = (pieces.collect(), &it.sender);
    let (from, to) = (sender.source.iov(..)?, it.key.at(0));
    let ours = &mut || sender.wait(it.endpoint.put_list(from, to, &pieces, Some(&sender.done)));
    let pages = || pages_between(it.imported, address(&sender.source));
    // SAFETY: the pages lie inside both buffers, which are device memory.
    let comparison = time([ours, &mut || unsafe { copy_plainly(&it.plain, pages()) }])?;
    it.check(true).map(|()| comparison)
}

/// Our destination is registered, and so pinned, before the clock starts.
pub(super) fn to_host(context: &Context, time: Timer<'_>) -> Result<Comparison> {
    let (sender, plain) = (
        Sender::open(context, "cuda_copy", LARGE)?,
        Plain::new(Cuda::get()?)?,
    );
    let endpoint = sender.iface.connect(sender.iface.address())?;
    let (ours, pageable) = (
        sender.md.register(Memory::new(LARGE)?, Access::WRITE)?,
        Memory::new(LARGE)?,
    );
    let key = sender.md.unpack_key(&ours.pack_key())?;
    let whole = [(address(&pageable), address(&sender.source), LARGE)];
    // SAFETY: both buffers have that length, and lend no slice.
    let plain = &mut || unsafe { copy_plainly(&plain, whole) };
    let comparison = time([&mut || sender.put(&endpoint, &key), plain])?;
    check(contents(&ours)? == pattern(LARGE)).map(|()| comparison)
}
