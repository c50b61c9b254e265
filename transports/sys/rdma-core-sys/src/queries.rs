//! What a device reports about itself.

use std::ffi::{c_char, c_void};

crate::c_types! {
    #[derive(PartialEq, Eq, Hash)]
    #[repr(align(8))]
    struct ibv_gid = "union ibv_gid" {
        raw: [u8; 16],
    }

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: i32,
        max_qp_wr: i32,
        device_cap_flags: u32,
        max_sge: i32,
        max_sge_rd: i32,
        max_cq: i32,
        max_cqe: i32,
        max_mr: i32,
        max_pd: i32,
        max_qp_rd_atom: i32,
        max_ee_rd_atom: i32,
        max_res_rd_atom: i32,
        max_qp_init_rd_atom: i32,
        max_ee_init_rd_atom: i32,
        atomic_cap: u32,
        max_ee: i32,
        max_rdd: i32,
        max_mw: i32,
        max_raw_ipv6_qp: i32,
        max_raw_ethy_qp: i32,
        max_mcast_grp: i32,
        max_mcast_qp_attach: i32,
        max_total_mcast_qp_attach: i32,
        max_ah: i32,
        max_fmr: i32,
        max_map_per_fmr: i32,
        max_srq: i32,
        max_srq_wr: i32,
        max_srq_sge: i32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_odp_caps {
        general_caps: u64,
        rc_odp_caps = "per_transport_caps.rc_odp_caps": u32,
        uc_odp_caps = "per_transport_caps.uc_odp_caps": u32,
        ud_odp_caps = "per_transport_caps.ud_odp_caps": u32,
    }

    /// Later releases append fields, and write them only if they are given a larger size.
    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        odp_caps: ibv_odp_caps,
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        tso_caps: [u32; 2],
        rss_caps: [u64; 4],
        max_wq_type_rq: u32,
        packet_pacing_caps: [u32; 3],
        raw_packet_caps: u32,
        tm_caps: [u32; 5],
        cq_mod_caps: [u16; 2],
        max_dm_size: u64,
        pci_atomic_caps: [u16; 3],
        xrc_odp_caps: u32,
        phys_port_cnt_ex: u32,
    }

    /// Later releases append a field; the exported `ibv_query_port` does not write it.
    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: i32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }

    /// `element` points to the CQ, QP or SRQ, or holds a port number, as `event_type` implies.
    struct ibv_async_event {
        element: *mut c_void,
        event_type: u32,
    }
}
