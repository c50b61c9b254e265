//! Creating queue pairs that fit the device.

use ucrux_rdma_core_sys::{IBV_QPT_RC, ibv_qp_cap, ibv_qp_init_attr};
use ucrux_uct::{Error, SetupError};

use super::{cq::CompletionQueue, ring::MAX_SEGMENTS};
use crate::{
    path::Path,
    verbs::{Port, Qp, with_room},
};

/// The inline sizes to try. More would make every entry of every send queue longer.
const INLINE_SIZES: [u32; 6] = [256, 128, 96, 64, 32, 0];

/// The segments of one work request. A message's header takes one, so a device must have two.
pub(super) fn max_segments(port: &Port) -> u32 {
    port.device.max_sge.clamp(2, MAX_SEGMENTS as i32) as u32
}

/// A queue pair on the `queues` named, in the state RESET.
pub(super) fn queue_pair(
    path: &Path,
    queues: ibv_qp_init_attr,
    inline: u32,
) -> Result<Qp, SetupError> {
    let (port, verbs) = (&path.port, path.port.context.verbs);
    let mut attributes = ibv_qp_init_attr {
        qp_type: IBV_QPT_RC,
        cap: ibv_qp_cap {
            max_send_wr: path.ib.tx_queue_len,
            max_send_sge: max_segments(port),
            max_inline_data: inline,
            ..queues.cap
        },
        ..queues
    };
    // SAFETY: the attributes name live objects of this context.
    unsafe {
        let qp = with_room(|| (verbs.create_qp)(port.pd().as_ptr(), &mut attributes));
        let qp = (port.context).own("create a queue pair", qp, verbs.destroy_qp);
        qp.map(Qp)
    }
}

/// The longest inline send to use. No query reports a device's limit, so queue pairs are tried.
pub(crate) fn find_inline_limit(path: &Path) -> Result<u32, SetupError> {
    let cq = CompletionQueue::new(&path.port, None, 2)?;
    let mut queues = ibv_qp_init_attr {
        send_cq: cq.as_ptr(),
        recv_cq: cq.as_ptr(),
        ..Default::default()
    };
    (queues.cap.max_recv_wr, queues.cap.max_recv_sge) = (1, 1);
    let mut outcome = Err(Error::Unsupported.into());
    for size in INLINE_SIZES {
        outcome = queue_pair(path, queues, size).map(|_| size);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
