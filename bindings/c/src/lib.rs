//! The C API of ucrux, from which `include/ucrux.h` is generated.
//!
//! Handles cross the boundary as `Option<&T>` and `Option<Box<T>>`, which are nullable pointers, so
//! only buffers and strings need `unsafe`. The header states the one contract that all functions
//! share, and each `unsafe` block here rests on it.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]
#![allow(missing_debug_implementations, clippy::too_many_arguments)]

#[cfg(panic = "abort")]
compile_error!("the C API turns a panic into a status, so it needs `panic = \"unwind\"`");

mod arguments;
pub mod atomic;
pub mod context;
mod engine;
pub mod status;
pub mod ucp;
pub mod uct;
pub mod waker;

// The header lets any thread use these, and the compiler cannot see C doing so.
const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<context::ucrux_context>();
    shared::<waker::ucrux_waker>();
    shared::<ucp::context::ucrux_ucp_context>();
    shared::<ucp::memory::ucrux_ucp_region>();
    shared::<ucp::memory::ucrux_ucp_key>();
    shared::<uct::md::ucrux_uct_md>();
    shared::<uct::md::ucrux_uct_region>();
    shared::<uct::md::ucrux_uct_key>();
};
