//! What the workers were asked to do, and what they may and must do about it. It sees only what
//! a program would.

pub(crate) mod connections;
pub(crate) mod matching;
pub(crate) mod memory;
pub(crate) mod messages;
pub(crate) mod streams;

/// A worker's place in its run.
pub(crate) type NodeId = usize;
/// Counts calls and completions, to tell which came first.
pub(crate) type Time = u64;
