//! A DCI and a DCT driven through their rings, with the header's structures.
//!
//! Every `unsafe` block here uses objects of a live `Host`, within the sizes that it reported.

use std::cell::Cell;
use std::ptr::null_mut;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;
use ucrux_softnic::{MLX5DV, VERBS};

use crate::host::{Host, TO_INIT, TO_RTR, TO_RTS, created};

pub(crate) const DC_KEY: u64 = 0x1122_3344_5566_7788;
/// The size of each receive buffer; entry `n` is at `n` times this in the host's memory.
pub(crate) const SLOT: usize = 16 << 10;

fn bytes_of<T>(value: &T) -> &[u8] {
    // SAFETY: only descriptors are passed, and they have no padding.
    unsafe { std::slice::from_raw_parts((value as *const T).cast(), size_of::<T>()) }
}

pub(crate) fn remote(address: u64, key: u32) -> Vec<u8> {
    bytes_of(&mlx5_wqe_raddr_seg {
        raddr: address.to_be(),
        rkey: key.to_be(),
        reserved: 0,
    })
    .to_vec()
}

pub(crate) fn data(ibv_sge { addr, length, lkey }: ibv_sge) -> Vec<u8> {
    let segment = mlx5_wqe_data_seg {
        byte_count: length.to_be(),
        lkey: lkey.to_be(),
        addr: addr.to_be(),
    };
    bytes_of(&segment).to_vec()
}

pub(crate) fn inline(bytes: &[u8]) -> Vec<u8> {
    let mut segment = [&(MLX5_INLINE_SEG | bytes.len() as u32).to_be_bytes(), bytes].concat();
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

fn expose(mut objects: mlx5dv_obj, kind: u64) {
    // SAFETY: see the module's note.
    assert_eq!(unsafe { (MLX5DV.init_obj)(&mut objects, kind) }, 0);
}

/// A 128-byte completion entry.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    first_half: [u8; 64],
    pub(crate) cqe: mlx5_cqe64,
}

impl Entry {
    pub(crate) fn counter(&self) -> u16 {
        u16::from_be(self.cqe.wqe_counter)
    }

    /// Zero for success.
    pub(crate) fn syndrome(&self) -> u8 {
        let failed = matches!(self.cqe.op_own >> 4, MLX5_CQE_REQ_ERR | MLX5_CQE_RESP_ERR);
        if failed {
            bytes_of(&self.cqe)[std::mem::offset_of!(mlx5_err_cqe, syndrome)]
        } else {
            0
        }
    }

    pub(crate) fn scattered(&self) -> Option<&[u8]> {
        let len = u32::from_be(self.cqe.byte_cnt) as usize;
        match self.cqe.op_own & 0xc {
            MLX5_INLINE_SCATTER_32 => Some(&bytes_of(&self.cqe)[..len]),
            MLX5_INLINE_SCATTER_64 => Some(&self.first_half[..len]),
            _ => None,
        }
    }
}

pub(crate) struct Cq {
    raw: *mut ibv_cq,
    ring: mlx5dv_cq,
    consumed: Cell<u32>,
}

impl Cq {
    fn new(host: &Host) -> Self {
        let mut attr = ibv_cq_init_attr_ex {
            cqe: 31,
            ..Default::default()
        };
        let comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
        let mut direct = mlx5dv_cq_init_attr {
            comp_mask,
            cqe_size: 128,
            ..Default::default()
        };
        // SAFETY: see the module's note.
        let raw = created(unsafe { (MLX5DV.create_cq)(host.context, &mut attr, &mut direct) });
        let mut ring = mlx5dv_cq::default();
        expose(
            mlx5dv_obj {
                cq_in: raw,
                cq_out: &mut ring,
                ..Default::default()
            },
            MLX5DV_OBJ_CQ,
        );
        Self {
            raw,
            ring,
            consumed: Cell::new(0),
        }
    }

    pub(crate) fn poll(&self) -> Vec<Entry> {
        let next = || {
            let (index, count) = (self.consumed.get(), self.ring.cqe_cnt);
            // SAFETY: see the module's note.
            let entry = unsafe { *self.ring.buf.cast::<Entry>().add((index % count) as usize) };
            let flags = entry.cqe.op_own;
            (flags >> 4 != MLX5_CQE_INVALID && u32::from(flags & 1) == (index / count) & 1).then(
                || {
                    self.consumed.set(index + 1);
                    // SAFETY: see the module's note.
                    unsafe { self.ring.dbrec.write((index + 1).to_be()) };
                    entry
                },
            )
        };
        std::iter::from_fn(next).collect()
    }

