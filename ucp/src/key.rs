//! Remote keys: permission to use a peer's region.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use ucrux_uct::{self as uct, Access, Capabilities, Error, MemoryType, Result, SetupError};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U64},
};

use crate::{
    PeerId, connection::LaneId, context::ResourceId, engine::Shared, region::Registered,
    settings::AtomicMode, wire,
};

const MAGIC: u8 = b'r';

/// The start of a packed key. For each transport, its resource's number and a field with its own
/// key follow.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Head {
    magic: u8,
    version: u8,
    /// Of the whole packed key.
    packed_len: U16,
    access: u8,
    memory_type: u8,
    id: U64,
    origin: U64,
    len: U64,
}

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
    pub(crate) parts: Vec<(ResourceId, Box<[u8]>)>,
    /// Chosen at the first use, when the paths are known.
    pub(crate) route: OnceLock<Option<Route>>,
    /// In its place on a connection with rails, one for each rail that reaches the region.
    pub(crate) rails: OnceLock<Arc<[Route]>>,
}

/// One of the peer's resources, where the bytes start in its region, and its packed key.
pub(crate) type KeyPart<'a> = (ResourceId, u64, &'a [u8]);

/// The lane that reaches a region without emulation, at least for some operations.
pub(crate) struct Route {
    pub(crate) lane: LaneId,
    pub(crate) resource: ResourceId,
    pub(crate) key: uct::RemoteKey,
    /// Where the bytes that it is for start in the key's region.
    pub(crate) base: u64,
    /// Set on a rail that may still deliver an access after it was given up.
    pub(crate) only_gets: bool,
}

impl Route {
    /// Whether it can get, for `READ`, or else put, pieces of any length.
    pub(crate) fn can(&self, right: Access) -> bool {
        self.key.capabilities().intersects(match right {
            Access::READ => Capabilities::GET_BCOPY | Capabilities::GET_ZCOPY,
            _ if self.only_gets => Capabilities::empty(),
            _ => Capabilities::PUT_BCOPY | Capabilities::PUT_ZCOPY,
        })
    }

    /// Whether it can apply `atomic`, and the settings let it.
    #[inline]
    pub(crate) fn applies(&self, atomic: Capabilities, shared: &Shared) -> bool {
        (self.key.capabilities().contains(atomic) && !self.only_gets)
            && (shared
                .resource(self.resource)
                .has(Capabilities::CPU_ATOMICS)
                || shared.settings().atomic_mode == AtomicMode::Device)
    }

    /// The place at `offset` of a region that starts at `origin`.
    #[inline]
    pub(crate) fn at(&self, offset: u64, origin: u64) -> uct::Remote<'_> {
        self.key
            .at(self.base.saturating_add(offset - origin) as usize)
    }
}

pub(crate) fn pack<'a>(
    region: &Registered,
    parts: impl Iterator<Item = (ResourceId, &'a uct::Region)>,
) -> Vec<u8> {
    let mut rest = Vec::new();
    for (resource, registration) in parts {
        rest.push(resource.0);
        wire::put_field(&mut rest, &registration.pack_key());
    }
    let head = Head {
        magic: MAGIC,
        version: wire::VERSION,
        packed_len: wire::short_len(size_of::<Head>() + rest.len()),
        access: region.access.bits(),
        memory_type: region.memory.memory_type() as u8,
        id: region.id.into(),
        origin: region.origin.into(),
        len: (region.memory.len() as u64).into(),
    };
    [head.as_bytes(), &rest].concat()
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

fn malformed() -> SetupError {
    let message =
        "the remote key is truncated or malformed; pass exactly the bytes that the peer produced";
    SetupError::new(Error::InvalidKey, message)
}

impl RemoteKey {
    /// The length of the packed key that starts with these bytes, for a caller that is not told it.
    ///
    /// # Errors
    ///
    /// `InvalidKey` if they start no key, and `VersionMismatch` for another wire format's.
    pub fn packed_len(start: [u8; 4]) -> Result<usize, SetupError> {
        match start {
            [MAGIC, wire::VERSION, low, high] => Ok(u16::from_le_bytes([low, high]).into()),
            [MAGIC, version, ..] => Err(wire::other_version("the remote key", version)),
            _ => Err(malformed()),
        }
    }

    pub(crate) fn unpack(holder: (u64, PeerId), bytes: &[u8]) -> Result<Self, SetupError> {
        let start = *bytes.first_chunk().ok_or_else(malformed)?;
        let is_whole = Self::packed_len(start)? == bytes.len();
        (Self::parse(holder, bytes).ok().filter(|_| is_whole)).ok_or_else(malformed)
    }

    fn parse(holder: (u64, PeerId), mut bytes: &[u8]) -> Result<Self> {
        let head: Head = wire::take(&mut bytes)?;
        let memory_type = [MemoryType::Host, MemoryType::Cuda].get(usize::from(head.memory_type));
        let mut parts = Vec::new();
        while !bytes.is_empty() {
            let resource = ResourceId(wire::take(&mut bytes)?);
            parts.push((resource, wire::take_field(&mut bytes)?.into()));
        }
        (head.origin.get().checked_add(head.len.get())).ok_or(Error::InvalidKey)?;
        Ok(Self(Arc::new(Key {
            holder,
            id: head.id.get(),
            origin: head.origin.get(),
            len: head.len.get() as usize,
            access: Access::from_bits(head.access).ok_or(Error::InvalidKey)?,
            memory_type: *memory_type.ok_or(Error::InvalidKey)?,
            parts,
            route: OnceLock::new(),
            rails: OnceLock::new(),
        })))
    }

    /// Fails unless it was unpacked for this worker and peer.
    #[inline]
    pub(crate) fn check_holder(&self, worker: u64, peer: PeerId) -> Result<()> {
        (self.0.holder == (worker, peer))
            .then_some(())
            .ok_or(Error::InvalidKey)
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = KeyPart<'_>> + Clone {
        self.0
            .parts
            .iter()
            .map(|(remote, part)| (*remote, 0, &**part))
    }

    /// The route that an earlier use has chosen.
    #[inline(always)]
    pub(crate) fn known_route(&self) -> Option<&Route> {
        self.0.route.get()?.as_ref()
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
    pub(crate) key: Option<&'a RemoteKey>,
    pub(crate) region: u64,
    pub(crate) offset: u64,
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

impl Remote<'_> {
    /// The same place, with a share in its key.
    pub fn to_place(self) -> Place {
        Place {
            key: self.key.cloned(),
            region: self.region,
            offset: self.offset,
        }
    }

    /// Refuses what the key itself rules out for `len` bytes. The target checks again.
    #[inline]
    pub(crate) fn check(
        self,
        (worker, peer): (u64, PeerId),
        right: Access,
        len: usize,
    ) -> Result<()> {
        let end = self
            .offset
            .checked_add(len as u64)
            .ok_or(Error::OutOfRange)?;
        let Some(key) = self.key else {
            return Ok(());
        };
        key.check_holder(worker, peer)?;
        check(
            key.access(),
            right,
            key.origin(),
            key.len(),
            self.offset..end,
        )
    }
}

/// A [`Remote`] that borrows nothing, to keep or to send to another thread.
#[derive(Clone, Debug)]
pub struct Place {
    pub(crate) key: Option<RemoteKey>,
    pub(crate) region: u64,
    offset: u64,
}

impl Place {
    /// The place, for an operation.
    pub fn remote(&self) -> Remote<'_> {
        Remote {
            key: self.key.as_ref(),
            region: self.region,
            offset: self.offset,
        }
    }
}
