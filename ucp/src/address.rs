//! Worker addresses.
//!
//! Both forms start with a byte that holds the form and the version, and the worker's 56-bit id.
//! The full form continues with a count and, for each interface, its flags, device and address. The
//! compact form continues with the length and bytes of some addresses, and is padded with zeros.

use std::fmt;

use ucrux_uct::{Address, Error, SetupError};

use crate::wire::{self, Reader};

const FULL: u8 = 0xa0;
const COMPACT: u8 = 0xc0;
const AUXILIARY: u8 = 1;
const ID_LEN: usize = 7;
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
    /// In a full address, these are in the order of the worker's resources.
    pub(crate) entries: Vec<Entry>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) address: Address,
    pub(crate) device: Box<[u8]>,
    pub(crate) auxiliary: bool,
}

impl WorkerAddress {
    /// The length of every [compact address](crate::WorkerRef::compact_address).
    pub const COMPACT_LEN: usize = 64;

    /// Reads what [`as_bytes`](Self::as_bytes) gave, in either form.
    ///
    /// # Errors
    ///
    /// `InvalidAddress` if the bytes are truncated or are no address, and `VersionMismatch` if they
    /// come from a release with another wire format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SetupError> {
        if let Some(first) = bytes.first()
            && let (FULL | COMPACT, version) = (first & 0xf0, first & 0x0f)
            && version != wire::VERSION
        {
            let message = format!(
                "the worker address has version {version}, and this release speaks version {}; \
                 run the same release of ucrux on both sides",
                wire::VERSION
            );
            return Err(SetupError::new(Error::VersionMismatch, message));
        }
        Self::parse(bytes).map_err(|_| {
            let message = "the worker address is truncated or malformed; \
                           pass exactly the bytes that the peer produced";
            SetupError::new(Error::InvalidAddress, message)
        })
    }

    /// The bytes to send to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes[0] & 0xf0 == FULL
    }

    fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut reader = Reader(bytes);
        let first = reader.word()?;
        let address = |bytes| Address::from_bytes(bytes).map_err(|error| error.kind());
        let mut entries = Vec::new();
        match first as u8 & 0xf0 {
            FULL => {
                for _ in 0..reader.byte()? {
                    entries.push(Entry {
                        auxiliary: reader.byte()? & AUXILIARY != 0,
                        device: reader.field()?.into(),
                        address: address(reader.field()?)?,
                    });
                }
            }
            COMPACT if bytes.len() == Self::COMPACT_LEN => {
                while let Ok(len @ 1..) = reader.byte() {
                    entries.push(Entry {
                        auxiliary: true,
                        device: Box::default(),
                        address: address(reader.bytes(len.into())?)?,
                    });
                }
                reader.0 = &[];
            }
            _ => {}
        }
        if entries.is_empty() || !reader.0.is_empty() {
            return Err(Error::InvalidAddress);
        }
        Ok(Self {
            bytes: bytes.into(),
            worker: first >> 8,
            entries,
        })
    }

    fn start(form: u8, worker: u64) -> Vec<u8> {
        (worker << 8 | u64::from(form | wire::VERSION))
            .to_le_bytes()
            .into()
    }

    pub(crate) fn full(worker: u64, entries: Vec<Entry>) -> Self {
        let mut bytes = Self::start(FULL, worker);
        bytes.push(entries.len() as u8);
        for entry in &entries {
            bytes.push(u8::from(entry.auxiliary) * AUXILIARY);
            wire::put_field(&mut bytes, &entry.device);
            wire::put_field(&mut bytes, entry.address.as_bytes());
        }
        Self {
            bytes: bytes.into(),
            worker,
            entries,
        }
    }

    /// Holds the first of `addresses`, if that fits, and as many of the others as do.
    pub(crate) fn compact(worker: u64, addresses: &[Address]) -> Option<Self> {
        let mut bytes = Self::start(COMPACT, worker);
        for (index, address) in addresses.iter().map(Address::as_bytes).enumerate() {
            if bytes.len() + address.len() < Self::COMPACT_LEN {
                bytes.push(address.len() as u8);
                bytes.extend(address);
            } else if index == 0 {
                return None;
            }
        }
        bytes.resize(Self::COMPACT_LEN, 0);
        Self::parse(&bytes).ok()
    }
}

/// Leaves the secrets out.
impl fmt::Debug for WorkerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.entries.iter().map(|it| &it.address).collect();
        f.debug_tuple("WorkerAddress").field(&addresses).finish()
    }
}
