//! Which lane reaches a peer's memory.

use ucrux_uct::{Capabilities, Error, MemoryType, SetupError};

use super::{Connection, select::Ends};
use crate::{RemoteKey, context::ResourceId, engine::Shared, key::Route};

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
        let can_serve = |&local: &ResourceId| {
            let resource = shared.resource(local);
            let attributes = resource.md.attributes();
            (attributes.on_registered_memory).contains(Capabilities::GET_ZCOPY)
                && attributes.memory_types.contains(&kind)
                && (kind != MemoryType::Host || !resource.is_for_device())
                && self.allows(local, shared)
        };
        let locals = self.accessors(shared).map(|it| it.local).filter(can_serve);
        locals.max_by_key(|&local| shared.resource(local).bandwidth())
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

    /// How an open peer's region is reached without emulation, if it can be.
    #[inline]
    pub(crate) fn route<'k>(&mut self, key: &'k RemoteKey, shared: &Shared) -> Option<&'k Route> {
        match key.0.route.get() {
            Some(route) => route.as_ref(),
            None => self.choose_route(key, shared),
        }
    }

    #[cold]
    fn choose_route<'k>(&mut self, key: &'k RemoteKey, shared: &Shared) -> Option<&'k Route> {
        let parts = key.0.parts.iter().map(|(remote, part)| (*remote, &**part));
        let found = self.find_route(parts, shared);
        // A compact address leaves ways out, which the peer's answer will add.
        if found.is_none() && !self.wireup.as_ref()?.candidates.address.is_full() {
            return None;
        }
        key.0.route.get_or_init(|| found).as_ref()
    }

    /// Picks among the keys that the peer's resources made, and connects a lane if need be.
    pub(crate) fn find_route<'a>(
        &mut self,
        parts: impl Iterator<Item = (ResourceId, &'a [u8])>,
        shared: &Shared,
    ) -> Option<Route> {
        let mut refusal = None;
        let unpack = |(remote, bytes)| {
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
            (!key.capabilities().is_empty()).then_some((ends, key))
        };
        let usable = parts.filter_map(unpack);
        let best = usable.max_by_key(|(it, _)| shared.resource(it.local).bandwidth());
        if let Some(refusal) = refusal {
            tracing::debug!("emulating access to a peer's region: {refusal}");
            self.key_refusal = Some(refusal);
        }
        let (ends, key) = best?;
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
        })
    }
}
