//! Worker addresses.
//!
//! Both forms start with a byte that holds the form and the version, and the worker's 56-bit id.
//! The full form continues with its length, its process's id and its host's name. Then each interface has its
//! flags, device and address; one that failed to open has flags alone. The compact form continues with
//! some addresses in their terse form, each followed by its place among the interfaces, and is
//! padded with zeros.

use std::fmt;

use ucrux_uct::{self as uct, Address, Capabilities, Error, SetupError};
use zerocopy::{
    IntoBytes,
    little_endian::{U16, U32, U64},
};

use crate::{
    context::{MAX_RESOURCES, ResourceId},
    report::WorkerName,
    wire,
};

const FULL: u8 = 0xa0;
const COMPACT: u8 = 0xc0;
const AUXILIARY: u8 = 1;
const ABSENT: u8 = 2;
const FURTHER: u8 = 4;
/// Marks a place in a compact address whose interface is only for connecting.
const AUXILIARY_PLACE: u8 = 0x80;
const _: () = assert!(MAX_RESOURCES <= AUXILIARY_PLACE as usize);
const ID_LEN: usize = 7;
/// Linux's own limit.
const MAX_HOST_LEN: usize = 64;
/// The bits of a worker's id.
pub(crate) const ID_MASK: u64 = (1 << (8 * ID_LEN)) - 1;

/// Where a worker can be reached.
///
/// It is an opaque, versioned byte string. It holds secrets that let its bearer connect, so pass it
/// only to peers.
#[derive(Clone, PartialEq, Eq)]
pub struct WorkerAddress {
    bytes: Box<[u8]>,
    pub(crate) worker: u64,
    /// For the log. A compact address has none.
    process: Option<Process>,
    /// These are in the order of the worker's resources. One that is left out, or whose
    /// interface failed to open, keeps its place, since keys name resources by their places too.
    entries: Vec<Option<Entry>>,
}

#[derive(Clone, PartialEq, Eq)]
struct Process {
    id: u32,
    host: Box<[u8]>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) address: Address,
    pub(crate) device: Box<[u8]>,
    pub(crate) auxiliary: bool,
    pub(crate) is_further: bool,
}

fn malformed() -> SetupError {
    let message = "the worker address is truncated or malformed; pass exactly the bytes that the \
                   peer produced";
    SetupError::new(Error::InvalidAddress, message)
}

impl WorkerAddress {
    /// How many of an address's bytes [tell its length](Self::packed_len).
    pub const PREFIX_LEN: usize = 10;
    /// The length of every [compact address](crate::WorkerRef::compact_address).
    pub const COMPACT_LEN: usize = 64;

