//! The system's side: sockets, network interfaces and routes.

mod descriptor;
mod devices;
mod listener;
mod network;
mod socket;

pub(crate) use devices::devices;
pub(crate) use listener::Listener;
pub(crate) use network::Network;
pub(crate) use socket::{Health, Socket};
