//! Making a report from a worker's state.

use std::{collections::BinaryHeap, time::SystemTime};

use ucrux_uct::{Capabilities, EndpointState, Error};

use super::{Lane, Message, Oldest, Operation, Peer, Receive, Report};
use crate::{
    Envelope, LaneState, Selector,
    connection::{Connection, State, paths},
    engine::{self, Engine, Shared, Unfinished},
    protocol::Protocol,
};

/// How many entries of a list are shown.
const SHOWN: usize = 16;

pub(crate) fn of_worker(engine: &Engine) -> Report {
    let Engine {
        peers,
        tags,
        shared,
    } = engine;
    let is_live = |it: &&engine::Peer| !matches!(it.connection.link.state, State::Ended(_));
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let receives = tags.posted().map(|it| (it.receive.serial, it));
    let unexpected = tags.unexpected().map(|it| (it.serial, it));
    Report {
        worker: shared.address.name(),
        time_ms: since_1970.as_millis() as u64,
        interval_ms: 0,
        is_asleep: false,
        devices: (shared
            .resource_ids()
            .map(|it| shared.resource(it).to_string()))
        .collect(),
        left_out: shared.context.0.left_out.clone(),
        counters: (engine
            .counters()
            .iter()
            .map(|(name, value)| (name.into(), value)))
        .collect(),
        peers: (peers.iter().filter(is_live).map(|it| of_peer(it, shared))).collect(),
        ended: shared.ended.iter().cloned().collect(),
        receives: oldest(receives, |it| {
            receive(it.receive.selector, it.completion.buffer.len())
        }),
        unexpected: oldest(unexpected, |it| Message {
            tag: tag_of(it.envelope),
            source: it.source.to_bits(),
            len: it.len,
        }),
    }
}

/// Describes those of `all` that have the lowest numbers.
fn oldest<T, U>(
    all: impl Iterator<Item = (u64, T)> + Clone,
    describe: impl Fn(T) -> U,
) -> Oldest<U> {
    let (mut lowest, mut count) = (BinaryHeap::new(), 0);
    for (number, _) in all.clone() {
        count += 1;
        if lowest.len() < SHOWN {
            lowest.push(number);
        } else if let Some(mut highest) = lowest.peek_mut().filter(|it| number < **it) {
            *highest = number;
        }
    }
    let mut shown: Vec<_> = all
        .filter(|it| Some(&it.0) <= lowest.peek())
        .take(SHOWN)
        .collect();
    shown.sort_by_key(|it| it.0);
    let entries = shown.into_iter().map(|it| describe(it.1)).collect();
    Oldest { count, entries }
}

fn hex(bits: u64) -> String {
    format!("{bits:#x}")
}

fn tag_of(envelope: Envelope) -> Option<String> {
    envelope.is_tagged().then(|| hex(envelope.tag))
}

fn receive(selector: Selector, len: usize) -> Receive {
    Receive {
        tag: selector.tagged.then(|| hex(selector.tag)),
        mask: (selector.tagged && selector.mask != u64::MAX).then(|| hex(selector.mask)),
        source: selector.source.map(|it| it.to_bits()),
        len,
    }
}

pub(crate) fn of_peer(peer: &engine::Peer, shared: &Shared) -> Peer {
    let connection = &peer.connection;
    let state = match connection.endpoint_state() {
        EndpointState::Connecting if connection.is_unused() => "unused",
        EndpointState::Connecting => "connecting",
        EndpointState::Connected => "connected",
        EndpointState::Failed(_) => "failed",
        _ if connection.link.ensure_alive().is_ok() => "closing",
        _ => "closed",
    };
    let unfinished = peer.operations.unfinished();
    Peer {
        id: connection.peer().to_bits(),
        worker: connection.address().map(|it| it.name()),
        state: state.into(),
        failure: None,
        lanes: lanes(connection, shared),
        sent: connection.sending.tally().plus(connection.tallies.sent),
        received: connection
            .receiving
            .tally()
            .plus(connection.tallies.received),
        accesses: connection.tallies.accesses,
        fallbacks: fallbacks(connection, shared),
        waits: waits(peer, shared),
        operations: oldest(unfinished, |it| operation(it, connection, shared)),
    }
}

