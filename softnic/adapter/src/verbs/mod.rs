//! The library half of the adapter: C entry points that create objects on a card.
//!
//! Every entry point trusts its pointers as libibverbs does, and that is the contract which each
//! `SAFETY` note here refers to: handles are live and came from this crate, and other pointers are
//! valid for what the verb's manual page does with them.

#![allow(unsafe_code)]

mod context;
mod cq;
mod direct;
mod domain;
mod handle;
mod poll;
mod post;
mod qp;
mod qp_attributes;
mod srq;
mod window;

use std::ptr::null_mut;

use ucrux_mlx5_sys::Mlx5dv;
use ucrux_rdma_core_sys::{Verbs, set_errno};

#[cfg(feature = "emulator")]
pub(crate) use self::context::lockable_memory;
pub use self::qp::dci_stream_id_reset;
use crate::os::Errno;

/// What libibverbs exports, on the software adapter.
pub static VERBS: Verbs = Verbs {
    get_device_list: context::get_device_list,
    free_device_list: context::free_device_list,
    get_device_guid: context::get_device_guid,
    fork_init: context::fork_init,
    dontfork_range: context::advise_fork_range,
    dofork_range: context::advise_fork_range,
    is_fork_initialized: context::is_fork_initialized,
    open_device: context::open_device,
    close_device: context::close_device,
    query_device: context::query_device,
    query_port: context::query_port,
    query_pkey: context::query_pkey,
    query_gid: context::query_gid,
    query_gid_ex: context::query_gid_ex,
    get_async_event: context::get_async_event,
    ack_async_event: context::ack_async_event,
    alloc_pd: domain::alloc_pd,
    dealloc_pd: domain::dealloc_pd,
    reg_mr: domain::reg_mr,
    reg_mr_iova2: domain::reg_mr_iova2,
    reg_dmabuf_mr: domain::reg_dmabuf_mr,
    dereg_mr: domain::dereg_mr,
    create_comp_channel: cq::create_comp_channel,
    destroy_comp_channel: cq::destroy_comp_channel,
    create_cq: cq::create_cq,
    destroy_cq: cq::destroy_cq,
    get_cq_event: cq::get_cq_event,
    ack_cq_events: cq::ack_cq_events,
    create_srq: srq::create_srq,
    destroy_srq: srq::destroy_srq,
    create_qp: qp::create_qp,
    modify_qp: qp::modify_qp,
    query_qp: qp::query_qp,
    destroy_qp: qp::destroy_qp,
    create_ah: domain::create_ah,
    destroy_ah: domain::destroy_ah,
};

/// What libmlx5 exports, on the software adapter.
pub static MLX5DV: Mlx5dv = Mlx5dv {
    is_supported: direct::is_supported,
    query_device: direct::query_device,
    create_cq: cq::create_direct_cq,
    create_qp: qp::create_direct_qp,
    init_obj: direct::init_obj,
};

/// Runs a verb that returns an object, or null and `errno`.
fn object<T>(verb: impl FnOnce() -> Result<*mut T, Errno>) -> *mut T {
    verb()
        .inspect_err(|&code| set_errno(code))
        .unwrap_or(null_mut())
}

/// Runs a verb that returns its error number.
fn status(verb: impl FnOnce() -> Result<(), Errno>) -> i32 {
    verb()
        .inspect_err(|&code| set_errno(code))
        .err()
        .unwrap_or(0)
}

/// Runs a verb that fails with -1 and `errno`.
fn minus_one(verb: impl FnOnce() -> Result<(), Errno>) -> i32 {
    -i32::from(status(verb) != 0)
}
