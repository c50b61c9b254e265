//! Which pairs of resources become a connection's rails.

use std::collections::BTreeSet;

use crate::{
    WorkerAddress,
    connection::select::{Candidate, Ends},
    engine::Shared,
};

/// A rail to be.
#[derive(Clone, Copy)]
pub(in crate::connection) struct Planned {
    pub(in crate::connection) ends: Ends,
    /// Whether it takes only probes, acks and pairings, and none of the connection's traffic.
    pub(super) is_auxiliary: bool,
}

/// The best of `ways` on each of our devices, or `proved` on the device that has it.
pub(in crate::connection) fn one_for_each_device(
    ways: &[Candidate],
    proved: Option<Ends>,
    shared: &Shared,
) -> Vec<Ends> {
    let device = |it: Ends| shared.resource(it.local).md.device();
    let mut rails = Vec::new();
    for way in ways.iter().filter(|it| it.is_allowed) {
        let is_on_device = |it: &Ends| device(*it) == device(way.ends);
        if !rails.iter().any(is_on_device) {
            rails.push(proved.filter(is_on_device).unwrap_or(way.ends));
        }
    }
    rails
}

/// The rails to `peer`, which has some on `theirs` devices, best first. `ways` are ranked.
pub(in crate::connection) fn plan(
    ways: &[Candidate],
    (peer, theirs): (&WorkerAddress, u32),
    proved: Option<Ends>,
    shared: &Shared,
) -> Vec<Planned> {
    let mut rails = one_for_each_device(ways, proved, shared);
    cover_peers_devices(&mut rails, peer, theirs as usize, shared);
    rails.extend(proved.filter(|it| !rails.contains(it)));

    // Pairs are connected through a rail that needs none.
    let introduces = |it: &Ends| shared.resource(it.local).introduces();
    let needs_help = !rails.iter().any(introduces);
    let introducers = ways.iter().map(|it| it.ends).filter(introduces);
    let auxiliary = introducers.filter(|_| needs_help);
    let planned = |is_auxiliary| move |ends| Planned { ends, is_auxiliary };
    (rails.into_iter().map(planned(false)))
        .chain(auxiliary.map(planned(true)))
        .collect()
}

/// Gives `count` of the peer's devices a rail, since any of them may be the one that is left.
fn cover_peers_devices(rails: &mut Vec<Ends>, peer: &WorkerAddress, count: usize, shared: &Shared) {
    let device = |it| peer.entry(it).map(|it| &it.device);
    for (remote, entry) in peer.entries().filter(|it| !it.1.auxiliary) {
        let rails_to = |to| {
            rails
                .iter()
                .filter(|it| device(it.remote) == device(to))
                .count()
        };
        let covered: BTreeSet<_> = rails.iter().map(|it| device(it.remote)).collect();
        if covered.len() >= count || rails_to(remote) > 0 {
            continue;
        }
        let reaches = |it: &Ends| {
            (shared.iface(it.local)).is_ok_and(|it| it.check_reachable(&entry.address).is_ok())
        };
        match rails.iter().position(reaches) {
            Some(at) if rails_to(rails[at].remote) > 1 => rails[at].remote = remote,
            Some(at) => rails.push(Ends {
                remote,
                ..rails[at]
            }),
            None => {}
        }
    }
}
