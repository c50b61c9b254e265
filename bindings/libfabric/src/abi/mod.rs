//! The part of libfabric's ABI that the provider uses, in the layouts of release 1.17.
//!
//! Later releases only append members. Names are those of the headers.
#![allow(non_camel_case_types, unreachable_pub, unsafe_code)]

mod constants;
mod tables;
mod types;

pub use constants::*;
pub use tables::*;
pub use types::*;

/// Every size, offset and constant declared here, for comparison with the headers.
#[cfg(feature = "testing")]
pub const FACTS: &[&[ucrux_rdma_core_sys::declare::Fact]] =
    &[constants::FACTS, tables::FACTS, types::FACTS];

/// An optional structure. An absent one is all zeros, which means "unspecified" throughout.
pub fn or_zeros<T: Copy + Default>(attributes: Option<&T>) -> T {
    attributes.copied().unwrap_or_default()
}

/// C's `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
