//! What the supervisor and a member say to each other: lines of JSON on the member's standard
//! input and output.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::usage::Usage;

/// Counts of what was done and checked, by name.
pub(crate) type Totals = BTreeMap<String, u64>;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Order {
    /// Connect to this member.
    Connect { peer: u64, address: Vec<u8> },
    /// Start nothing new, and report `Settled` once exactly these peers are left and all their
    /// messages have arrived.
    Settle { peers: Vec<u64> },
    /// Go on after a checkpoint.
    Resume,
    /// Drop the worker and exit.
    Leave,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Report {
    /// The worker's address.
    Ready(Vec<u8>),
    /// It has called `connect` for this peer.
    Connected(u64),
    /// An operation with this peer failed, or its connection ended.
    Lost { peer: u64, cause: String },
    /// What it has checked since the last such report.
    Checked(Totals),
    /// It has reached the checkpoint.
    Settled(Usage),
}

pub(crate) fn write(mut pipe: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    pipe.write_all(&line)
}

/// The messages on `pipe`, up to its end or a line that a kill cut short.
pub(crate) fn read<T: DeserializeOwned>(pipe: impl Read) -> impl Iterator<Item = T> {
    (BufReader::new(pipe).lines()).map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
