//! Moving pages by a transport's own puts and gets.

use std::{mem, ops::Range, task::Poll};

use smallvec::SmallVec;
use ucrux_uct::{self as uct, Access, Capabilities, Error, MAX_GET_SHORT, Piece, Result};

use crate::{
    Buffer, Page, connection::Stop, context::ResourceId, datatype::Pages, engine::Shared,
    key::Route, protocol::Turn,
};

/// The most that one step moves, since a transport may copy it all before it returns.
const MAX_STEP: usize = 4 << 20;
/// The lengths from which registering a buffer costs less than copying it: usually, where a cache
/// spares most of the pinning, and where each transfer pins pages.
const ZCOPY_FROM: usize = 16 << 10;
const CACHED_ZCOPY_FROM: usize = 64 << 10;
const RDMA_ZCOPY_FROM: usize = 256 << 10;
/// From here on, a transfer with a device pins its host memory for good. Pageable memory is bound
/// by one core's copying, which is several times slower than the bus.
const KEEP_PINNED_FROM: usize = 2 << 20;

pub(super) struct Direct {
    pub(super) is_put: bool,
    pub(super) pages: Pages,
    pub(super) total: usize,
    /// The remote offset of the region's first byte.
    pub(super) origin: u64,
    layout: Layout,
    /// For each resource, a part of the buffer that was registered for this transfer, and its offset in the buffer.
    registered: SmallVec<[(ResourceId, usize, uct::Region); 1]>,
    /// Where the reply to a short get belongs.
    short_reply: Option<Range<usize>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    /// Each piece in the cheapest that the transport has for it.
    Cheapest,
    /// The same without registering, since that has failed.
    Copying,
    /// Many pieces of host memory at a time, which spares each a system call or a step. The processor
    /// may copy them, so a list is short.
    Lists,
    /// A device's memory is on one side, so the processor copies nothing.
    ZeroCopy,
}

impl Direct {
    /// Takes `pages`, unless `route` cannot move them from or to the operation's buffer. Unless it
    /// `is_one_sided`, the peer is at hand to send packets instead.
    pub(super) fn new(
        right: Access,
        pages: &mut Pages,
        origin: u64,
        route: &Route,
        is_one_sided: bool,
        turn: &mut Turn<'_>,
    ) -> Option<Self> {
        let buffer = turn.request.buffer();
        let has_device =
            buffer.is_on_device() || turn.shared.resource(route.resource).is_for_device();
        if !route.can(right) || !(has_device || buffer.is_in_place()) {
            return None;
        }
        let mut direct = Self {
            is_put: right == Access::WRITE,
            total: pages.total(),
            pages: mem::take(pages),
            origin,
            layout: if has_device {
                Layout::ZeroCopy
            } else {
                Layout::Cheapest
            },
            registered: SmallVec::new(),
            short_reply: None,
        };
        if !has_device && direct.pages.all().len() > 1 {
            direct.prepare_lists(route, turn);
        }
        let is_possible = !has_device
            || (direct.prepare_device(route, is_one_sided, turn)).unwrap_or_else(|error| {
                turn.shared.counters.fallbacks += 1;
                tracing::debug!("staging a transfer that cannot go directly: {error}");
                false
            });
        if !is_possible {
            *pages = direct.pages;
            return None;
        }
        Some(direct)
    }

    /// Chooses lists for pages of host memory, if the transport has them.
    fn prepare_lists(&mut self, route: &Route, turn: &mut Turn<'_>) {
        let (buffer, shared) = (turn.request.buffer(), &*turn.shared);
        let resource = shared.resource(route.resource);
        if resource.has(Capabilities::LISTS) && buffer.is_contiguous() {
            if buffer
                .registration(&shared.context, route.resource)
                .is_none()
            {
                let Ok(region) =
                    (resource.md).register(buffer.share(0..buffer.len()), Access::empty())
                else {
                    return;
                };
                self.registered.push((route.resource, 0, region));
            }
            self.layout = Layout::Lists;
        }
    }

