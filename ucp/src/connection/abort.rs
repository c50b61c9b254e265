//! Telling a peer that its connection is over, also when this side has run out of descriptors.

use ucrux_uct::{Address, Error};

use super::{
    Connection, Lane,
    select::{Candidates, Ends},
};
use crate::{
    WorkerAddress,
    context::ResourceId,
    engine::{Shared, aborts::Retry},
    wire::{self, AbortReason, WireId},
};

/// An `Abort` for which no lane could be opened.
#[must_use]
pub(crate) struct UnsentAbort {
    peer: WorkerAddress,
    to: WireId,
    packet: wire::Abort,
    cause: Error,
}

/// Sends `packet` on a new lane, by the way of `main` if that can open one, and to another host
/// on every other device too. It comes back if a limit was in the way.
pub(super) fn send_abort(
    candidates: &Candidates,
    main: Option<Ends>,
    (to, packet, retry): (WireId, wire::Abort, Option<Retry>),
    shared: &mut Shared,
) -> Option<UnsentAbort> {
    let main = main.filter(|ends| shared.resource(ends.local).introduces());
    let ends = main.or_else(|| candidates.introducer(shared));
    // The link that it would take may be the reason for it.
    for other in candidates.other_introducers(ends, shared) {
        if let Ok(lane) = candidates.lane(other, shared) {
            shared.deferred.abort(lane, to, packet);
        }
    }
    let error = match ends.map(|ends| candidates.lane(ends, shared)) {
        Some(Ok(lane)) => {
            shared.deferred.abort_or_retry(lane, to, packet, retry);
            return None;
        }
        failed => failed.and_then(Result::err),
    };
    retry
        .into_iter()
        .for_each(|it| shared.deferred.abort_later(it));
    let errors = error
        .iter()
        .chain(candidates.failures.iter().map(|it| &it.1));
    let is_limit = |kind: &Error| matches!(kind, Error::LimitReached | Error::OutOfMemory);
    Some(UnsentAbort {
        cause: errors.map(|it| it.kind()).find(is_limit)?,
        peer: candidates.address.clone(),
        to,
        packet,
    })
}

/// Tells a `Probe`'s sender that connection `id` is gone. It would otherwise wait for ever.
pub(crate) fn answer_stray_probe(
    id: WireId,
    resource: ResourceId,
    mut body: &[u8],
    shared: &mut Shared,
) -> Option<()> {
    let probe: wire::Probe = wire::take(&mut body).ok()?;
    let (to, address) = (
        WireId::from_bits(probe.from.get())?,
        Address::from_bytes(body).ok()?,
    );
    if !shared.deferred.aborts.admits(to) {
        return None;
    }
    let endpoint = shared.iface(resource).ok()?.connect(&address).ok()?;
    let ends = Ends {
        local: resource,
        remote: ResourceId(probe.sender),
    };
    let reason = match shared.closed.contains(&id) {
        true => AbortReason::Closed,
        false => AbortReason::Unknown,
    };
    (shared.deferred).abort(
        Lane::owning(endpoint, ends),
        to,
        wire::Abort::new(id, reason),
    );
    Some(())
}

impl UnsentAbort {
    /// Sends it on another connection to the same worker. With none, there is nothing to lose by
    /// having the transports hang up on that worker.
    pub(crate) fn deliver<'a>(
        self,
        connections: impl Iterator<Item = &'a Connection>,
        shared: &mut Shared,
    ) {
        let mut lanes = connections.filter_map(|it| {
            let address = &it.wireup.as_ref()?.candidates.address;
            it.link
                .main()
                .filter(|_| address.worker == self.peer.worker)
        });
        if let Some(lane) = lanes.next() {
            return shared.deferred.abort(lane.share(), self.to, self.packet);
        }
        for iface in shared.ifaces.iter().flatten() {
            for (_, entry) in self.peer.entries() {
                // Each refuses the addresses of the other transports.
                let _ = iface.hang_up(&entry.address, self.cause);
            }
        }
    }
}
