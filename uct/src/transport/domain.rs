//! A transport's side of discovery and memory registration.
#![allow(unsafe_code)]

use std::{any::Any, num::NonZeroUsize};

use ucrux_config::{Config, Group};

use super::{Host, IfaceDriver, Reader, Setup};
use crate::{Access, Attributes, Device, Memory, Result, SetupError};

/// A kind of transport. Give one to [`ContextBuilder::transport`](crate::ContextBuilder::transport).
pub trait Transport: Send + Sync + 'static {
    /// The name that users type and that addresses carry; under 256 bytes.
    fn name(&self) -> &'static str;

    /// Other names that open it.
    fn aliases(&self) -> &'static [&'static str] {
        &[]
    }

    /// The transport that does all that this one does, and better, on the devices that both have.
    #[doc(hidden)]
    fn superseded_by(&self) -> Option<&'static str> {
        None
    }

    /// The version in which it writes addresses and keys. Those of any other are refused.
    fn format_version(&self) -> u8 {
        1
    }

    /// The settings that it reads.
    fn settings(&self) -> Vec<&'static Group> {
        Vec::new()
    }

    /// Its devices, best first. With none, an error that says why and what would fix it.
    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError>;

    /// Opens one of those devices.
    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError>;
}

/// A transport opened on a device. It outlives its registrations and interfaces.
///
/// # Safety
///
/// Interfaces rely on the core's checks, so the attributes must allow nothing that they cannot do.
/// Each must report to the `Host` that it was opened with, and get only registrations and keys of
/// its own domain. A registration that gives access must itself keep its memory allocated, and from
/// lending a slice, until it is revoked. Holding a clone does both.
pub unsafe trait MdDriver: Send + Sync {
    /// What its interfaces can do. The core refuses operations outside these.
    fn attributes(&self) -> Attributes;

    /// Makes `memory` usable by local operations, and by peers as far as `access` says.
    ///
    /// The core keeps the memory alive for as long as the registration. Holding a clone when
    /// `access` is empty would deny the user [`Region::as_mut_slice`](crate::Region::as_mut_slice).
    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError>;

    /// Whether [`register_cached`](Self::register_cached) is likely to spare repeated work.
    #[doc(hidden)]
    fn has_cache(&self) -> bool {
        false
    }

    /// Serves [`Md::register_cached`](crate::Md::register_cached). If the memory `is_reported`, its
    /// release will go to `report_unmap`.
    #[doc(hidden)]
    fn register_cached(
        &self,
        memory: &Memory,
        access: Access,
        _is_reported: bool,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.register(memory, access)
    }

    /// Another hold on a `registration` of any domain, if it is valid in this one too.
    #[doc(hidden)]
    fn share(&self, _registration: &dyn Registration) -> Option<Box<dyn Registration>> {
        None
    }

    /// Allocates `len` zeroed bytes on which every operation works, and registers them.
    fn allocate(
        &self,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        let memory = Memory::new(len)?;
        let registration = self.register(&memory, access)?;
        Ok((memory, registration))
    }

    /// Like [`allocate`](Self::allocate), at a page-aligned `address`.
    fn allocate_at(
        &self,
        address: NonZeroUsize,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        let memory = Memory::new_at(address, len)?;
        let registration = self.register(&memory, access)?;
        Ok((memory, registration))
    }

    /// Reads what a peer's [`Registration::pack_key`] wrote. The bytes may be forged.
    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError>;

    /// Opens an interface that reports to `host`.
    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError>;
}

/// A transport's record of one region.
///
/// # Safety
///
/// Peers may touch the memory only as the access rights allow. Once [`revoke`](Self::revoke) has
/// succeeded, nothing touches it through this registration. The same holds for
/// [`abandon`](Self::abandon), unless the memory's [`Allocation`](super::Allocation) is exposed.
pub unsafe trait Registration: Send + Sync {
    /// A value for the interface to find in [`Iov::local_key`](crate::Iov::local_key).
    fn local_key(&self) -> u64 {
        0
    }

    /// Appends the transport's part of the remote key.
    fn pack_key(&self, key: &mut Vec<u8>);

    /// Ends all access. After a failure it may be called again.
    fn revoke(&mut self) -> Result<()>;

    /// Like [`revoke`](Self::revoke), when the region is dropped. If it fails, the core leaks the
    /// registration and the memory.
    fn abandon(&mut self) -> Result<()> {
        self.revoke()
    }

    /// Whether it was found in a cache.
    #[doc(hidden)]
    fn is_reused(&self) -> bool {
        false
    }

    /// Itself, for [`MdDriver::share`] to recognize.
    #[doc(hidden)]
    fn as_any(&self) -> Option<&dyn Any> {
        None
    }
}

/// A transport's part of an unpacked key, which it gets back through [`Remote`](crate::Remote).
#[derive(Debug, Default)]
pub struct KeyHandle {
    pub(crate) words: [u64; 2],
    pub(crate) attachment: Option<Box<dyn Any + Send + Sync>>,
}

impl KeyHandle {
    /// A handle of two plain words.
    pub fn new(words: [u64; 2]) -> Self {
        let attachment = None;
        Self { words, attachment }
    }

    /// Adds state that lives as long as the key.
    #[must_use]
    pub fn attach(mut self, attachment: impl Any + Send + Sync) -> Self {
        self.attachment = Some(Box::new(attachment));
        self
    }
}
