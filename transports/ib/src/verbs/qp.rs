//! A queue pair and its states.

use ucrux_rdma_core_sys::*;
use ucrux_uct::SetupError;

use super::{Owned, check};

pub(crate) struct Qp(pub(crate) Owned<ibv_qp>);

impl Qp {
    /// A DC target has its number only once it is ready to receive.
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.0.as_ptr()).qp_num }
    }

    /// Moves to `state`, with the `attributes` in `mask`.
    pub(crate) fn enter(
        &self,
        state: u32,
        mut attributes: ibv_qp_attr,
        mask: u32,
    ) -> Result<(), SetupError> {
        attributes.qp_state = state;
        let modify = self.0.verbs().modify_qp;
        // SAFETY: the queue pair is live.
        let code = unsafe { modify(self.0.as_ptr(), &mut attributes, mask | IBV_QP_STATE) };
        let name = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize];
        check(format_args!("move a queue pair to {name}"), code)
    }

    /// Takes the first step, to INIT. `mask` adds to what every kind of queue pair needs.
    pub(crate) fn initialize(&self, attributes: ibv_qp_attr, mask: u32) -> Result<(), SetupError> {
        self.enter(
            IBV_QPS_INIT,
            attributes,
            mask | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
        )
    }

    /// Takes the last step, to RTS.
    pub(crate) fn start_sending(&self, attributes: ibv_qp_attr) -> Result<(), SetupError> {
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let mask = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries;
        self.enter(IBV_QPS_RTS, attributes, mask)
    }

    /// Has the device fail whatever it has not finished. If it refuses, the work ends by itself.
    pub(crate) fn flush(&self) {
        if let Err(error) = self.enter(IBV_QPS_ERR, ibv_qp_attr::default(), 0) {
            tracing::warn!("{error}");
        }
    }

    /// Stops the queue pair and empties it, without completions.
    pub(crate) fn reset(&self) -> Result<(), SetupError> {
        self.enter(IBV_QPS_RESET, ibv_qp_attr::default(), 0)
    }
}
