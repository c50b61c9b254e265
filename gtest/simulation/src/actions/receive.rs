//! Receiving, probing, cancelling and putting back.

use ucrux_ucp::{Buffer, Completion, Error, MessageInfo, PeerId, ReceiveId, Rejected};

use super::send::TAGS;
use crate::{
    buffers::{self, BYTES},
    model::{
        NodeId, Time,
        matching::Filter,
        messages::{Channel, MessageId},
    },
    scenario::{one_in, pick},
    world::World,
};

/// Longer than any message.
const ANY_LEN: usize = 41_000;

fn some_filter(world: &mut World, node: NodeId) -> Filter {
    let rng = &mut world.rng;
    let tag = (pick(rng, &TAGS), pick(rng, &[0, 0xff, u64::MAX]));
    let side = rng
        .choice(world.connections.of(node))
        .filter(|_| one_in(rng, 3));
    Filter {
        tag: (!one_in(rng, 4)).then_some(tag),
        source: side.map(|it| world.connections[it].handle.peer()),
    }
}

/// A buffer for a message of up to `len` bytes, or now and then a shorter one; and its room.
fn some_buffer(world: &mut World, len: usize) -> (Buffer, usize) {
    let room = if one_in(&mut world.rng, 5) {
        world.some_len()
    } else {
        len
    };
    match world.scenario.datatypes_fail && one_in(&mut world.rng, 6) {
        true => (
            buffers::faulty(&mut world.rng, buffers::unwritten(room)),
            room,
        ),
        false => (buffers::for_receive(&mut world.rng, room), room),
    }
}

/// Tells which message `node` has got, and checks that it may have it now.
pub(super) fn take(
    world: &mut World,
    node: NodeId,
    channel: Channel,
    len: usize,
    source: PeerId,
) -> MessageId {
    let found = world.messages.find(node, channel, len);
    let id = found.unwrap_or_else(|| panic!("nobody has sent {len} bytes as {channel:?}"));
    let message = &mut world.messages.0[id];
    tracing::trace!(
        "node {node} takes the message that was sent at {}",
        message.sent
    );
    assert!(
        !std::mem::replace(&mut message.is_taken, true),
        "{message:?} has come twice"
    );
    (world.connections).pair(
        message.side,
        message.sent,
        world.nodes[node].worker.endpoint(source),
    );
    world
        .memory
        .check_applied(&message.writes, &world.connections);
    id
}

/// Like [`take`], for a message that has matched a receive, at an offset in its buffer.
fn take_matched(world: &mut World, place: (usize, usize), info: MessageInfo) -> MessageId {
    let (node, now) = (world.matching.receives[place.0].node, world.now());
    let id = take(
        world,
        node,
        Channel::Matched(info.envelope),
        info.len,
        info.source,
    );
    (world.matching).on_match(place, (id, &world.messages.0[id]), info.source, now);
    id
}

/// Checks the result of a receive with `room` for a message, and tells whether it has bytes.
fn check_result(world: &World, id: MessageId, room: usize, done: &Completion) -> bool {
    let message = &world.messages.0[id];
    let len = message.payload.len();
    match done.result {
        Ok(()) => assert_eq!(done.len, len),
        Err(Error::Truncated) => {
            let mut returned = world
                .matching
                .candidates(message)
                .filter(|it| it.returned_before.is_some());
            assert!(done.len < len && (done.len == room || returned.any(|it| it.room == done.len)));
        }
        Err(error) if world.is_datatype_failure(error) => return false,
        Err(error) => {
            message.check_failure(error, &world.connections);
            return false;
        }
    }
    true
}

fn check_bytes(world: &World, id: MessageId, done: Completion) {
    let message = &world.messages.0[id];
    let bytes = buffers::written(done.buffer, done.len);
    assert!(
        BYTES[message.payload.clone()].starts_with(&bytes),
        "{message:?} has wrong bytes"
    );
}

/// Notes the receive at `index`, unless it was refused.
fn expect(
    world: &mut World,
    index: usize,
    context: Time,
    start: usize,
    result: Result<ReceiveId, Rejected>,
) {
    let receive = &mut world.matching.receives[index];
    let (node, source) = (receive.node, receive.filter.source);
    let source = source.and_then(|it| world.connections.find(node, it));
    match (result, source) {
        (Ok(id), _) => receive.posted = Some((id, context)),
        (Err(rejected), source) => {
            world.matching.receives.pop();
            return match source {
                Some(side) => _ = world.is_accepted::<()>(side, Err(rejected)),
                None => assert!(
                    rejected.error == Error::NoResource
                        && world.scenario.nodes[node].queues.is_some()
                ),
            };
        }
    }
    tracing::trace!("{receive:?}");
    world.expect(context, "receive", None, move |world, done| {
        let receive = &mut world.matching.receives[index];
        receive.posted.take_if(|_| !done.more);
        let Some(info) = done.message else {
            let error = done.result.unwrap_err();
            if !(error == Error::Canceled
                && (receive.is_canceled || world.connections.is_dead[node]))
            {
                world
                    .connections
                    .check_end(source.expect("it names no peer that could end"), error);
            }
            return;
        };
        assert!(!receive.is_canceled || receive.is_multi || receive.returned_before.is_some());
        let (is_multi, room) = (receive.is_multi, receive.room);
        let offset = if is_multi {
            done.buffer.as_ptr().addr() - start
        } else {
            0
        };
        let id = take_matched(world, (index, offset), info);
        if !check_result(world, id, room - offset, &done) {
            return;
        }
        if is_multi || world.is_winding_down || !one_in(&mut world.rng, 10) {
            return check_bytes(world, id, done);
        }
        tracing::trace!("it is put back");
        world.matching.on_return(index);
        world.messages.0[id].is_taken = false;
        world.nodes[node].worker.put_back(done).unwrap();
    });
}

