//! The transport layer.

pub mod capabilities;
pub mod completion;
pub mod endpoint;
pub mod iface;
pub mod md;
pub mod operations;
pub mod worker;
