//! One API for active messages, remote memory access and atomics, over every transport that joins
//! two processes.
//!
//! ```
//! use std::{cell::Cell, rc::Rc};
//! use ucrux::uct::{AmId, Worker};
//!
//! const GREETING: AmId = AmId::new(0);
//!
//! let context = ucrux::builder().build()?;
//! let worker = Worker::new(&context)?;
//! let iface = worker.open_iface(&context.open_md("self", "memory")?)?;
//!
//! let greeted = Rc::new(Cell::new(false));
//! let flag = Rc::clone(&greeted);
//! iface.set_am_handler(GREETING, move |message| {
//!     flag.set(message.split_header() == Some((7, b"hello")));
//! });
//!
//! // A peer would get these bytes from you, and connect with `Address::from_bytes`.
//! let endpoint = iface.connect(iface.address())?;
//! endpoint.am_short(GREETING, 7, b"hello")?;
//! while !greeted.get() {
//!     worker.progress();
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Module | For |
//! |---|---|
//! | [`ucp`] | Most programs: connecting, tags, messages of any size, futures |
//! | [`uct`] | One transport at a time, as above; and [adding a transport](uct::transport) |
//! | [`config`] | Reading, changing and declaring settings |
//! | [`transports`] | The transports that [`builder`] includes |
//! | [`block_pool`] | Buffers in memory that is registered once |
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `rdma` | yes | The transports `dc_mlx5`, `rc_mlx5` and `rc_verbs` |
//! | `softnic` | yes | The software adapter `softnic0:1`, as a device of those three |
//! | `cuda` | yes | GPU memory, and the transports `cuda_copy` and `cuda_ipc` |
//! | `tokio` | no | Workers that tokio drives, and byte streams with its traits |
//!
//! What this crate's documentation shows is the stable API. Hidden items, `testing` features, and
//! whatever else the `ucrux-*` packages export may change in any release.

pub mod ucp;

pub use ucrux_config as config;
#[cfg(feature = "cuda")]
pub use ucrux_cuda::Cuda;
pub use ucrux_ucs::block_pool;
pub use ucrux_uct as uct;

/// The built-in transports, for a context that should have only some of them.
pub mod transports {
    #[cfg(feature = "cuda")]
    pub use ucrux_cuda::{CudaCopy, CudaIpc};
    #[cfg(feature = "rdma")]
    pub use ucrux_ib::{DcMlx5, Emulator, RcMlx5, RcVerbs};
    pub use ucrux_loopback::Loopback;
    pub use ucrux_shm::Shm;
    pub use ucrux_tcp::Tcp;

    #[cfg(feature = "softnic")]
    pub use ucrux_softnic::SOFTNIC;
}

/// A builder of a context with every built-in transport, and the environment's settings.
pub fn builder() -> uct::ContextBuilder {
    let builder = uct::Context::builder()
        .settings(ucp::SETTINGS)
        .settings(<ucrux_async::event::EventSettings as config::Settings>::GROUP)
        .transport(transports::Loopback::new())
        .transport(transports::Shm::new())
        .transport(transports::Tcp::new());
    #[cfg(feature = "softnic")]
    let builder = builder
        .transport(transports::RcMlx5::with_emulator(&transports::SOFTNIC))
        .transport(transports::DcMlx5::with_emulator(&transports::SOFTNIC))
        .transport(transports::RcVerbs::with_emulator(&transports::SOFTNIC));
    #[cfg(all(feature = "rdma", not(feature = "softnic")))]
    let builder = builder
        .transport(transports::RcMlx5::new())
        .transport(transports::DcMlx5::new())
        .transport(transports::RcVerbs::new());
    #[cfg(feature = "cuda")]
    let builder = builder
        .transport(transports::CudaCopy::new())
        .transport(transports::CudaIpc::new());
    builder
}

/// The manual's examples, as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/ucp.md")]
    struct Ucp;
    #[doc = include_str!("../docs/async.md")]
    struct Async;
    #[doc = include_str!("../docs/block-pool.md")]
    struct BlockPool;
    #[cfg(feature = "cuda")]
    #[doc = include_str!("../docs/gpu.md")]
    struct Gpu;
    #[doc = include_str!("../docs/writing-a-transport.md")]
    struct WritingATransport;
}