    /// Registers the buffer for a transfer with a device's memory, and tells whether that can go.
    fn prepare_device(
        &mut self,
        route: &Route,
        is_one_sided: bool,
        turn: &mut Turn<'_>,
    ) -> Result<bool> {
        let (buffer, shared) = (turn.request.buffer(), &*turn.shared);
        let resource = shared.resource(route.resource);
        let has_lists = resource.has(Capabilities::LISTS) && turn.connection.link.rails.is_none();
        // A card may hand a short reply to the processor, and so refuses it for a device.
        let has_short_get =
            !self.is_put && self.pages.all().iter().any(|it| it.len <= MAX_GET_SHORT);
        if !buffer.is_contiguous()
            || !(resource.md.attributes().memory_types).contains(&buffer.memory_type())
            || !turn.connection.allows(route.resource, shared)
            || (has_short_get && !has_lists)
        {
            return Ok(false);
        }
        let md = &resource.md;
        let is_registered = (buffer.registration(&shared.context, route.resource)).is_some();
        // Host memory is refused here if this process uses no device. A message is not worth starting
        // to, unless the program has made a region to receive it.
        let unpinned = (!buffer.is_on_device()).then(|| buffer.register(md, Access::empty()));
        if matches!(unpinned, Some(Err(_))) && !is_one_sided && (self.is_put || !is_registered) {
            return Ok(false);
        }
        if !is_registered {
            let is_pinned = unpinned.is_some() && keep_pinned(md, buffer, self.total);
            let region = match unpinned {
                // A driver copies one stretch of pageable memory about as fast as it pins it.
                Some(Ok(region)) if !is_pinned && self.pages.all().len() == 1 => {
                    self.layout = Layout::Lists;
                    region
                }
                _ => (md.register(buffer.share(0..buffer.len()), Access::empty()))
                    .map_err(|error| error.kind())?,
            };
            self.registered.push((route.resource, 0, region));
        }
        if has_lists {
            // An empty list shows whether this side can map the peer's memory.
            let (region, _) = self
                .region_of(buffer, 0, route, turn.shared)
                .expect("registered");
            let lane = &turn.connection.link.lane(route.lane).endpoint;
            let probed = self.copy_list(lane, region.iov(..)?, route, &[], None);
            if let Err(error @ (Error::Unsupported | Error::OutOfMemory)) = probed {
                return Err(error);
            }
        }
        Ok(true)
    }

