//! What a client and a listener say to each other: one frame each way.
//!
//! A frame is four magic bytes, the version, a status, and a field. In a client's frame, and in one
//! that accepts it, the field holds the sender's wire id for the receiver, a token, and the
//! sender's address.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use ucrux_uct::{Error, Result, SetupError};

use crate::{
    WorkerAddress,
    wire::{self, Reader},
};

const MAGIC: [u8; 4] = *b"ucrx";
const HEAD_LEN: usize = MAGIC.len() + 4;
const MAX_TOKEN: usize = 256;
const MAX_FRAME: usize = 16 << 10;
/// A refusal's status is an index into this, plus one.
const REFUSALS: [Error; 3] = [Error::Rejected, Error::Unreachable, Error::VersionMismatch];

#[derive(Clone)]
pub(super) struct Greeting {
    pub(super) wire_id: u32,
    pub(super) address: WorkerAddress,
}

pub(super) enum Answer {
    Accepted(Greeting),
    Refused(Error),
}

pub(super) fn check_token(token: &[u8]) -> Result<(), SetupError> {
    let message = || format!("a token has at most {MAX_TOKEN} bytes; hash a longer one");
    (token.len() <= MAX_TOKEN)
        .then_some(())
        .ok_or_else(|| SetupError::new(Error::TooLong, message()))
}

fn frame(status: u8, body: &[u8]) -> Vec<u8> {
    let mut frame = [&MAGIC[..], &[wire::VERSION, status]].concat();
    wire::put_field(&mut frame, body);
    frame
}

/// Adds what has arrived to `frame`, and returns whether that is whole.
pub(super) fn read_frame(mut socket: &TcpStream, frame: &mut Vec<u8>) -> Result<bool> {
    loop {
        if !frame.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
            return Err(Error::Protocol);
        }
        let len = match frame.first_chunk::<HEAD_LEN>() {
            Some(&[.., low, high]) => HEAD_LEN + usize::from(u16::from_le_bytes([low, high])),
            None => HEAD_LEN,
        };
        if len > MAX_FRAME {
            return Err(Error::Protocol);
        }
        if frame.len() == len {
            return Ok(true);
        }
        let mut chunk = [0; 1024];
        let wanted = chunk.len().min(len - frame.len());
        match socket.read(&mut chunk[..wanted]) {
            Ok(read @ 1..) => frame.extend(&chunk[..read]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => return Err(Error::ConnectionReset),
        }
    }
}

impl Greeting {
    pub(super) fn encode(&self, token: &[u8]) -> Vec<u8> {
        let mut body = Vec::new();
        wire::put_words(&mut body, &[self.wire_id.into()]);
        wire::put_field(&mut body, token);
        body.extend(self.address.as_bytes());
        frame(0, &body)
    }

    /// Reads a whole frame. Unless `token` is empty, the frame must have it.
    pub(super) fn decode(frame: &[u8], token: &[u8]) -> Result<Self> {
        let mut reader = Reader(&frame[MAGIC.len()..]);
        if reader.byte()? != wire::VERSION {
            return Err(Error::VersionMismatch);
        }
        if let Some(refusal) = reader.byte()?.checked_sub(1) {
            return Err(*REFUSALS
                .get(usize::from(refusal))
                .unwrap_or(&Error::Protocol));
        }
        let mut body = Reader(reader.field()?);
        let (wire_id, given) = (body.word()? as u32, body.field()?);
        // Every byte is compared, so that the time taken says nothing about the token.
        let difference =
            (token.iter().zip(given)).fold(0, |sum, (ours, theirs)| sum | (ours ^ theirs));
        if !token.is_empty()
            && (std::hint::black_box(difference) != 0 || given.len() != token.len())
        {
            return Err(Error::Rejected);
        }
        match WorkerAddress::from_bytes(body.0) {
            Ok(address) if address.is_full() && wire_id != 0 => Ok(Self { wire_id, address }),
            _ => Err(Error::Protocol),
        }
    }
}

impl Answer {
    /// A new socket has room for it, and a client that has left needs none.
    pub(super) fn send(&self, mut socket: &TcpStream) {
        let frame = match self {
            Self::Accepted(greeting) => greeting.encode(&[]),
            Self::Refused(why) => {
                let index = REFUSALS.iter().position(|known| known == why);
                frame(index.unwrap_or(0) as u8 + 1, &[])
            }
        };
        let _ = socket.write_all(&frame);
    }
}
