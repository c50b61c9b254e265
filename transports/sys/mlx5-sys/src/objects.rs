//! Attributes that create objects, and what `mlx5dv_init_obj` reveals of them.

use std::ffi::c_void;

use ucrux_rdma_core_sys::{ibv_ah, ibv_cq, ibv_pd, ibv_qp, ibv_srq};

use crate::mlx5_wqe_av;

ucrux_rdma_core_sys::c_types! {
    /// Fields after `comp_mask` are written only when it asks for them.
    struct mlx5dv_context {
        version: u8,
        flags: u64,
        comp_mask: u64,
        cqe_comp_caps: [u32; 2],
        sw_parsing_caps: [u32; 2],
        striding_rq_caps: [u32; 5],
        tunnel_offloads_caps: u32,
        max_dynamic_bfregs: u32,
        max_clock_info_update_nsec: u64,
        flow_action_flags: u32,
        dc_odp_caps: u32,
        hca_core_clock: *mut c_void,
        num_lag_ports: u8,
        sig_caps: [u64; 2],
        dci_streams_caps: [u8; 2],
        max_wr_memcpy_length: usize,
        crypto_caps: [u32; 3],
    }

    struct mlx5dv_cq_init_attr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
    }

    struct mlx5dv_dc_init_attr {
        dc_type: u32,
        dct_access_key: u64,
    }

    struct mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        dc_init_attr: mlx5dv_dc_init_attr,
        send_ops_flags: u64,
    }

    struct mlx5dv_qp_ring = "MEMBER(mlx5dv_qp, sq)" {
        buf: *mut c_void,
        wqe_cnt: u32,
        stride: u32,
    }

    struct mlx5dv_qp_register = "MEMBER(mlx5dv_qp, bf)" {
        reg: *mut c_void,
        size: u32,
    }

    struct mlx5dv_qp {
        dbrec: *mut u32,
        sq: mlx5dv_qp_ring,
        rq: mlx5dv_qp_ring,
        bf: mlx5dv_qp_register,
        comp_mask: u64,
        uar_mmap_offset: i64,
        tirn: u32,
        tisn: u32,
        rqn: u32,
        sqn: u32,
        tir_icm_addr: u64,
    }

    struct mlx5dv_cq {
        buf: *mut c_void,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut c_void,
        cqn: u32,
        comp_mask: u64,
    }

    struct mlx5dv_srq {
        buf: *mut c_void,
        dbrec: *mut u32,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
        srqn: u32,
    }

    struct mlx5dv_ah {
        av: *mut mlx5_wqe_av,
        comp_mask: u64,
    }

    struct mlx5dv_pd {
        pdn: u32,
        comp_mask: u64,
    }

    /// Each `in` and `out` pair is flattened into two fields.
    struct mlx5dv_obj {
        qp_in = "qp.in": *mut ibv_qp,
        qp_out = "qp.out": *mut mlx5dv_qp,
        cq_in = "cq.in": *mut ibv_cq,
        cq_out = "cq.out": *mut mlx5dv_cq,
        srq_in = "srq.in": *mut ibv_srq,
        srq_out = "srq.out": *mut mlx5dv_srq,
        rwq: [*mut c_void; 2],
        dm: [*mut c_void; 2],
        ah_in = "ah.in": *mut ibv_ah,
        ah_out = "ah.out": *mut mlx5dv_ah,
        pd_in = "pd.in": *mut ibv_pd,
        pd_out = "pd.out": *mut mlx5dv_pd,
    }
}
