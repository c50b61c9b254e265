//! The part of libibverbs that ucrux uses, with no link-time dependency on it.
//!
//! Types and constants keep their C names, so `verbs.h` and its manual pages document them. Every
//! structure's [`Default`] is all zeroes. The library's exported functions are reached through a
//! [`Verbs`] table, which [`Verbs::system`] loads and a software device can fill in. Functions that
//! the header defines inline, such as [`ibv_post_send`], are free functions here.
//!
//! ```
//! match ucrux_rdma_core_sys::Verbs::system() {
//!     Ok(_verbs) => println!("libibverbs is installed"),
//!     Err(reason) => println!("no RDMA: {reason}"),
//! }
//! ```

#![allow(non_camel_case_types, unsafe_code)]

mod constants;
#[doc(hidden)]
pub mod declare;
mod inline;
#[cfg(feature = "system")]
#[doc(hidden)]
pub mod library;
mod objects;
mod queries;
mod queues;
mod table;

pub use constants::*;
pub use inline::*;
pub use objects::*;
pub use queries::*;
pub use queues::*;
pub use table::Verbs;

/// Every size, offset and constant declared here, for comparison with the header.
#[cfg(feature = "testing")]
pub const FACTS: &[&[declare::Fact]] = &[
    constants::FACTS,
    objects::FACTS,
    queries::FACTS,
    queues::FACTS,
];

/// Where this crate's sources are, for the build of the drop-in libraries.
#[doc(hidden)]
pub const SOURCE_DIR: Option<&str> = option_env!("CARGO_MANIFEST_DIR");
