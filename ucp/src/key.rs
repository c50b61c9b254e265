//! Remote keys: permission to use a peer's region.
//!
//! Layout: a magic byte, the version, the access rights, the memory type, the region's id, origin and length, a
//! count, and for each transport its resource's number and its own key.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use ucrux_uct::{self as uct, Access, Error, MemoryType, Result, SetupError};

use crate::{
    PeerId,
    region::Registered,
    wire::{self, Reader},
};

const MAGIC: u8 = b'r';

/// A peer's key, unpacked for one endpoint. Clones are cheap.
#[derive(Clone)]
pub struct RemoteKey(pub(crate) Arc<Key>);

pub(crate) struct Key {
    /// The worker and the peer that it was unpacked for.
    pub(crate) holder: (u64, PeerId),
    pub(crate) id: u64,
    pub(crate) origin: u64,
    pub(crate) len: usize,
    pub(crate) access: Access,
    pub(crate) memory_type: MemoryType,
    /// The peer's resources, and their keys.
    pub(crate) parts: Vec<(usize, Box<[u8]>)>,
    /// Chosen at the first use, when the paths are known.
    pub(crate) route: OnceLock<Option<Route>>,
}

/// The lane that reaches a region without emulation, at least for some operations.
pub(crate) struct Route {
    pub(crate) lane: usize,
    pub(crate) key: uct::RemoteKey,
}

pub(crate) fn pack<'a>(
    region: &Registered,
    parts: impl Iterator<Item = (usize, &'a uct::Region)>,
) -> Vec<u8> {
    let parts: Vec<_> = parts.collect();
    let mut bytes = vec![
        MAGIC,
        wire::VERSION,
        region.access.bits(),
        region.memory.memory_type() as u8,
    ];
    let len = region.memory.len() as u64;
    wire::put_words(&mut bytes, &[region.id, region.origin, len]);
    bytes.push(parts.len() as u8);
    for (resource, registration) in parts {
        bytes.push(resource as u8);
        wire::put_field(&mut bytes, &registration.pack_key());
    }
    bytes
}

/// Whether a region with the rights `granted` allows `wanted` on `extent`.
#[inline]
pub(crate) fn check(
    granted: Access,
    wanted: Access,
    origin: u64,
    len: usize,
    extent: Range<u64>,
) -> Result<()> {
    if !granted.contains(wanted) {
        Err(Error::AccessDenied)
    } else if extent.start < origin || extent.end < extent.start || extent.end - origin > len as u64
    {
        Err(Error::OutOfRange)
    } else {
        Ok(())
    }
}

impl RemoteKey {
    pub(crate) fn unpack(holder: (u64, PeerId), bytes: &[u8]) -> Result<Self, SetupError> {
        if let [MAGIC, version, ..] = *bytes
            && version != wire::VERSION
        {
            let message = format!(
                "the remote key has version {version}, and this release speaks version {}; \
                 run the same release of ucrux on both sides",
                wire::VERSION
            );
            return Err(SetupError::new(Error::VersionMismatch, message));
        }
        Self::parse(holder, Reader(bytes)).map_err(|_| {
            let message = "the remote key is truncated or malformed; \
                           pass exactly the bytes that the peer produced";
            SetupError::new(Error::InvalidKey, message)
        })
    }

    fn parse(holder: (u64, PeerId), mut reader: Reader<'_>) -> Result<Self> {
        let (magic, _version) = (reader.byte()?, reader.byte()?);
        let access = Access::from_bits(reader.byte()?).ok_or(Error::InvalidKey)?;
        let memory_type = [MemoryType::Host, MemoryType::Cuda].get(usize::from(reader.byte()?));
        let memory_type = *memory_type.ok_or(Error::InvalidKey)?;
        let [id, origin, len] = reader.words()?;
        let parts = (0..reader.byte()?)
            .map(|_| Ok((reader.byte()?.into(), reader.field()?.into())))
            .collect::<Result<_>>()?;
        if magic != MAGIC || !reader.0.is_empty() || origin.checked_add(len).is_none() {
            return Err(Error::InvalidKey);
        }
        Ok(Self(Arc::new(Key {
            holder,
            id,
            origin,
            len: len as usize,
            access,
            memory_type,
            parts,
            route: OnceLock::new(),
        })))
    }

    /// The place at `offset`, counted so that the region starts at its [`origin`](Self::origin).
    /// The operation that uses it checks the bounds.
    #[inline]
    pub fn at(&self, offset: u64) -> Remote<'_> {
        Remote {
            key: Some(self),
            region: self.0.id,
            offset,
        }
    }

    /// The offset of the region's first byte: zero, unless its owner chose another.
    pub fn origin(&self) -> u64 {
        self.0.origin
    }

    /// The region's length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What the region's owner allows.
    pub fn access(&self) -> Access {
        self.0.access
    }
}

/// Leaves the secrets out.
impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteKey")
            .field("len", &self.len())
            .field("access", &self.access())
            .finish()
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    #[doc(hidden)]
    pub key: Option<&'a RemoteKey>,
    #[doc(hidden)]
    pub region: u64,
    #[doc(hidden)]
    pub offset: u64,
}

impl Remote<'static> {
    /// The place at `offset` in the region with this [`id`](crate::Region::id), for programs whose
    /// keys must fit in a word. The peer's worker checks and makes each access in its progress.
    #[inline]
    pub fn by_id(region: u64, offset: u64) -> Self {
        let key = None;
        Self {
            key,
            region,
            offset,
        }
    }
}
