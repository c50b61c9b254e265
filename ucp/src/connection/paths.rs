//! Telling the user which paths a connection takes, and why not the others.

use ucrux_uct::{Access, Capabilities, Memory, MemoryType};

use super::Connection;
use crate::{
    Method, Operation, Path, Paths, RemoteKey, UnusedPath, context::ResourceId, engine::Shared,
};

fn path(local: ResourceId, method: Method, shared: &Shared) -> Path {
    let resource = shared.resource(local);
    Path {
        transport: resource.md.transport(),
        device: resource.md.device().name.clone(),
        method,
        reason: None,
    }
}

/// The resource of an open connection's packets.
fn main_resource(connection: &Connection) -> Option<ResourceId> {
    let main = connection.link.main().map(|lane| lane.ends.local);
    main.filter(|_| connection.link.is_established())
}

/// Why `local` does not carry the peer's messages, if that is known.
pub(crate) fn unused(
    local: ResourceId,
    connection: &Connection,
    shared: &Shared,
) -> Option<UnusedPath> {
    let (candidates, main) = (
        &connection.wireup.as_ref()?.candidates,
        main_resource(connection),
    );
    let resource = shared.resource(local);
    let way = candidates.remaining().find(|it| it.ends.local == local);
    let is_rail = |local| {
        (connection.link.rails.iter())
            .any(|it| it.set.table.data_rails().any(|it| it.1.local == local))
    };
    let reason = match (candidates.failure_of(local), way) {
        _ if main == Some(local) || is_rail(local) => return None,
        (Some(error), _) => format!("connecting failed: {error}"),
        (_, None) => candidates
            .counterpart(local, |_| false, shared)
            .err()?
            .to_string(),
        _ if !resource.carries_messages() => "it carries no messages".into(),
        (_, Some(way)) if !way.is_allowed => "TLS allows it only for connecting".into(),
        _ if resource.md.device() == shared.resource(main?).md.device()
            && resource.is_rdma_device() =>
        {
            let peers = shared.expected_peers();
            format!("another transport of the device suits {peers} peers better")
        }
        (_, Some(way)) => format!("it is slower, at about {:?} a message", way.cost),
    };
    Some(UnusedPath {
        transport: resource.md.transport(),
        device: resource.md.device().name.clone(),
        reason,
    })
}

pub(crate) fn best_path(connection: &Connection, shared: &Shared) -> Option<Path> {
    let best = connection
        .wireup
        .as_ref()?
        .candidates
        .remaining()
        .find(|it| it.is_allowed)?;
    Some(path(best.ends.local, Method::Packets, shared))
}

pub(crate) fn estimate_seconds(
    len: usize,
    connection: &Connection,
    shared: &Shared,
) -> Option<f64> {
    let best = connection.wireup.as_ref()?.candidates.remaining().next()?;
    let bandwidth = shared.resource(best.ends.local).md.attributes().bandwidth;
    Some(best.cost.as_secs_f64() + len as f64 / bandwidth)
}

pub(crate) fn paths(connection: &Connection, shared: &Shared) -> Paths {
    let main = main_resource(connection);
    let detour = connection.link.main().and_then(|it| it.endpoint.detour());
    let path = |local, method, shared| match (path(local, method, shared), &detour) {
        (path, Some(device)) if Some(local) == main => Path {
            device: device.clone(),
            ..path
        },
        (path, _) => path,
    };
    let bulk = |main| {
        let direct = connection.serving_resource(MemoryType::Host, shared);
        match (connection.has_loans(shared), direct) {
            (Ok(true), _) => path(main, Method::Direct, shared),
            (_, Some(local)) => path(local, Method::Direct, shared),
            (loans, None) => Path {
                reason: loans.err().map(|refusal| refusal.to_string()),
                ..path(main, Method::Packets, shared)
            },
        }
    };
    let candidates = connection.wireup.as_ref().map(|it| &it.candidates);
    let unused = |local| unused(local, connection, shared);
    Paths {
        messages: main.map(|local| path(local, Method::Packets, shared)),
        bulk: main.map(bulk),
        rendezvous_threshold: main.map_or(0, |_| connection.thresholds.rendezvous_from),
        fell_back: (main.zip(candidates)).is_some_and(|(main, it)| it.fallback_to(main).is_some()),
        lanes: (connection.link.rails.as_ref())
            .map_or_else(Vec::new, |it| it.set.table.describe(shared)),
        unused: shared.resource_ids().filter_map(unused).collect(),
    }
}

pub(crate) fn path_to(
    key: &RemoteKey,
    operation: Operation,
    connection: &mut Connection,
    shared: &Shared,
) -> Option<Path> {
    let main = main_resource(connection)?;
    key.check_holder(shared.address.worker, connection.peer())
        .ok()?;
    let direct = connection
        .route(key, shared)
        .filter(|route| match operation {
            Operation::Put => route.can(Access::WRITE),
            Operation::Get => route.can(Access::READ),
            Operation::Atomic => route.applies(Capabilities::ADD64, shared),
            _ => false,
        });
    Some(match (direct, key.0.memory_type) {
        (Some(route), _) => path(route.resource, Method::Direct, shared),
        (None, MemoryType::Host) => Path {
            reason: connection.key_refusal.as_ref().map(ToString::to_string),
            ..path(main, Method::Packets, shared)
        },
        (None, _) => path(main, Method::Staged, shared),
    })
}

pub(crate) fn path_from(memory: &Memory, connection: &Connection, shared: &Shared) -> Option<Path> {
    let (main, kind) = (main_resource(connection)?, memory.memory_type());
    if kind == MemoryType::Host {
        return paths(connection, shared).bulk;
    }
    shared.check_memory_type(kind).ok()?;
    let why = match connection.serving_resource(kind, shared) {
        Some(local) => match shared
            .resource(local)
            .md
            .register(memory.clone(), Access::READ)
        {
            Ok(_) => return Some(path(local, Method::Direct, shared)),
            Err(error) => error.to_string(),
        },
        None => {
            let is_between_devices = |&local: &ResourceId| {
                shared.resource(local).is_for_device() && !shared.resource(local).stages(kind)
            };
            let locals = shared.resource_ids().filter(is_between_devices);
            let unused = locals.filter_map(|local| unused(local, connection, shared));
            let reasons: String = unused.map(|it| format!("; {it}")).collect();
            format!("no transport reaches {kind} memory from the peer{reasons}")
        }
    };
    Some(Path {
        reason: Some(why),
        ..path(main, Method::Staged, shared)
    })
}
