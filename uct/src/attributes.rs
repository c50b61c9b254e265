//! What a transport can do on a device.

use std::time::Duration;

use crate::MemoryType;

/// The most bytes that any transport reads in one short get.
pub const MAX_GET_SHORT: usize = 64;

bitflags::bitflags! {
    /// Operations and behaviours. An atomic's flag covers its fetching form too.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// [`am_short`](crate::EndpointRef::am_short).
        const AM_SHORT = 1 << 0;
        /// [`am_bcopy`](crate::EndpointRef::am_bcopy).
        const AM_BCOPY = 1 << 1;
        /// [`am_zcopy`](crate::EndpointRef::am_zcopy).
        const AM_ZCOPY = 1 << 2;
        /// [`put_short`](crate::EndpointRef::put_short).
        const PUT_SHORT = 1 << 3;
        /// [`put_bcopy`](crate::EndpointRef::put_bcopy).
        const PUT_BCOPY = 1 << 4;
        /// [`put_zcopy`](crate::EndpointRef::put_zcopy).
        const PUT_ZCOPY = 1 << 5;
        /// [`get_short`](crate::EndpointRef::get_short).
        const GET_SHORT = 1 << 6;
        /// [`get_bcopy`](crate::EndpointRef::get_bcopy).
        const GET_BCOPY = 1 << 7;
        /// [`get_zcopy`](crate::EndpointRef::get_zcopy).
        const GET_ZCOPY = 1 << 8;
        /// [`put_list`](crate::EndpointRef::put_list) and
        /// [`get_list`](crate::EndpointRef::get_list), wherever zero-copy puts and gets work.
        const LISTS = 1 << 9;
        /// [`lend`](crate::EndpointRef::lend), and copies from and to what a peer has lent.
        const LOANS = 1 << 10;

        /// 32-bit atomic add.
        const ADD32 = 1 << 16;
        /// 32-bit atomic and.
        const AND32 = 1 << 17;
        /// 32-bit atomic or.
        const OR32 = 1 << 18;
        /// 32-bit atomic exclusive or.
        const XOR32 = 1 << 19;
        /// 32-bit atomic swap.
        const SWAP32 = 1 << 20;
        /// 32-bit atomic compare-and-swap.
        const CSWAP32 = 1 << 21;
        /// 64-bit atomic add.
        const ADD64 = 1 << 24;
        /// 64-bit atomic and.
        const AND64 = 1 << 25;
        /// 64-bit atomic or.
        const OR64 = 1 << 26;
        /// 64-bit atomic exclusive or.
        const XOR64 = 1 << 27;
        /// 64-bit atomic swap.
        const SWAP64 = 1 << 28;
        /// 64-bit atomic compare-and-swap.
        const CSWAP64 = 1 << 29;
        /// [`Iface::connect`](crate::Iface::connect) needs only the peer's interface address.
        const CONNECT_TO_IFACE = 1 << 32;
        /// Endpoints come in pairs: see [`Iface::create_endpoint`](crate::Iface::create_endpoint).
        const CONNECT_TO_ENDPOINT = 1 << 33;
        /// Other interfaces, in other processes too, can be reached; not only the interface itself.
        const INTER_PROCESS = 1 << 34;
        /// Other hosts can be reached.
        const INTER_HOST = 1 << 35;
        /// Once connected, puts, gets and atomics finish without the target calling progress.
        const ONE_SIDED = 1 << 36;
        /// Remote atomics are atomic against [`Memory::atomic`](crate::Memory::atomic) too.
        const CPU_ATOMICS = 1 << 37;
    }
}

impl Capabilities {
    /// Every kind of active message.
    pub const AM: Self = Self::AM_SHORT.union(Self::AM_BCOPY).union(Self::AM_ZCOPY);
    /// Every kind of put.
    pub const PUT: Self = Self::PUT_SHORT
        .union(Self::PUT_BCOPY)
        .union(Self::PUT_ZCOPY);
    /// Every kind of get.
    pub const GET: Self = Self::GET_SHORT
        .union(Self::GET_BCOPY)
        .union(Self::GET_ZCOPY);
    /// Every atomic from [`ADD32`](Self::ADD32) to [`CSWAP64`](Self::CSWAP64).
    pub const ATOMICS: Self = Self::from_bits_retain(0x3f3f << 16);
    /// Every operation on remote memory.
    pub const REMOTE_MEMORY: Self = Self::PUT.union(Self::GET).union(Self::ATOMICS);
}

/// The size limits of one kind of operation, in bytes. A layout that is lacking has limit zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// For the short layout. For active messages it includes the 8-byte header.
    pub max_short: usize,
    /// For the buffered-copy layout.
    pub max_bcopy: usize,
    /// For the zero-copy layout. For active messages it includes the header.
    pub max_zcopy: usize,
    /// How many pieces one zero-copy operation may have.
    pub max_iov: usize,
}

impl Limits {
    /// Limits with the given values.
    pub const fn new(max_short: usize, max_bcopy: usize, max_zcopy: usize, max_iov: usize) -> Self {
        Self {
            max_short,
            max_bcopy,
            max_zcopy,
            max_iov,
        }
    }
}

/// What the interfaces of one memory domain can do, and roughly how fast.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Attributes {
    /// What works. Operations on remote memory work on regions from
    /// [`Md::allocate`](crate::Md::allocate).
    pub capabilities: Capabilities,
    /// The operations on remote memory that also work when the target came from
    /// [`Md::register`](crate::Md::register).
    pub on_registered_memory: Capabilities,
    /// The kinds of memory that can be registered.
    pub memory_types: Vec<MemoryType>,
    /// Limits of active messages.
    pub am: Limits,
    /// The longest header of a zero-copy active message.
    pub max_am_header: usize,
    /// Limits of puts.
    pub put: Limits,
    /// Limits of gets.
    pub get: Limits,
    /// How many pieces one list may have.
    pub max_list: usize,
    /// An estimate of a short message's one-way time, for choosing among transports.
    pub latency: Duration,
    /// An estimate of the processor time that one send takes.
    pub overhead: Duration,
    /// An estimate of the bandwidth, in bytes per second.
    pub bandwidth: f64,
}

/// A device that a transport can use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The name that opens it.
    pub name: String,
    /// Whether it is a software model of hardware. Such a device is for use only when a user names
    /// it, and its speed says nothing about the real one.
    pub emulated: bool,
    /// Whether it is a network interface or card, and so among those that users choose by name.
    pub is_network: bool,
    /// Among a transport's devices, one of higher priority is preferred whatever its speed.
    pub priority: u8,
    /// The memory that it exists for. Opening one that is not for `Host` starts a GPU's driver, so
    /// do that only for a user who asked for such memory.
    pub memory_type: MemoryType,
}

impl Device {
    /// A real network device called `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            emulated: false,
            is_network: true,
            priority: 0,
            memory_type: MemoryType::Host,
        }
    }

    /// A device called `name` that needs no network, such as the host's memory.
    pub fn local(name: impl Into<String>) -> Self {
        Self {
            is_network: false,
            ..Self::new(name)
        }
    }
}
