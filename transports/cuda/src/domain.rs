//! What the memory domains of both transports share.
#![allow(unsafe_code)]

use std::time::Duration;

use ucrux_ucs::sys::page_size;
use ucrux_uct::{
    Attributes, Capabilities, Error, Limits, MAX_GET_SHORT, Memory, MemoryType, Result, SetupError,
    transport::{Registration, Setup},
};

use crate::{
    Cuda,
    driver::{Facts, Runtime, Source, api::MEMORY_DEVICE},
    memory::address_of,
    pin::Pin,
    queue::{MAX_LIST, Place},
};

ucrux_config::settings! {
    /// The transports `cuda_copy` and `cuda_ipc`.
    pub(crate) struct CudaSettings in ["CUDA_"] {
        /// Whether to offer them.
        enable: bool = "y";
        /// The most operations that one interface has in flight.
        tx_queue_len: u32 = "64", check = |count: &u32| match count {
            1..=1024 => Ok(()),
            _ => Err("from 1 to 1024"),
        };
        /// Whether a kernel copies lists. Without it each piece is a driver call, which is slower
        /// but needs no room beside the program's kernels.
        list_kernel: bool = "y";
    }
}

/// The longest short put and buffered operation.
const MAX_BUFFERED: usize = 8192;
const MAX_IOV: usize = 256;
/// Smaller buffers that share their pages with others are not worth pinning: the driver copies
/// them about as fast.
const WORTH_PINNING: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct Domain {
    pub(crate) runtime: &'static Runtime,
    pub(crate) setup: Setup,
    pub(crate) queue_len: usize,
    pub(crate) has_list_kernel: bool,
}

/// Memory that is ready for copies.
pub(crate) struct Prepared {
    pub(crate) place: Place,
    _pin: Option<Pin>,
}

impl Prepared {
    fn unpinned(place: Place) -> Self {
        Self { place, _pin: None }
    }
}

impl Domain {
    pub(crate) fn open(source: Source, setup: &Setup) -> Result<Self, SetupError> {
        let settings: CudaSettings = setup.config().read()?;
        Ok(Self {
            runtime: source.open()?,
            setup: setup.clone(),
            queue_len: settings.tx_queue_len as usize,
            has_list_kernel: settings.list_kernel,
        })
    }

    pub(crate) fn attributes(more: Capabilities, bandwidth: f64) -> Attributes {
        let copies = Capabilities::PUT | Capabilities::GET;
        let mut attributes = Attributes::default();
        attributes.capabilities = copies
            | more
            | Capabilities::LISTS
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::ONE_SIDED;
        attributes.on_registered_memory = copies;
        attributes.memory_types = vec![MemoryType::Cuda, MemoryType::Host];
        attributes.put = Limits::new(MAX_BUFFERED, MAX_BUFFERED, usize::MAX, MAX_IOV);
        attributes.get = Limits::new(MAX_GET_SHORT, MAX_BUFFERED, usize::MAX, MAX_IOV);
        attributes.max_list = MAX_LIST;
        attributes.latency = Duration::from_micros(8);
        attributes.overhead = Duration::from_micros(3);
        attributes.bandwidth = bandwidth;
        attributes
    }

    pub(crate) fn allocate(&self, len: usize) -> Result<Memory, SetupError> {
        Cuda(self.runtime).allocate(self.runtime.default_gpu(), len)
    }

    /// Finds where `memory` is, and pins nothing.
    fn locate(&self, memory: &Memory) -> Result<Place, SetupError> {
        let (start, len) = (address_of(memory.as_ptr()), memory.len());
        if memory.memory_type() == MemoryType::Cuda {
            return Ok(Place::Gpu(Cuda(self.runtime).locate(start)?.gpu));
        }
        // Unlike managed memory, this would fault when the processor copies it.
        let is_device = |facts: Facts| facts.memory_type == MEMORY_DEVICE && !facts.managed;
        if len > 0 && self.runtime.facts(start).is_ok_and(is_device) {
            let message = format!(
                "{start:#x} was passed as host memory, but is on a GPU; use `Cuda::memory_from_raw`"
            );
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        Ok(Place::Pageable)
    }

    /// Prepares `memory` for one transfer, which is worth neither a pin nor a new context. Something else
    /// may have it pinned and let go meanwhile, but unpinning waits for copies.
    pub(crate) fn prepare_once(&self, memory: &Memory) -> Result<Prepared, SetupError> {
        let place = self.locate(memory)?;
        if place == Place::Pageable && self.runtime.active_gpu().is_none() {
            let message = "this process uses no GPU; register the memory";
            return Err(SetupError::new(Error::NoDevice, message));
        }
        Ok(Prepared::unpinned(place))
    }

    /// Finds device memory's GPU, or pins host memory.
    pub(crate) fn prepare(&self, memory: &Memory) -> Result<Prepared, SetupError> {
        let (place, len) = (self.locate(memory)?, memory.len());
        let has_own_pages = memory.as_ptr().addr().is_multiple_of(page_size());
        if place != Place::Pageable || len == 0 || len < WORTH_PINNING && !has_own_pages {
            return Ok(Prepared::unpinned(place));
        }
        match Pin::new(self.runtime, memory) {
            Ok(pin) => Ok(Prepared {
                place: if pin.addressable {
                    Place::Pinned
                } else {
                    Place::Pageable
                },
                _pin: Some(pin),
            }),
            Err(status) => {
                let cause = self.runtime.api.error("pin host memory", status);
                let reason = format!("{cause}; its copies are slower, and block");
                let allowed = self.setup.fall_back(&reason);
                allowed.map(|()| Prepared::unpinned(Place::Pageable))
            }
        }
    }
}

// SAFETY: its key opens nothing.
unsafe impl Registration for Prepared {
    fn local_key(&self) -> u64 {
        self.place.to_bits()
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        key.extend([0; 16]);
    }

    fn revoke(&mut self) -> Result<()> {
        Ok(())
    }
}
