//! The functions that libibverbs exports.

use std::ffi::c_void;

use crate::*;

crate::c_functions! {
    /// The exported functions of libibverbs, or of something that stands in for it.
    ///
    /// Those that return a pointer fail with null and `errno`. Those that return an integer fail
    /// with an error number, unless marked otherwise.
    Verbs from "libibverbs.so.1", package "libibverbs1 and ibverbs-providers" {
        get_device_list = "ibv_get_device_list" @ "IBVERBS_1.1":
            fn(*mut i32) -> *mut *mut ibv_device,
        free_device_list = "ibv_free_device_list" @ "IBVERBS_1.1": fn(*mut *mut ibv_device),
        /// The result is big-endian.
        get_device_guid = "ibv_get_device_guid" @ "IBVERBS_1.1": fn(*mut ibv_device) -> u64,
        fork_init = "ibv_fork_init" @ "IBVERBS_1.1": fn() -> i32,
        is_fork_initialized = "ibv_is_fork_initialized" @ "IBVERBS_1.13" or no_fork_status:
            fn() -> u32,
        /// Does nothing unless `fork_init` has taken effect. Fails with -1.
        dontfork_range = "ibv_dontfork_range" @ "IBVERBS_1.1": fn(*mut c_void, usize) -> i32,
        /// Undoes `dontfork_range`.
        dofork_range = "ibv_dofork_range" @ "IBVERBS_1.1": fn(*mut c_void, usize) -> i32,
        open_device = "ibv_open_device" @ "IBVERBS_1.1": fn(*mut ibv_device) -> *mut ibv_context,
        /// Fails with -1.
        close_device = "ibv_close_device" @ "IBVERBS_1.1": fn(*mut ibv_context) -> i32,
        query_device = "ibv_query_device" @ "IBVERBS_1.1":
            fn(*mut ibv_context, *mut ibv_device_attr) -> i32,
        /// Zero the attributes first: it does not write `port_cap_flags2`.
        query_port = "ibv_query_port" @ "IBVERBS_1.1":
            fn(*mut ibv_context, u8, *mut ibv_port_attr) -> i32,
        /// Fails with -1. The key is big-endian.
        query_pkey = "ibv_query_pkey" @ "IBVERBS_1.1":
            fn(*mut ibv_context, u8, i32, *mut u16) -> i32,
        /// Fails with -1.
        query_gid = "ibv_query_gid" @ "IBVERBS_1.1":
            fn(*mut ibv_context, u8, i32, *mut ibv_gid) -> i32,
        /// Takes port, index, entry, flags (0) and the entry's size. `ENODATA` marks an empty slot.
        query_gid_ex = "_ibv_query_gid_ex" @ "IBVERBS_1.11":
            fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> i32,
        /// Fails with -1 and `errno`.
        get_async_event = "ibv_get_async_event" @ "IBVERBS_1.1":
            fn(*mut ibv_context, *mut ibv_async_event) -> i32,
        ack_async_event = "ibv_ack_async_event" @ "IBVERBS_1.1": fn(*mut ibv_async_event),
        alloc_pd = "ibv_alloc_pd" @ "IBVERBS_1.1": fn(*mut ibv_context) -> *mut ibv_pd,
        dealloc_pd = "ibv_dealloc_pd" @ "IBVERBS_1.1": fn(*mut ibv_pd) -> i32,
        reg_mr = "ibv_reg_mr" @ "IBVERBS_1.1":
            fn(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr,
        /// Needed for optional rights such as `IBV_ACCESS_RELAXED_ORDERING`.
        reg_mr_iova2 = "ibv_reg_mr_iova2" @ "IBVERBS_1.8":
            fn(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr,
        /// Takes the offset in the dma-buf, the length, the address for the first byte, the
        /// descriptor and the rights.
        reg_dmabuf_mr = "ibv_reg_dmabuf_mr" @ "IBVERBS_1.12" or no_dmabuf:
            fn(*mut ibv_pd, u64, usize, u64, i32, u32) -> *mut ibv_mr,
        dereg_mr = "ibv_dereg_mr" @ "IBVERBS_1.1": fn(*mut ibv_mr) -> i32,
        create_comp_channel = "ibv_create_comp_channel" @ "IBVERBS_1.0":
            fn(*mut ibv_context) -> *mut ibv_comp_channel,
        destroy_comp_channel = "ibv_destroy_comp_channel" @ "IBVERBS_1.0":
            fn(*mut ibv_comp_channel) -> i32,
        create_cq = "ibv_create_cq" @ "IBVERBS_1.1":
            fn(*mut ibv_context, i32, *mut c_void, *mut ibv_comp_channel, i32) -> *mut ibv_cq,
        destroy_cq = "ibv_destroy_cq" @ "IBVERBS_1.1": fn(*mut ibv_cq) -> i32,
        /// Fails with -1 and `errno`.
        get_cq_event = "ibv_get_cq_event" @ "IBVERBS_1.1":
            fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> i32,
        ack_cq_events = "ibv_ack_cq_events" @ "IBVERBS_1.1": fn(*mut ibv_cq, u32),
        create_srq = "ibv_create_srq" @ "IBVERBS_1.1":
            fn(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq,
        destroy_srq = "ibv_destroy_srq" @ "IBVERBS_1.1": fn(*mut ibv_srq) -> i32,
        create_qp = "ibv_create_qp" @ "IBVERBS_1.1":
            fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp,
        modify_qp = "ibv_modify_qp" @ "IBVERBS_1.1": fn(*mut ibv_qp, *mut ibv_qp_attr, u32) -> i32,
        query_qp = "ibv_query_qp" @ "IBVERBS_1.1":
            fn(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> i32,
        destroy_qp = "ibv_destroy_qp" @ "IBVERBS_1.1": fn(*mut ibv_qp) -> i32,
        create_ah = "ibv_create_ah" @ "IBVERBS_1.1":
            fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah,
        destroy_ah = "ibv_destroy_ah" @ "IBVERBS_1.1": fn(*mut ibv_ah) -> i32,
    }
}

/// Before rdma-core 34 there is no such verb.
#[cfg(feature = "system")]
extern "C" fn no_dmabuf(_: *mut ibv_pd, _: u64, _: usize, _: u64, _: i32, _: u32) -> *mut ibv_mr {
    set_errno(inline::EOPNOTSUPP);
    std::ptr::null_mut()
}

/// Before rdma-core 35 there is no such verb. The result is none of the `IBV_FORK_` values.
#[cfg(feature = "system")]
extern "C" fn no_fork_status() -> u32 {
    u32::MAX
}
