//! What a transport can do.

/// `ucrux_uct_am_short` works.
pub const UCRUX_CAP_AM_SHORT: u64 = 0x1;
/// `ucrux_uct_am_bcopy` works.
pub const UCRUX_CAP_AM_BCOPY: u64 = 0x2;
/// `ucrux_uct_am_zcopy` works.
pub const UCRUX_CAP_AM_ZCOPY: u64 = 0x4;
/// `ucrux_uct_put_short` works.
pub const UCRUX_CAP_PUT_SHORT: u64 = 0x8;
/// `ucrux_uct_put_bcopy` works.
pub const UCRUX_CAP_PUT_BCOPY: u64 = 0x10;
/// `ucrux_uct_put_zcopy` works.
pub const UCRUX_CAP_PUT_ZCOPY: u64 = 0x20;
/// `ucrux_uct_get_short` works.
pub const UCRUX_CAP_GET_SHORT: u64 = 0x40;
/// `ucrux_uct_get_bcopy` works.
pub const UCRUX_CAP_GET_BCOPY: u64 = 0x80;
/// `ucrux_uct_get_zcopy` works.
pub const UCRUX_CAP_GET_ZCOPY: u64 = 0x100;
/// `ucrux_uct_put_list` and `ucrux_uct_get_list` work.
pub const UCRUX_CAP_LISTS: u64 = 0x200;
/// The protocol layer can move long messages with a single copy.
pub const UCRUX_CAP_LOANS: u64 = 0x400;
/// 32-bit atomic add works, with and without fetching.
pub const UCRUX_CAP_ADD32: u64 = 0x10000;
/// 32-bit atomic and works, with and without fetching.
pub const UCRUX_CAP_AND32: u64 = 0x20000;
/// 32-bit atomic or works, with and without fetching.
pub const UCRUX_CAP_OR32: u64 = 0x40000;
/// 32-bit atomic exclusive or works, with and without fetching.
pub const UCRUX_CAP_XOR32: u64 = 0x80000;
/// 32-bit atomic swap works, with and without fetching.
pub const UCRUX_CAP_SWAP32: u64 = 0x100000;
/// 32-bit atomic compare-and-swap works, with and without fetching.
pub const UCRUX_CAP_CSWAP32: u64 = 0x200000;
/// 64-bit atomic add works, with and without fetching.
pub const UCRUX_CAP_ADD64: u64 = 0x1000000;
/// 64-bit atomic and works, with and without fetching.
pub const UCRUX_CAP_AND64: u64 = 0x2000000;
/// 64-bit atomic or works, with and without fetching.
pub const UCRUX_CAP_OR64: u64 = 0x4000000;
/// 64-bit atomic exclusive or works, with and without fetching.
pub const UCRUX_CAP_XOR64: u64 = 0x8000000;
/// 64-bit atomic swap works, with and without fetching.
pub const UCRUX_CAP_SWAP64: u64 = 0x10000000;
/// 64-bit atomic compare-and-swap works, with and without fetching.
pub const UCRUX_CAP_CSWAP64: u64 = 0x20000000;
/// `ucrux_uct_ep_connect` works.
pub const UCRUX_CAP_CONNECT_TO_IFACE: u64 = 0x100000000;
/// Endpoints come in pairs, from `ucrux_uct_ep_create`.
pub const UCRUX_CAP_CONNECT_TO_ENDPOINT: u64 = 0x200000000;
/// Other interfaces, in other processes too, can be reached.
pub const UCRUX_CAP_INTER_PROCESS: u64 = 0x400000000;
/// Other hosts can be reached.
pub const UCRUX_CAP_INTER_HOST: u64 = 0x800000000;
/// Puts, gets and atomics finish without the target calling progress.
pub const UCRUX_CAP_ONE_SIDED: u64 = 0x1000000000;
/// Remote atomics are atomic against the target processor's too.
pub const UCRUX_CAP_CPU_ATOMICS: u64 = 0x2000000000;