    /// The registration of `part`, which starts at `start` of the buffer, and its offset in that.
    fn region_of<'a>(
        &'a self,
        part: &'a Buffer,
        start: usize,
        route: &Route,
        shared: &Shared,
    ) -> Option<(&'a uct::Region, usize)> {
        let own = self
            .registered
            .iter()
            .find(|it| (it.0, it.1) == (route.resource, start));
        (part.registration(&shared.context, route.resource)).or(own.map(|it| (&it.2, 0)))
    }

    fn copy_list(
        &self,
        lane: &uct::EndpointRef,
        near: uct::Iov<'_>,
        route: &Route,
        pieces: &[Piece],
        done: Option<&uct::Completion>,
    ) -> Result<()> {
        let far = route.at(self.origin, self.origin);
        let started = match self.is_put {
            true => lane.put_list(near, far, pieces, done),
            false => lane.get_list(near, far, pieces, done),
        };
        started.map(drop)
    }

    /// Gives the transport the next piece, and tells whether it has all of them.
    pub(super) fn advance(&mut self, route: &Route, turn: &mut Turn<'_>) -> Result<bool, Stop> {
        if !self.pages.is_done() {
            let has_lists = turn
                .shared
                .resource(route.resource)
                .has(Capabilities::LISTS);
            let moved = match matches!(self.layout, Layout::ZeroCopy | Layout::Lists) && has_lists {
                true => self.move_list(route, turn),
                false => {
                    let (done, lane) = (
                        turn.completion(),
                        &turn.connection.link.lane(route.lane).endpoint,
                    );
                    (self.move_piece(
                        (route, lane),
                        MAX_STEP,
                        &done,
                        turn.request.buffer(),
                        turn.shared,
                    ))
                    .map(drop)
                }
            };
            moved.map_err(|error| turn.connection.link.stop(route.lane, error))?;
        }
        Ok(self.pages.is_done())
    }

    fn move_list(&mut self, route: &Route, turn: &mut Turn<'_>) -> Result<()> {
        let (done, buffer) = (turn.completion(), turn.request.buffer());
        let attributes = turn.shared.resource(route.resource).md.attributes();
        let limits = if self.is_put {
            attributes.put
        } else {
            attributes.get
        };
        let base = self
            .region_of(buffer, 0, route, turn.shared)
            .expect("registered")
            .1;
        let mark = self.pages.mark();
        let mut left = if self.layout == Layout::Lists {
            MAX_STEP
        } else {
            usize::MAX
        };
        let pages = std::iter::from_fn(|| {
            let page = (left > 0).then(|| self.pages.take(limits.max_zcopy.min(left)))??;
            left -= page.len;
            Some(page)
        });
        let pieces = pages.take(attributes.max_list).map(|page| Piece {
            local: base + page.local,
            remote: (page.remote - self.origin) as usize,
            len: page.len,
        });
        let pieces: Vec<_> = pieces.collect();
        let (region, _) = self
            .region_of(buffer, 0, route, turn.shared)
            .expect("registered");
        turn.connection.has_copied |= left == 0;
        let lane = &turn.connection.link.lane(route.lane).endpoint;
        let started = self.copy_list(lane, region.iov(..)?, route, &pieces, Some(&done));
        started.inspect_err(|_| self.pages.rewind(mark))
    }

    /// Gives `lane` the next bytes, at `most` so many. Tells which, and whether they are a put's that were
    /// copied, of which `done` hears nothing.
    pub(super) fn move_piece(
        &mut self,
        (route, lane): (&Route, &uct::EndpointRef),
        most: usize,
        done: &uct::Completion,
        buffer: &mut Buffer,
        shared: &mut Shared,
    ) -> Result<(Page, bool)> {
        let (page, is_put) = (self.pages.peek(most).expect("not at the end"), self.is_put);
        let (part, offset) = buffer.part_at(page.local);
        let (start, len) = (page.local - offset, page.len.min(part.len() - offset));
        let remote = route.at(page.remote, self.origin);
        let attributes = shared.resource(route.resource).md.attributes();
        let (limits, able) = match is_put {
            true => (attributes.put, route.key.capabilities() & Capabilities::PUT),
            false => (attributes.get, route.key.capabilities() & Capabilities::GET),
        };
        let may_copy = |layouts| self.layout != Layout::ZeroCopy && able.intersects(layouts);
        let is_short =
            may_copy(Capabilities::PUT_SHORT | Capabilities::GET_SHORT) && len <= limits.max_short;
        let has_bcopy = may_copy(Capabilities::PUT_BCOPY | Capabilities::GET_BCOPY);
        let has_zcopy = able.intersects(Capabilities::PUT_ZCOPY | Capabilities::GET_ZCOPY);

        if let (true, true, Some(bytes)) = (is_put, is_short, part.as_slice()) {
            lane.put_short(&bytes[offset..offset + len], remote)?;
            self.pages.advance(len);
            return Ok((Page { len, ..page }, true));
        }
        // A completion holds one reply, so only a get of one piece can be short.
        if !is_put && is_short && len <= MAX_GET_SHORT && len == self.total {
            let mut bytes = [0; MAX_GET_SHORT];
            match lane.get_short(&mut bytes[..len], remote, done)? {
                Poll::Ready(()) => part.write(offset, &bytes[..len])?,
                Poll::Pending => self.short_reply = Some(page.local..page.local + len),
            }
            self.pages.advance(len);
            return Ok((Page { len, ..page }, false));
        }
        if has_zcopy && self.region_of(part, start, route, shared).is_none() {
            self.register(part, start, has_bcopy, route, shared)?;
        }
        let region = self
            .region_of(part, start, route, shared)
            .filter(|_| has_zcopy);
        let is_copied = is_put && region.is_none();
        let len = match region {
            Some((region, base)) => {
                let len = len.min(limits.max_zcopy);
                let pieces = [region.iov(base + offset..base + offset + len)?];
                // Whether it is over shows in `done`.
                let _ = match is_put {
                    true => lane.put_zcopy(&pieces, remote, Some(done))?,
                    false => lane.get_zcopy(&pieces, remote, Some(done))?,
                };
                len
            }
            _ if is_put => {
                let from = part.span(offset, len.min(limits.max_bcopy))?;
                lane.put_bcopy(|writer| writer.put_span(from), remote)?
            }
            _ => {
                let len = len.min(limits.max_bcopy);
                let _ =
                    lane.get_bcopy(&part.share(offset..offset + len), .., remote, Some(done))?;
                len
            }
        };
        self.pages.advance(len);
        Ok((Page { len, ..page }, is_copied))
    }

    /// Registers a part of the buffer if that beats copying it, or if the transport cannot copy.
    fn register(
        &mut self,
        part: &mut Buffer,
        start: usize,
        can_copy: bool,
        route: &Route,
        shared: &mut Shared,
    ) -> Result<()> {
        let resource = shared.resource(route.resource);
        let usual = if resource.md.has_cache() {
            CACHED_ZCOPY_FROM
        } else if resource.is_rdma_device() {
            RDMA_ZCOPY_FROM
        } else {
            ZCOPY_FROM
        };
        let stated = shared.settings().zcopy_thresh.0;
        let threshold = stated.unwrap_or(usual);
        let is_worth_it =
            self.layout == Layout::Cheapest && self.total.min(part.len()) >= threshold;
        if can_copy && !is_worth_it {
            return Ok(());
        }
        let registered = part.register(&resource.md, Access::empty());
        shared.counters.count_registration(&registered);
        match registered {
            Ok(region) => {
                self.registered.retain(|it| it.0 != route.resource);
                self.registered.push((route.resource, start, region));
            }
            Err(error) if shared.is_strict() || !can_copy => return Err(error.kind()),
            Err(_) => {
                self.layout = Layout::Copying;
                shared.counters.fallbacks += 1;
            }
        }
        Ok(())
    }

    /// Takes the reply to a short get, if it has made one.
    pub(super) fn take_reply(&mut self, done: &uct::Completion, buffer: &mut Buffer) -> Result<()> {
        (self.short_reply.take()).map_or(Ok(()), |it| {
            buffer.write(it.start, &done.reply()[..it.len()])
        })
    }
}

/// Pins host memory until it is freed, if the transfer is large and fills half of a `Memory`.
/// Nothing else tells when it is freed.
fn keep_pinned(md: &uct::Md, buffer: &Buffer, len: usize) -> bool {
    buffer.whole_memory().is_some_and(|memory| {
        len >= KEEP_PINNED_FROM.max(memory.len() / 2) && md.keep_registered(memory).is_ok()
    })
}
