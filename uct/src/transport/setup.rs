//! What a transport is opened with.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ucrux_config::{Bytes, Config};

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
}

#[derive(Debug, Default)]
struct Fallbacks {
    reasons: Vec<String>,
    taken: u64,
}

impl Setup {
    pub(crate) fn new(config: Config, strict: bool, is_further_device: bool) -> Self {
        Self(Arc::new(Shared {
            config,
            strict,
            is_further_device,
            fallbacks: Mutex::default(),
        }))
    }

    /// The settings' values.
    pub fn config(&self) -> &Config {
        &self.0.config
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
