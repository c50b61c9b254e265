//! The calls that a worker's program makes, each with the checks of its completion.

pub(crate) mod active;
pub(crate) mod connect;
mod flush;
pub(crate) mod receive;
mod rma;
mod send;
pub(crate) mod stream;

use ucrux_ucp::Level;

use crate::{
    model::{NodeId, connections::SideId},
    scenario::{one_in, pick, weighted},
    world::World,
};

pub(crate) enum Action {
    OfWorker(fn(&mut World, NodeId)),
    OfEndpoint(fn(&mut World, SideId)),
}

/// With their usual weights.
pub(crate) const ACTIONS: &[(u32, Action)] = {
    use Action::{OfEndpoint, OfWorker};
    &[
        (24, OfEndpoint(send::send)),
        (6, OfEndpoint(send::send_immediate)),
        (6, OfEndpoint(send::inject)),
        (1, OfEndpoint(send::flood)),
        (20, OfWorker(receive::post)),
        (3, OfWorker(receive::post_multi)),
        (4, OfWorker(receive::try_recv)),
        (4, OfWorker(receive::claim)),
        (4, OfWorker(receive::use_claim)),
        (3, OfWorker(receive::cancel)),
        (6, OfWorker(receive::abandon)),
        (10, OfEndpoint(active::send)),
        (3, OfEndpoint(active::inject)),
        (10, OfEndpoint(stream::send)),
        (10, OfEndpoint(stream::receive)),
        (6, OfEndpoint(rma::put)),
        (3, OfEndpoint(rma::put_inject)),
        (6, OfEndpoint(rma::get)),
        (4, OfEndpoint(rma::atomic)),
        (1, OfEndpoint(rma::access_nothing)),
        (3, OfEndpoint(flush::flush)),
        (1, OfEndpoint(flush::flush_memory)),
        (2, OfWorker(flush::flush_worker)),
        (4, OfEndpoint(flush::fence)),
        (3, OfWorker(connect::connect)),
        (3, OfEndpoint(connect::close)),
        (1, OfEndpoint(connect::abort)),
    ]
};

/// Has `node` make one call.
pub(crate) fn act(world: &mut World, node: NodeId) {
    let index = weighted(&mut world.rng, world.scenario.weights.iter().copied());
    match ACTIONS[index].1 {
        Action::OfWorker(action) => action(world, node),
        Action::OfEndpoint(action) => match some_side(world, node) {
            Some(side) => action(world, side),
            None => connect::connect(world, node),
        },
    }
}

/// One of its sides, which is rarely one that has ended.
fn some_side(world: &mut World, node: NodeId) -> Option<SideId> {
    let mut sides = world.connections.of(node);
    if !one_in(&mut world.rng, 10) {
        sides.retain(|&it| world.connections[it].handle.state().is_alive());
    }
    world.rng.choice(sides)
}

fn some_level(world: &mut World) -> Level {
    use Level::{Delivered, Local, Matched, Transmitted};
    pick(
        &mut world.rng,
        &[Local, Local, Local, Transmitted, Delivered, Matched],
    )
}
