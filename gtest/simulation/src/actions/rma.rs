//! Puts, gets and atomics.

use std::ops::Range;

use ucrux_ucp::{AtomicOp, AtomicWord, Envelope, Error, Level, Page, Place, Remote};

use super::{
    send::{self, MAX_INJECT},
    some_level,
};
use crate::{
    buffers::{self, BYTES},
    model::{
        connections::SideId,
        memory::Write,
        messages::{Channel, Message},
    },
    scenario::{one_in, pick},
    world::World,
};

/// A place in the peer's region, by its key or by its id.
fn place(world: &mut World, side: SideId, offset: usize) -> Place {
    let region = world.memory.region(world.connections[side].remote);
    if one_in(&mut world.rng, 4) {
        return Remote::by_id(region.id(), offset as u64).to_place();
    }
    let key = world.handle(side).unpack_key(&region.pack_key()).unwrap();
    key.at(offset as u64).to_place()
}

/// `len` bytes in two pages, the later one first; and perhaps a notice.
fn some_pages(
    world: &mut World,
    side: SideId,
    len: usize,
) -> ([Page; 2], Option<(Envelope, Message)>) {
    let cut = world.rng.usize(..=len);
    let pages = [Page::new(cut, cut as u64, len - cut), Page::new(0, 0, cut)];
    let notice = world.rng.bool().then(|| {
        let envelope = send::some_envelope(world).with_data(world.rng.u64(..));
        let message = send::compose(world, side, Channel::Matched(envelope), 0);
        let ordered_from = None;
        (
            envelope,
            Message {
                ordered_from,
                ..message
            },
        )
    });
    (pages, notice)
}

fn record(world: &mut World, side: SideId, offset: usize, bytes: Vec<u8>) -> usize {
    tracing::trace!(
        "write {} is {} bytes of {side:?}",
        world.memory.writes.len(),
        bytes.len()
    );
    let (started, is_fenced) = (world.now(), false);
    world.memory.writes.push(Write {
        may_be_lost: false,
        side,
        offset,
        bytes,
        started,
        is_fenced,
    });
    world.memory.writes.len() - 1
}

/// Bytes to write, and the offset for them.
fn reserve(world: &mut World, side: SideId, len: usize) -> Option<(Range<usize>, usize)> {
    let offset = world.memory.reserve(world.connections[side].remote, len)?;
    Some((world.some_payload(len), offset))
}

pub(super) fn put(world: &mut World, side: SideId) {
    let (node, len, level) = (
        world.connections[side].node,
        world.some_len(),
        some_level(world),
    );
    let Some((payload, offset)) = reserve(world, side, len) else {
        return;
    };
    let (buffer, to) = (
        world.source(node, payload.clone()),
        place(world, side, offset),
    );
    let (pages, notice) = world
        .rng
        .bool()
        .then(|| some_pages(world, side, len))
        .unzip();
    let (envelope, notice) = notice.flatten().unzip();
    let (context, notify) = world.notify(node);
    let (handle, notify) = (world.handle(side), notify.at(level));
    let result = match pages {
        Some(pages) => handle.put_pages(buffer, to.remote(), pages, envelope, notify),
        None => handle.put(buffer, to.remote(), notify),
    };
    if !world.is_accepted(side, result) {
        return;
    }
    let write = record(world, side, offset, BYTES[payload].into());
    if let Some(mut notice) = notice {
        notice.writes.push(write);
        send::record(world, notice);
    }
    world.expect(context, "put", Some(side), move |world, done| {
        match done.result {
            Ok(()) if level >= Level::Delivered => {
                world.memory.check_applied(&[write], &world.connections)
            }
            Ok(()) => assert_eq!(done.len, len),
            Err(error) => world.connections.check_failure(side, error),
        }
    });
}

pub(super) fn put_inject(world: &mut World, side: SideId) {
    let len = world.some_len() % MAX_INJECT;
    let Some((payload, offset)) = reserve(world, side, len) else {
        return;
    };
    let (bytes, to) = (&BYTES[payload], place(world, side, offset));
    if world.is_injected(side, world.handle(side).put_inject(bytes, to.remote())) {
        record(world, side, offset, bytes.into());
    }
}

