//! The tests that time an [ordinary application](crate::app).
//!
//! `ucx_perftest` has nothing like them. So that there is something to compare with, the same loops
//! run on either library: `on_ucrux` and `on_ucx` hold the calls, and nothing else differs.

mod libucp;
mod loops;
mod on_ucrux;
mod on_ucx;

use super::{
    Observer, Params,
    session::{Engine, Role, Session},
};
use crate::{Failure, Result, app::WORD};
use loops::Side;
use on_ucrux::OnUcrux;
use on_ucx::OnUcx;

/// What the loops need of a library. An operation names its buffer by a slot, which the caller
/// leaves alone until every operation has completed.
trait Library: Engine {
    /// Fills the buffer with the words that count up from `first`, and sends it.
    fn send(&self, tag: u64, slot: usize, first: u64) -> Result<()>;

    fn receive(&self, tag: u64, slot: usize) -> Result<()>;

    /// Whether every operation has completed.
    fn is_idle(&self) -> bool;

    /// Fails if a completed operation did.
    fn result(&self) -> Result<()>;

    /// Checks that the buffer has `size` bytes, in words that count up from `first`.
    fn check_payload(&self, slot: usize, size: usize, first: u64) -> Result<()>;
}

/// How many messages a stream sends between acknowledgements. Each has its own buffer, so there are
/// fewer of long ones.
pub(super) fn window(size: usize) -> usize {
    if size > 64 << 10 { 8 } else { 64 }
}

pub(super) fn validate(params: &Params) -> Result<()> {
    let size = params.size();
    let problem = if params.transport.is_some() || params.device.is_some() {
        super::ucp::CHOOSES_ITS_PATH
    } else if params.sizes.len() != 1 || size == 0 || !size.is_multiple_of(WORD) {
        "needs one size (-s), a multiple of 8"
    } else if size > Params::MAX_SIZE / window(size) {
        "allows at most 256 MiB for -s"
    } else if params.outstanding != 0 || params.memory.is_some() || params.wildcard || params.sleep
    {
        "is one fixed program; leave out -O, -m, -C and -E"
    } else {
        return Ok(());
    };
    Err(Failure::usage(format_args!("{} {problem}", params.test)))
}

pub(super) fn run(session: &Session<'_>, observer: Observer<'_>) -> Result<()> {
    let params = session.params;
    if session.role == Role::Loopback {
        return Err(Failure::usage(format_args!(
            "{} needs two processes; leave out -l",
            params.test
        )));
    }
    // Neither library must be given the other's address.
    let is_on_ucx = [u8::from(params.libucp.is_some())];
    if session.exchange(&is_on_ucx)? != is_on_ucx {
        return Err(Failure::new("give --libucp to both sides, or to neither"));
    }
    let sizes = loops::buffer_sizes(session);
    match &params.libucp {
        None => measure(session, &OnUcrux::connect(session, sizes)?, observer),
        Some(path) => measure(session, &OnUcx::connect(session, path, sizes)?, observer),
    }
}

fn measure(session: &Session<'_>, library: &impl Library, observer: Observer<'_>) -> Result<()> {
    session.measure(library, &mut Side { session, library }, observer)
}
