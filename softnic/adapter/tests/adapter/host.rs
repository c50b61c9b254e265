//! A context with one of everything, driven through ordinary verbs.
//!
//! Every `unsafe` block here passes objects that `Host` made and keeps until it is dropped.

use std::ptr::null_mut;

use ucrux_rdma_core_sys::*;
use ucrux_softnic::{Adapter, Fabric, LinkLayer, VERBS};

pub(crate) const MEMORY: usize = 256 << 10;
pub(crate) const ALL_RIGHTS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;
pub(crate) const TO_INIT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
pub(crate) const TO_RTR: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
pub(crate) const TO_RTS: u32 =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

pub(crate) struct Host {
    pub(crate) context: *mut ibv_context,
    pub(crate) pd: *mut ibv_pd,
    pub(crate) channel: *mut ibv_comp_channel,
    pub(crate) cq: *mut ibv_cq,
    pub(crate) qp: *mut ibv_qp,
    pub(crate) memory: *mut u8,
    pub(crate) key: u32,
    /// What the next transitions use.
    pub(crate) attr: ibv_qp_attr,
}

pub(crate) fn created<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", std::io::Error::last_os_error());
    object
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

/// Two unconnected hosts, and the second one's adapter.
pub(crate) fn hosts(seed: u64, link_layer: LinkLayer) -> (Fabric, Host, Host, Adapter) {
    let fabric = Fabric::new(seed, link_layer);
    let (near, far) = (fabric.add_adapter(), fabric.add_adapter());
    (fabric, near.listed(Host::open), far.listed(Host::open), far)
}

pub(crate) fn connected() -> (Fabric, Host, Host) {
    let (fabric, mut a, mut b, _) = hosts(1, LinkLayer::InfiniBand);
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    (fabric, a, b)
}

#[track_caller]
pub(crate) fn assert_violation(fabric: &Fabric, words: &[&str]) {
    let all = fabric.violations();
    let last = all.last().expect("a violation");
    assert!(
        words.iter().all(|word| last.contains(word)),
        "{words:?} not in {all:#?}"
    );
}

impl Host {
    pub(crate) fn open() -> Self {
        // SAFETY: see the module's note.
        unsafe {
            let list = (VERBS.get_device_list)(null_mut());
            let context = created((VERBS.open_device)(*list));
            (VERBS.free_device_list)(list);
            let pd = created((VERBS.alloc_pd)(context));
            let channel = created((VERBS.create_comp_channel)(context));
            for fd in [(*channel).fd, (*context).async_fd] {
                libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK);
            }
            let cq = created((VERBS.create_cq)(context, 63, null_mut(), channel, 0));
            let cap = ibv_qp_cap {
                max_send_wr: 64,
                max_recv_wr: 128,
                max_send_sge: 2,
                max_recv_sge: 2,
                max_inline_data: 60,
            };
            let mut init = ibv_qp_init_attr {
                send_cq: cq,
                recv_cq: cq,
                cap,
                qp_type: IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            let qp = created((VERBS.create_qp)(pd, &mut init));
            let attr = ibv_qp_attr {
                qp_access_flags: ALL_RIGHTS,
                port_num: 1,
                path_mtu: IBV_MTU_1024,
                timeout: 18,
                retry_cnt: 7,
                rnr_retry: 7,
                min_rnr_timer: 12,
                max_rd_atomic: 4,
                ..Default::default()
            };
            let memory = libc::calloc(1, MEMORY).cast();
            let mut host = Self {
                context,
                pd,
                channel,
                cq,
                qp,
                memory,
                key: 0,
                attr,
            };
            host.key = (*host.register(MEMORY, ALL_RIGHTS)).lkey;
            host
        }
    }

    pub(crate) fn register(&self, len: usize, rights: u32) -> *mut ibv_mr {
        // SAFETY: see the module's note.
        created(unsafe { (VERBS.reg_mr)(self.pd, self.memory.cast(), len, rights) })
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: see the module's note.
        unsafe { (*self.qp).qp_num }
    }

    /// How a peer reaches this port: by LID, or on RoCE by the IPv4 GID of version 2.
    pub(crate) fn address(&self) -> ibv_ah_attr {
        let mut port = ibv_port_attr::default();
        let mut address = ibv_ah_attr {
            port_num: 1,
            ..Default::default()
        };
        // SAFETY: see the module's note.
        unsafe {
            assert_eq!((VERBS.query_port)(self.context, 1, &mut port), 0);
            if port.link_layer == IBV_LINK_LAYER_ETHERNET {
                (address.is_global, address.grh.sgid_index) = (1, 3);
                assert_eq!(
                    (VERBS.query_gid)(self.context, 1, 3, &mut address.grh.dgid),
                    0
                );
            }
        }
        ibv_ah_attr {
            dlid: port.lid,
            ..address
        }
    }