/// Reads bytes that never change, or those of a write that lies before a fence.
pub(super) fn get(world: &mut World, side: SideId) {
    let fenced = world.memory.writes_of(side, |it| it.is_fenced).pop();
    let (offset, bytes) = match fenced
        .filter(|_| world.rng.bool())
        .map(|it| &world.memory.writes[it])
    {
        Some(write) => (write.offset, write.bytes.clone()),
        None => {
            let len = world.some_len();
            let payload = world.some_payload(len);
            (payload.start, BYTES[payload].into())
        }
    };
    let (buffer, from) = (
        buffers::with_room(&mut world.rng, bytes.len()),
        place(world, side, offset),
    );
    let (pages, notice) = world
        .rng
        .bool()
        .then(|| some_pages(world, side, bytes.len()))
        .unzip();
    let (envelope, notice) = notice.flatten().unzip();
    let (handle, (context, notify)) = (
        world.handle(side),
        world.notify(world.connections[side].node),
    );
    let result = match pages {
        Some(pages) => handle.get_pages(buffer, from.remote(), pages, envelope, notify),
        None => handle.get(buffer, from.remote(), notify),
    };
    if world.is_accepted(side, result) {
        notice.map(|it| send::record(world, it));
        world.expect(context, "get", Some(side), move |world, done| {
            match done.result {
                Ok(()) => assert!(done.into_vec().unwrap() == bytes, "a get has wrong bytes"),
                Err(error) => world.connections.check_failure(side, error),
            }
        });
    }
}

pub(super) fn atomic(world: &mut World, side: SideId) {
    let Some(offset) = world.memory.reserve(world.connections[side].remote, 8) else {
        return;
    };
    macro_rules! apply_to {
        ($word:ty) => {{
            let old = <$word>::from_ne_bytes(*BYTES[offset..].first_chunk().unwrap());
            let (expected, value) = (old, world.rng.u64(..) as $word);
            let (op, new) = pick(
                &mut world.rng,
                &[
                    (AtomicOp::Add(value), old.wrapping_add(value)),
                    (AtomicOp::And(value), old & value),
                    (AtomicOp::Or(value), old | value),
                    (AtomicOp::Xor(value), old ^ value),
                    (AtomicOp::Swap(value), value),
                    (
                        AtomicOp::CompareSwap {
                            expected,
                            new: value,
                        },
                        value,
                    ),
                ],
            );
            apply(world, side, offset, op, old.into(), &new.to_ne_bytes())
        }};
    }
    if one_in(&mut world.rng, 3) {
        apply_to!(u32)
    } else {
        apply_to!(u64)
    }
}

fn apply<T: AtomicWord>(
    world: &mut World,
    side: SideId,
    offset: usize,
    op: AtomicOp<T>,
    old: u64,
    new: &[u8],
) {
    let (handle, at) = (world.handle(side), place(world, side, offset));
    // No other is applied by the transport.
    let may_be_lost =
        world.scenario.loses_atomics() && matches!(op, AtomicOp::Add(_)) && new.len() == 8;
    if matches!(op, AtomicOp::Add(_) | AtomicOp::Xor(_)) && world.rng.bool() {
        if world.is_injected(side, handle.atomic_inject(op, at.remote())) {
            let write = record(world, side, offset, new.into());
            world.memory.writes[write].may_be_lost = may_be_lost;
        }
        return;
    }
    let (context, notify) = world.notify(world.connections[side].node);
    if world.is_accepted(side, handle.atomic(op, at.remote(), notify)) {
        let write = record(world, side, offset, new.into());
        world.memory.writes[write].may_be_lost = may_be_lost;
        world.expect(
            context,
            "atomic",
            Some(side),
            move |world, done| match done.result {
                Ok(()) => {
                    assert_eq!(done.fetched, old);
                    world.memory.writes[write].may_be_lost = false;
                    world.memory.check_applied(&[write], &world.connections);
                }
                Err(Error::OutcomeUnknown) if may_be_lost => {}
                Err(error) => world.connections.check_failure(side, error),
            },
        );
    }
}

/// Accesses a region that does not exist, which must fail that operation alone.
pub(super) fn access_nothing(world: &mut World, side: SideId) {
    let (handle, (context, notify)) = (
        world.handle(side),
        world.notify(world.connections[side].node),
    );
    // No random id is zero.
    let (nowhere, bytes) = (Remote::by_id(0, 0), vec![0; 1 + world.some_len()]);
    let result = match world.rng.u8(..3) {
        0 => handle.get(bytes, nowhere, notify).map_err(Error::from),
        1 => (handle.put(bytes, nowhere, notify.at(Level::Delivered))).map_err(Error::from),
        _ => handle.atomic(AtomicOp::Add(1u64), nowhere, notify),
    };
    if world.is_accepted(side, result) {
        world.expect(
            context,
            "refused access",
            Some(side),
            move |world, done| match done.result.unwrap_err() {
                Error::InvalidKey => {}
                error => world.connections.check_failure(side, error),
            },
        );
    }
}
