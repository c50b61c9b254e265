//! What a transport is opened with.

use std::{
    any::Any,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ucrux_config::{Bytes, Config};
use ucrux_ucs::lock;

use crate::{Error, SetupError};

/// The settings for one memory domain, and its record of slower paths. Clones share the record.
#[derive(Clone, Debug)]
pub struct Setup(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    config: Config,
    strict: bool,
    is_further_device: bool,
    fallbacks: Mutex<Fallbacks>,
    context_state: ContextState,
}

/// What the transports of one context share: at most one value of each type.
pub(crate) type ContextState = Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>;

#[derive(Debug, Default)]
struct Fallbacks {
    reasons: Vec<String>,
    taken: u64,
}

impl Setup {
    pub(crate) fn new(
        config: Config,
        strict: bool,
        is_further_device: bool,
        context_state: ContextState,
    ) -> Self {
        Self(Arc::new(Shared {
            config,
            strict,
            is_further_device,
            fallbacks: Mutex::default(),
            context_state,
        }))
    }

    /// The settings' values.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The context's one `T`, through which its transports can share a device.
    #[doc(hidden)]
    pub fn of_context<T: Any + Default + Send + Sync>(&self) -> Arc<T> {
        let mut values = lock(&self.0.context_state);
        let known = values.iter().find_map(|it| Arc::clone(it).downcast().ok());
        known.unwrap_or_else(|| {
            let new = Arc::<T>::default();
            values.push(new.clone());
            new
        })
    }

    /// Whether the transport's best device is open already. A transport that the kernel routes must then
    /// keep to this one, or refuse it as `Unsupported`.
    pub fn is_further_device(&self) -> bool {
        self.0.is_further_device
    }

    /// Asks leave to take a slower path. `reason` says what is slower, why, and what would fix it.
    /// Each distinct reason is logged and kept, so leave out what varies, such as addresses.
    ///
    /// # Errors
    ///
    /// `Unsupported` in strict mode.
    pub fn fall_back(&self, reason: &str) -> Result<(), SetupError> {
        if self.0.strict {
            let message = format!("{reason} (STRICT=y forbids slower paths)");
            return Err(SetupError::new(Error::Unsupported, message));
        }
        let mut fallbacks = self.fallbacks();
        fallbacks.taken += 1;
        if !fallbacks.reasons.iter().any(|known| known == reason) {
            fallbacks.reasons.push(reason.to_owned());
            drop(fallbacks);
            tracing::warn!("{reason}");
        }
        Ok(())
    }

    pub(crate) fn reasons(&self) -> Vec<String> {
        self.fallbacks().reasons.clone()
    }

    pub(crate) fn fallbacks_taken(&self) -> u64 {
        self.fallbacks().taken
    }

    fn fallbacks(&self) -> MutexGuard<'_, Fallbacks> {
        let fallbacks = self.0.fallbacks.lock();
        fallbacks.unwrap_or_else(PoisonError::into_inner)
    }
}

/// The `for_ucx` check of a segment size. UCX works with smaller segments than the protocol layer,
/// which would leave such a transport out.
#[doc(hidden)]
pub fn check_ucx_segment(size: &Bytes) -> Result<(), &'static str> {
    (size.0 >= 1024).then_some(()).ok_or("at least 1k")
}