pub(super) fn post(world: &mut World, node: NodeId) {
    let (filter, (buffer, room)) = (some_filter(world, node), some_buffer(world, ANY_LEN));
    let (index, (context, notify)) = (world.matching.add(node, filter, room), world.notify(node));
    let result = world.nodes[node]
        .worker
        .recv(filter.selector(), buffer, notify);
    expect(world, index, context, 0, result);
}

pub(super) fn post_multi(world: &mut World, node: NodeId) {
    let (filter, room) = (
        some_filter(world, node),
        pick(&mut world.rng, &[3_000, 2 * ANY_LEN]),
    );
    let (buffer, least) = (Buffer::from(buffers::unwritten(room)), world.some_len());
    let (index, (context, notify)) = (world.matching.add(node, filter, room), world.notify(node));
    world.matching.receives[index].is_multi = true;
    let start = buffer.as_ptr().addr();
    let result = world.nodes[node]
        .worker
        .recv_multi(filter.selector(), buffer, least, notify);
    expect(world, index, context, start, result);
}

pub(super) fn try_recv(world: &mut World, node: NodeId) {
    let (filter, mut bytes) = (
        some_filter(world, node),
        buffers::unwritten(world.some_len()),
    );
    let worker = &world.nodes[node].worker;
    let next = worker.peek(filter.selector());
    let Some(info) = worker.try_recv(filter.selector(), &mut bytes) else {
        return assert_eq!(worker.peek(filter.selector()), next);
    };
    assert_eq!(Some(info), next);
    let index = world.matching.add(node, filter, bytes.len());
    let id = take_matched(world, (index, 0), info);
    assert!(
        buffers::written(bytes.into(), info.len) == BYTES[world.messages.0[id].payload.clone()]
    );
}

pub(super) fn claim(world: &mut World, node: NodeId) {
    let filter = some_filter(world, node);
    claim_with(world, node, filter);
}

/// Tells whether there was a message.
fn claim_with(world: &mut World, node: NodeId, filter: Filter) -> bool {
    let worker = &world.nodes[node].worker;
    let (next, claim) = (
        worker.peek(filter.selector()),
        worker.claim(filter.selector()),
    );
    assert_eq!(claim.as_ref().map(|it| it.message()), next);
    let Some(claim) = claim else { return false };
    let index = world.matching.add(node, filter, 0);
    let id = take_matched(world, (index, 0), claim.message());
    world.nodes[node].claims.push((claim, id));
    true
}

/// Receives one of its claims, or drops it.
pub(super) fn use_claim(world: &mut World, node: NodeId) {
    let claims = &mut world.nodes[node].claims;
    let Some(index) = world.rng.choice(0..claims.len()) else {
        return;
    };
    let (claim, id) = claims.swap_remove(index);
    tracing::trace!("node {node} uses {claim:?}");
    if one_in(&mut world.rng, 8) {
        return;
    }
    let ((buffer, room), (context, notify)) =
        (some_buffer(world, claim.message().len), world.notify(node));
    claim.recv(buffer, notify).unwrap();
    world.expect(context, "claimed receive", None, move |world, done| {
        if check_result(world, id, room, &done) {
            check_bytes(world, id, done);
        }
    });
}

/// Receives every message that waits. Tells whether there was one.
pub(crate) fn take_all(world: &mut World, node: NodeId) -> bool {
    for tag in [None, Some((0, 0))] {
        while claim_with(world, node, Filter { tag, source: None }) {}
    }
    let count = world.nodes[node].claims.len();
    (0..count).for_each(|_| use_claim(world, node));
    count > 0
}

fn posted(world: &World, node: NodeId) -> Vec<usize> {
    let receives = world.matching.receives.iter().enumerate();
    let posted = receives.filter(|(_, it)| it.node == node && it.posted.is_some());
    posted.map(|(index, _)| index).collect()
}

fn try_cancel(world: &mut World, index: usize) -> bool {
    let now = world.now();
    let receive = &mut world.matching.receives[index];
    let (worker, (id, context)) = (&world.nodes[receive.node].worker, receive.posted.unwrap());
    let is_canceled = if world.rng.bool() {
        worker.cancel(id)
    } else {
        worker.cancel_by_context(context)
    };
    if is_canceled {
        tracing::trace!("operation {context} is canceled");
        (receive.is_canceled, receive.waited_until) = (true, now);
    }
    is_canceled
}

pub(super) fn cancel(world: &mut World, node: NodeId) {
    let posted = posted(world, node);
    if let Some(index) = world.rng.choice(posted) {
        try_cancel(world, index);
    }
}

pub(crate) fn cancel_all(world: &mut World, node: NodeId) {
    posted(world, node)
        .into_iter()
        .for_each(|index| _ = try_cancel(world, index));
}

pub(super) fn abandon(world: &mut World, node: NodeId) {
    let mut posted = posted(world, node);
    posted.retain(|&index| !world.matching.receives[index].is_multi);
    // An abandon excuses disorder, so mostly it is only for a receive that has matched.
    let Some(index) = world.rng.choice(posted) else {
        return;
    };
    if !one_in(&mut world.rng, 4) && try_cancel(world, index) {
        return;
    }
    world.matching.on_return(index);
    let receive = &mut world.matching.receives[index];
    let (id, context) = receive.posted.unwrap();
    tracing::trace!("operation {context} is abandoned");
    receive.is_canceled = true;
    world.nodes[node].worker.abandon(id);
}
