//! Direct verbs: hands a program the rings and registers behind its objects.

use std::ptr::null_mut;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::{ibv_context, ibv_device};

use super::cq::Cq;
use super::domain::{AddressHandle, Domain};
use super::handle::Handle;
use super::qp::Qp;
use super::srq::Srq;
use super::status;
use crate::card::REGISTER_HALF;
use crate::card::queue_pair::Transport;
use crate::card::wqe::BLOCK;
use crate::lock;
use crate::model::LOG_MAX_STREAMS;
use crate::os::{EINVAL, EOPNOTSUPP};

pub(super) extern "C" fn is_supported(_: *mut ibv_device) -> bool {
    true
}

pub(super) unsafe extern "C" fn query_device(
    context: *mut ibv_context,
    out: *mut mlx5dv_context,
) -> i32 {
    // SAFETY: the verb's contract. A later field exists if the mask asks for it.
    unsafe {
        let model = super::context::share(context).port.model;
        ((*out).version, (*out).flags) = (0, 0);
        (*out).comp_mask &= MLX5DV_CONTEXT_MASK_DCI_STREAMS | MLX5DV_CONTEXT_MASK_DC_ODP_CAPS;
        if (*out).comp_mask & MLX5DV_CONTEXT_MASK_DC_ODP_CAPS != 0 {
            (*out).dc_odp_caps = model.odp_operations();
        }
        if (*out).comp_mask & MLX5DV_CONTEXT_MASK_DCI_STREAMS != 0 {
            (*out).dci_streams_caps = if model.has_streams {
                LOG_MAX_STREAMS
            } else {
                [0; 2]
            };
        }
    }
    0
}

pub(super) unsafe extern "C" fn init_obj(objects: *mut mlx5dv_obj, kinds: u64) -> i32 {
    const KNOWN: u64 =
        MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_AH | MLX5DV_OBJ_PD;
    let wants = |kind| kinds & kind != 0;
    // SAFETY: the verb's contract; only the members that `kinds` names are read.
    status(|| unsafe {
        if wants(!KNOWN) {
            return Err(EOPNOTSUPP);
        }
        if wants(MLX5DV_OBJ_QP) {
            let qp = Handle::<Qp>::borrow((*objects).qp_in);
            if matches!(qp.transport, Transport::Dct { .. }) {
                return Err(EINVAL);
            }
            expose_qp(qp, &mut *(*objects).qp_out);
        }
        if wants(MLX5DV_OBJ_CQ) {
            (*objects)
                .cq_out
                .write(expose_cq(Handle::<Cq>::borrow((*objects).cq_in.cast())));
        }
        if wants(MLX5DV_OBJ_SRQ) {
            expose_srq(
                Handle::<Srq>::borrow((*objects).srq_in),
                &mut *(*objects).srq_out,
            );
        }
        if wants(MLX5DV_OBJ_AH) {
            let av = Handle::<AddressHandle>::borrow((*objects).ah_in)
                .vector
                .as_ptr();
            (*objects).ah_out.write(mlx5dv_ah { av, comp_mask: 0 });
        }
        if wants(MLX5DV_OBJ_PD) {
            let pdn = Handle::<Domain>::borrow((*objects).pd_in).number;
            (*objects).pd_out.write(mlx5dv_pd { pdn, comp_mask: 0 });
        }
        Ok(())
    })
}

fn expose_qp(qp: &Qp, out: &mut mlx5dv_qp) {
    let sender = lock(&qp.queues.sender);
    let ring = &sender.ring;
    out.dbrec = ring.record.as_ptr();
    out.sq = mlx5dv_qp_ring {
        buf: ring.blocks.as_ptr(),
        wqe_cnt: ring.count,
        stride: BLOCK as u32,
    };
    out.rq = match &qp.own_receives {
        Some(ring) => mlx5dv_qp_ring {
            buf: ring.entries.as_ptr(),
            wqe_cnt: ring.count,
            stride: ring.stride as u32,
        },
        None => mlx5dv_qp_ring {
            buf: null_mut(),
            wqe_cnt: 0,
            stride: 1,
        },
    };
    out.bf = mlx5dv_qp_register {
        reg: sender.register.as_ptr(),
        size: REGISTER_HALF as u32,
    };
    out.comp_mask = 0;
}

fn expose_cq(cq: &Cq) -> mlx5dv_cq {
    lock(&cq.poller).is_direct = true;
    mlx5dv_cq {
        buf: cq.ring.entries.as_ptr(),
        dbrec: cq.ring.record.as_ptr(),
        cqe_cnt: cq.ring.count,
        cqe_size: cq.ring.stride as u32,
        cq_uar: cq.ring.register.as_ptr(),
        cqn: cq.number,
        comp_mask: 0,
    }
}

fn expose_srq(srq: &Srq, out: &mut mlx5dv_srq) {
    let receiver = lock(&srq.receiver);
    out.buf = receiver.ring.entries.as_ptr();
    out.dbrec = receiver.ring.record.as_ptr();
    out.stride = receiver.ring.stride as u32;
    (out.head, out.tail) = (receiver.head.into(), receiver.tail.into());
    out.comp_mask &= MLX5DV_SRQ_MASK_SRQN;
    if out.comp_mask != 0 {
        out.srqn = srq.number;
    }
}
