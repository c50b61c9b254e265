//! Several links to a peer: striping over them, and outliving the loss of one.

mod ports;
mod traffic;
mod wires;

pub(super) use ports::two_ports;
use ucrux::ucp::{EndpointRef, LaneState};

/// The state of each of an endpoint's lanes, in the order of their devices' names.
fn states(endpoint: &EndpointRef) -> Vec<LaneState> {
    let mut lanes = endpoint.paths().lanes;
    lanes.sort_by(|one, other| one.device.cmp(&other.device));
    lanes.iter().map(|it| it.state).collect()
}

fn bytes_on(endpoint: &EndpointRef, device: &str) -> u64 {
    let lanes = endpoint.paths().lanes;
    lanes
        .iter()
        .filter(|it| it.device == device)
        .map(|it| it.bytes)
        .sum()
}
