//! What a client and a listener say to each other: one frame each way.
//!
//! A frame is four magic bytes, the version, a status, and a field. In a client's frame, and in one
//! that accepts it, the field holds the sender's wire id for the receiver, a token, and the
//! sender's address. In one that refuses, it holds the reason in words.

use std::time::Duration;

use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags},
};
use ucrux_ucs::sys::Descriptor;
use ucrux_uct::{Error, Result, SetupError};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U64},
};

use crate::{
    WorkerAddress,
    wire::{self, WireId},
};

/// How long a client has to greet.
pub(super) const GREETING_TIME: Duration = Duration::from_secs(10);

const MAGIC: [u8; 4] = *b"ucrx";
const MAX_TOKEN: usize = 256;
const MAX_REASON: usize = 2048;
const MAX_FRAME: usize = 16 << 10;
/// A refusal's status is an index into this, plus one.
const REFUSALS: [Error; 4] = [
    Error::Rejected,
    Error::Unreachable,
    Error::VersionMismatch,
    Error::LimitReached,
];

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Head {
    magic: [u8; 4],
    version: u8,
    status: u8,
    /// Of the rest.
    len: U16,
}

/// The version of a whole frame.
pub(super) fn version(mut frame: &[u8]) -> u8 {
    wire::take(&mut frame).map_or(0, |head: Head| head.version)
}

#[derive(Clone)]
pub(super) struct Greeting {
    pub(super) wire_id: WireId,
    pub(super) address: WorkerAddress,
}

pub(super) enum Answer {
    Accepted(Greeting),
    Refused(SetupError),
}

pub(super) fn check_token(token: &[u8]) -> Result<(), SetupError> {
    let message = || format!("a token has at most {MAX_TOKEN} bytes; hash a longer one");
    (token.len() <= MAX_TOKEN)
        .then_some(())
        .ok_or_else(|| SetupError::new(Error::TooLong, message()))
}

fn frame(status: u8, body: &[u8]) -> Vec<u8> {
    let head = Head {
        magic: MAGIC,
        version: wire::VERSION,
        status,
        len: wire::short_len(body.len()),
    };
    [head.as_bytes(), body].concat()
}

/// Adds what has arrived to `frame`, and returns whether that is whole.
pub(super) fn read_frame(socket: &Descriptor, frame: &mut Vec<u8>) -> Result<bool, SetupError> {
    loop {
        if !frame.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
            return Err(Error::Protocol.into());
        }
        let len =
            size_of::<Head>() + wire::take(&mut &frame[..]).map_or(0, |it: Head| it.len.into());
        if len > MAX_FRAME {
            return Err(Error::Protocol.into());
        }
        if frame.len() == len {
            return Ok(true);
        }
        let mut chunk = [0; 1024];
        let wanted = chunk.len().min(len - frame.len());
        match net::recv(socket, &mut chunk[..wanted], RecvFlags::empty()) {
            Ok((read @ 1.., _)) => frame.extend(&chunk[..read]),
            Err(Errno::AGAIN) => return Ok(false),
            Err(Errno::INTR) => {}
            Ok(_) => return Err(Error::ConnectionReset.into()),
            Err(error) => return Err(cause_of(error)),
        }
    }
}

/// A new socket has room for a whole frame.
pub(super) fn send_frame(socket: &Descriptor, frame: &[u8]) -> Result<(), SetupError> {
    let sent = net::send(socket, frame, SendFlags::NOSIGNAL).map_err(cause_of)?;
    (sent == frame.len())
        .then_some(())
        .ok_or(Error::Unreachable.into())
}

pub(super) fn cause_of(error: Errno) -> SetupError {
    let why = match error {
        Errno::CONNRESET | Errno::PIPE => return Error::ConnectionReset.into(),
        Errno::CONNREFUSED => {
            "nothing listens there, or a firewall rejects it; start the server, and check the port"
        }
        _ => "the host is down, or a route or a firewall keeps packets from it",
    };
    SetupError::new(
        Error::Unreachable,
        format_args!("{}: {why}", std::io::Error::from(error)),
    )
}

impl Greeting {
    pub(super) fn encode(&self, token: &[u8]) -> Vec<u8> {
        let mut body = self.wire_id.to_bits().to_le_bytes().to_vec();
        wire::put_field(&mut body, token);
        body.extend(self.address.as_bytes());
        frame(0, &body)
    }

    /// Reads a whole frame. Unless `token` is empty, the frame must have it.
    pub(super) fn decode(mut frame: &[u8], token: &[u8]) -> Result<Self, SetupError> {
        let head: Head = wire::take(&mut frame)?;
        if head.version != wire::VERSION {
            return Err(Error::VersionMismatch.into());
        }
        if let Some(refusal) = head.status.checked_sub(1) {
            let kind = *REFUSALS.get(usize::from(refusal)).ok_or(Error::Protocol)?;
            let reason: String = (String::from_utf8_lossy(frame).chars())
                .filter(|it| !it.is_control())
                .collect();
            return Err(SetupError::new(kind, format_args!("it says: {reason}")));
        }
        let wire_id = WireId::from_bits(wire::take::<U64>(&mut frame)?.get());
        let given = wire::take_field(&mut frame)?;
        // Every byte is compared, so that the time taken says nothing about the token.
        let difference =
            (token.iter().zip(given)).fold(0, |sum, (ours, theirs)| sum | (ours ^ theirs));
        if !token.is_empty()
            && (std::hint::black_box(difference) != 0 || given.len() != token.len())
        {
            return Err(Error::Rejected.into());
        }
        match (WorkerAddress::from_bytes(frame), wire_id) {
            (Ok(address), Some(wire_id)) if address.is_full() => Ok(Self { wire_id, address }),
            _ => Err(Error::Protocol.into()),
        }
    }
}

impl Answer {
    pub(super) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Accepted(greeting) => greeting.encode(&[]),
            Self::Refused(why) => {
                let index = REFUSALS.iter().position(|&known| known == why.kind());
                let reason = why.to_string();
                let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
                frame(index.unwrap_or(0) as u8 + 1, reason.as_bytes())
            }
        }
    }

    /// A client that has left needs none.
    pub(super) fn send(&self, socket: &Descriptor) {
        let _ = send_frame(socket, &self.encode());
    }
}
