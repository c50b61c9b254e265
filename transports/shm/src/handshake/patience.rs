//! How long a handshake waits for room among the files in flight.

use std::time::{Duration, Instant};

use ucrux_uct::{Error, SetupError};

/// The kernel limits the files in all of a user's sockets together, so other programs can hold up a
/// handshake for as long as they like.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    timeout: Duration,
    since: Option<Instant>,
}

impl Patience {
    pub(crate) fn new(timeout: Duration) -> Self {
        let since = None;
        Self { timeout, since }
    }

    /// Notes that there was no room, and fails if there has been none for too long.
    pub(crate) fn wait(&mut self) -> Result<(), SetupError> {
        if self.since.get_or_insert_with(Instant::now).elapsed() <= self.timeout {
            return Ok(());
        }
        let message = "this user's processes have had more files in flight than the open-file \
                       limit allows for all of SHM_FILES_TIMEOUT; raise it with `ulimit -n`";
        Err(SetupError::new(Error::LimitReached, message))
    }
}
