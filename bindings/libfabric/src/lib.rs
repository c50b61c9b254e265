//! The libfabric provider `ucrux`: reliable datagram endpoints, mapped onto [`ucrux::ucp`].
//!
//! | libfabric | ucp |
//! |---|---|
//! | domain | context |
//! | endpoint | worker |
//! | name | compact worker address, or a listener's socket address |
//! | entry of an address vector | a lazy endpoint on each worker that is bound to the vector |
//! | memory region and its key | region and its id |
//!
//! Matching, protocols, flow control and failure detection are ucp's. `docs/mpi.md` is the manual.
//!
//! # Safety
//!
//! An `unsafe fn` here is a slot of a libfabric function table, or takes such a slot's arguments.
//! Its contract is that call's manual page: handles are open, pointers are valid for the lengths
//! given, buffers stay valid until their operations complete, and threads keep to the domain's
//! threading level. That one reason covers every unsafe operation in its body, so those are not
//! wrapped one by one.

#![allow(unsafe_op_in_unsafe_fn)]

mod abi;
mod av;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error;
mod info;
mod memory;
mod name;
mod object;
mod provider;
mod wait;

#[cfg(feature = "testing")]
pub use abi::FACTS;
