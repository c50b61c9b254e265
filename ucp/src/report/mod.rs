//! What a worker tells an operator: its peers, their traffic, and what is waiting for what.
//!
//! [`WorkerRef::report`](crate::WorkerRef::report) makes a report now. A worker also keeps its last one,
//! as CBOR, in a nameless file of its process, where `ucrux stat` finds it.

mod collect;
pub(crate) mod last;
mod publisher;
mod text;

use std::collections::BTreeMap;

pub(crate) use collect::{fallbacks, of_peer, of_worker};
pub(crate) use publisher::Publisher;
use serde::{Deserialize, Serialize};
pub use text::Rates;

/// The name that the file of a worker's last report has among its process's descriptors.
pub const FILE_NAME: &str = "ucrux-report";

/// One worker at one moment. It holds no secret and none of a message's bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Who it is.
    pub worker: WorkerName,
    /// When it was made, in milliseconds since 1970.
    pub time_ms: u64,
    /// How long after that the next is due, if the worker keeps it for `ucrux stat`.
    pub interval_ms: u64,
    /// Whether the worker was about to sleep, so that nothing changes until it wakes.
    pub is_asleep: bool,
    /// Its transports and devices, as `tcp/eth0`.
    pub devices: Vec<String>,
    /// The transports that it does not have, and why.
    pub left_out: Vec<String>,
    /// Its [counters](crate::WorkerRef::counters).
    pub counters: BTreeMap<String, u64>,
    /// Its connections.
    pub peers: Vec<Peer>,
    /// The last connections that have failed. If `STAT_FILE` is set, those that have closed are here too.
    pub ended: Vec<Peer>,
    /// The receives that wait for a message.
    pub receives: Oldest<Receive>,
    /// The messages that wait for a receive.
    pub unexpected: Oldest<Message>,
}

/// Names a worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkerName {
    /// Its [id](crate::WorkerAddress::worker_id), in hexadecimal.
    pub id: String,
    /// Its host's name, with control characters escaped. A compact address does not tell it.
    pub host: Option<String>,
    /// Its process's id, as that process sees it.
    pub process: Option<u32>,
}

/// One connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Peer {
    /// Its [`PeerId`](crate::PeerId), which tells two connections to one worker apart.
    pub id: u64,
    /// `None` until a listener has answered.
    pub worker: Option<WorkerName>,
    /// `unused`, `connecting`, `connected`, `closing`, `closed` or `failed`.
    pub state: String,
    /// Why it has failed, if it has.
    pub failure: Option<String>,
    /// Its lanes, best first.
    pub lanes: Vec<Lane>,
    /// The messages that this side has started to send.
    pub sent: Tally,
    /// The messages that have started to arrive.
    pub received: Tally,
    /// This side's puts, gets and atomics, but for those that were one load or store in mapped memory.
    pub accesses: Tally,
    /// Why it takes a slower path than it might.
    pub fallbacks: Vec<String>,
    /// What it is waiting for.
    pub waits: Vec<String>,
    /// Its unfinished operations.
    pub operations: Oldest<Operation>,
}

/// One way to a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Lane {
    /// Its transport and device, as `tcp/eth0`.
    pub name: String,
    /// `up`, `down` or `unused` if the peer has several lanes, and otherwise `open`. At its end, `closed`.
    pub state: String,
    /// As in [`LaneUse`](crate::LaneUse), if the peer has several lanes.
    pub bytes: Option<u64>,
}

/// So many operations, with so many bytes in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tally {
    /// How many.
    pub count: u64,
    /// Their lengths together.
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub(crate) fn add(&mut self, len: usize) {
        // A length may be only a peer's word.
        (self.count, self.bytes) = (self.count + 1, self.bytes.wrapping_add(len as u64));
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            bytes: self.bytes.wrapping_add(other.bytes),
        }
    }
}

/// The start of a list that may be long.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Oldest<T> {
    /// How long the whole list is.
    pub count: usize,
    /// Its oldest entries.
    pub entries: Vec<T>,
}

impl<T> Default for Oldest<T> {
    fn default() -> Self {
        Self {
            count: 0,
            entries: Vec::new(),
        }
    }
}

/// A receive that is posted. Tags are in hexadecimal, since JSON's numbers hold only 53 bits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Receive {
    /// `None` for an untagged one.
    pub tag: Option<String>,
    /// The bits of the tag that count, unless all do.
    pub mask: Option<String>,
    /// The [`id`](Peer::id) of the only peer that it takes messages from.
    pub source: Option<u64>,
    /// Its room.
    pub len: usize,
}

/// A message that has arrived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Message {
    /// `None` for an untagged one.
    pub tag: Option<String>,
    /// Its sender's [`id`](Peer::id).
    pub source: u64,
    /// Its length.
    pub len: usize,
}

/// An operation that has started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Operation {
    /// Such as `send` or `flush`.
    pub kind: String,
    /// A tagged message's tag.
    pub tag: Option<String>,
    /// The length of its buffer.
    pub len: usize,
    /// What it is waiting for.
    pub waits_for: String,
}
