//! The system's side: sockets, network interfaces and routes.

mod devices;
mod linger;
mod listener;
mod network;
mod socket;
mod status;

pub(crate) use devices::{NetDevice, devices};
pub(crate) use linger::Linger;
pub(crate) use listener::Listener;
pub(crate) use network::{Network, Path};
pub(crate) use socket::Socket;
pub(crate) use status::{Health, Status};
