//! Transfers that a transport makes on device memory by itself, and the query of which way is taken.

use ucrux_uct::{self as uct, Access, Capabilities, Error, Memory, MemoryType, Piece, Result};

use crate::{
    Buffer, Method, Operation, Page, Path, PeerId,
    engine::{Engine, Phase, transfer::Transfer},
    key::Route,
};

/// A card may hand a reply of up to this size to the processor, and so refuses it for a device.
const SHORT_GET: usize = 64;
/// From here on, a transfer pins its host memory for good. Staging is bound by one core's copying,
/// which is several times slower than the bus.
const KEEP_PINNED_FROM: usize = 2 << 20;

impl Engine {
    /// The resource by which the peer can fetch a rendezvous from such memory.
    pub(in crate::engine) fn device_resource(
        &self,
        index: usize,
        memory_type: MemoryType,
    ) -> Option<usize> {
        let can_serve = |&local: &usize| {
            let (resource, attributes) =
                (self.resource(local), self.resource(local).md.attributes());
            attributes
                .on_registered_memory
                .contains(Capabilities::GET_ZCOPY)
                && attributes.memory_types.contains(&memory_type)
                && (self.peers[index].use_device_rdma || !resource.is_rdma_device())
        };
        let locals = self.accessors(index).map(|it| it.local);
        locals
            .filter(can_serve)
            .max_by_key(|&local| self.bandwidth(local))
    }

    /// Whether [`move_on_device`](Self::move_on_device) can take `pages` of `buffer` over `route`.
    pub(in crate::engine) fn goes_directly(
        &mut self,
        slot: usize,
        (buffer, pages): (&mut Buffer, &[Page]),
        route: &Route,
    ) -> bool {
        let device = self.requests[slot].device.get_or_insert_default();
        if let Some(decided) = device.is_direct {
            return decided;
        }
        let decided = self
            .prepare_direct(slot, buffer, pages, route)
            .unwrap_or_else(|error| {
                self.tallies.fallbacks += 1;
                tracing::debug!("staging a transfer that cannot go directly: {error}");
                false
            });
        self.requests[slot].device.get_or_insert_default().is_direct = Some(decided);
        decided
    }

    fn prepare_direct(
        &mut self,
        slot: usize,
        buffer: &mut Buffer,
        pages: &[Page],
        route: &Route,
    ) -> Result<bool> {
        let request = &mut self.requests[slot];
        let (peer, is_put) = (
            &self.peers[request.peer],
            request.operation == Operation::Put,
        );
        let lane = &peer.lanes[route.lane];
        let resource = &self.context.0.resources[lane.local];
        let (memory_type, has_lists) = (buffer.memory_type(), resource.has(Capabilities::LISTS));
        let is_region = buffer.registration(&self.context, lane.local).is_some();
        if buffer.is_list()
            || !resource.md.attributes().memory_types.contains(&memory_type)
            || (resource.is_rdma_device() && !peer.use_device_rdma)
            || (!has_lists && !is_put && pages.iter().any(|page| page.len <= SHORT_GET))
        {
            return Ok(false);
        }
        let is_pageable = memory_type == MemoryType::Host
            && !is_region
            && !keep_pinned(&resource.md, buffer, pages);
        // Pinning for one message costs more than staging. A put or get must not need the peer.
        if is_pageable && request.operation == Operation::Receive {
            return Ok(false);
        }
        let device = request.device.get_or_insert_default();
        if !is_region {
            let registered = resource
                .md
                .register(buffer.share(0..buffer.len()), Access::empty());
            device.registration = Some(registered.map_err(|error| error.kind())?);
        }
        if has_lists {
            // An empty list shows whether this side can map the peer's memory.
            let registered = buffer
                .registration(&self.context, lane.local)
                .map(|(region, _)| region);
            let region = registered
                .or(device.registration.as_ref())
                .expect("one or the other");
            match copy_list(
                &lane.endpoint,
                is_put,
                region.iov(..)?,
                route.key.at(0),
                &[],
                None,
            ) {
                Err(error @ (Error::Unsupported | Error::OutOfMemory)) => return Err(error),
                _ => return Ok(true),
            }
        }
        Ok(true)
    }

