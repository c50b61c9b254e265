//! The protocol layer.

pub mod context;
pub mod endpoint;
pub mod memory;
pub mod messages;
pub mod params;
pub mod sink;
pub mod worker;
