//! What an endpoint tells of the paths that it uses.

use std::fmt;

/// A transport on a device, and how it is used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The transport's name.
    pub transport: &'static str,
    /// This side's device.
    pub device: String,
    /// How the bytes move.
    pub method: Method,
    /// Why the method is a slower one, where this side knows.
    pub reason: Option<String>,
}

/// How bytes move on a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// In packets that both workers' progress copies. For a put, get or atomic, that is emulation.
    Packets,
    /// By the transport's own puts, gets and atomics, or by one copy between two processes.
    Direct,
    /// In packets, which reach device memory through pinned host buffers.
    Staged,
}

/// The paths to one peer, and why the others lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Paths {
    /// For messages, unless the endpoint is not connected.
    pub messages: Option<Path>,
    /// For the bytes of a rendezvous.
    pub bulk: Option<Path>,
    /// The length from which tagged messages use a rendezvous.
    pub rendezvous_threshold: usize,
    /// Whether a better path was in reach, and failed.
    pub fell_back: bool,
    /// The lanes to a peer on another host, best first, if there are several.
    pub lanes: Vec<LaneUse>,
    /// Every other transport and device.
    pub unused: Vec<UnusedPath>,
}

/// One of several lanes to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneUse {
    /// The transport's name.
    pub transport: &'static str,
    /// This side's device.
    pub device: String,
    /// Whether this side sends on it.
    pub state: LaneState,
    /// The bytes of the packets that it has carried either way, and of this side's puts and gets. A long
    /// message that its receiver gets counts there.
    pub bytes: u64,
}

/// Whether a lane is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LaneState {
    /// No traffic has called for it, or the peer has never answered on it.
    Unused,
    /// The peer answers on it.
    Up,
    /// It has failed or gone silent, and is tried again while there is traffic.
    Down,
}

/// A transport on a device that does not carry a peer's messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnusedPath {
    /// The transport's name.
    pub transport: &'static str,
    /// This side's device.
    pub device: String,
    /// Why not, for people to read.
    pub reason: String,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let method = match self.method {
            Method::Packets => "in packets",
            Method::Direct => "directly",
            Method::Staged => "staged through host memory",
        };
        write!(f, "{}/{}, {method}", self.transport, self.device)?;
        (self.reason.iter()).try_for_each(|reason| write!(f, " ({reason})"))
    }
}

impl fmt::Display for LaneUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            LaneState::Unused => "unused",
            LaneState::Up => "up",
            LaneState::Down => "down",
        };
        write!(
            f,
            "{}/{}: {state}, {} bytes",
            self.transport, self.device, self.bytes
        )
    }
}

impl fmt::Display for UnusedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}: {}", self.transport, self.device, self.reason)
    }
}

impl fmt::Display for Paths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.messages, &self.bulk) {
            (Some(messages), Some(bulk)) => {
                let threshold = self.rendezvous_threshold;
                write!(f, "messages: {messages}\nfrom {threshold} bytes: {bulk}")?;
            }
            _ => write!(f, "not connected")?,
        }
        (self.lanes.iter()).try_for_each(|it| write!(f, "\nlane {it}"))?;
        (self.unused.iter()).try_for_each(|it| write!(f, "\nnot {it}"))
    }
}