    /// Gives the transport the next pages: as one list if it has lists, and otherwise singly.
    pub(in crate::engine) fn move_on_device(
        &mut self,
        slot: usize,
        transfer: &mut Transfer,
        buffer: &Buffer,
        (route, origin): (&Route, u64),
    ) -> Result<()> {
        let done = self.native(slot);
        self.blocked_lane = route.lane;
        let request = &self.requests[slot];
        let (lane, is_put) = (
            &self.peers[request.peer].lanes[route.lane],
            request.operation == Operation::Put,
        );
        let own = request
            .device
            .as_ref()
            .and_then(|it| it.registration.as_ref());
        let registered = buffer.registration(&self.context, lane.local);
        let (region, base) = registered
            .or(own.map(|it| (it, 0)))
            .expect("it goes directly");
        let attributes = self.resource(lane.local).md.attributes();
        let longest = if is_put {
            attributes.put
        } else {
            attributes.get
        }
        .max_zcopy;
        let (pages, mut next) = (&transfer.pages, transfer.next);
        let mut take = || {
            let page = next.take(pages, longest)?;
            let (local, remote) = (base + page.local, (page.remote - origin) as usize);
            Some(Piece {
                local,
                remote,
                len: page.len,
            })
        };
        if attributes.max_list > 0 {
            let mut pieces = Vec::with_capacity(pages.len().min(attributes.max_list));
            pieces.extend(std::iter::from_fn(take).take(attributes.max_list));
            copy_list(
                &lane.endpoint,
                is_put,
                region.iov(..)?,
                route.key.at(0),
                &pieces,
                Some(&done),
            )?;
        } else {
            let Piece { local, remote, len } = take().expect("not at the end");
            let (near, far) = ([region.iov(local..local + len)?], route.key.at(remote));
            // Whether it is over shows in `done`.
            let _ = match is_put {
                true => lane.endpoint.put_zcopy(&near, far, Some(&done))?,
                false => lane.endpoint.get_zcopy(&near, far, Some(&done))?,
            };
        }
        transfer.next = next;
        Ok(())
    }

    pub(crate) fn path_from(&self, id: PeerId, memory: &Memory) -> Option<Path> {
        let (index, memory_type) = (self.peers.find(id).ok()?, memory.memory_type());
        if memory_type == MemoryType::Host || self.peers[index].phase != Phase::Open {
            return self.paths(id).bulk;
        }
        self.check_device_memory(memory_type).ok()?;
        let why = match self.device_resource(index, memory_type) {
            Some(local) => match self
                .resource(local)
                .md
                .register(memory.clone(), Access::READ)
            {
                Ok(_) => return Some(self.path(local, Method::Direct)),
                Err(error) => error.to_string(),
            },
            None => {
                let is_for_it = |path: &crate::UnusedPath| {
                    self.context.0.resources.iter().any(|it| {
                        let is_it = it.md.transport() == path.transport
                            && it.md.device().name == path.device;
                        is_it && it.is_for_device() && !it.stages(memory_type)
                    })
                };
                let unused = self.paths(id).unused.into_iter().filter(is_for_it);
                let reasons: String = unused.map(|it| format!("; {it}")).collect();
                format!("no transport reaches {memory_type} memory from the peer{reasons}")
            }
        };
        let mut path = self.path(self.peers[index].lanes[0].local, Method::Staged);
        path.reason = Some(why);
        Some(path)
    }
}

/// Pins host memory until it is freed, if the transfer is large and fills half of a `Memory`.
/// Nothing else tells when it is freed.
fn keep_pinned(md: &uct::Md, buffer: &Buffer, pages: &[Page]) -> bool {
    let moved: usize = pages.iter().map(|page| page.len).sum();
    buffer.whole_memory().is_some_and(|memory| {
        moved >= KEEP_PINNED_FROM.max(memory.len() / 2) && md.keep_registered(memory).is_ok()
    })
}

fn copy_list(
    endpoint: &uct::EndpointRef,
    is_put: bool,
    near: uct::Iov<'_>,
    far: uct::Remote<'_>,
    pieces: &[Piece],
    done: Option<&uct::Completion>,
) -> Result<()> {
    let started = match is_put {
        true => endpoint.put_list(near, far, pieces, done),
        false => endpoint.get_list(near, far, pieces, done),
    };
    started.map(drop)
}
