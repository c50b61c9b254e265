//! The driver and its GPUs.
#![allow(unsafe_code)]

pub(crate) mod api;
mod context;
#[cfg(feature = "testing")]
pub(crate) mod double;
#[cfg(feature = "testing")]
pub(crate) mod program;

use std::{
    ffi::CStr,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError, atomic::AtomicUsize},
};

use api::{Api, Handle, MEMORY_HOST, Status, attribute, output};
pub(crate) use context::{Context, Entered, PerContext};
use ucrux_config::Config;
use ucrux_ucs::sys::Origin;
use ucrux_uct::{Device, Error, MemoryType, SetupError};

use crate::{domain::CudaSettings, ipc::Retired, pin::Pins};

/// Which driver a transport uses.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Source {
    #[default]
    System,
    /// The same, left for the program or the first copy to start.
    OnDemand,
    #[cfg(feature = "testing")]
    Double,
}

impl Source {
    /// One device stands for every GPU, since counting them would start the driver.
    pub(crate) fn devices(self, config: &Config) -> Result<Vec<Device>, SetupError> {
        let mut device = Device::local("cuda");
        device.memory_type = MemoryType::Cuda;
        match self {
            Self::System | Self::OnDemand => {
                Api::system()?;
                if !config.read::<CudaSettings>()?.enable {
                    let message = "CUDA_ENABLE=n turns CUDA off; unset it";
                    return Err(SetupError::new(Error::NoDevice, message));
                }
            }
            #[cfg(feature = "testing")]
            Self::Double => {}
        }
        Ok(vec![device])
    }

    pub(crate) fn open(self) -> Result<&'static Runtime, SetupError> {
        static SYSTEM: OnceLock<Runtime> = OnceLock::new();
        let (runtime, api) = match self {
            Self::System | Self::OnDemand => (&SYSTEM, Api::system()?),
            #[cfg(feature = "testing")]
            Self::Double => {
                static DOUBLE: OnceLock<Runtime> = OnceLock::new();
                (&DOUBLE, &double::functions::API)
            }
        };
        let runtime = runtime.get_or_init(|| Runtime::new(api));
        if !matches!(self, Self::OnDemand) {
            runtime.start()?;
        }
        Ok(runtime)
    }
}

/// What a process knows of its driver. It is never torn down.
pub(crate) struct Runtime {
    pub(crate) api: &'static Api,
    started: OnceLock<Result<Started, SetupError>>,
    pub(crate) pins: Pins,
    pub(crate) retired: Retired,
}

struct Started {
    gpus: Vec<Gpu>,
    origin: Origin,
}

pub(crate) struct Gpu {
    pub(crate) name: String,
    /// The same in every process, unlike the GPU's number.
    pub(crate) uuid: [u64; 2],
    /// The primary context's handle; zero until ucrux first uses the GPU.
    retained: AtomicUsize,
    /// For copies that are waited for.
    stream: PerContext<Handle>,
    pub(crate) kernel: PerContext<Result<Handle, Status>>,
}

/// What the driver knows about an address. An unknown one has no memory type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub(crate) memory_type: u64,
    pub(crate) gpu: usize,
    pub(crate) context: Handle,
    /// Names its allocation, and is never used again in this process.
    pub(crate) buffer: u64,
    pub(crate) base: u64,
    pub(crate) size: u64,
    pub(crate) exportable: bool,
    pub(crate) managed: bool,
}

impl Facts {
    /// Whether the allocation holds all `len` bytes at `address`.
    pub(crate) fn covers(&self, address: u64, len: usize) -> bool {
        let offset = address.checked_sub(self.base);
        let end = offset.and_then(|offset| offset.checked_add(len as u64));
        end.is_some_and(|end| end <= self.size)
    }
}

impl Started {
    fn new(api: &'static Api) -> Result<Self, SetupError> {
        // SAFETY: each call gets room for what it stores.
        let describe = |ordinal| unsafe {
            let mut name = [0_u8; 256];
            (api.device_name)(name.as_mut_ptr().cast(), 255, ordinal).ok()?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
            Ok(Gpu {
                name: name.to_string_lossy().into_owned(),
                uuid: output(|uuid| (api.device_uuid)(uuid, ordinal))?,
                retained: AtomicUsize::new(0),
                stream: PerContext::default(),
                kernel: PerContext::default(),
            })
        };
        // SAFETY: as above.
        let count = unsafe {
            let started = (api.init)(0).ok();
            started.and_then(|()| output(|count| (api.device_count)(count)))
        };
        // With no GPU, starting fails; so there is a GPU 0.
        let gpus = count.and_then(|count| (0..count.max(1)).map(describe).collect());
        let gpus = gpus.map_err(|status| {
            let cause = api.error("start the CUDA driver", status);
            let fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
            SetupError::new(Error::NoDevice, format_args!("{cause}; {fix}"))
        })?;
        let origin = Origin::current();
        Ok(Self { gpus, origin })
    }
}

impl Runtime {
    fn new(api: &'static Api) -> Self {
        Self {
            api,
            started: OnceLock::new(),
            pins: Pins::default(),
            retired: Retired::default(),
        }
    }

