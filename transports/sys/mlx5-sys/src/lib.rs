//! The part of libmlx5's direct verbs that ucrux uses, with no link-time dependency on it.
//!
//! Types and constants keep their C names, so `mlx5dv.h` and its manual pages document them. Every
//! structure's [`Default`] is all zeroes. Functions are reached through an [`Mlx5dv`] table, which
//! [`Mlx5dv::system`] loads and a software device can fill in.

#![allow(non_camel_case_types, unsafe_code)]

mod constants;
mod descriptors;
mod objects;

pub use constants::*;
pub use descriptors::*;
pub use objects::*;

use ucrux_rdma_core_sys::{
    ibv_context, ibv_cq, ibv_cq_init_attr_ex, ibv_device, ibv_qp, ibv_qp_init_attr_ex,
};

ucrux_rdma_core_sys::c_functions! {
    /// The exported functions of libmlx5, or of something that stands in for it.
    ///
    /// Those that return a pointer fail with null and `errno`; the others with an error number.
    Mlx5dv from "libmlx5.so.1", package "ibverbs-providers" {
        is_supported = "mlx5dv_is_supported" @ "MLX5_1.8": fn(*mut ibv_device) -> bool,
        query_device = "mlx5dv_query_device" @ "MLX5_1.0":
            fn(*mut ibv_context, *mut mlx5dv_context) -> i32,
        create_cq = "mlx5dv_create_cq" @ "MLX5_1.1":
            fn(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr) -> *mut ibv_cq,
        create_qp = "mlx5dv_create_qp" @ "MLX5_1.3":
            fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp,
        init_obj = "mlx5dv_init_obj" @ "MLX5_1.2": fn(*mut mlx5dv_obj, u64) -> i32,
    }
}

/// Every size, offset and constant declared here, for comparison with the header.
#[cfg(feature = "testing")]
pub const FACTS: &[&[ucrux_rdma_core_sys::declare::Fact]] =
    &[constants::FACTS, descriptors::FACTS, objects::FACTS];

/// Where this crate's sources are, for the build of the drop-in libraries.
#[doc(hidden)]
pub const SOURCE_DIR: Option<&str> = option_env!("CARGO_MANIFEST_DIR");
