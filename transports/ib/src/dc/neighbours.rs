//! Recent answers on how to reach a port.
//!
//! On RoCE, asking is a system call that waits up to a second for a silent host, in the middle of
//! progress. All ranks of a host share one answer, be it a failure.

use std::time::{Duration, Instant};

use ahash::AHashMap;
use ucrux_uct::{Error, SetupError};

use crate::{
    mlx5::Vector,
    path::{Location, Path},
};

/// Short, since a host may come back, or its address move to another card.
const LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Neighbours {
    answers: AHashMap<Location, Result<Vector, (Error, String)>>,
    /// When all of them are forgotten.
    expiry: Option<Instant>,
}

impl Neighbours {
    pub(super) fn resolve(
        &mut self,
        to: Location,
        path: &Path,
        now: Instant,
    ) -> Result<Vector, SetupError> {
        if self.expiry.is_none_or(|expiry| now >= expiry) {
            self.answers.clear();
            self.expiry = Some(now + LIFETIME);
        }
        let answer = self.answers.entry(to).or_insert_with(|| {
            Vector::resolve(path, to).map_err(|error| {
                let (port, gid) = (&path.port.name, std::net::Ipv6Addr::from(to.gid));
                let message = format!(
                    "{port} cannot reach {gid}: {error}; check the routes, and IB_GID_INDEX"
                );
                tracing::warn!("{message}");
                (error.kind(), message)
            })
        });
        (answer.as_ref().copied()).map_err(|(kind, message)| SetupError::new(*kind, message))
    }
}
