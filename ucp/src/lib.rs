//! The protocol layer of ucrux: connect to a peer and send anything, by the best path.
//!
//! Programs reach it through `ucrux::ucp`, whose documentation introduces its objects.

mod active;
mod address;
mod buffer;
mod completion;
mod context;
mod dispatch;
mod endpoint;
mod engine;
mod envelope;
mod fifo;
mod key;
mod listener;
mod matching;
mod path;
mod query;
mod receive;
mod refusal;
mod region;
mod rma;
mod settings;
mod wire;
mod worker;

pub use active::ActiveMessage;
pub use address::WorkerAddress;
pub use buffer::{Buffer, Rejected};
pub use completion::{Callback, Completion, CompletionQueue, Level, Notify, Operation};
pub use context::Context;
pub use endpoint::{Endpoint, EndpointOptions, EndpointRef};
pub use envelope::{Envelope, MessageInfo, PeerId, Selector};
pub use key::{Remote, RemoteKey};
pub use listener::{ConnectionRequest, Listener, ListenerOptions};
pub use path::{Method, Path, Paths, UnusedPath};
pub use query::{API_VERSION, Features, Hints, Offer, Threading, query};
pub use receive::{Claim, ReceiveId};
pub use region::{Region, RegionOptions};
pub use rma::Page;
pub use settings::SETTINGS;
pub use ucrux_uct::{
    Access, AtomicOp, AtomicWord, Counters, EndpointState, Error, Memory, MemoryType, Result,
    SetupError, WakeHandle,
};
pub use worker::{Worker, WorkerOptions, WorkerRef};
