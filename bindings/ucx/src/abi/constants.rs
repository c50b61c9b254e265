//! The constants, but for the bits of field masks.

use std::ffi::c_uint;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        pub(super) const FACTS: &[(&str, u64)] =
            &[$($((concat!("VALUE(", stringify!($name), ")"), $name as u64),)*)*];
    };
}

constants! {
    i8 {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_NO_RESOURCE = -2,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_DEVICE = -14,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_OUT_OF_RANGE = -19,
        UCS_ERR_EXCEEDS_LIMIT = -21,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_ENDPOINT_TIMEOUT = -80,
    }
    usize {
        UCP_ENTITY_NAME_MAX = 32,
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
        UCP_MEMH_PACK_FLAG_EXPORT = 1,
        UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
    }
    c_uint {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
        UCS_LOG_LEVEL_WARN = 2,
        UCS_CONFIG_PRINT_CONFIG = 1,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,

        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
        UCP_EP_CLOSE_FLAG_FORCE = 1,
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_STREAM_RECV_FLAG_WAITALL = 1,
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
        UCP_AM_SEND_FLAG_REPLY = 1,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA = 1,

        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,

        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
    }
}
