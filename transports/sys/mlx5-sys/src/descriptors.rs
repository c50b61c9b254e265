//! Work request segments and completion entries. Multi-byte fields are big-endian.

ucrux_rdma_core_sys::c_types! {
    struct mlx5_wqe_ctrl_seg {
        opmod_idx_opcode: u32,
        qpn_ds: u32,
        signature: u8,
        dci_stream_channel_id: [u8; 2],
        fm_ce_se: u8,
        imm: u32,
    }

    struct mlx5_wqe_av {
        dc_key = "key.dc_key": u64,
        dqp_dct: u32,
        stat_rate_sl: u8,
        fl_mlid: u8,
        rlid: u16,
        reserved0: [u8; 4],
        rmac: [u8; 6],
        tclass: u8,
        hop_limit: u8,
        grh_gid_fl: u32,
        rgid: [u8; 16],
    }

    struct mlx5_wqe_raddr_seg {
        raddr: u64,
        rkey: u32,
        reserved: u32,
    }

    struct mlx5_wqe_atomic_seg {
        swap_add: u64,
        compare: u64,
    }

    struct mlx5_wqe_data_seg {
        byte_count: u32,
        lkey: u32,
        addr: u64,
    }

    struct mlx5_wqe_inl_data_seg {
        byte_count: u32,
    }

    struct mlx5_wqe_srq_next_seg {
        rsvd0: [u8; 2],
        next_wqe_index: u16,
        signature: u8,
        rsvd1: [u8; 11],
    }

    struct mlx5_cqe64 {
        rsvd0: [u8; 2],
        wqe_id: u16,
        rsvd4: [u8; 13],
        ml_path: u8,
        rsvd20: [u8; 4],
        slid: u16,
        flags_rqpn: u32,
        hds_ip_ext: u8,
        l4_hdr_type_etc: u8,
        vlan_info: u16,
        srqn_uidx: u32,
        imm_inval_pkey: u32,
        app: u8,
        app_op: u8,
        app_info: u16,
        byte_cnt: u32,
        timestamp: u64,
        sop_drop_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }

    struct mlx5_err_cqe {
        rsvd0: [u8; 32],
        srqn: u32,
        rsvd1: [u8; 18],
        vendor_err_synd: u8,
        syndrome: u8,
        s_wqe_opcode_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
}
