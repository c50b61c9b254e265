//! Remote keys: permission to use a peer's region.
//!
//! A key's body is the region's address and length (64 bits each, little-endian), its access
//! rights, its memory type, its flags, and then the transport's own part.

use std::{any::Any, sync::OnceLock};

use crate::{
    Capabilities, Error, Md, MemoryType, Region, Result, SetupError, Span,
    transport::{AttachedRegion, KeyHandle, MappedRegion, Registration, envelope::Kind},
};

/// A key holds the index of its memory type.
const MEMORY_TYPES: [MemoryType; 2] = [MemoryType::Host, MemoryType::Cuda];
const ALLOCATED: u8 = 1;

bitflags::bitflags! {
    /// What peers may do with a region. The empty set suits a region that is only used locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Get from it.
        const READ = 1;
        /// Put into it.
        const WRITE = 2;
        /// Apply atomics to it.
        const ATOMIC = 4;
    }
}

impl Access {
    /// Get, put and atomics.
    pub const READ_WRITE_ATOMIC: Self = Self::READ.union(Self::WRITE).union(Self::ATOMIC);

    fn operations(self) -> Capabilities {
        let mut operations = Capabilities::empty();
        operations.set(Capabilities::GET, self.contains(Self::READ));
        operations.set(Capabilities::PUT, self.contains(Self::WRITE));
        operations.set(Capabilities::ATOMICS, self.contains(Self::ATOMIC));
        operations
    }
}

pub(super) fn pack(
    md: &Md,
    region: &Region,
    allocated: bool,
    registration: &dyn Registration,
) -> Vec<u8> {
    let mut body = Vec::new();
    body.extend((region.as_ptr().addr() as u64).to_le_bytes());
    body.extend((region.len() as u64).to_le_bytes());
    let flags = if allocated { ALLOCATED } else { 0 };
    body.extend([region.access().bits(), region.memory_type() as u8, flags]);
    registration.pack_key(&mut body);
    md.format().seal(Kind::Key, &body)
}

/// A peer's key, unpacked for the interfaces of one memory domain.
#[derive(Debug)]
pub struct RemoteKey {
    address: u64,
    len: usize,
    access: Access,
    memory_type: MemoryType,
    /// What the transport can do on this kind of region.
    supported: Capabilities,
    /// The part of that which the access rights allow.
    allowed: Capabilities,
    handle: KeyHandle,
    attached: AttachedRegion,
    pub(crate) mapped: OnceLock<MappedRegion>,
    md: Md,
}

impl RemoteKey {
    pub(crate) fn unpack(md: &Md, bytes: &[u8]) -> Result<Self, SetupError> {
        let mut body = md.format().unseal(Kind::Key, bytes)?;
        let (address, len) = (body.u64()?, body.u64()?);
        let [access, memory_type, flags] = body.array()?;
        let attributes = md.attributes();
        let memory_type = MEMORY_TYPES.get(usize::from(memory_type));
        let (Some(access), Some(&memory_type), 0 | ALLOCATED, Some(_)) = (
            Access::from_bits(access),
            memory_type.filter(|known| attributes.memory_types.contains(known)),
            flags,
            address.checked_add(len),
        ) else {
            return Err(body.invalid("describes no possible region"));
        };
        let handle = md.driver().unpack_key(&mut body)?;
        body.finish()?;
        let mut supported = attributes.capabilities & Capabilities::REMOTE_MEMORY;
        if flags != ALLOCATED {
            supported &= attributes.on_registered_memory;
        }
        Ok(Self {
            address,
            len: len as usize,
            access,
            memory_type,
            supported,
            allowed: supported & access.operations(),
            handle,
            attached: AttachedRegion::default(),
            mapped: OnceLock::new(),
            md: md.clone(),
        })
    }

    pub(crate) fn support(&mut self, operations: Capabilities) {
        self.supported |= operations;
        self.allowed = self.supported & self.access.operations();
    }

    pub(crate) fn attach(&mut self, region: AttachedRegion) {
        self.attached = region.within(self.access, self.len);
    }

    pub(crate) fn check_domain(&self, md: &Md) -> Result<()> {
        self.md.is(md).then_some(()).ok_or(Error::InvalidKey)
    }

    /// The place `offset` bytes into the region. The operation that uses it checks the bounds.
    #[inline]
    pub fn at(&self, offset: usize) -> Remote<'_> {
        Remote { key: self, offset }
    }

    /// The region's address in its own process.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The region's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the region's owner allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the region lives.
    pub fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// The operations that both the transport and the region's owner allow on it.
    pub fn capabilities(&self) -> Capabilities {
        self.allowed
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    key: &'a RemoteKey,
    offset: usize,
}

impl<'a> Remote<'a> {
    /// How far into the region it is.
    #[inline]
    pub fn offset(self) -> usize {
        self.offset
    }

    /// Its address in the peer's process.
    #[inline]
    pub fn address(self) -> u64 {
        self.key.address.wrapping_add(self.offset as u64)
    }

    /// For transports: the words of their [`KeyHandle`].
    #[inline]
    pub fn key_words(self) -> [u64; 2] {
        self.key.handle.words
    }

    /// For transports: what they attached to their [`KeyHandle`].
    #[inline]
    pub fn key_attachment<T: Any>(self) -> Option<&'a T> {
        self.key.handle.attachment.as_ref()?.downcast_ref()
    }

    /// The next `len` bytes, if [extending](crate::EndpointRef::extend_key) the key has mapped them
    /// and their owner still grants `right`. No endpoint orders or counts an access to them.
    ///
    /// # Safety
    ///
    /// Use them at once, and only as `right` allows: nothing checks again.
    #[inline(always)]
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn attached(self, right: Access, len: usize) -> Option<Span<'a>> {
        self.key.attached.bytes(right, self.offset, len)
    }

    /// The bytes from here to the region's end.
    pub(crate) fn room(self) -> usize {
        self.key.len.saturating_sub(self.offset)
    }

    /// Refuses early what the key itself rules out. The target checks again, since keys can be
    /// forged.
    #[inline]
    pub(crate) fn check(self, md: &Md, operation: Capabilities, len: usize) -> Result<()> {
        let key = self.key;
        if !key.md.is(md) {
            Err(Error::InvalidKey)
        } else if !key.allowed.contains(operation) {
            let supported = key.supported.contains(operation);
            Err(if supported {
                Error::AccessDenied
            } else {
                Error::Unsupported
            })
        } else if self.offset > key.len || len > key.len - self.offset {
            Err(Error::OutOfRange)
        } else {
            Ok(())
        }
    }
}
