//! Finding out whether a card takes masked atomics from queue pairs that were made through verbs.
//! Without DEVX, nothing tells but a trial.

use std::{
    ptr::NonNull,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use ucrux_rdma_core_sys::*;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{AtomicOp, Error, Memory, SetupError, transport::Atomic};

use super::{
    Mlx5Ring, Vector, completed,
    cq::CompletionQueue,
    create::{create_dct, create_ring, qp_attributes, scatter_flags},
    ring::Register,
};
use crate::{
    path::Path,
    queue::{Destination, Request, Ring, Segment, Target, Work},
    verbs::{Channel, Paging, Qp},
};

const RING_LEN: u32 = 4;
/// A card answers itself within microseconds, but the software adapter's thread may wait for a core.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Has the port apply a masked atomic of each width to this process's memory, over DC or RC.
pub(crate) fn try_masked_atomics(path: &Path, is_dc: bool) -> Result<(), SetupError> {
    let port = &path.port;
    if !path.address.is_full_member() {
        let message = "a limited member of a partition cannot reach itself";
        return Err(SetupError::new(Error::Unreachable, message));
    }
    // Two words to change, and one for their old values. Everything else is dropped before them.
    let words = Memory::new(24)?;
    let start = NonNull::new(words.as_ptr()).expect("a mapping is not at null");
    let bytes = NonNull::slice_from_raw_parts(start, words.len());
    // SAFETY: the memory outlives the region, and lends no slice.
    let region = unsafe { port.register(bytes, IBV_ACCESS_REMOTE_ATOMIC, Paging::Pinned) }?;
    let channel = Channel::new(port)?;
    let mut cq = CompletionQueue::new(port, &channel, RING_LEN, 0)?;
    let srq = port.create_srq(1)?;
    let queues = qp_attributes(port.pd().as_ptr(), [cq.as_ptr(); 2], srq.as_ptr());
    let mut link = Loopback::connect(path, queues, is_dc)?;

    let mut index = 0;
    for (offset, atomic) in [
        (0, Atomic::from(AtomicOp::Add(5u32))),
        (8, AtomicOp::Swap(7u64).into()),
    ] {
        let target = Target {
            address: (start.addr().get() + offset) as u64,
            key: region.rkey,
        };
        let reply = Segment {
            start: words.as_ptr().wrapping_add(16),
            len: atomic.width() as u32,
            key: region.lkey,
        };
        let work = Work {
            request: Request::Atomic(target, atomic, reply),
            destination: link.target.as_ref().map(|(_, destination)| destination),
            channel: 0,
            signal: true,
            fence: false,
        };
        // SAFETY: the ring has room for both, and is destroyed before the memory.
        index += unsafe { link.ring.post(index, work) };
        wait_for_success(&mut cq)?;
    }
    let found = (
        words.atomic(0, AtomicOp::Add(0u32))?,
        words.atomic(8, AtomicOp::Add(0u64))?,
    );
    let message = "the card has left other values than it should";
    (found == (5, 7))
        .then_some(())
        .ok_or_else(|| SetupError::new(Error::Io, message))
}

/// A send queue that leads to its own port.
struct Loopback {
    ring: Mlx5Ring,
    /// For DC.
    target: Option<(Qp, Destination)>,
}

impl Loopback {
    fn connect(path: &Path, queues: ibv_qp_init_attr_ex, is_dc: bool) -> Result<Self, SetupError> {
        let (port, mut attributes) = (&path.port, path.qp_attributes());
        let (vendor, register) = (scatter_flags(false, false), |it| {
            Rc::new(Register::new(it, false))
        });
        let ring = create_ring(port, (queues, vendor), (RING_LEN, is_dc, None), register)?;
        let (qp, mut target) = (ring.qp(), None);
        if is_dc {
            let key = random_secret()?;
            let dct = create_dct(port, (queues, vendor), key, attributes)?;
            let vector = Vector::resolve(path, path.address.location)?;
            let destination = vector.to_target(dct.number(), key);
            target = Some((dct, destination));
            qp.start_dci(attributes)?;
        } else {
            attributes.dest_qp_num = qp.number();
            qp.initialize(attributes, IBV_QP_ACCESS_FLAGS)?;
            qp.connect(attributes)?;
        }
        Ok(Self { ring, target })
    }
}

fn wait_for_success(cq: &mut CompletionQueue) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        match cq.take().map(completed) {
            Some(done) => return done.fault.map_or(Ok(()), |fault| Err(fault.into())),
            None if start.elapsed() > TIMEOUT => return Err(Error::TimedOut),
            None => thread::sleep(Duration::from_micros(20)),
        }
    }
}
