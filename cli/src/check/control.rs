//! What the two processes of a check say to each other, as lines of JSON on a socket.

use std::{
    fmt,
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    os::fd::OwnedFd,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use ucrux::ucp::{Error, SetupError};
use ucrux_bench::{Failure, Result};

const MAX_LINE: u64 = 1 << 20;

/// A transport, and its device if it has network devices.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Device {
    pub(super) transport: String,
    pub(super) name: Option<String>,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.transport.escape_debug())?;
        (self.name.iter()).try_for_each(|name| write!(f, "/{}", name.escape_debug()))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Line {
    /// Has the server open a worker, in place of its last.
    Open(Device),
    /// Has it abort its connections.
    Abort,
    /// The server's answer to `Open`, which repeats the device in case it comes late.
    Opened(Device, Result<Offer, String>),
}

/// The server's worker, and the keys of two regions.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) address: Vec<u8>,
    pub(super) key: Vec<u8>,
    pub(super) revoked_key: Vec<u8>,
}

pub(super) struct Control {
    socket: File,
    lines: Receiver<Line>,
}

fn gone() -> SetupError {
    SetupError::new(
        Error::ConnectionReset,
        "the other process has gone, or is not this release's `ucrux check`",
    )
}

impl Control {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Result<Self> {
        let socket = File::from(socket.into());
        let reader = socket
            .try_clone()
            .map_err(|error| Failure::os("read a socket", error))?;
        let (mut reader, (sender, lines)) = (BufReader::new(reader), mpsc::sync_channel(1));
        let read = move || {
            let mut line = Vec::new();
            (&mut reader)
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .ok()?;
            serde_json::from_slice(&line).ok()
        };
        thread::spawn(move || std::iter::from_fn(read).try_for_each(|it| sender.send(it)));
        Ok(Self { socket, lines })
    }

    pub(super) fn send(&self, line: &Line) -> Result<(), SetupError> {
        let text = serde_json::to_string(line).expect("it has no maps") + "\n";
        (&self.socket)
            .write_all(text.as_bytes())
            .map_err(|_| gone())
    }

    /// Gives `None` if nothing comes in `time`.
    pub(super) fn receive(&self, time: Duration) -> Result<Option<Line>, SetupError> {
        match self.lines.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => Err(gone()),
            line => Ok(line.ok()),
        }
    }
}
