//! The tests of the transport layer.
//!
//! Each is an operation (`operations`) repeated in a pattern (`patterns`). The two are combined at
//! compile time, so a loop holds nothing but its own test.

mod link;
mod operations;
mod patterns;
mod requirements;
mod verify;

use ucrux::uct::{Access, Md, Region, RemoteKey};

use super::{MemoryTypes, Observer, Params, session::Session};
use crate::Result;
use link::Link;
pub(super) use requirements::validate;

/// What a test does to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Message,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

/// An active message starts with its sequence number, which is a short one's whole header.
const SEQUENCE_LEN: usize = size_of::<u64>();

fn header_len(params: &Params) -> usize {
    params.header.unwrap_or(SEQUENCE_LEN)
}

fn memory_types(params: &Params, md: &Md) -> MemoryTypes {
    let own = MemoryTypes::both(md.device().memory_type);
    params.memory.unwrap_or(own)
}

/// What one side has set up.
struct Side<'a> {
    kind: Kind,
    link: Link<'a>,
    /// Where zero-copy operations and buffered gets have their local bytes.
    local: Region,
}

/// The memory that the two sides expose to each other.
struct Exposed {
    ours: Region,
    theirs: RemoteKey,
}

pub(super) fn run(kind: Kind, session: &Session<'_>, observer: Observer<'_>) -> Result<()> {
    let md = requirements::open(kind, session)?;
    let size = session.params.size();
    let types = memory_types(session.params, &md);
    let local = md.allocate_as(types.send, size, Access::empty())?;
    let access = match kind {
        Kind::Message => {
            let link = Link::connect(session, &md)?;
            return Side { kind, link, local }.messages(observer);
        }
        Kind::Put => Access::WRITE,
        Kind::Get => Access::READ,
        Kind::Add | Kind::FetchAdd | Kind::Swap | Kind::CompareSwap => Access::ATOMIC,
    };
    let ours = md.allocate_as(types.receive, size, access)?;
    let theirs = md.unpack_key(&session.exchange(&ours.pack_key())?)?;
    let memory = Exposed { ours, theirs };
    let link = Link::connect(session, &md)?;
    let side = Side { kind, link, local };
    match (kind, size) {
        (Kind::Put, _) => side.puts(&memory, observer),
        (Kind::Get, _) => side.gets(&memory, observer),
        (_, 4) => side.atomics(&memory, |word| word as u32, observer),
        _ => side.atomics(&memory, |word| word, observer),
    }
}
