//! Memory shared through sealed memory files, which have no name and so are never left behind.

mod arena;
pub(crate) mod file;
mod mapped;
mod windows;

pub(crate) use arena::Arena;
pub(crate) use mapped::{BellMemory, RingMemory};
pub(crate) use windows::Windows;
