//! Memory that peers may use.

use std::{
    fmt,
    num::NonZeroUsize,
    ops::{Deref, Range, RangeBounds},
    sync::{Arc, PoisonError, RwLock, RwLockWriteGuard},
};

use ahash::AHashMap;
use ucrux_ucs::{logging::warn_once, sys::random_secret};
use ucrux_uct::{self as uct, Access, Capabilities, Error, Memory, MemoryType, Result, SetupError};

use crate::{
    Buffer, Context,
    context::{Resource, ResourceId},
    key,
};

/// [`Memory`] that every transport of a [`Context`] knows: a target for peers that have its key,
/// and a buffer that needs no registration when it is used. It dereferences to the memory.
///
/// Any other buffer is registered for each large transfer, unless a card's cache still has it. A
/// region that messages are sent from needs [`Access::READ`], since receivers fetch them.
///
/// Dropping it revokes the key once its buffers are gone too.
pub struct Region(Arc<Registered>);

pub(crate) struct Registered {
    /// By resource. Those before an allocating one are dropped first, as uct requires.
    registrations: Vec<Option<uct::Region>>,
    allocator: Option<usize>,
    pub(crate) memory: Memory,
    pub(crate) id: u64,
    pub(crate) origin: u64,
    pub(crate) access: Access,
    context: Context,
}

/// How a region is registered. An [`Access`] converts to one.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RegionOptions {
    /// What peers may do.
    pub access: Access,
    /// The number by which [`Remote::by_id`](crate::Remote::by_id) finds it. By default it is
    /// random, which keeps out peers that were not told.
    pub id: Option<u64>,
    /// The offset by which peers name its first byte, such as its address. By default, zero.
    pub origin: u64,
    /// Whether to keep it from the transports, for a region that peers name only by its id. Its pages
    /// are then not pinned, and need be mapped only while they are accessed.
    pub by_id_only: bool,
}

impl From<Access> for RegionOptions {
    fn from(access: Access) -> Self {
        Self {
            access,
            ..Self::default()
        }
    }
}

