//! The byte offsets of the fields in mlx5's descriptors, all of which are big-endian.
//!
//! They are written out here, and not taken from the driver's structures, so that one mistake
//! cannot hide in both.

/// The last 64 bytes of a completion entry.
pub(crate) mod cqe {
    pub(crate) const SOURCE_LID: usize = 22;
    /// The GRH flag and the service level in one byte, and then the sender's 24-bit number.
    pub(crate) const SOURCE: usize = 24;
    pub(crate) const SRQN: usize = 32;
    pub(crate) const IMMEDIATE: usize = 36;
    pub(crate) const BYTE_COUNT: usize = 44;
    pub(crate) const VENDOR_SYNDROME: usize = 54;
    pub(crate) const SYNDROME: usize = 55;
    /// A send's opcode in one byte, and then the queue pair's 24-bit number.
    pub(crate) const OPCODE_QPN: usize = 56;
    pub(crate) const WQE_COUNTER: usize = 60;
    /// The entry's kind, its format and its owner bit.
    pub(crate) const OP_OWN: usize = 63;
}

/// The control segment of a work request.
pub(crate) mod ctrl {
    pub(crate) const OPMOD: usize = 0;
    pub(crate) const INDEX: usize = 1;
    pub(crate) const OPCODE: usize = 3;
    /// The queue pair's 24-bit number, which [`DS`] follows in the same word.
    pub(crate) const QPN: usize = 4;
    /// The request's length, in units of 16 bytes.
    pub(crate) const DS: usize = 7;
    pub(crate) const SIGNATURE: usize = 8;
    pub(crate) const STREAM_ID: usize = 9;
    pub(crate) const FLAGS: usize = 11;
    pub(crate) const IMMEDIATE: usize = 12;
}

/// An address vector.
pub(crate) mod av {
    /// A DC key of 64 bits, or a queue key of 32.
    pub(crate) const KEY: usize = 0;
    pub(crate) const DQP_DCT: usize = 8;
    pub(crate) const RATE_SL: usize = 12;
    pub(crate) const PATH_BITS: usize = 13;
    pub(crate) const RLID: usize = 14;
    pub(crate) const RMAC: usize = 20;
    pub(crate) const TRAFFIC_CLASS: usize = 26;
    pub(crate) const HOP_LIMIT: usize = 27;
    pub(crate) const GRH_GID_FL: usize = 28;
    pub(crate) const RGID: usize = 32;
}
