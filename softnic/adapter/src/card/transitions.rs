//! `ibv_modify_qp`: which changes of state are legal, and exactly which attributes each takes.

use ucrux_rdma_core_sys::*;

use super::queue_pair::{QueuePair, Transport};
use super::wqe::{Credential, Target};
use super::{MAX_READS, Shared};
use crate::address::{PORT, Port};
use crate::os::{EINVAL, Errno};
use crate::report::{Violation, ensure};

const STATES: [&str; 7] = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"];
const MASK_BITS: &str = "STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV \
    PATH_MTU TIMEOUT RETRY_CNT RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN \
    MAX_DEST_RD_ATOMIC PATH_MIG_STATE CAP DEST_QPN";

/// The attributes that a transition requires and those that it allows too, if it is legal.
fn masks(transport: Transport, from: u32, to: u32) -> Option<(u32, u32)> {
    const PLACE: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    const RIGHTS: u32 = IBV_QP_ACCESS_FLAGS;
    const RESPONDER: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    const CONNECTION: u32 = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    const REQUESTER: u32 = IBV_QP_SQ_PSN
        | IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC;
    const ADJUSTABLE: u32 = IBV_QP_CUR_STATE | RIGHTS | IBV_QP_MIN_RNR_TIMER;
    use Transport::{Dci, Dct, Rc, Ud};
    Some(match (transport, from, to) {
        (Rc | Dct { .. }, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | RIGHTS, 0),
        (Dci, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE, 0),
        (Rc, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE | RIGHTS),
        (Dci, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE),
        (Rc, IBV_QPS_INIT, IBV_QPS_RTR) => (RESPONDER | CONNECTION, RIGHTS | IBV_QP_PKEY_INDEX),
        (Dci, IBV_QPS_INIT, IBV_QPS_RTR) => (IBV_QP_PATH_MTU, IBV_QP_AV | IBV_QP_PKEY_INDEX),
        (Dct { .. }, IBV_QPS_INIT, IBV_QPS_RTR) => (RESPONDER, 0),
        (Rc, IBV_QPS_RTR, IBV_QPS_RTS) => (REQUESTER, ADJUSTABLE),
        (Dci, IBV_QPS_RTR, IBV_QPS_RTS) => (REQUESTER, IBV_QP_MIN_RNR_TIMER),
        (Rc, IBV_QPS_RTS, IBV_QPS_RTS) => (0, ADJUSTABLE),
        (Dci, IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_MIN_RNR_TIMER),
        (Ud, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | IBV_QP_QKEY, 0),
        (Ud, IBV_QPS_INIT, IBV_QPS_RTR) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (Ud, IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY),
        (Dci, IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (Rc | Ud | Dci, _, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        _ => return None,
    })
}

fn mask_names(mask: u32) -> String {
    let name = |bit| {
        MASK_BITS
            .split(' ')
            .nth(bit)
            .map_or(format!("bit {bit}"), str::to_owned)
    };
    (0..32)
        .filter(|bit| mask >> bit & 1 != 0)
        .map(name)
        .collect::<Vec<_>>()
        .join(", ")
}

impl QueuePair {
    pub(super) fn modify(
        &mut self,
        attr: &ibv_qp_attr,
        mask: u32,
        shared: &mut Shared,
    ) -> Result<(), Errno> {
        let refuse = |violation| {
            shared.report.violation(self.spec.name, violation);
            EINVAL
        };
        let merged = self.merged(attr, mask, &shared.port).map_err(refuse)?;
        if mask & IBV_QP_DEST_QPN != 0 {
            let path = shared
                .port
                .path(&shared.port.vector(&attr.ah_attr)?)
                .map_err(refuse)?;
            self.peer = Target {
                path,
                number: attr.dest_qp_num,
                credential: Credential::Connection,
            };
        }
        match merged.qp_state {
            IBV_QPS_RESET => self.reset(shared),
            IBV_QPS_ERR => self.enter_error(shared),
            _ => self.attr = merged,
        }
        if mask & IBV_QP_SQ_PSN != 0 {
            self.restart_all(shared);
        }
        Ok(())
    }

    /// The attributes as they would be after the change.
    fn merged(&self, attr: &ibv_qp_attr, mask: u32, port: &Port) -> Result<ibv_qp_attr, Violation> {
        let mut merged = self.attr;
        if mask & IBV_QP_STATE != 0 {
            merged.qp_state = attr.qp_state;
        }
        let (from, to) = (self.attr.qp_state, merged.qp_state);
        let name = |state: u32| STATES.get(state as usize).unwrap_or(&"an unknown state");
        let change = || format!("{} to {}", name(from), name(to));
        let illegal = || Violation::new("qp_state", format!("{} is illegal", change()));
        let (required, optional) = masks(self.spec.transport, from, to).ok_or_else(illegal)?;
        let (missing, surplus) = (
            required & !mask,
            mask & !(IBV_QP_STATE | required | optional),
        );
        ensure!(
            missing == 0,
            "attr_mask",
            "{} needs {}",
            change(),
            mask_names(missing)
        );
        ensure!(
            surplus == 0,
            "attr_mask",
            "{} does not take {}",
            change(),
            mask_names(surplus)
        );

        macro_rules! merge {
            ($($bit:ident: $field:ident in $range:expr,)*) => {$(
                if mask & $bit != 0 {
                    let (value, range) = (attr.$field, $range);
                    ensure!(range.contains(&value), stringify!($field), "{value} is not in {range:?}");
                    merged.$field = value;
                }
            )*};
        }
        merge! {
            IBV_QP_ACCESS_FLAGS: qp_access_flags in 0..=0x1f,
            IBV_QP_PKEY_INDEX: pkey_index in 0..port.model.pkey_count(),
            IBV_QP_PORT: port_num in PORT..=PORT,
            IBV_QP_PATH_MTU: path_mtu in IBV_MTU_256..=IBV_MTU_4096,
            IBV_QP_TIMEOUT: timeout in 0..=31,
            IBV_QP_RETRY_CNT: retry_cnt in 0..=7,
            IBV_QP_RNR_RETRY: rnr_retry in 0..=7,
            IBV_QP_MIN_RNR_TIMER: min_rnr_timer in 0..=31,
            IBV_QP_QKEY: qkey in 0..=u32::MAX,
            IBV_QP_RQ_PSN: rq_psn in 0..=u32::MAX,
            IBV_QP_SQ_PSN: sq_psn in 0..=u32::MAX,
            IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=MAX_READS,
            IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=MAX_READS,
            IBV_QP_DEST_QPN: dest_qp_num in 0..=0xff_ffff,
        }
        if mask & IBV_QP_AV != 0 {
            port.check_source(&attr.ah_attr)?;
            merged.ah_attr = attr.ah_attr;
        }
        Ok(merged)
    }
}