    pub(crate) fn modify(&self, qp: *mut ibv_qp, qp_state: u32, mask: u32) -> i32 {
        // SAFETY: see the module's note.
        unsafe {
            (VERBS.modify_qp)(
                qp,
                &mut ibv_qp_attr {
                    qp_state,
                    ..self.attr
                },
                mask | IBV_QP_STATE,
            )
        }
    }

    pub(crate) fn connect(&mut self, address: ibv_ah_attr, number: u32) {
        (self.attr.ah_attr, self.attr.dest_qp_num) = (address, number);
        let connection = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        assert_eq!(
            self.modify(self.qp, IBV_QPS_INIT, TO_INIT | IBV_QP_ACCESS_FLAGS),
            0
        );
        assert_eq!(self.modify(self.qp, IBV_QPS_RTR, TO_RTR | connection), 0);
        assert_eq!(self.modify(self.qp, IBV_QPS_RTS, TO_RTS), 0);
    }

    pub(crate) fn at(&self, offset: usize) -> u64 {
        (self.memory.expose_provenance() + offset) as u64
    }

    pub(crate) fn buffer(&self, offset: usize, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.at(offset),
            length: len as u32,
            lkey: self.key,
        }
    }

    pub(crate) fn fill(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the range is inside the allocation.
        unsafe {
            self.memory
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    pub(crate) fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY);
        // SAFETY: the range is inside the allocation.
        unsafe { std::slice::from_raw_parts(self.memory.add(offset), len) }.to_vec()
    }

    pub(crate) fn post(&self, mut wr: ibv_send_wr, buffers: &[ibv_sge]) {
        (wr.sg_list, wr.num_sge) = (buffers.as_ptr().cast_mut(), buffers.len() as i32);
        // SAFETY: see the module's note.
        let status = unsafe { ibv_post_send(self.qp, &mut wr, &mut null_mut()) };
        assert_eq!(status, 0);
    }

    pub(crate) fn send(&self, wr_id: u64, buffers: &[ibv_sge]) {
        self.post(
            ibv_send_wr {
                wr_id,
                opcode: IBV_WR_SEND,
                ..Default::default()
            },
            buffers,
        );
    }

    pub(crate) fn rdma(&self, opcode: u32, remote_addr: u64, rkey: u32, buffers: &[ibv_sge]) {
        let mut wr = ibv_send_wr {
            opcode,
            ..Default::default()
        };
        wr.wr.rdma = ibv_send_wr_rdma { remote_addr, rkey };
        self.post(wr, buffers);
    }

    pub(crate) fn receive(&self, wr_id: u64, buffers: &[ibv_sge]) {
        let (sg_list, num_sge) = (buffers.as_ptr().cast_mut(), buffers.len() as i32);
        let mut wr = ibv_recv_wr {
            wr_id,
            sg_list,
            num_sge,
            next: null_mut(),
        };
        // SAFETY: see the module's note.
        let status = unsafe { ibv_post_recv(self.qp, &mut wr, &mut null_mut()) };
        assert_eq!(status, 0);
    }

    pub(crate) fn poll(&self) -> Vec<ibv_wc> {
        let mut completions = vec![ibv_wc::default(); 128];
        // SAFETY: see the module's note.
        let count = unsafe { ibv_poll_cq(self.cq, 128, completions.as_mut_ptr()) };
        completions.truncate(count as usize);
        completions
    }

    pub(crate) fn statuses(&self) -> Vec<u32> {
        self.poll()
            .iter()
            .map(|completion| completion.status)
            .collect()
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        // SAFETY: see the module's note.
        let status = unsafe { ibv_req_notify_cq(self.cq, solicited_only.into()) };
        assert_eq!(status, 0);
    }

    /// Takes and acknowledges a completion event, if there is one.
    pub(crate) fn take_event(&self) -> bool {
        let mut cq = null_mut();
        // SAFETY: see the module's note.
        unsafe {
            let found = (VERBS.get_cq_event)(self.channel, &mut cq, &mut null_mut()) == 0;
            found.then(|| (VERBS.ack_cq_events)(cq, 1)).is_some()
        }
    }

    pub(crate) fn async_event(&self) -> Option<u32> {
        let mut event = ibv_async_event::default();
        // SAFETY: see the module's note.
        unsafe {
            let found = (VERBS.get_async_event)(self.context, &mut event) == 0;
            found
                .then(|| (VERBS.ack_async_event)(&mut event))
                .map(|()| event.event_type)
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: closing revokes every key, so the memory is no longer touched.
        unsafe {
            (VERBS.close_device)(self.context);
            libc::free(self.memory.cast());
        }
    }
}
