//! The versioned wrapping that addresses and keys share.
//!
//! Layout: `u`, kind, format version, name length, transport name, body length (16 bits,
//! little-endian), body.

use crate::{Error, SetupError};

const MAGIC: u8 = b'u';

/// What an envelope holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    Iface = b'i',
    Endpoint = b'e',
    Key = b'k',
}

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Iface => "interface address",
            Self::Endpoint => "endpoint address",
            Self::Key => "remote key",
        }
    }

    fn error(self, problem: impl std::fmt::Display) -> SetupError {
        let kind = match self {
            Self::Iface | Self::Endpoint => Error::InvalidAddress,
            Self::Key => Error::InvalidKey,
        };
        let noun = self.noun();
        let fix = "pass exactly the bytes that the peer produced";
        SetupError::new(kind, format_args!("the {noun} {problem}; {fix}"))
    }
}

/// The transport and format version that envelopes are written for and checked against.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    pub(crate) transport: &'static str,
    pub(crate) version: u8,
}

impl Format {
    pub(crate) fn seal(self, kind: Kind, body: &[u8]) -> Vec<u8> {
        seal(kind, self.version, self.transport, body)
    }

    pub(crate) fn unseal(self, kind: Kind, bytes: &[u8]) -> Result<Reader<'_>, SetupError> {
        let Opened { transport, body } = open(bytes, &[kind])?;
        if transport != self.transport {
            let ours = self.transport;
            return Err(kind.error(format_args!("is for transport {transport:?}, not {ours:?}")));
        }
        if body.version != self.version {
            let message = format!(
                "the {} has format version {}, and this release reads version {}; \
                 run the same release of ucrux on both sides",
                kind.noun(),
                body.version,
                self.version,
            );
            return Err(SetupError::new(Error::VersionMismatch, message));
        }
        Ok(body)
    }
}

fn seal(kind: Kind, version: u8, transport: &str, body: &[u8]) -> Vec<u8> {
    let name_len = u8::try_from(transport.len()).expect("a transport's name is short");
    let body_len = u16::try_from(body.len()).expect("addresses and keys are under 64 KiB");
    let head = [MAGIC, kind as u8, version, name_len];
    [&head, transport.as_bytes(), &body_len.to_le_bytes(), body].concat()
}

/// The terse layout is a byte with the version over the name's length, the body's length, the name
/// and the body.
pub(crate) fn to_terse(address: &[u8]) -> Option<Vec<u8>> {
    let Opened { transport, body } = open(address, &[Kind::Iface]).ok()?;
    let fits = body.version < 16 && (1..16).contains(&transport.len());
    let head = [
        body.version << 4 | transport.len() as u8,
        body.rest.len().try_into().ok()?,
    ];
    fits.then(|| [&head, transport.as_bytes(), body.rest].concat())
}

pub(crate) fn take_terse(bytes: &mut &[u8]) -> Option<Vec<u8>> {
    let &[first, body_len] = bytes.split_off(..2)?.first_chunk()?;
    let transport = str::from_utf8(bytes.split_off(..usize::from(first % 16))?).ok()?;
    Some(seal(
        Kind::Iface,
        first >> 4,
        transport,
        bytes.split_off(..usize::from(body_len))?,
    ))
}

pub(crate) struct Opened<'a> {
    pub(crate) transport: &'a str,
    pub(crate) body: Reader<'a>,
}

/// Checks the framing of an envelope of one of `kinds`.
pub(crate) fn open<'a>(bytes: &'a [u8], kinds: &[Kind]) -> Result<Opened<'a>, SetupError> {
    let mut reader = Reader {
        rest: bytes,
        kind: kinds[0],
        version: 0,
    };
    let [magic, kind, version, name_len] = reader.array()?;
    let known = kinds.iter().find(|known| **known as u8 == kind);
    let (MAGIC, Some(&kind)) = (magic, known) else {
        return Err(reader.invalid("does not start like one"));
    };
    (reader.kind, reader.version) = (kind, version);
    let transport = str::from_utf8(reader.bytes(name_len.into())?)
        .map_err(|_| reader.invalid("names no transport"))?;
    let body_len = reader.u16()?;
    let rest = reader.bytes(body_len.into())?;
    let body = Reader { rest, ..reader };
    reader.finish()?;
    Ok(Opened { transport, body })
}

/// Reads the transport's own part of an address or key. Integers are little-endian, and every
/// method fails with a message for the user if the bytes run out.
#[derive(Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    kind: Kind,
    version: u8,
}

impl<'a> Reader<'a> {
    /// The format version that the bytes were written in, which is the transport's own.
    pub fn version(&self) -> u8 {
        self.version
    }

    /// The next `len` bytes.
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], SetupError> {
        let taken = self.rest.split_off(..len);
        taken.ok_or_else(|| self.invalid("is truncated"))
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], SetupError> {
        Ok(self.bytes(N)?.try_into().expect("N bytes were taken"))
    }

    /// The next byte.
    pub fn u8(&mut self) -> Result<u8, SetupError> {
        self.array().map(u8::from_le_bytes)
    }

    /// The next 16-bit integer.
    pub fn u16(&mut self) -> Result<u16, SetupError> {
        self.array().map(u16::from_le_bytes)
    }

    /// The next 32-bit integer.
    pub fn u32(&mut self) -> Result<u32, SetupError> {
        self.array().map(u32::from_le_bytes)
    }

    /// The next 64-bit integer.
    pub fn u64(&mut self) -> Result<u64, SetupError> {
        self.array().map(u64::from_le_bytes)
    }

    /// Fails unless every byte was read.
    pub fn finish(self) -> Result<(), SetupError> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(self.invalid(format_args!("has {extra} bytes too many"))),
        }
    }

    /// An error for bytes that make no sense. `problem` completes "the address ...".
    pub fn invalid(&self, problem: impl std::fmt::Display) -> SetupError {
        self.kind.error(problem)
    }
}
