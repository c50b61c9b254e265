//! `FI_HMEM`: whether a caller gets CUDA memory.
#![cfg_attr(not(feature = "testing"), allow(unreachable_pub))]

use ucrux::{
    config::Config,
    ucp::{self, Hints, MemoryType},
    uct::Capabilities,
};

use crate::{
    abi::version,
    error::{NO_MATCH, Result, ensure},
};

/// Older callers take `FI_HMEM` to mean that the card moves the bytes, without calls into CUDA.
const STAGING_SINCE: u32 = version(1, 18);

/// What the decision depends on.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    /// Whether the caller's capabilities have `FI_HMEM`.
    pub requested: bool,
    /// The version of the API that the caller was written for.
    pub api: u32,
    /// Whether a context opens for CUDA memory.
    pub cuda_works: bool,
    /// Whether one of that context's network cards registers CUDA memory.
    pub card_reads_device_memory: bool,
    /// The setting `USE_DEVICE_RDMA`.
    pub use_device_rdma: bool,
}

impl Circumstances {
    /// Whether the provider offers `FI_HMEM`.
    pub fn allow_hmem(self) -> bool {
        let is_direct = self.card_reads_device_memory && self.use_device_rdma;
        self.requested && self.cuda_works && (self.api >= STAGING_SINCE || is_direct)
    }
}

/// Opens a context for host memory, and for CUDA memory if that is `requested`. Only then does the
/// driver start.
pub(crate) fn open_context(requested: bool, api: u32) -> Result<ucp::Context> {
    let config = Config::from_env().map_err(ucp::SetupError::from)?;
    let transports = driver::builder().config(config).build()?;
    let mut hints = Hints::default();
    if !requested {
        return Ok(ucp::Context::with_hints(&transports, &hints)?);
    }
    hints.memory_types.push(MemoryType::Cuda);
    // Callers try `FI_HMEM` first and then do without, so a refusal is no cause for a warning.
    let context = ucp::Context::with_hints(&transports, &hints)
        .inspect_err(|error| tracing::info!("FI_HMEM is not offered: {error}"))
        .ok();
    let with_card = context.as_ref().filter(|it| card_reads_device_memory(it));
    let worker = with_card.map(ucp::Worker::new).transpose()?;
    let circumstances = Circumstances {
        requested,
        api,
        cuda_works: context.is_some(),
        card_reads_device_memory: with_card.is_some(),
        use_device_rdma: worker.is_some_and(|it| it.uses_device_rdma()),
    };
    if circumstances.cuda_works && !circumstances.allow_hmem() {
        tracing::info!(
            "FI_HMEM is not offered: before API version 1.18 it needs a card that reads GPU \
             memory, and USE_DEVICE_RDMA=y"
        );
    }
    ensure(circumstances.allow_hmem(), NO_MATCH)?;
    context.ok_or(NO_MATCH)
}

fn card_reads_device_memory(context: &ucp::Context) -> bool {
    let devices = context.offer().devices.iter();
    let mut domains = devices.flat_map(|(name, device)| context.transports().open_md(name, device));
    domains.any(|md| {
        let attributes = md.attributes();
        attributes.capabilities.contains(Capabilities::INTER_HOST)
            && attributes.memory_types.contains(&MemoryType::Cuda)
    })
}

#[cfg(feature = "testing")]
pub(crate) use crate::testing as driver;

#[cfg(not(feature = "testing"))]
pub(crate) mod driver {
    pub(crate) use ucrux::builder;

    pub(crate) fn cuda() -> Result<ucrux::Cuda, ucrux::ucp::SetupError> {
        ucrux::Cuda::get()
    }
}
