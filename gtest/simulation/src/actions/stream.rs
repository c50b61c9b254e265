//! Sending and receiving a connection's byte stream.

use ucrux_ucp::Error;

use super::{active, some_level};
use crate::{
    buffers,
    model::{NodeId, connections::SideId, messages::Channel},
    scenario::MIN_RECEIVE_QUEUE,
    world::World,
};

pub(super) fn send(world: &mut World, side: SideId) {
    let node = world.connections[side].node;

    // A stream's bytes do not tell whose they are, so an active message goes first.
    if !world
        .messages
        .of(side)
        .any(|it| it.channel == Channel::Active && !it.is_faulty)
    {
        return active::send(world, side);
    }
    let (len, level) = (world.some_len(), some_level(world));
    let Some(payload) = world.streams.next(side, len) else {
        return;
    };
    let (buffer, (context, notify)) = (world.source(node, payload), world.notify(node));
    if world.is_accepted(
        side,
        world.handle(side).stream_send(buffer, notify.at(level)),
    ) {
        tracing::trace!("{side:?} streams {len} bytes");
        world.streams.of(side).sent += len;
        world.expect(
            context,
            "stream send",
            Some(side),
            move |world, done| match done.result {
                Ok(()) => assert_eq!(done.len, len),
                Err(Error::ConnectionReset)
                    if world.connections.partners(side).any(|it| it.was_closed) =>
                {
                    world.streams.of(side).was_refused = true;
                }
                Err(error) => world.connections.check_failure(side, error),
            },
        );
    }
}

pub(super) fn receive(world: &mut World, side: SideId) {
    // These cannot be canceled, so they must leave room for the receives of `take_all`.
    let sides = world.connections.of(world.connections[side].node);
    let waiting: usize = sides
        .into_iter()
        .map(|it| world.streams.of(it).receives.len())
        .sum();
    if waiting + 1 < MIN_RECEIVE_QUEUE {
        let (room, is_exact) = (world.some_len(), world.rng.bool());
        post(world, side, room, is_exact);
    }
}

/// Receives from every stream that has bytes. Tells whether there was one.
pub(crate) fn take_all(world: &mut World, node: NodeId) -> bool {
    let mut has_posted = false;
    for peer in world.nodes[node].worker.readable_streams() {
        let side = world.connections.find(node, peer).unwrap();
        has_posted |=
            world.streams.of(side).receives.is_empty() && post(world, side, 20_000, false);
    }
    has_posted
}

/// The name of its operations.
pub(crate) const RECEIVE: &str = "stream receive";

fn post(world: &mut World, side: SideId, room: usize, is_exact: bool) -> bool {
    let (handle, buffer) = (
        world.handle(side),
        buffers::for_receive(&mut world.rng, room),
    );
    let (context, notify) = world.notify(world.connections[side].node);
    let result = match is_exact {
        true => handle.stream_recv_exact(buffer, notify),
        false => handle.stream_recv(buffer, notify),
    };
    if !world.is_accepted(side, result) {
        return false;
    }
    tracing::trace!("{side:?} has room for {room} bytes, exactly: {is_exact}");
    world.streams.of(side).receives.push_back((context, None));
    world.expect(context, RECEIVE, None, move |world, done| {
        let connections = &world.connections;
        match done.result {
            Ok(()) => assert!(done.len == room || (!is_exact && done.len > 0)),
            Err(Error::Canceled | Error::ConnectionReset) if connections[side].was_closed => {}
            Err(Error::PeerClosed) if connections.partners(side).any(|it| it.was_closed) => {}
            Err(error) => connections.check_end(side, error),
        }
        // A fetch that failed may have written more than it counts.
        let bytes = match done.result {
            Ok(()) => buffers::written(done.buffer, done.len),
            Err(_) => done.buffer.into_vec()[..done.len].into(),
        };
        world.streams.on_received(side, context, bytes, connections);
    });
    true
}
