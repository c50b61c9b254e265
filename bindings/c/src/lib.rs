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
