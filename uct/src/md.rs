//! Memory domains.

use std::{fmt, num::NonZeroUsize, sync::Arc};

use ucrux_ucs::sys::Origin;

use crate::{
    Access, Attributes, Device, Error, Memory, MemoryType, Region, RemoteKey, SetupError,
    memory::Kept,
    transport::{MdDriver, Setup, envelope::Format},
};

/// One transport opened on one device: it registers memory, and interfaces are opened on it.
///
/// Clones refer to the same domain, which any number of workers and threads may share.
#[derive(Clone)]
pub struct Md(Arc<Domain>);

struct Domain {
    /// `None` only while being dropped.
    driver: Option<Box<dyn MdDriver>>,
    attributes: Attributes,
    format: Format,
    device: Device,
    setup: Setup,
    origin: Origin,
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.driver.take());
        }
    }
}

impl Md {
    pub(crate) fn new(
        driver: Box<dyn MdDriver>,
        format: Format,
        device: Device,
        setup: Setup,
    ) -> Self {
        Self(Arc::new(Domain {
            attributes: driver.attributes(),
            driver: Some(driver),
            format,
            device,
            setup,
            origin: Origin::current(),
        }))
    }

    /// The transport's name.
    pub fn transport(&self) -> &'static str {
        self.0.format.transport
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What its interfaces can do.
    #[inline]
    pub fn attributes(&self) -> &Attributes {
        &self.0.attributes
    }

    /// Why the transport takes a slower path than it might, one reason per path; usually none.
    /// With the setting `STRICT=y`, each is an error instead.
    pub fn fallbacks(&self) -> Vec<String> {
        self.0.setup.reasons()
    }

    /// Allocates and registers `len` zeroed bytes, of the kind on which every operation of this
    /// transport works. That is host memory, unless the [`Device::memory_type`] says otherwise.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region, SetupError> {
        let registered = self.driver().allocate(len, access)?;
        Ok(Region::new(self, registered, access, true))
    }

    /// Like [`allocate`](Self::allocate), for host memory that starts at `address`.
    ///
    /// # Errors
    ///
    /// As for [`Memory::new_at`].
    pub fn allocate_at(
        &self,
        address: NonZeroUsize,
        len: usize,
        access: Access,
    ) -> Result<Region, SetupError> {
        self.require(MemoryType::Host)?;
        let is_its_own_kind = self.device().memory_type == MemoryType::Host;
        let registered = self.driver().allocate_at(address, len, access)?;
        Ok(Region::new(self, registered, access, is_its_own_kind))
    }

    /// Like [`allocate`](Self::allocate), for any of the [`Attributes::memory_types`].
    pub fn allocate_as(
        &self,
        memory_type: MemoryType,
        len: usize,
        access: Access,
    ) -> Result<Region, SetupError> {
        self.require(memory_type)?;
        match memory_type {
            _ if memory_type == self.device().memory_type => self.allocate(len, access),
            MemoryType::Host => self.register(Memory::new(len)?, access),
            _ => {
                let message = format!(
                    "{} does not allocate {memory_type} memory; register it instead",
                    self.transport()
                );
                Err(SetupError::new(Error::Unsupported, message))
            }
        }
    }

    /// Registers `memory`, which may be registered with other domains too. Peers can use it for
    /// the operations in [`Attributes::on_registered_memory`].
    pub fn register(&self, memory: Memory, access: Access) -> Result<Region, SetupError> {
        self.require(memory.memory_type())?;
        let registration = self.driver().register(&memory, access)?;
        Ok(Region::new(self, (memory, registration), access, false))
    }

    /// Like [`register`](Self::register), for one transfer: a transport that pins memory may keep
    /// the registration for the next, but the key ends with the region. `owner` is what `memory` is a
    /// part of, if that outlasts it.
    #[doc(hidden)]
    pub fn register_cached(
        &self,
        memory: Memory,
        access: Access,
        owner: Option<&Memory>,
    ) -> Result<Region, SetupError> {
        self.require(memory.memory_type())?;
        let is_reported = owner.is_some_and(|it| it.report_release_of(&memory));
        let registration = (self.driver()).register_cached(&memory, access, is_reported)?;
        Ok(Region::new(self, (memory, registration), access, false))
    }

    /// Whether [`register_cached`](Self::register_cached) is cheap for a buffer that is used again.
    #[doc(hidden)]
    pub fn has_cache(&self) -> bool {
        self.driver().has_cache()
    }

    /// Makes another domain's `region` one of this domain too, if both are of one card. Its key then
    /// works until both are revoked.
    #[doc(hidden)]
    pub fn share(&self, region: &Region) -> Option<Region> {
        self.require(region.memory_type()).ok()?;
        let registration = self.driver().share(region.registration())?;
        let registered = (Memory::clone(region), registration);
        Some(Region::new(self, registered, region.access(), false))
    }

    /// Registers host memory for local use until it is freed, so that registering it again finds
    /// its pages pinned. Only the first call for a memory has an effect.
    ///
    /// # Errors
    ///
    /// `Unsupported` unless the memory owns its pages and shares them with no other process.
    #[doc(hidden)]
    pub fn keep_registered(&self, memory: &Memory) -> Result<(), SetupError> {
        self.require(MemoryType::Host)?;
        let kept = memory.kept().ok_or(Error::Unsupported)?;
        if kept.get().is_none() {
            let registration = self.driver().register(memory, Access::empty())?;
            let _ = kept.set(Kept::new(self, registration));
        }
        Ok(())
    }

    /// Reads what a peer's [`Region::pack_key`] gave.
    ///
    /// # Errors
    ///
    /// `InvalidKey` if the bytes are malformed or of another transport, and `VersionMismatch` if
    /// they come from a newer format. A stale key may unpack, and fail when it is used.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, SetupError> {
        RemoteKey::unpack(self, bytes)
    }

    fn require(&self, memory_type: MemoryType) -> Result<(), SetupError> {
        if self.attributes().memory_types.contains(&memory_type) {
            return Ok(());
        }
        let message = format!("{} cannot use {memory_type} memory", self.transport());
        Err(SetupError::new(Error::Unsupported, message))
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.0.origin.is_inherited()
    }

    pub(crate) fn format(&self) -> Format {
        self.0.format
    }

    pub(crate) fn setup(&self) -> &Setup {
        &self.0.setup
    }

    pub(crate) fn driver(&self) -> &dyn MdDriver {
        self.0.driver.as_deref().expect("present until dropped")
    }
}

impl fmt::Debug for Md {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Md({}/{})", self.transport(), self.device().name)
    }
}
