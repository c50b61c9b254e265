//! The keys that let a peer read a cached registration, each for one transfer.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Mutex, OnceLock},
};

use ucrux_rdma_core_sys::{IBV_ACCESS_MW_BIND, IBV_DEVICE_MEM_WINDOW};
use ucrux_ucs::lock;
use ucrux_uct::{Error, Result, SetupError};

use crate::{
    path::Path,
    verbs::{Binder, MemoryRegion, Window},
};

/// A memory domain's windows.
pub(crate) struct Windows {
    pool: Mutex<Pool>,
    /// Why there are none, or no more.
    refusal: OnceLock<SetupError>,
    /// Dropped last, since it has the protection domain.
    path: Arc<Path>,
}

#[derive(Default)]
struct Pool {
    /// `None` until the first transfer, and after a failure.
    binder: Option<Binder>,
    /// Allocating one takes the card's firmware.
    unbound: VecDeque<Window>,
}

impl Windows {
    pub(crate) fn new(path: &Arc<Path>) -> Arc<Self> {
        let windows = Self {
            pool: Mutex::default(),
            refusal: OnceLock::new(),
            path: Arc::clone(path),
        };
        if windows.region_rights() == 0 {
            let message = format!("{} has no memory windows", path.port.name);
            let _ = (windows.refusal).set(SetupError::new(Error::Unsupported, message));
        }
        Arc::new(windows)
    }

    /// The access flags of a cached registration.
    pub(crate) fn region_rights(&self) -> u32 {
        let has_windows = self.path.port.device.device_cap_flags & IBV_DEVICE_MEM_WINDOW != 0;
        u32::from(has_windows) * IBV_ACCESS_MW_BIND
    }

    /// Fails if it is known that no window can open `len` bytes.
    pub(crate) fn check(&self, len: usize) -> Result<(), SetupError> {
        if len > Window::MAX_LEN {
            let message = "a memory window has at most 2 GiB";
            return Err(SetupError::new(Error::Unsupported, message));
        }
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }

    /// Whether the card binds windows, as far as is known.
    pub(crate) fn is_usable(&self) -> bool {
        self.refusal.get().is_none()
    }

    /// Lets peers read `bytes` of `region`, which must outlive the result.
    pub(crate) fn open(
        self: &Arc<Self>,
        region: &MemoryRegion,
        bytes: Range<usize>,
    ) -> Result<Opening, SetupError> {
        let unbound = lock(&self.pool).unbound.pop_front();
        let mut window = unbound.map_or_else(|| Window::new(&self.path.port), Ok)?;
        self.bind(&mut window, region, bytes)?;
        let (window, windows) = (Some(window), Arc::clone(self));
        Ok(Opening { window, windows })
    }

    fn unbind(&self, window: &mut Window, region: &MemoryRegion) -> Result<(), SetupError> {
        self.bind(window, region, 0..0)
    }

    fn bind(
        &self,
        window: &mut Window,
        region: &MemoryRegion,
        bytes: Range<usize>,
    ) -> Result<(), SetupError> {
        let mut pool = lock(&self.pool);
        self.check(bytes.len())?;
        let new = || Binder::new(&self.path.port, self.path.qp_attributes());
        let mut binder = pool.binder.take().map_or_else(new, Ok)?;
        (binder.bind(window, region, bytes)).inspect_err(|it| _ = self.refusal.set(it.clone()))?;
        pool.binder = Some(binder);
        Ok(())
    }
}

/// A window that is bound. Dropping it destroys the window.
pub(crate) struct Opening {
    /// `None` once it is closed.
    window: Option<Window>,
    windows: Arc<Windows>,
}

impl Opening {
    pub(crate) fn key(&self) -> u32 {
        self.window.as_ref().map_or(0, Window::key)
    }

    /// Ends its key to `region`. After a failure it may be called again.
    pub(crate) fn close(&mut self, region: &MemoryRegion) -> Result<()> {
        let Some(mut window) = self.window.take() else {
            return Ok(());
        };
        if window.is_worn_out() || self.windows.unbind(&mut window, region).is_err() {
            return window.destroy().inspect_err(|_| self.window = Some(window));
        }
        lock(&self.windows.pool).unbound.push_back(window);
        Ok(())
    }
}