    pub(crate) fn syndromes(&self) -> Vec<u8> {
        self.poll().iter().map(Entry::syndrome).collect()
    }
}

fn create(
    host: &Host,
    cq: &Cq,
    srq: *mut ibv_srq,
    dc_type: u32,
    streams: Option<[u8; 2]>,
) -> *mut ibv_qp {
    let mut init = ibv_qp_init_attr_ex {
        send_cq: cq.raw,
        recv_cq: cq.raw,
        srq,
        cap: ibv_qp_cap {
            max_send_wr: 4,
            max_send_sge: 1,
            ..Default::default()
        },
        qp_type: IBV_QPT_DRIVER,
        sq_sig_all: 1,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd: host.pd,
        ..Default::default()
    };
    let mut direct = mlx5dv_qp_init_attr {
        comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
        dc_init_attr: mlx5dv_dc_init_attr {
            dc_type,
            dct_access_key: DC_KEY,
        },
        ..Default::default()
    };
    if let Some([concurrent, errored]) = streams {
        direct.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;
        direct.dc_init_attr.dct_access_key =
            u64::from_ne_bytes([concurrent, errored, 0, 0, 0, 0, 0, 0]);
    }
    // SAFETY: see the module's note.
    unsafe { (MLX5DV.create_qp)(host.context, &mut init, &mut direct) }
}

pub(crate) struct Dct {
    pub(crate) qp: *mut ibv_qp,
    pub(crate) cq: Cq,
    pub(crate) srq: mlx5dv_srq,
}

impl Dct {
    /// A target with seven receives posted.
    pub(crate) fn new(host: &mut Host) -> Self {
        let mut init = ibv_srq_init_attr::default();
        (init.attr.max_wr, init.attr.max_sge) = (7, 1);
        // SAFETY: see the module's note.
        let raw = created(unsafe { (VERBS.create_srq)(host.pd, &mut init) });
        let mut srq = mlx5dv_srq::default();
        expose(
            mlx5dv_obj {
                srq_in: raw,
                srq_out: &mut srq,
                ..Default::default()
            },
            MLX5DV_OBJ_SRQ,
        );
        assert_eq!((srq.head, srq.tail, srq.stride), (0, 7, 32));
        let cq = Cq::new(host);
        let qp = created(create(host, &cq, raw, MLX5DV_DCTYPE_DCT, None));
        host.attr.ah_attr = host.address();
        assert_eq!(
            host.modify(qp, IBV_QPS_INIT, TO_INIT | IBV_QP_ACCESS_FLAGS),
            0
        );
        // SAFETY: see the module's note.
        unsafe {
            assert_eq!((*qp).qp_num, 0, "a DCT has no number before RTR");
            for index in 0..7 {
                let segment = data(host.buffer(index * SLOT, SLOT));
                srq.buf
                    .cast::<u8>()
                    .add(index * 32 + 16)
                    .copy_from(segment.as_ptr(), 16);
            }
            srq.dbrec.write(7u32.to_be());
        }
        assert_eq!(host.modify(qp, IBV_QPS_RTR, TO_RTR), 0);
        Self { qp, cq, srq }
    }

    /// The vector by which `sender` reaches this target on `host`.
    pub(crate) fn vector(&self, sender: &Host, host: &Host) -> mlx5_wqe_av {
        let mut out = mlx5dv_ah::default();
        // SAFETY: see the module's note.
        unsafe {
            let ah_in = created((VERBS.create_ah)(sender.pd, &mut host.address()));
            expose(
                mlx5dv_obj {
                    ah_in,
                    ah_out: &mut out,
                    ..Default::default()
                },
                MLX5DV_OBJ_AH,
            );
            let dqp_dct = ((*self.qp).qp_num | MLX5_EXTENDED_UD_AV).to_be();
            mlx5_wqe_av {
                dc_key: DC_KEY.to_be(),
                dqp_dct,
                ..*out.av
            }
        }
    }
}

pub(crate) struct Dci {
    pub(crate) qp: *mut ibv_qp,
    pub(crate) cq: Cq,
    ring: mlx5dv_qp,
    produced: Cell<u16>,
}

