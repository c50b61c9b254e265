//! The control connection, over which client and server agree on a test and keep in step.
//!
//! A frame is a [`Header`] and then a [`Frame`] in JSON.

use std::{
    cell::RefCell,
    io::{self, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U16};

use super::Params;
use crate::{Failure, Result};

const MAGIC: [u8; 8] = *b"ucruxprf";
const VERSION: u16 = 1;
const HEADER: usize = size_of::<Header>();
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U16,
    /// The length of the JSON.
    len: U16,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Frame {
    /// The client's first frame.
    Hello(Params),
    /// An address or a key.
    Bytes(Vec<u8>),
    /// The client is about to run so many iterations.
    Start(u64),
    /// The client has run them, and flushed.
    Stop,
    /// The server's answer to `Start` and `Stop`.
    Agreed,
    /// The client has its result.
    Finished,
    /// The sender gives up, for this reason.
    Failed(String),
}

/// One end of the connection. It never blocks for longer than it is told to.
#[derive(Debug)]
pub(super) struct Channel {
    stream: TcpStream,
    /// The part of the next frame that has arrived.
    arrived: RefCell<Vec<u8>>,
}

impl Channel {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let arrived = RefCell::default();
        Ok(Self { stream, arrived })
    }

    pub(super) fn connect(host: &str, port: u16) -> Result<Self> {
        let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs();
        let mut last_error = io::ErrorKind::AddrNotAvailable.into();
        for address in addresses.map_err(|e| Failure::os(format_args!("find {host:?}"), e))? {
            match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).and_then(Self::new) {
                Ok(channel) => return Ok(channel),
                Err(error) => last_error = error,
            }
        }
        let advice = match last_error.kind() {
            io::ErrorKind::ConnectionRefused => "start `ucrux perf` there first",
            _ => "check the address, and that no firewall blocks the port",
        };
        Err(Failure::new(format_args!(
            "cannot connect to {host} port {port}: {last_error}; {advice}"
        )))
    }

    pub(super) fn send(&self, frame: &Frame) -> Result<()> {
        let body = serde_json::to_vec(frame).map_err(Failure::new)?;
        let len = u16::try_from(body.len()).map_err(|_| {
            Failure::new("a control message is above 64 KiB; shorten the arguments")
        })?;
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            len: len.into(),
        };
        let bytes = [header.as_bytes(), &body].concat();
        let mut unsent = &bytes[..];
        while !unsent.is_empty() {
            match (&self.stream).write(unsent) {
                Ok(sent) => unsent = &unsent[sent..],
                Err(e) if is_transient(&e) && self.ready(PollFlags::OUT, CONNECT_TIMEOUT) => {}
                Err(error) => return Err(broken(error)),
            }
        }
        Ok(())
    }

    /// The next frame, if all of it is here. A `Failed` one is an error.
    pub(super) fn try_receive(&self) -> Result<Option<Frame>> {
        let arrived = &mut *self.arrived.borrow_mut();
        loop {
            let missing = frame_len(arrived)? - arrived.len();
            if missing == 0 {
                return parse(&std::mem::take(arrived)[HEADER..]).map(Some);
            }
            let mut chunk = [0; 512];
            match (&self.stream).read(&mut chunk[..missing.min(512)]) {
                Ok(0) => return Err(Failure::lost_peer("it closed the control connection")),
                Ok(len) => arrived.extend(&chunk[..len]),
                Err(error) if is_transient(&error) => return Ok(None),
                Err(error) => return Err(broken(error)),
            }
        }
    }

    pub(super) fn receive(&self, timeout: Duration) -> Result<Frame> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(frame) = self.try_receive()? {
                return Ok(frame);
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(Failure::lost_peer(format_args!("silent for {timeout:?}")));
            };
            self.ready(PollFlags::IN, left);
        }
    }

    fn ready(&self, events: PollFlags, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        poll(&mut [PollFd::new(self, events)], timeout.as_ref()) != Ok(0)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// The length of the frame that starts with `start`, or of a header until that is complete.
fn frame_len(start: &[u8]) -> Result<usize> {
    if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) {
        return Err(Failure::new("the peer is not `ucrux perf`; check the port"));
    }
    let Ok((header, _)) = Header::read_from_prefix(start) else {
        return Ok(HEADER);
    };
    match header.version.get() {
        VERSION => Ok(HEADER + usize::from(header.len.get())),
        other => Err(Failure::new(format_args!(
            "the peer's control protocol has version {other}, and this one {VERSION}; \
             run the same release on both sides"
        ))),
    }
}

fn parse(body: &[u8]) -> Result<Frame> {
    match serde_json::from_slice(body) {
        Ok(Frame::Failed(reason)) => Err(Failure::new(format_args!("the peer failed: {reason}"))),
        Ok(frame) => Ok(frame),
        Err(error) => Err(Failure::new(format_args!(
            "cannot read a control message ({error}); run the same release on both sides"
        ))),
    }
}

fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted)
}

fn broken(error: io::Error) -> Failure {
    Failure::lost_peer(format_args!("the control connection broke: {error}"))
}
