//! A queue pair and its states.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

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

    #[cfg(feature = "testing")]
    pub(crate) fn query(&self, mask: u32) -> ibv_qp_attr {
        let (mut attributes, mut initial) = Default::default();
        let query = self.0.verbs().query_qp;
        // SAFETY: the queue pair is live.
        let code = unsafe { query(self.0.as_ptr(), &mut attributes, mask, &mut initial) };
        check("query a queue pair", code).expect("the device knows it");
        attributes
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

    /// Takes a reliable connection from INIT to RTS.
    pub(crate) fn connect(&self, attributes: ibv_qp_attr) -> Result<(), SetupError> {
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiver = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.enter(IBV_QPS_RTR, attributes, route | receiver)?;
        self.start_sending(attributes)
    }

    /// Takes a DC initiator from RESET to RTS.
    pub(crate) fn start_dci(&self, attributes: ibv_qp_attr) -> Result<(), SetupError> {
        self.initialize(attributes, 0)?;
        self.enter(IBV_QPS_RTR, attributes, IBV_QP_AV | IBV_QP_PATH_MTU)?;
        self.start_sending(attributes)
    }

    /// Takes the last step, to RTS.
    fn start_sending(&self, attributes: ibv_qp_attr) -> Result<(), SetupError> {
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

    /// Whether the device has reported that it holds no more buffers of the shared receive queue.
    pub(crate) fn is_drained(&self) -> bool {
        // SAFETY: the queue pair is live.
        let mark = unsafe { drained_mark(self.0.as_ptr()) };
        !mark.load(Ordering::Acquire).is_null()
    }

    /// Takes note of that report, which any thread on the device may be the one to read.
    ///
    /// # Safety
    ///
    /// `qp` is live.
    pub(super) unsafe fn mark_drained(qp: *mut ibv_qp) {
        // SAFETY: the caller's.
        unsafe { drained_mark(qp) }.store(ptr::dangling_mut(), Ordering::Release);
    }

    /// Stops the queue pair and empties it, without completions.
    pub(crate) fn reset(&self) -> Result<(), SetupError> {
        self.enter(IBV_QPS_RESET, ibv_qp_attr::default(), 0)
    }
}

/// The word that libibverbs leaves to a queue pair's user. It starts as null.
///
/// # Safety
///
/// `qp` is live for as long as the result is used.
unsafe fn drained_mark<'a>(qp: *mut ibv_qp) -> &'a AtomicPtr<c_void> {
    // SAFETY: the caller's, and nothing else uses the word once the queue pair is made.
    unsafe { AtomicPtr::from_ptr(&raw mut (*qp).qp_context) }
}
