//! The protocol layer of ucrux: connect to a peer and send anything, by the best path.
//!
//! Programs reach it through `ucrux::ucp`, whose documentation introduces its objects.
//! `docs/architecture.md` shows its parts, and one message's way through them.

mod active;
mod address;
mod buffer;
mod claim;
mod completion;
mod connection;
mod context;
mod credit;
mod datatype;
mod dispatch;
mod endpoint;
mod engine;
mod envelope;
mod headroom;
mod key;
mod listener;
mod matching;
mod notify;
mod path;
mod protocol;
mod query;
mod quota;
mod receive;
mod region;
pub mod report;
mod request;
mod rma;
mod selection;
mod send;
mod settings;
mod stream;
mod wire;
mod worker;

pub use active::{ActiveMessage, AmProtocol};
pub use address::WorkerAddress;
pub use buffer::{Buffer, Datatype, Rejected};
pub use claim::Claim;
pub use completion::{Completion, Level, Operation};
pub use context::Context;
pub use datatype::Page;
pub use endpoint::{Endpoint, EndpointOptions, EndpointRef};
pub use envelope::{Envelope, MessageInfo, PeerId, Selector};
pub use key::{Place, Remote, RemoteKey};
pub use listener::{ConnectionRequest, Listener, ListenerOptions};
pub use notify::{Callback, CompletionQueue, Notify};
pub use path::{LaneState, LaneUse, Method, Path, Paths, UnusedPath};
pub use protocol::active::MAX_AM_HEADER;
pub use query::{API_VERSION, Features, Hints, Offer, Threading, query};
pub use receive::ReceiveId;
pub use region::{Region, RegionOptions};
pub use settings::SETTINGS;
pub use ucrux_uct::{
    Access, AtomicOp, AtomicWord, Counters, EndpointState, Error, Memory, MemoryType, Result,
    SetupError, WakeHandle,
};
pub use worker::{Worker, WorkerOptions, WorkerRef};
