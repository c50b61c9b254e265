//! The protocol layer.

pub mod active;
pub mod context;
pub mod endpoint;
pub mod generic;
pub mod memory;
pub mod messages;
pub mod params;
pub mod sink;
pub mod stream;
pub mod worker;
