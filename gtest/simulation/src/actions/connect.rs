//! Connecting, closing and aborting.

use ucrux_ucp::EndpointOptions;
use ucrux_ucp::Error;

use super::flush;
use crate::{
    model::{NodeId, connections::SideId},
    scenario::one_in,
    world::World,
};

/// To any worker: rarely to itself, and perhaps to a dead one.
pub(super) fn connect(world: &mut World, node: NodeId) {
    let (rng, count) = (&mut world.rng, world.nodes.len());
    let remote = if one_in(rng, 12) {
        node
    } else {
        (node + rng.usize(1..count)) % count
    };
    let mut options = EndpointOptions::default();
    (options.lazy, options.separate) = (one_in(rng, 4), one_in(rng, 4));
    options.use_device_rdma = one_in(rng, 8).then_some(false);
    let address = &world.nodes[remote].addresses[usize::from(one_in(rng, 4))];
    let endpoint = world.nodes[node]
        .worker
        .connect_with(address, &options)
        .unwrap();
    let now = world.now();
    let side = world.connections.add_endpoint(node, remote, endpoint, now);
    tracing::trace!("{side:?} gets an endpoint with {options:?}");
    world.connections[side].is_started |= !options.lazy;
}

pub(crate) fn close(world: &mut World, side: SideId) {
    let Some(endpoint) = world.connections.take_endpoint(side) else {
        return;
    };
    if one_in(&mut world.rng, 4) {
        return tracing::trace!("{side:?} drops an endpoint");
    }
    let is_last = world.connections[side].endpoints.is_empty();
    let (started, notify) = world.notify(world.connections[side].node);
    endpoint.close(notify);
    world.expect(started, "close", None, move |world, done| {
        if is_last {
            let mut earlier = world.unfinished.range(..started);
            let left = earlier.find(|(_, it)| it.side == Some(side)).map(|it| it.0);
            assert_eq!(left, None, "an operation outlasts the close of {side:?}");
        }
        match done.result {
            Ok(()) if is_last => flush::on_transmitted(world, side, |it| it.sent < started),
            Ok(()) => {}
            Err(Error::OutcomeUnknown) if world.scenario.loses_atomics() => {}
            Err(error @ Error::OutcomeUnknown) => world.connections.check_failure(side, error),
            Err(error) => {
                let connections = &world.connections;
                connections.check_failure(side, error);
                assert!(
                    connections.is_broken(side) || connections.is_cut_off(side),
                    "the peer's close has failed that of {side:?}"
                );
            }
        }
    });
}

pub(super) fn abort(world: &mut World, side: SideId) {
    tracing::trace!("{side:?} aborts");
    world.connections[side].is_aborted = true;
    world.connections[side].handle.abort();
}
