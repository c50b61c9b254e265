//! Flushes and fences.

use ucrux_ucp::{EndpointRef, Error, Notify, Result};

use crate::{
    model::{NodeId, Time, connections::SideId, messages::Message},
    world::World,
};

pub(super) fn flush(world: &mut World, side: SideId) {
    start(world, side, EndpointRef::flush, on_flushed);
}

pub(super) fn flush_memory(world: &mut World, side: SideId) {
    start(world, side, EndpointRef::flush_memory, on_memory_flushed);
}

fn start(
    world: &mut World,
    side: SideId,
    call: fn(&EndpointRef, Notify) -> Result<()>,
    on_success: fn(&mut World, SideId, Time),
) {
    let (started, notify) = world.notify(world.connections[side].node);
    if world.is_accepted(side, call(&world.handle(side), notify)) {
        world.expect(
            started,
            "flush",
            Some(side),
            move |world, done| match done.result {
                Ok(()) => on_success(world, side, started),
                Err(Error::OutcomeUnknown) if world.scenario.loses_atomics() => {}
                Err(error) => world.connections.check_failure(side, error),
            },
        );
    }
}

pub(super) fn flush_worker(world: &mut World, node: NodeId) {
    let (started, notify) = world.notify(node);
    world.nodes[node].worker.flush(notify).unwrap();
    world.expect(started, "worker's flush", None, move |world, done| {
        if let Err(error) = done.result {
            let has_lost_atomic = error == Error::OutcomeUnknown && world.scenario.loses_atomics();
            return assert!(
                (has_lost_atomic || world.connections.any_may_fail(node))
                    && error != Error::Protocol
            );
        }
        // It passes over connections that have ended, and cannot ask a peer after a goodbye.
        for side in world.connections.of(node) {
            if !world.connections.may_fail(side) && !world.connections[side].was_closed {
                on_flushed(world, side, started);
            }
        }
    });
}

fn on_flushed(world: &mut World, side: SideId, started: Time) {
    on_memory_flushed(world, side, started);
    on_transmitted(world, side, |it| it.sent < started);
}

fn on_memory_flushed(world: &mut World, side: SideId, started: Time) {
    let writes = world.memory.writes_of(side, |it| it.started < started);
    world.memory.check_applied(&writes, &world.connections);
}

/// Notes that the messages which `is_covered` takes no longer depend on their sender.
pub(super) fn on_transmitted(
    world: &mut World,
    side: SideId,
    is_covered: impl Fn(&Message) -> bool,
) {
    if !world.connections.is_cut_off(side) {
        world
            .messages
            .of(side)
            .for_each(|it| it.is_transmitted |= is_covered(it));
    }
}

pub(super) fn fence(world: &mut World, side: SideId) {
    if world.is_accepted(side, world.handle(side).fence()) {
        tracing::trace!("{side:?} has a fence");
        let now = world.now();
        world
            .messages
            .of(side)
            .for_each(|it| _ = it.ordered_from.get_or_insert(now));
        (world.memory.writes.iter_mut()).for_each(|it| it.is_fenced |= it.side == side);
    }
}