fn lanes(connection: &Connection, shared: &Shared) -> Vec<Lane> {
    let Some(rails) = &connection.link.rails else {
        let lanes = connection.link.lanes().map(|(_, it)| Lane {
            name: it.name(shared),
            state: "open".into(),
            bytes: None,
        });
        return lanes.collect();
    };
    let lanes = rails.set.table.describe(shared).into_iter().map(|it| Lane {
        name: format!("{}/{}", it.transport, it.device),
        state: match it.state {
            LaneState::Unused => "unused",
            LaneState::Up => "up",
            LaneState::Down => "down",
        }
        .into(),
        bytes: Some(it.bytes),
    });
    lanes.collect()
}

/// Why each faster transport that might reach the peer is not its main one, and why copies are slow.
pub(crate) fn fallbacks(connection: &Connection, shared: &Shared) -> Vec<String> {
    let (Some(main), Some(address)) = (connection.link.main(), connection.address()) else {
        return Vec::new();
    };
    let main = shared.resource(main.ends.local);
    let reach = match address.host() == shared.address.host() {
        true => Capabilities::INTER_PROCESS,
        false => Capabilities::INTER_HOST,
    };
    let is_faster = |&id: &_| {
        let it = shared.resource(id);
        it.has(reach)
            && it.cost() < main.cost()
            && it.md.device() != main.md.device()
            && it.carries_messages()
    };
    let faster = shared.resource_ids().filter(is_faster);
    let unused = faster.filter_map(|it| paths::unused(it, connection, shared));
    let refusals = [&connection.loan_refusal, &connection.key_refusal];
    (unused.map(|it| format!("{}/{} is not used: {}", it.transport, it.device, it.reason)))
        .chain(refusals.into_iter().flatten().map(ToString::to_string))
        .chain(main.md.fallbacks())
        .collect()
}

fn waits(peer: &engine::Peer, shared: &Shared) -> Vec<String> {
    let (connection, mut waits) = (&peer.connection, Vec::new());
    if let Some(wireup) = connection
        .wireup
        .as_ref()
        .filter(|_| connection.is_wiring())
    {
        waits.extend(wireup.describe(&connection.link, shared));
    }
    for (_, lane) in connection.link.lanes() {
        waits.extend((lane.endpoint.explain()).map(|it| format!("{}: {it}", lane.name(shared))));
    }
    waits.extend(
        connection
            .link
            .rails
            .iter()
            .flat_map(|it| it.set.table.waits(shared)),
    );
    if connection.sending.is_throttled() {
        waits.push("the peer holds too many unexpected messages, and gives no more credit".into());
    }
    if connection.receiving.is_throttled() {
        waits.push(
            "this side holds too many of its unexpected messages, and gives no more credit".into(),
        );
    }
    waits
}

fn operation(it: Unfinished<'_>, connection: &Connection, shared: &Shared) -> Operation {
    let buffer = &it.request.completion.buffer;
    let send = match it.protocol {
        Some(Protocol::Send(send)) => Some(send),
        _ => None,
    };
    let waits_for = match (it.protocol, send) {
        _ if connection
            .link
            .ensure_alive()
            .is_err_and(|it| it != Error::Closed) =>
        {
            "the end of the connection"
        }
        _ if connection.link.state != State::Open => "the connection",
        _ if it.is_in_transport => "the transport",
        (_, Some(send)) if send.lacks_credit(buffer, connection, shared) => "credit",
        (Some(Protocol::Close(_) | Protocol::Flush(_) | Protocol::Barrier), _) => {
            "earlier operations and the peer"
        }
        _ if it.gets_turns => "its turn, and room in the lane",
        (None, _) => "a matching receive",
        (_, Some(send)) if send.is_rendezvous() => "a matching receive, or the peer's progress",
        _ => "the peer's progress",
    };
    let envelope =
        (send.and_then(|it| it.envelope())).or(it.request.completion.message.map(|it| it.envelope));
    Operation {
        kind: format!("{:?}", it.request.completion.operation).to_lowercase(),
        tag: envelope.and_then(tag_of),
        len: buffer.len(),
        waits_for: waits_for.into(),
    }
}
