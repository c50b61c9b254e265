//! Names for enumerations.

use std::ffi::{CStr, c_char};

macro_rules! names {
    ($($symbol:ident from $first:literal: [$($name:literal),* $(,)?])*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(value: u32) -> *const c_char {
            const NAMES: &[&CStr] = &[$($name),*];
            NAMES.get(value.wrapping_sub($first) as usize).unwrap_or(&c"unknown").as_ptr()
        }
    )*};
}

names! {
    ibv_node_type_str from 1: [c"InfiniBand channel adapter", c"InfiniBand switch"]
    ibv_port_state_str from 0: [c"no state change", c"down", c"init", c"armed", c"active"]
    ibv_event_type_str from 0: [
        c"CQ_ERR", c"QP_FATAL", c"QP_REQ_ERR", c"QP_ACCESS_ERR", c"COMM_EST", c"SQ_DRAINED",
        c"PATH_MIG", c"PATH_MIG_ERR", c"DEVICE_FATAL", c"PORT_ACTIVE", c"PORT_ERR", c"LID_CHANGE",
        c"PKEY_CHANGE", c"SM_CHANGE", c"SRQ_ERR", c"SRQ_LIMIT_REACHED", c"QP_LAST_WQE_REACHED",
    ]
    ibv_wc_status_str from 0: [
        c"SUCCESS", c"LOC_LEN_ERR", c"LOC_QP_OP_ERR", c"LOC_EEC_OP_ERR", c"LOC_PROT_ERR",
        c"WR_FLUSH_ERR", c"MW_BIND_ERR", c"BAD_RESP_ERR", c"LOC_ACCESS_ERR", c"REM_INV_REQ_ERR",
        c"REM_ACCESS_ERR", c"REM_OP_ERR", c"RETRY_EXC_ERR", c"RNR_RETRY_EXC_ERR",
        c"LOC_RDD_VIOL_ERR", c"REM_INV_RD_REQ_ERR", c"REM_ABORT_ERR", c"INV_EECN_ERR",
        c"INV_EEC_STATE_ERR", c"FATAL_ERR", c"RESP_TIMEOUT_ERR", c"GENERAL_ERR",
    ]
}