    /// Starts the driver if need be, and gives its GPUs.
    pub(crate) fn start(&self) -> Result<&[Gpu], SetupError> {
        let started = self.started.get_or_init(|| Started::new(self.api));
        let started = started.as_ref().map_err(Clone::clone)?;
        if started.origin.is_inherited() {
            let message = "CUDA cannot be used after a fork from a process that has used it; \
                           fork earlier, or start a new program";
            return Err(SetupError::new(Error::NoDevice, message));
        }
        Ok(&started.gpus)
    }

    /// The GPUs, or none until something in this process has started the driver.
    pub(crate) fn gpus(&self) -> &[Gpu] {
        // SAFETY: the call stores one integer.
        let has_started = || output(|count| unsafe { (self.api.device_count)(count) }).is_ok();
        match self.started.get().is_some() || has_started() {
            true => self.start().unwrap_or_default(),
            false => &[],
        }
    }

    /// A new stream of the current GPU, which waits for no other.
    pub(crate) fn new_stream(&self, _: &Entered) -> Result<Handle, Status> {
        // SAFETY: the call stores one handle.
        output(|stream| unsafe { (self.api.create_stream)(stream, api::STREAM_NON_BLOCKING) })
    }

    /// Lets `enqueue` put work on a stream of `gpu`, and waits for it.
    pub(crate) fn run(
        &self,
        gpu: usize,
        enqueue: impl FnOnce(Handle) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let entered = self.enter(gpu)?;
        let stream =
            (self.gpus()[gpu].stream).get_or_make(&entered, || self.new_stream(&entered))?;
        // After a failure, a part may have been enqueued.
        let enqueued = enqueue(stream);
        // SAFETY: the stream lives as long as its context.
        enqueued.and(unsafe { (self.api.wait_for_stream)(stream) }.ok())
    }

    /// Enqueues a copy. The driver refuses one that runs out of a pinned range, ucrux's or the
    /// program's, so such a copy is made in parts.
    ///
    /// # Safety
    ///
    /// `stream` must be the current GPU's, and the ranges valid until it has made the copy.
    pub(crate) unsafe fn copy(
        &self,
        (mut to, mut from, mut len): (u64, u64, usize),
        stream: Handle,
    ) -> Result<(), Status> {
        let pins = self.pins.read();
        let to_edge = |address| pins.to_edge(address).min(self.pinned_room(address));
        while len > 0 {
            let part = (len as u64).min(to_edge(to)).min(to_edge(from));
            // SAFETY: the caller vouches for the ranges.
            unsafe { (self.api.copy)(to, from, part as usize, stream) }.ok()?;
            (to, from, len) = (to + part, from + part, len - part as usize);
        }
        Ok(())
    }

    /// How far it is from `address` to the end of the pinned range that holds it, if one does.
    fn pinned_room(&self, address: u64) -> u64 {
        let pinned = (self.facts(address).ok())
            .filter(|facts| facts.memory_type == MEMORY_HOST && facts.covers(address, 1));
        pinned.map_or(u64::MAX, |facts| facts.base + facts.size - address)
    }

    /// Enqueues a copy from the second of `gpus` to the first. Without peer access, a plain copy does
    /// not reach pools and mapped ranges on another GPU.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    pub(crate) unsafe fn copy_between(
        &self,
        gpus: [usize; 2],
        (to, from, len): (u64, u64, usize),
        stream: Handle,
    ) -> Result<(), Status> {
        let [target, source] = [self.context(gpus[0])?, self.context(gpus[1])?];
        // SAFETY: the caller vouches for the ranges.
        unsafe { (self.api.copy_between)(to, target.handle, from, source.handle, len, stream) }.ok()
    }

    fn attributes<const N: usize>(
        &self,
        asked: [u32; N],
        address: u64,
    ) -> Result<[u64; N], Status> {
        let mut values = [0; N];
        let places = values.each_mut().map(std::ptr::from_mut);
        // SAFETY: no attribute is wider than its place. Narrower ones fill its low bytes.
        unsafe { (self.api.pointer_attributes)(N as u32, asked.as_ptr(), places.as_ptr(), address) }
            .ok()
            .map(|()| values)
    }

    pub(crate) fn facts(&self, address: u64) -> Result<Facts, Status> {
        use attribute::*;
        let asked = [
            MEMORY_TYPE,
            DEVICE_ORDINAL,
            CONTEXT,
            BUFFER_ID,
            RANGE_START,
            RANGE_SIZE,
            IPC_CAPABLE,
            IS_MANAGED,
        ];
        let [
            memory_type,
            gpu,
            context,
            buffer,
            base,
            size,
            exportable,
            managed,
        ] = self.attributes(asked, address)?;
        Ok(Facts {
            memory_type,
            gpu: gpu as usize,
            context: Handle(context as usize),
            buffer,
            base,
            size,
            exportable: exportable != 0,
            managed: managed != 0,
        })
    }

    /// Whether the current GPU's kernels see pinned memory at its host address.
    pub(crate) fn is_addressable(&self, address: u64, _: &Entered) -> bool {
        self.attributes([attribute::DEVICE_POINTER], address) == Ok([address])
    }

    /// Logs a failure on the data path, whose error has no room for words.
    #[cold]
    pub(crate) fn report(&self, action: &str, status: Status) -> Error {
        let error = self.api.error(action, status);
        tracing::warn!("{error}");
        error.kind()
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
