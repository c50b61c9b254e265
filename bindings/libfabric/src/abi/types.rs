//! Structures. An operation's context is only handed back, so it is declared as a word.

use std::ffi::{c_char, c_void};

use super::tables::*;

/// What `fi_mr_desc` gave for a buffer's region, or null.
pub type Desc = *mut c_void;

ucrux_rdma_core_sys::c_types! {
    struct fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: Slot,
        fabric: Slot,
        cleanup: Slot,
    }

    struct fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut u8,
        dest_addr: *mut u8,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *mut c_void,
    }

    struct fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }

    struct fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    struct fi_ep_attr {
        kind = "type": u32,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: *mut u8,
    }

    struct fi_domain_attr {
        domain: *mut fid,
        name: *mut c_char,
        threading: u32,
        control_progress: u32,
        data_progress: u32,
        resource_mgmt: u32,
        av_type: u32,
        mr_mode: u32,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: *mut u8,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
    }

    struct fi_fabric_attr {
        fabric: *mut fid,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }

    struct fid {
        fclass: usize,
        context: *mut c_void,
        ops: *const fi_ops,
    }

    struct fid_fabric {
        fid: fid,
        ops: *const fi_ops_fabric,
        api_version: u32,
    }

    struct fid_domain {
        fid: fid,
        ops: *const fi_ops_domain,
        mr: *const fi_ops_mr,
    }

    struct fid_av {
        fid: fid,
        ops: *const fi_ops_av,
    }

    struct fid_eq {
        fid: fid,
        ops: *const fi_ops_eq,
    }

    struct fid_cq {
        fid: fid,
        ops: *const fi_ops_cq,
    }

    struct fid_cntr {
        fid: fid,
        ops: *const fi_ops_cntr,
    }

    struct fid_poll {
        fid: fid,
        ops: *const fi_ops_poll,
    }

    struct fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }

    struct fid_ep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
        msg: *const fi_ops_msg,
        rma: *const fi_ops_rma,
        tagged: *const fi_ops_tagged,
        atomic: *const fi_ops_atomic,
        collective: *const fi_ops_collective,
    }

    struct fi_av_attr {
        kind = "type": u32,
        rx_ctx_bits: i32,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
    }

    struct fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: u32,
        signaling_vector: i32,
        wait_set: *mut fid,
    }

    struct fi_cq_attr {
        size: usize,
        flags: u64,
        format: u32,
        wait_obj: u32,
        signaling_vector: i32,
        wait_cond: u32,
        wait_set: *mut fid,
    }

    struct fi_cntr_attr {
        events: u32,
        wait_obj: u32,
        wait_set: *mut fid,
        flags: u64,
    }

    struct fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: u32,
        device: u64,
    }

    struct fi_atomic_attr {
        count: usize,
        size: usize,
    }

    struct fi_cq_entry {
        op_context: u64,
    }

    struct fi_cq_msg_entry {
        op_context: u64,
        flags: u64,
        len: usize,
    }

    struct fi_cq_data_entry {
        op_context: u64,
        flags: u64,
        len: usize,
        buf: *mut u8,
        data: u64,
    }

    struct fi_cq_tagged_entry {
        op_context: u64,
        flags: u64,
        len: usize,
        buf: *mut u8,
        data: u64,
        tag: u64,
    }

    struct fi_cq_err_entry {
        op_context: u64,
        flags: u64,
        len: usize,
        buf: *mut u8,
        data: u64,
        tag: u64,
        olen: usize,
        err: i32,
        prov_errno: i32,
        err_data: *mut c_void,
        err_data_size: usize,
    }

    struct iovec {
        iov_base: *mut u8,
        iov_len: usize,
    }

    struct fi_ioc {
        addr: *mut u8,
        count: usize,
    }

    struct fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }

    struct fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }

    struct fi_msg {
        msg_iov: *const iovec,
        desc: *const Desc,
        iov_count: usize,
        addr: u64,
        context: u64,
        data: u64,
    }

    struct fi_msg_tagged {
        msg_iov: *const iovec,
        desc: *const Desc,
        iov_count: usize,
        addr: u64,
        tag: u64,
        ignore: u64,
        context: u64,
        data: u64,
    }

    struct fi_msg_rma {
        msg_iov: *const iovec,
        desc: *const Desc,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: u64,
        data: u64,
    }

    struct fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: *const Desc,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: u32,
        op: u32,
        context: u64,
        data: u64,
    }
}
