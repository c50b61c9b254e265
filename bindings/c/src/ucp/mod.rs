//! The protocol layer.

pub mod endpoint;
pub mod memory;
pub mod messages;
pub mod sink;
pub mod worker;
