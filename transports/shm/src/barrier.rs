//! A memory barrier whose whole cost falls on the side that rarely needs it.

use rustix::thread::{MembarrierCommand, membarrier};
use ucrux_config::Ternary;
use ucrux_uct::{Error, SetupError, transport::Setup};

/// Proof that this process both issues and obeys heavy barriers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeavyBarrier(());

impl HeavyBarrier {
    pub(crate) fn register(wanted: Ternary, setup: &Setup) -> Result<Option<Self>, SetupError> {
        if wanted == Ternary::No {
            return Ok(None);
        }
        let Err(error) = membarrier(MembarrierCommand::RegisterGlobalExpedited) else {
            return Ok(Some(Self(())));
        };
        let reason = format!(
            "shm pays a locked instruction per message, because membarrier failed: {error}; \
             allow that system call, or set SHM_MEMBARRIER=n"
        );
        if wanted == Ternary::Yes {
            return Err(SetupError::new(Error::Unsupported, reason));
        }
        setup.fall_back(&reason).map(|()| None)
    }

    /// Acts as a full fence on every running thread of every registered process. It fails only if
    /// a filter has forbidden the call since registration.
    pub(crate) fn issue(self) -> bool {
        membarrier(MembarrierCommand::GlobalExpedited).is_ok()
    }
}
