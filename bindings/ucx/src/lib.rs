//! `libucp.so.0`: UCX's C ABI as a thin view of [`ucrux::ucp`]. `docs/ucx-programs.md` is its manual.
//!
//! Each module exports the calls of one kind of object. Matching, queuing and ordering all happen in
//! `ucp`; a request here is only the place where C finds an operation's outcome.
//!
//! A reference that C passes is a handle that this library gave out. It is `'static` where it is
//! kept, since UCX's rules have an object outlast all that was made from it.

#[doc(hidden)]
pub mod abi;
mod active;
mod atomic;
mod batch;
mod c;
mod call;
mod compat;
mod config;
mod context;
mod datatype;
mod endpoint;
mod gpu;
mod held;
mod host_ranges;
mod inbox;
mod listener;
mod lock;
mod log;
mod memory;
mod request;
mod rkey;
mod rma;
mod status;
mod stream;
mod tag;
mod unmaps;
mod unsupported;
mod wakeup;
mod worker;