impl Context {
    /// Allocates `len` zeroed bytes that the fastest paths can reach directly. Prefer this to
    /// [`register`](Self::register): within a host, access to other memory takes a system call.
    pub fn allocate(
        &self,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<Region, SetupError> {
        self.allocate_anywhere_or_at(None, len, options.into())
    }

    /// Like [`allocate`](Self::allocate), for a region that starts at `address`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless `address` is page-aligned and there are bytes, and `Busy` if
    /// something is mapped in the range.
    pub fn allocate_at(
        &self,
        address: NonZeroUsize,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<Region, SetupError> {
        self.allocate_anywhere_or_at(Some(address), len, options.into())
    }

    fn allocate_anywhere_or_at(
        &self,
        address: Option<NonZeroUsize>,
        len: usize,
        options: RegionOptions,
    ) -> Result<Region, SetupError> {
        let needs_own_memory = |it: &Resource| {
            let attributes = it.md.attributes();
            let operations = attributes.capabilities & Capabilities::REMOTE_MEMORY;
            it.carries_messages() && !attributes.on_registered_memory.contains(operations)
        };
        let Some(index) = self.0.resources.iter().position(needs_own_memory) else {
            let memory = address.map_or_else(|| Memory::new(len), |at| Memory::new_at(at, len));
            return self.register(memory?, options);
        };
        let md = &self.0.resources[index].md;
        let allocated = match address {
            Some(address) => md.allocate_at(address, len, options.access)?,
            None => md.allocate(len, options.access)?,
        };
        self.enroll(Memory::clone(&allocated), Some((index, allocated)), options)
    }

    /// Registers `memory` with every transport.
    ///
    /// # Errors
    ///
    /// `Busy` if the chosen id is taken, and `Unsupported` for a kind of memory that the context
    /// was not opened for.
    pub fn register(
        &self,
        memory: Memory,
        options: impl Into<RegionOptions>,
    ) -> Result<Region, SetupError> {
        self.enroll(memory, None, options.into())
    }

    fn enroll(
        &self,
        memory: Memory,
        mut allocated: Option<(usize, uct::Region)>,
        RegionOptions {
            access,
            id,
            origin,
            by_id_only,
        }: RegionOptions,
    ) -> Result<Region, SetupError> {
        let kind = memory.memory_type();
        if !self.offer().provides.memory_types.contains(&kind) {
            let message = format!("the context is not for {kind} memory; ask for it in the hints");
            return Err(SetupError::new(Error::Unsupported, message));
        }
        if origin.checked_add(memory.len() as u64).is_none() {
            let message = "the region's origin plus its length must fit in 64 bits";
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        let allocator = allocated.as_ref().map(|(index, _)| *index);
        let mut registrations = Vec::new();
        for (index, resource) in self.0.resources.iter().enumerate() {
            let takes_it = resource.md.attributes().memory_types.contains(&kind);
            // A device's transports take host memory only as the local side, which pins it.
            let is_local = resource.is_for_device() && kind == MemoryType::Host;
            let access = if is_local { Access::empty() } else { access };
            let register = || {
                let mut earlier = registrations.iter().flatten();
                let shared = earlier.find_map(|it| resource.md.share(it));
                shared.map_or_else(|| resource.md.register(memory.clone(), access), Ok)
            };
            registrations.push(match allocated.take_if(|(own, _)| *own == index) {
                Some((_, region)) => Some(region),
                None if by_id_only || resource.auxiliary || !takes_it || memory.is_empty() => None,
                None => match register() {
                    Ok(region) => Some(region),
                    Err(error) if self.0.strict => return Err(error),
                    Err(error) => {
                        warn_once(format_args!(
                            "{resource} will copy a region instead: {error}"
                        ));
                        None
                    }
                },
            });
        }
        let id = id.map_or_else(random_secret, Ok)?;
        let mut targets = self.0.targets.write();
        if targets.contains_key(&id) {
            let message = format!("a region with the id {id} exists; choose another");
            return Err(SetupError::new(Error::Busy, message));
        }
        let target = Target {
            memory: memory.clone(),
            origin,
            access,
        };
        targets.insert(id, target);
        Ok(Region(Arc::new(Registered {
            registrations,
            allocator,
            memory,
            id,
            origin,
            access,
            context: self.clone(),
        })))
    }
}

impl Region {
    /// The number by which [`Remote::by_id`](crate::Remote::by_id) finds it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The key to send to peers, for their [`unpack_key`](crate::EndpointRef::unpack_key).
    pub fn pack_key(&self) -> Vec<u8> {
        key::pack(&self.0, ResourceId::present(&self.0.registrations))
    }

    /// The bytes in `range`, for an operation; `OutOfRange` if it is not inside. It does not
    /// allocate.
    pub fn buffer(&self, range: impl RangeBounds<usize>) -> Result<Buffer> {
        Buffer::of_region(&self.0).slice(range)
    }

    /// Revokes the key and returns the memory, which no peer touches from then on.
    ///
    /// # Errors
    ///
    /// Gives the region back while one of its buffers exists, or if a device refuses.
    pub fn revoke(mut self) -> Result<Memory, Self> {
        match Arc::get_mut(&mut self.0).is_some_and(Registered::revoke) {
            true => Ok(self.0.memory.clone()),
            false => Err(self),
        }
    }
}

impl Registered {
    pub(crate) fn with(&self, context: &Context, resource: ResourceId) -> Option<&uct::Region> {
        let is_ours = Arc::ptr_eq(&self.context.0, &context.0);
        self.registrations
            .get(resource.index())?
            .as_ref()
            .filter(|_| is_ours)
    }

    /// The allocating registration comes last, since revoking it may move the pages.
    fn order(&self) -> impl Iterator<Item = usize> + use<> {
        let allocator = self.allocator;
        let others = (0..self.registrations.len()).filter(move |&index| Some(index) != allocator);
        others.chain(allocator)
    }

    fn revoke(&mut self) -> bool {
        self.order().all(|index| {
            let slot = &mut self.registrations[index];
            *slot = slot.take().and_then(|region| region.revoke().err());
            slot.is_none()
        })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.context.0.targets.write().remove(&self.id);
        (self.order()).for_each(|index| self.registrations[index] = None);
    }
}

impl Deref for Region {
    type Target = Memory;

    #[inline]
    fn deref(&self) -> &Memory {
        &self.0.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("memory", &self.0.memory)
            .field("access", &self.0.access)
            .finish()
    }
}

/// A context's regions by id, for the accesses that workers emulate.
#[derive(Default)]
pub(crate) struct Targets(RwLock<AHashMap<u64, Target>>);

struct Target {
    memory: Memory,
    origin: u64,
    access: Access,
}

impl Targets {
    fn write(&self) -> RwLockWriteGuard<'_, AHashMap<u64, Target>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Like [`with`](Self::with), for an `action` that checks its own bounds.
    pub(crate) fn with_any<R>(
        &self,
        id: u64,
        right: Access,
        action: impl FnOnce(&Memory) -> Result<R>,
    ) -> Result<R> {
        let targets = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let target = targets.get(&id).ok_or(Error::InvalidKey)?;
        key::check(target.access, right, 0, 0, 0..0)?;
        action(&target.memory)
    }

    /// Lends `action` a region's memory and origin, if it grants `right` on all of `extent`. The
    /// region cannot be revoked meanwhile.
    pub(crate) fn with<R>(
        &self,
        id: u64,
        right: Access,
        extent: Range<u64>,
        action: impl FnOnce(&Memory, u64) -> Result<R>,
    ) -> Result<R> {
        let targets = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let target = targets.get(&id).ok_or(Error::InvalidKey)?;
        key::check(
            target.access,
            right,
            target.origin,
            target.memory.len(),
            extent,
        )?;
        action(&target.memory, target.origin)
    }
}
