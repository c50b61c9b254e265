//! Memory shared through sealed memory files, which have no name and so are never left behind.

mod arena;
pub(crate) mod file;
mod label;
mod layout;
mod owner;
pub(crate) mod proc_link;
mod regions;
mod ring;
mod segment;

pub(crate) use arena::Arena;
pub(crate) use layout::{Layout, Window};
pub(crate) use owner::Owner;
pub(crate) use proc_link::FileRef;
pub(crate) use regions::{MappedRegions, RegionFiles};
pub(crate) use ring::RingMemory;
pub(crate) use segment::{Identity, RingNotice, Segment};