impl Dci {
    pub(crate) fn new(host: &Host) -> Self {
        Self::with_streams(host, None).unwrap()
    }

    /// `streams` has the logarithms of the concurrent channels and of the errored ones.
    pub(crate) fn with_streams(host: &Host, streams: Option<[u8; 2]>) -> std::io::Result<Self> {
        let cq = Cq::new(host);
        let qp = create(host, &cq, null_mut(), MLX5DV_DCTYPE_DCI, streams);
        if qp.is_null() {
            return Err(std::io::Error::last_os_error());
        }
        let mut ring = mlx5dv_qp::default();
        expose(
            mlx5dv_obj {
                qp_in: qp,
                qp_out: &mut ring,
                ..Default::default()
            },
            MLX5DV_OBJ_QP,
        );
        assert_eq!(ring.sq.wqe_cnt, 16);
        let dci = Self {
            qp,
            cq,
            ring,
            produced: Cell::new(0),
        };
        dci.restart(host);
        Ok(dci)
    }

    pub(crate) fn restart(&self, host: &Host) {
        let steps = [
            (IBV_QPS_RESET, 0),
            (IBV_QPS_INIT, TO_INIT),
            (IBV_QPS_RTR, IBV_QP_PATH_MTU),
            (IBV_QPS_RTS, TO_RTS),
        ];
        for (state, mask) in steps {
            assert_eq!(host.modify(self.qp, state, mask), 0);
        }
        self.produced.set(0);
    }

    /// A signalled request for the next position.
    pub(crate) fn encode(&self, opcode: u8, vector: &mlx5_wqe_av, segments: &[Vec<u8>]) -> Vec<u8> {
        let rest = [bytes_of(vector), &segments.concat()].concat();
        let control = mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(self.produced.get()) << 8 | u32::from(opcode)).to_be(),
            // SAFETY: see the module's note.
            qpn_ds: (unsafe { (*self.qp).qp_num } << 8 | (1 + rest.len() as u32 / 16)).to_be(),
            fm_ce_se: MLX5_WQE_CTRL_CQ_UPDATE,
            ..Default::default()
        };
        [bytes_of(&control), &rest].concat()
    }

    /// Writes the ring and the doorbell record.
    pub(crate) fn write(&self, wqe: &[u8]) {
        let start = usize::from(self.produced.get()) * 64;
        self.produced.set(
            self.produced
                .get()
                .wrapping_add(wqe.len().div_ceil(64) as u16),
        );
        // SAFETY: see the module's note.
        unsafe {
            for (index, &byte) in wqe.iter().enumerate() {
                self.ring
                    .sq
                    .buf
                    .cast::<u8>()
                    .add((start + index) % (16 * 64))
                    .write(byte);
            }
            self.ring
                .dbrec
                .add(MLX5_SND_DBR)
                .write(u32::from(self.produced.get()).to_be());
        }
    }

    pub(crate) fn ring(&self, wqe: &[u8]) {
        // SAFETY: see the module's note.
        unsafe { self.ring.bf.reg.cast::<u8>().copy_from(wqe.as_ptr(), 8) }
    }

    pub(crate) fn submit(&self, wqe: &[u8]) {
        self.write(wqe);
        self.ring(wqe);
    }

    pub(crate) fn post(&self, opcode: u8, vector: &mlx5_wqe_av, segments: &[Vec<u8>]) {
        self.submit(&self.encode(opcode, vector, segments));
    }
}

/// A DCI on one host, and a DCT on another.
pub(crate) struct Link {
    pub(crate) fabric: ucrux_softnic::Fabric,
    pub(crate) a: Host,
    pub(crate) b: Host,
    pub(crate) dci: Dci,
    pub(crate) dct: Dct,
    pub(crate) vector: mlx5_wqe_av,
}

impl Link {
    pub(crate) fn new(seed: u64, link_layer: ucrux_softnic::LinkLayer) -> Self {
        let (fabric, a, mut b, _) = crate::host::hosts(seed, link_layer);
        let (dci, dct) = (Dci::new(&a), Dct::new(&mut b));
        let vector = dct.vector(&a, &b);
        Self {
            fabric,
            a,
            b,
            dci,
            dct,
            vector,
        }
    }

    pub(crate) fn send(&self, bytes: &[u8]) {
        self.dci
            .post(MLX5_OPCODE_SEND, &self.vector, &[inline(bytes)]);
    }
}
