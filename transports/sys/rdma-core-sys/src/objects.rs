//! Handles that the library allocates, and the function tables inside a context.

use std::ffi::{c_char, c_void};

use crate::*;

const MUTEX_WORDS: usize = if cfg!(target_arch = "aarch64") { 6 } else { 5 };

/// A slot in a function table that ucrux neither calls nor provides.
pub type UnusedOp = Option<unsafe extern "C" fn()>;
/// A slot that posts a chain of work requests `W` to a queue `Q`.
pub type PostOp<Q, W> = Option<unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> i32>;
/// A slot that creates an object `T` from attributes `A`.
pub type CreateOp<A, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut A) -> *mut T>;
/// The slot behind `ibv_query_device_ex`: context, input, attributes and their size.
pub type QueryDeviceOp = Option<
    unsafe extern "C" fn(*mut ibv_context, *const u32, *mut ibv_device_attr_ex, usize) -> i32,
>;
/// The slot behind `ibv_advise_mr`: domain, advice, flags, segments and their count.
pub type AdviseOp = Option<unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> i32>;

crate::c_types! {
    struct ibv_device {
        _ops: [UnusedOp; 2],
        node_type: i32,
        transport_type: i32,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    struct ibv_context_ops {
        _compat_query_device: UnusedOp,
        _compat_query_port: UnusedOp,
        _compat_alloc_pd: UnusedOp,
        _compat_dealloc_pd: UnusedOp,
        _compat_reg_mr: UnusedOp,
        _compat_rereg_mr: UnusedOp,
        _compat_dereg_mr: UnusedOp,
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> i32>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> i32>,
        _compat_create_cq: UnusedOp,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, i32) -> i32>,
        _compat_cq_event: UnusedOp,
        _compat_resize_cq: UnusedOp,
        _compat_destroy_cq: UnusedOp,
        _compat_create_srq: UnusedOp,
        _compat_modify_srq: UnusedOp,
        _compat_query_srq: UnusedOp,
        _compat_destroy_srq: UnusedOp,
        post_srq_recv: PostOp<ibv_srq, ibv_recv_wr>,
        _compat_create_qp: UnusedOp,
        _compat_query_qp: UnusedOp,
        _compat_modify_qp: UnusedOp,
        _compat_destroy_qp: UnusedOp,
        post_send: PostOp<ibv_qp, ibv_send_wr>,
        post_recv: PostOp<ibv_qp, ibv_recv_wr>,
        _compat_create_ah: UnusedOp,
        _compat_destroy_ah: UnusedOp,
        _compat_attach_mcast: UnusedOp,
        _compat_detach_mcast: UnusedOp,
        _compat_async_event: UnusedOp,
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: i32,
        async_fd: i32,
        num_comp_vectors: i32,
        mutex: [u64; MUTEX_WORDS],
        abi_compat: *mut c_void,
    }

    /// It grows at the front: only the last `sz` bytes exist.
    struct verbs_context {
        query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> i32>,
        advise_mr: AdviseOp,
        alloc_null_mr: UnusedOp,
        read_counters: UnusedOp,
        attach_counters_point_flow: UnusedOp,
        create_counters: UnusedOp,
        destroy_counters: UnusedOp,
        reg_dm_mr: UnusedOp,
        alloc_dm: UnusedOp,
        free_dm: UnusedOp,
        modify_flow_action_esp: UnusedOp,
        destroy_flow_action: UnusedOp,
        create_flow_action_esp: UnusedOp,
        modify_qp_rate_limit: UnusedOp,
        alloc_parent_domain: CreateOp<ibv_parent_domain_init_attr, ibv_pd>,
        dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> i32>,
        alloc_td: CreateOp<ibv_td_init_attr, ibv_td>,
        modify_cq: UnusedOp,
        post_srq_ops: UnusedOp,
        destroy_rwq_ind_table: UnusedOp,
        create_rwq_ind_table: UnusedOp,
        destroy_wq: UnusedOp,
        modify_wq: UnusedOp,
        create_wq: UnusedOp,
        query_rt_values: UnusedOp,
        create_cq_ex: CreateOp<ibv_cq_init_attr_ex, ibv_cq>,
        private = "priv": *mut c_void,
        query_device_ex: QueryDeviceOp,
        ibv_destroy_flow: UnusedOp,
        placeholder2 = "ABI_placeholder2": UnusedOp,
        ibv_create_flow: UnusedOp,
        placeholder1 = "ABI_placeholder1": UnusedOp,
        open_qp: UnusedOp,
        create_qp_ex: CreateOp<ibv_qp_init_attr_ex, ibv_qp>,
        get_srq_num: UnusedOp,
        create_srq_ex: UnusedOp,
        open_xrcd: UnusedOp,
        close_xrcd: UnusedOp,
        placeholder3 = "_ABI_placeholder3": u64,
        sz: usize,
        context: ibv_context,
    }

    struct ibv_pd {
        context: *mut ibv_context,
        handle: u32,
    }

    struct ibv_td {
        context: *mut ibv_context,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
        handle: u32,
        kind = "type": u32,
    }

    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    struct ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_ah {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        handle: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: i32,
        refcnt: i32,
    }

    /// An `ibv_cq_ex` starts with this, so functions that create one are declared to return this.
    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: i32,
        mutex: [u64; MUTEX_WORDS],
        cond: [u64; 6],
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
        mutex: [u64; MUTEX_WORDS],
        cond: [u64; 6],
        events_completed: u32,
    }

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: u32,
        qp_type: u32,
        mutex: [u64; MUTEX_WORDS],
        cond: [u64; 6],
        events_completed: u32,
    }
}
