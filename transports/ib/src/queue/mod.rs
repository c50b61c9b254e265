//! What the transports need of a device's queues, and the bookkeeping on top of them.
//!
//! An [`Adapter`] is one interface's receive queue and completion queues, and a [`Ring`] is one
//! send queue. They differ by how the device is driven; everything else here is shared.
#![allow(unsafe_code)]

mod budget;
mod buffers;
mod chunk;
mod send_queue;
mod work;

use std::os::fd::BorrowedFd;

pub(crate) use buffers::{Buffer, Buffers};
pub(crate) use send_queue::{Record, Reply, SendQueue};
use ucrux_uct::{Error, Result, SetupError};
pub(crate) use work::{Destination, Payload, Request, Segment, Target, Work};

use crate::{domain::Shape, driver::Resources, path::Path, verbs::Qp, wire::Tag};

/// A send that a peer made. A failed receive has the tag [`Tag::FOREIGN`].
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) tag: Tag,
    pub(crate) bytes: *const [u8],
    /// The local queue pair that it came through.
    pub(crate) qpn: u32,
}

/// What [`Adapter::take_lone_message`] found.
pub(crate) enum Lone {
    Nothing,
    /// With whether the next poll must [`recycle`](Adapter::recycle).
    Message(Arrival, bool),
    /// An arrival that it left.
    Other,
}

/// Why a work request failed. Any fault breaks its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The queue was broken already.
    Flushed,
    /// The peer did not answer.
    Silence,
    /// The peer had no receive buffer.
    NotReady,
    /// The peer refused the key, range or right.
    Access,
    /// The peer could not do it.
    Remote,
    /// This side's device could not do it.
    Local,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Silence | Fault::NotReady => Self::TimedOut,
            Fault::Access => Self::InvalidKey,
            Fault::Remote => Self::ConnectionReset,
            Fault::Flushed | Fault::Local => Self::Io,
        }
    }
}

/// The end of one work request, and of all unsignalled ones before it.
#[derive(Clone, Copy)]
pub(crate) struct Completed {
    pub(crate) qpn: u32,
    /// What [`Ring::post`] was given.
    pub(crate) index: u16,
    pub(crate) fault: Option<Fault>,
    /// What a get or atomic read, if the device put it here instead of where it belongs.
    pub(crate) inline_reply: Option<*const [u8]>,
}

/// What is left of a send queue after the device has refused a work request.
#[derive(Clone, Copy)]
pub(crate) struct Refusal {
    /// The last signalled work request that it took. Once that is over, it uses no user's memory.
    pub(crate) last_signalled: Option<u16>,
}

/// One interface's shared receive queue and its two completion queues.
///
/// # Safety
///
/// An arrival's bytes stay unchanged until the next `recycle`, `arm` or drop, and an inline reply
/// until the next post. Once it is dropped, the device uses none of its receive buffers.
pub(crate) unsafe trait Adapter: Sized + 'static {
    type Ring: Ring;

    /// Whether one work request can have both copied bytes and registered segments.
    const MIXES_INLINE: bool = true;

    /// Whether it has [`take_lone_message`](Self::take_lone_message).
    const TAKES_LONE_MESSAGES: bool = false;

    /// What fits in a work request of a connected queue pair.
    fn rc_shape(path: &Path) -> Shape;

    /// Makes a receive queue with one buffer, and room for that many send `completions`.
    fn open(resources: &mut Resources, completions: u32) -> Result<Self, SetupError>;

    /// Posts more receive buffers, up to the queue's length in all. No arrival has been taken yet.
    fn add_receive_buffers(&mut self, buffers: Vec<Buffer>);

    /// How many more buffers the receive queue has room for.
    fn missing_receive_buffers(&self) -> usize;

    /// A reliable-connection queue pair in the state RESET. It is dropped before the adapter.
    fn create_rc_ring(&mut self, path: &Path) -> Result<Self::Ring, SetupError>;

    /// Takes back the buffers of earlier arrivals.
    fn recycle(&mut self);

    /// Whether [`next_arrival`](Self::next_arrival) would give one. An idle poll only asks this.
    fn has_arrival(&mut self) -> bool;

    fn next_arrival(&mut self) -> Option<Arrival>;

    /// Takes the next arrival if it is a plain message, and no other follows. With `IS_SHORT` it takes
    /// only the shortest kind, which needs less code.
    #[inline(always)]
    fn take_lone_message<const IS_SHORT: bool>(&mut self) -> Lone {
        Lone::Other
    }

    fn next_completion(&mut self) -> Option<Completed>;

    /// Whether any of its rings has had a [`refusal`](Ring::refusal) since the last call.
    #[inline(always)]
    fn take_refusal(&mut self) -> bool {
        false
    }

    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Has the next arrival or completion make the descriptor readable; `Busy` if one is there.
    fn arm(&mut self) -> Result<()>;
}

/// One send queue, whose room is counted in slots.
pub(crate) trait Ring {
    /// The slots of the longest work request.
    const MAX_SLOTS: u16;

    fn qp(&self) -> &Qp;

    /// The most slots that may be in flight when one more work request, of any size, is posted.
    fn capacity(&self) -> u16;

    /// Posts `work` at `index`, the running count of slots, and returns how many it took.
    ///
    /// # Safety
    ///
    /// The ring has room, and the memory that `work` names stays valid until it is completed.
    unsafe fn post(&mut self, index: u16, work: Work<'_>) -> u16;

    /// Present once the device has refused a work request. That one and all later ones never complete.
    #[inline(always)]
    fn refusal(&self) -> Option<Refusal> {
        None
    }

    /// Moves the inline `reply` to where the work request at `index` wanted it.
    ///
    /// # Safety
    ///
    /// That work request has just completed, and `reply` is its completion's.
    unsafe fn deliver_reply(&mut self, _index: u16, _reply: *const [u8]) {}
}
