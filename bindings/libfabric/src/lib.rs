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
//! An `extern "C"` function here is a slot of a libfabric function table. C keeps to that call's
//! manual page, and to the domain's threading level. Where a parameter's type can say what that
//! promises, it does: references, and the wrappers in `c`. The slots that remain `unsafe` take a
//! pointer with a separate length, or a structure of pointers. Whatever can panic runs inside
//! `object::guard`.

mod abi;
mod av;
mod c;
mod counter;
mod cq;
mod device;
mod domain;
mod endpoint;
mod eq;
mod error;
mod info;
mod memory;
mod name;
mod object;
mod poll;
mod provider;
#[cfg(feature = "testing")]
pub mod testing;
mod wait;
