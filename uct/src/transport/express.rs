//! Short sends that do not call the driver.
//!
//! Between cores the cost of a short send is its stores, which all wait behind the one that misses
//! the cache. A call through the driver makes about twenty; this makes four.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr, sync::atomic::AtomicU64};

use ucrux_ucs::{
    copy_short, racy,
    record::{self, HEADER},
};

use super::{EndpointId, Host};
use crate::AmId;

/// How many endpoints of an interface can have a lane open at once. Others go through the driver.
const ROOMS: usize = 64;
/// How far ahead a sender takes back the cache lines that a reader's prefetcher has pulled over.
const PREFETCH_DISTANCE: usize = 256;
/// The longest reply whose lines are all fetched ahead.
const EXPECTED_MOST: usize = 1024;
/// No endpoint has this id, since generations start at one.
const NOBODY: u64 = 0;

static NO_ATTENTION: AtomicU64 = AtomicU64::new(0);

/// A way to lend the core some of a driver's memory, in which it then writes one endpoint's short
/// messages itself, as [records](ucrux_ucs::record). Get it from [`Host::express_lane`].
///
/// A message that does not go that way reaches the driver as usual, which must close the lane to
/// learn how far it got. Dropping the lane closes it.
#[derive(Debug)]
#[doc(hidden)]
pub struct ExpressLane {
    pub(super) host: Host,
    pub(super) endpoint: EndpointId,
}

impl ExpressLane {
    /// Opens a closed lane on `room`, unless the core declines. Each record is
    /// [published](record::publish) with `attention`, and followed by
    /// [`attend`](super::IfaceDriver::attend) if that is not zero.
    ///
    /// # Safety
    ///
    /// `room` must be aligned for records, and this must be the endpoint's only lane. Until it is
    /// closed, `attention` must stay valid, and `room` writable, with nobody touching it except to
    /// load headers and to read what is published.
    #[inline]
    pub unsafe fn open(&self, room: *mut [u8], attention: Option<&AtomicU64>) {
        let iface = &*self.host.0;
        let place = iface.express.room_of(self.endpoint);
        // Another endpoint's records must stay on the books until its driver has counted them.
        if place.next == place.start && iface.is_gate_open(self.endpoint) {
            let start = room.cast::<u8>();
            place.owner.set(self.endpoint.to_bits());
            place.start.set(start);
            place.next.set(start);
            place.end.set(start.wrapping_add(room.len()));
            place.attention.set(attention.unwrap_or(&NO_ATTENTION));
        }
    }

    /// Whether nothing was written since it was opened.
    #[inline]
    pub fn is_unused(&self) -> bool {
        let room = self.host.0.express.owned_by(self.endpoint);
        room.is_none_or(|room| room.next == room.start)
    }

    /// Closes the lane, and returns how many bytes of records were written since it was opened.
    #[inline]
    pub fn close(&self) -> usize {
        self.host
            .0
            .express
            .owned_by(self.endpoint)
            .map_or(0, |room| {
                let next = room.next.get();
                room.end.set(next);
                next.addr() - room.start.replace(next).addr()
            })
    }
}

impl Drop for ExpressLane {
    fn drop(&mut self) {
        self.close();
    }
}

#[repr(align(64))]
struct Room {
    owner: Cell<u64>,
    next: Cell<*mut u8>,
    /// Equal to `next` while the lane is closed or barred.
    end: Cell<*mut u8>,
    attention: Cell<*const AtomicU64>,
    start: Cell<*mut u8>,
    /// What `next` was when a reply was last expected.
    expected_at: Cell<*mut u8>,
}

/// The open lanes of an interface. They lie inside it, to spare each send a pointer chase.
pub(crate) struct ExpressLanes {
    /// How many reasons there are for no endpoint to use its lane.
    blocks: Cell<u32>,
    rooms: [Room; ROOMS],
}

impl Default for ExpressLanes {
    fn default() -> Self {
        Self {
            blocks: Cell::new(0),
            rooms: std::array::from_fn(|_| Room {
                owner: Cell::new(NOBODY),
                next: Cell::new(ptr::null_mut()),
                end: Cell::new(ptr::null_mut()),
                attention: Cell::new(&NO_ATTENTION),
                start: Cell::new(ptr::null_mut()),
                expected_at: Cell::new(ptr::null_mut()),
            }),
        }
    }
}

impl ExpressLanes {
    #[inline(always)]
    fn room_of(&self, endpoint: EndpointId) -> &Room {
        &self.rooms[endpoint.index as usize % ROOMS]
    }

    #[inline(always)]
    fn owned_by(&self, endpoint: EndpointId) -> Option<&Room> {
        Some(self.room_of(endpoint)).filter(|room| room.owner.get() == endpoint.to_bits())
    }

    /// Keeps an endpoint off its lane until that is opened again.
    pub(crate) fn bar(&self, endpoint: EndpointId) {
        if let Some(room) = self.owned_by(endpoint) {
            room.end.set(room.next.get());
        }
    }

    /// Fetches the lines that the endpoint's next message goes in, if the last guess came true. It
    /// is taken to be as long as the last.
    #[inline]
    pub(crate) fn expect_send(&self, endpoint: EndpointId) {
        let room = self.room_of(endpoint);
        let next = room.next.get();
        let last_len = next
            .addr()
            .wrapping_sub(room.expected_at.replace(next).addr());
        if last_len > 0 {
            racy::prefetch_for_write(next);
        }
        if (racy::LINE / 2 + 1..=EXPECTED_MOST).contains(&last_len) {
            let ends = (racy::LINE..last_len + racy::LINE).step_by(racy::LINE);
            ends.for_each(|end| racy::prefetch_for_write(next.wrapping_add(end.min(last_len - 1))));
        }
    }

    /// Adds a reason to keep every endpoint off its lane, or takes one away.
    #[inline]
    pub(crate) fn set_blocked(&self, blocked: bool) {
        let blocks = self.blocks.get();
        self.blocks
            .set(if blocked { blocks + 1 } else { blocks - 1 });
    }

    /// Keeps every endpoint off its lane for as long as the guard lives.
    #[inline]
    pub(crate) fn block(&self) -> impl Drop {
        self.set_blocked(true);
        scopeguard::guard((), |()| self.set_blocked(false))
    }

    /// Sends, if the endpoint has a lane with room, and tells whether the driver must attend to it.
    #[inline(always)]
    pub(crate) fn send(
        &self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Option<bool> {
        let room = self.owned_by(endpoint)?;
        let len = size_of::<u64>() + payload.len();
        let (start, footprint) = (room.next.get(), record::footprint(len));
        if footprint > room.end.get().addr() - start.addr() || self.blocks.get() != 0 {
            return None;
        }
        // SAFETY: the record fits, so the lane is open, and its driver vouches for the memory.
        unsafe {
            room.next.set(start.add(footprint));
            let attention = &*room.attention.get();
            let body = start.add(HEADER).cast::<u64>();
            copy_short(payload, body.add(1).cast());
            body.write(header.to_le());
            let place = AtomicU64::from_ptr(start.cast());
            let wants_attention = record::publish(place, record::encode(id.get(), len), attention);
            racy::prefetch_for_write(start.wrapping_add(PREFETCH_DISTANCE));
            Some(wants_attention)
        }
    }
}
