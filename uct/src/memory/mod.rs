//! Memory that transfers use: plain, registered, and remote.

mod block;
mod file;
mod key;
mod region;
mod span;

pub use block::{Allocation, Memory, MemoryType};
pub use key::{Access, Remote, RemoteKey};
pub use region::{Iov, Piece, Region};
pub(crate) use region::{Kept, Registered};
pub use span::Span;