    /// Reads what [`as_bytes`](Self::as_bytes) gave, in either form.
    ///
    /// # Errors
    ///
    /// `InvalidAddress` if the bytes are truncated or are no address, and `VersionMismatch` if they
    /// come from a release with another wire format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SetupError> {
        let mut start = [0; Self::PREFIX_LEN];
        start
            .iter_mut()
            .zip(bytes)
            .for_each(|(to, byte)| *to = *byte);
        let is_whole = Self::packed_len(start)? == bytes.len();
        (Self::parse(bytes).ok().filter(|_| is_whole)).ok_or_else(malformed)
    }

    /// The length of the address that starts with these bytes, for a caller that is not told it.
    ///
    /// # Errors
    ///
    /// As for [`from_bytes`](Self::from_bytes).
    pub fn packed_len(start: [u8; Self::PREFIX_LEN]) -> Result<usize, SetupError> {
        let [first, .., low, high] = start;
        match (first & 0xf0, first & 0x0f) {
            (FULL, wire::VERSION) => Ok(u16::from_le_bytes([low, high]).into()),
            (COMPACT, wire::VERSION) => Ok(Self::COMPACT_LEN),
            (FULL | COMPACT, version) => Err(wire::other_version("the worker address", version)),
            _ => Err(malformed()),
        }
    }

    /// The random number that tells its worker from all others.
    pub fn worker_id(&self) -> u64 {
        self.worker
    }

    /// The bytes to send to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn host(&self) -> Option<&[u8]> {
        self.process.as_ref().map(|it| &*it.host)
    }

    pub(crate) fn name(&self) -> WorkerName {
        WorkerName {
            id: format!("{:x}", self.worker),
            host: self.host().map(|it| it.escape_ascii().to_string()),
            process: self.process.as_ref().map(|it| it.id),
        }
    }

    /// Its transports, each with its device if that is known.
    pub(crate) fn devices(&self) -> Vec<String> {
        let name = |(_, it): (_, &Entry)| {
            let name = [it.address.transport().as_bytes(), &it.device].join(&b'/');
            (name.strip_suffix(b"/").unwrap_or(&name))
                .escape_ascii()
                .to_string()
        };
        self.entries().map(name).collect()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes[0] & 0xf0 == FULL
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (ResourceId, &Entry)> {
        ResourceId::present(&self.entries)
    }

    pub(crate) fn entry(&self, id: ResourceId) -> Option<&Entry> {
        self.entries.get(id.index())?.as_ref()
    }

    fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let rest = &mut &*bytes;
        let first = wire::take::<U64>(rest)?.get();
        let address = |bytes| Address::from_bytes(bytes).map_err(|error| error.kind());
        let (mut process, mut entries) = (None, Vec::new());
        if first as u8 & 0xf0 == FULL {
            wire::take::<U16>(rest)?;
            let (id, host) = (wire::take::<U32>(rest)?.get(), wire::take_field(rest)?);
            process = Some(Process {
                id,
                host: host[..host.len().min(MAX_HOST_LEN)].into(),
            });
            while !rest.is_empty() {
                entries.push(match wire::take::<u8>(rest)? {
                    ABSENT => None,
                    flags => Some(Entry {
                        auxiliary: flags & AUXILIARY != 0,
                        is_further: flags & FURTHER != 0,
                        device: wire::take_field(rest)?.into(),
                        address: address(wire::take_field(rest)?)?,
                    }),
                });
            }
        } else {
            while rest.first().is_some_and(|&byte| byte != 0) {
                let address = Address::take_terse(rest).ok_or(Error::InvalidAddress)?;
                let marked = wire::take::<u8>(rest)?;
                let place = usize::from(marked & !AUXILIARY_PLACE);
                entries.resize(entries.len().max(place + 1), None);
                entries[place] = Some(Entry {
                    auxiliary: marked & AUXILIARY_PLACE != 0,
                    is_further: false,
                    device: Box::default(),
                    address,
                });
            }
        }
        if entries.len() > MAX_RESOURCES || entries.iter().all(Option::is_none) {
            return Err(Error::InvalidAddress);
        }
        Ok(Self {
            bytes: bytes.into(),
            worker: first >> 8,
            process,
            entries,
        })
    }

    fn start(form: u8, worker: u64) -> Vec<u8> {
        (worker << 8 | u64::from(form | wire::VERSION))
            .to_le_bytes()
            .into()
    }

    pub(crate) fn full(worker: u64, entries: Vec<Option<Entry>>) -> Self {
        let process = Process {
            id: std::process::id(),
            host: rustix::system::uname().nodename().to_bytes().into(),
        };
        let mut rest = process.id.to_le_bytes().to_vec();
        wire::put_field(&mut rest, &process.host);
        for entry in &entries {
            let Some(entry) = entry else {
                rest.push(ABSENT);
                continue;
            };
            rest.push(u8::from(entry.auxiliary) * AUXILIARY + u8::from(entry.is_further) * FURTHER);
            wire::put_field(&mut rest, &entry.device);
            wire::put_field(&mut rest, entry.address.as_bytes());
        }
        let len = wire::short_len(Self::PREFIX_LEN + rest.len());
        let bytes = [&Self::start(FULL, worker), len.as_bytes(), &rest].concat();
        Self {
            bytes: bytes.into(),
            worker,
            process: Some(process),
            entries,
        }
    }

    /// The compact form of a worker's own address, given those of its interfaces that can introduce.
    /// It holds the one that reaches furthest, and as many of the others as fit.
    pub(crate) fn compact(
        &self,
        mut ifaces: Vec<(ResourceId, &uct::Iface)>,
    ) -> Result<Self, SetupError> {
        let has = |iface: &uct::Iface, reach| iface.attributes().capabilities.contains(reach);
        ifaces.sort_by_key(|(_, iface)| {
            let reach = [Capabilities::INTER_HOST, Capabilities::INTER_PROCESS];
            (reach.map(|it| !has(iface, it)), iface.attributes().latency)
        });
        let mut bytes = Self::start(COMPACT, self.worker);
        for (index, (place, iface)) in ifaces.into_iter().enumerate() {
            let is_inter_host = has(iface, Capabilities::INTER_HOST);
            // A short address may not serve every peer on the host, and then no other would.
            let whole = (index == 0 && !is_inter_host).then(|| iface.address().clone());
            let forms = whole.into_iter().chain([iface.short_address()?]);
            let fits = |terse: &Vec<u8>| bytes.len() + terse.len() < Self::COMPACT_LEN;
            match forms.filter_map(|it| it.to_terse()).find(fits) {
                Some(terse) => bytes.extend(terse),
                None if index == 0 => break,
                None => continue,
            }
            // Between hosts, an interface that was left out may be better.
            let is_auxiliary = is_inter_host || self.entry(place).is_none_or(|it| it.auxiliary);
            bytes.push(place.0 | (u8::from(is_auxiliary) * AUXILIARY_PLACE));
        }
        bytes.resize(Self::COMPACT_LEN, 0);
        Self::parse(&bytes).map_err(|_| {
            let message = "the address of the transport that reaches furthest does not fit in a \
                           compact address; use the full one, or allow another in TLS";
            SetupError::new(Error::TooLong, message)
        })
    }
}

/// Names the worker, and its process and host if the address is a full one.
impl fmt::Display for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

/// Leaves the secrets out.
impl fmt::Debug for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.entries().map(|(_, it)| &it.address).collect();
        f.debug_tuple("WorkerAddress").field(&addresses).finish()
    }
}
