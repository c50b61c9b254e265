//! The core's own promises, on a transport whose every step the test controls.

mod endings;
mod queues;
mod setup;

use ucrux::uct::{
    Endpoint, EndpointRef, Error,
    transport::{endpoint_id, with_driver},
};
use ucrux_gtest::{Entity, Progress};

use crate::deferred::{self, Driver};

/// An entity with `N` endpoints to itself, whose user data is their index. It starts frozen.
fn frozen<const N: usize>() -> (Entity, [Endpoint; N]) {
    let entity = deferred::target().entity();
    let endpoints = std::array::from_fn(|index| {
        let endpoint = entity.connect(&entity).endpoint;
        endpoint.set_user_data(index as u64);
        entity.wait_connected(&endpoint);
        endpoint
    });
    drive(&entity, |driver| driver.frozen = true);
    (entity, endpoints)
}

fn drive(entity: &Entity, action: impl FnOnce(&mut Driver)) {
    with_driver(&entity.iface, action).unwrap();
}

fn thaw(entity: &Entity) {
    drive(entity, |driver| driver.frozen = false);
}

fn fail(entity: &Entity, endpoint: &EndpointRef, cause: Error) {
    drive(entity, |driver| driver.fail(endpoint_id(endpoint), cause));
}

/// Progresses until nothing more happens.
fn run_out(entity: &Entity) {
    assert!(
        (0..10_000).any(|_| entity.progress() == 0),
        "it never rests"
    );
}
