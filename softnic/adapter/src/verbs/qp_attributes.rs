//! Checks and rounds what a new queue pair is asked to be.

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;

use crate::card::queue_pair::{Streams, Transport};
use crate::card::wqe::{BLOCK, MAX_WQE};
use crate::model::{LOG_MAX_STREAMS, Model};
use crate::os::{EINVAL, EOPNOTSUPP, Errno};
use crate::report::{Violation, ensure};

pub(super) const MAX_BLOCKS: u32 = 1 << 15;

/// The transport and libmlx5's creation flags, unless the adapter lacks something asked for.
pub(super) fn classify(
    init: &ibv_qp_init_attr_ex,
    direct: &mlx5dv_qp_init_attr,
) -> Result<(Transport, u32), Errno> {
    const MASK: u64 = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS
        | MLX5DV_QP_INIT_ATTR_MASK_DC
        | MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;
    const FLAGS: u32 =
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
    let has = |bit| direct.comp_mask & bit != 0;
    let flags = if has(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS) {
        direct.create_flags
    } else {
        0
    };
    if init.comp_mask & !IBV_QP_INIT_ATTR_PD != 0 || has(!MASK) || flags & !FLAGS != 0 {
        return Err(EOPNOTSUPP);
    }
    let dc = has(MLX5DV_QP_INIT_ATTR_MASK_DC).then_some(direct.dc_init_attr.dc_type);
    match (init.qp_type, dc) {
        (IBV_QPT_RC, None) => Ok((Transport::Rc, flags)),
        (IBV_QPT_UD, None) => Ok((Transport::Ud, MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE)),
        (IBV_QPT_DRIVER, Some(MLX5DV_DCTYPE_DCI)) => Ok((Transport::Dci, flags)),
        (IBV_QPT_DRIVER, Some(MLX5DV_DCTYPE_DCT)) => Ok((
            Transport::Dct {
                key: direct.dc_init_attr.dct_access_key,
            },
            flags,
        )),
        (IBV_QPT_DRIVER, _) | (_, Some(_)) => Err(EINVAL),
        _ => Err(EOPNOTSUPP),
    }
}

/// The stream channels that are asked for, if any.
pub(super) fn streams(
    direct: &mlx5dv_qp_init_attr,
    transport: Transport,
    model: &Model,
) -> Result<Option<Streams>, Errno> {
    if direct.comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS == 0 {
        return Ok(None);
    }
    if !model.has_streams {
        return Err(EOPNOTSUPP);
    }
    // `dci_streams` shares a union with the key.
    let [concurrent, errored, ..] = direct.dc_init_attr.dct_access_key.to_ne_bytes();
    if transport != Transport::Dci
        || concurrent > LOG_MAX_STREAMS[0]
        || errored > LOG_MAX_STREAMS[1]
    {
        return Err(EINVAL);
    }
    Ok(Some(Streams {
        concurrent: 1 << concurrent,
        errored: 1 << errored,
    }))
}

pub(super) fn check(
    init: &ibv_qp_init_attr_ex,
    transport: Transport,
    flags: u32,
) -> Result<(), Violation> {
    let allows_scatter = flags & MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE != 0;
    ensure!(
        init.comp_mask != 0 && !init.pd.is_null(),
        "pd",
        "is required"
    );
    ensure!(!init.send_cq.is_null(), "send_cq", "is required");
    ensure!(!init.recv_cq.is_null(), "recv_cq", "is required");
    ensure!(
        flags.count_ones() < 2,
        "create_flags",
        "both allow and disable scatter to CQE"
    );
    match transport {
        Transport::Rc | Transport::Ud => {}
        Transport::Dci => {
            let receives = init.cap.max_recv_wr | init.cap.max_recv_sge;
            ensure!(
                receives == 0,
                "cap",
                "max_recv_wr and max_recv_sge must be zero"
            );
        }
        Transport::Dct { .. } => {
            ensure!(!init.srq.is_null(), "srq", "is required");
            ensure!(
                !allows_scatter,
                "create_flags",
                "ALLOW_SCATTER_TO_CQE is for requesters"
            );
        }
    }
    Ok(())
}

/// Rounds the capabilities up as libmlx5 does, and returns the number of blocks.
pub(super) fn size_send_queue(
    cap: &mut ibv_qp_cap,
    transport: Transport,
) -> Result<u32, Violation> {
    // Except on UD, libmlx5 leaves room in every request for binding a memory window.
    let overhead: u64 = match transport {
        Transport::Rc if cap.max_send_wr > 0 => 192,
        Transport::Dci if cap.max_send_wr > 0 => 240,
        Transport::Ud if cap.max_send_wr > 0 => 64,
        _ => return Ok(0),
    };
    let inline = if cap.max_inline_data == 0 {
        0
    } else {
        u64::from(cap.max_inline_data) + 4
    };
    let size = (overhead + inline.max(16 * u64::from(cap.max_send_sge))).next_multiple_of(64);
    ensure!(
        size <= MAX_WQE as u64,
        "cap",
        "max_inline_data and max_send_sge make a request {size} bytes; the limit is {MAX_WQE}"
    );
    let bytes = (u64::from(cap.max_send_wr) * size).next_power_of_two();
    let blocks = bytes / BLOCK as u64;
    ensure!(
        blocks <= MAX_BLOCKS.into(),
        "cap.max_send_wr",
        "needs {blocks} of {MAX_BLOCKS} blocks"
    );
    cap.max_inline_data = (size - overhead).saturating_sub(4) as u32;
    cap.max_send_wr = (bytes / size) as u32;
    Ok(blocks as u32)
}
