//! Which lane reaches a peer's memory.

use std::sync::Arc;

use smallvec::SmallVec;
use ucrux_uct::{Capabilities, Error, MemoryType, SetupError};

use super::{Connection, LaneId, select::Ends};
use crate::{
    RemoteKey,
    context::ResourceId,
    engine::Shared,
    key::{KeyPart, Route},
};

impl Connection {
    fn accessors(&self, shared: &Shared) -> impl Iterator<Item = Ends> {
        let open = self.link.main().zip(self.wireup.as_ref());
        (open.into_iter()).flat_map(|(main, it)| it.candidates.accessors(main.ends.local, shared))
    }

    /// Whether `resource` may move a rendezvous, which `USE_DEVICE_RDMA` decides for a card.
    pub(crate) fn allows(&self, resource: ResourceId, shared: &Shared) -> bool {
        self.use_device_rdma || !shared.resource(resource).is_rdma_device()
    }

    /// The fastest resource by which the peer can get a rendezvous from such memory.
    pub(crate) fn serving_resource(&self, kind: MemoryType, shared: &Shared) -> Option<ResourceId> {
        self.serving_resources(kind, shared).first().copied()
    }

    /// The same, or with rails all those that it is striped over.
    pub(crate) fn serving_resources(
        &self,
        kind: MemoryType,
        shared: &Shared,
    ) -> SmallVec<[ResourceId; 8]> {
        let can_serve = |&local: &ResourceId| {
            let resource = shared.resource(local);
            let attributes = resource.md.attributes();
            (attributes.on_registered_memory).contains(Capabilities::GET_ZCOPY)
                && attributes.memory_types.contains(&kind)
                && (kind != MemoryType::Host || !resource.is_for_device())
                && self.allows(local, shared)
        };
        if let Some(rails) = &self.link.rails {
            return rails.set.serving(|it| can_serve(&it)).collect();
        }
        let locals = self.accessors(shared).map(|it| it.local).filter(can_serve);
        locals
            .max_by_key(|&local| shared.resource(local).bandwidth())
            .into_iter()
            .collect()
    }

    /// Whether single copies work, as far as is known; or why not, although the transport has them.
    /// They are for a peer whose own packets come through that transport too.
    pub(crate) fn has_loans(&self, shared: &Shared) -> Result<bool, SetupError> {
        let has_them = |resource| {
            shared.resource(resource).has(Capabilities::LOANS)
                && self.link.inbound() == Some(resource)
        };
        match (&self.loan_refusal, self.link.main()) {
            (Some(refusal), _) => Err(refusal.clone()),
            (_, Some(main)) if has_them(main.ends.local) => {
                main.endpoint.check_loans().map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// How an open peer's region is reached without emulation, if it can be. With rails it is by the main one.
    #[inline]
    pub(crate) fn route<'k>(&mut self, key: &'k RemoteKey, shared: &Shared) -> Option<&'k Route> {
        match key.0.route.get() {
            Some(route) => route.as_ref(),
            None => self.choose_route(key, shared),
        }
    }

    #[cold]
    fn choose_route<'k>(&mut self, key: &'k RemoteKey, shared: &Shared) -> Option<&'k Route> {
        if let Some(rails) = &self.link.rails {
            let main = LaneId(rails.set.table.main()?);
            return self
                .rail_routes(key, shared)
                .iter()
                .find(|it| it.lane == main);
        }
        let found = self.find_route(key.parts(), shared);
        // A compact address leaves ways out, which the peer's answer will add.
        if found.is_none() && !self.wireup.as_ref()?.candidates.address.is_full() {
            return None;
        }
        key.0.route.get_or_init(|| found).as_ref()
    }

    /// The routes to a region on a connection with rails.
    pub(crate) fn rail_routes<'k>(&self, key: &'k RemoteKey, shared: &Shared) -> &'k Arc<[Route]> {
        (key.0.rails).get_or_init(|| self.find_rail_routes(key.parts(), shared))
    }

    /// A route on each rail that leads to a resource which has made one of these keys.
    pub(crate) fn find_rail_routes<'a>(
        &self,
        parts: impl Iterator<Item = KeyPart<'a>> + Clone,
        shared: &Shared,
    ) -> Arc<[Route]> {
        let route = |(rail, ends): (_, Ends)| {
            let (_, base, bytes) = parts.clone().find(|it| it.0 == ends.remote)?;
            let resource = shared.resource(ends.local);
            Some(Route {
                lane: LaneId(rail),
                resource: ends.local,
                key: resource.md.unpack_key(bytes).ok()?,
                base,
                only_gets: !resource.has(Capabilities::ONE_SIDED),
            })
        };
        let rails = self
            .link
            .rails
            .iter()
            .flat_map(|it| it.set.table.data_rails());
        rails.filter_map(route).collect()
    }

    /// Picks among the keys that the peer's resources made, and connects a lane if need be.
    pub(crate) fn find_route<'a>(
        &mut self,
        parts: impl Iterator<Item = KeyPart<'a>>,
        shared: &Shared,
    ) -> Option<Route> {
        let mut refusal = None;
        let unpack = |(remote, base, bytes)| {
            let ends = self.accessors(shared).find(|it| it.remote == remote)?;
            let mut key = shared.resource(ends.local).md.unpack_key(bytes).ok()?;
            let main = self.link.main().filter(|it| it.ends == ends);
            if let Some(main) = main
                && let Err(error) = main.endpoint.extend_key(&mut key)
                && matches!(error.kind(), Error::Unsupported | Error::LimitReached)
            {
                refusal = Some(error);
                return None;
            }
            (!key.capabilities().is_empty()).then_some((ends, base, key))
        };
        let usable = parts.filter_map(unpack);
        let best = usable.max_by_key(|(it, ..)| shared.resource(it.local).bandwidth());
        if let Some(refusal) = refusal {
            tracing::debug!("emulating access to a peer's region: {refusal}");
            self.key_refusal = Some(refusal);
        }
        let (ends, base, key) = best?;
        let known = self.link.lanes().find(|(_, lane)| lane.ends == ends);
        let lane = match known {
            Some((lane, _)) => lane,
            None => {
                let candidates = &self.wireup.as_ref()?.candidates;
                let lane = candidates.connect(ends, self.peer(), shared).ok()?;
                self.link.add_lane(lane)
            }
        };
        let resource = ends.local;
        Some(Route {
            lane,
            resource,
            key,
            base,
            only_gets: false,
        })
    }
}
