//! The tests of the protocol layer. Their traffic is that of `ucx_perftest`, and so are their calls:
//! every operation has a completion, unless `--inject` asks otherwise.

mod link;
mod loops;
mod outstanding;
mod slots;

use ucrux::ucp::MemoryType;

use super::{MemoryTypes, Observer, Params, session::Session};
use crate::{Failure, Result};
pub(super) use link::Link;

/// What a test does to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Tag,
    SyncTag,
    Message,
    Stream,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
}

impl Kind {
    fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::Add | Self::FetchAdd | Self::Swap | Self::CompareSwap
        )
    }
}

/// More would only measure the allocator, and lets a client make a server allocate without bound.
const MAX_OUTSTANDING: usize = 1 << 16;

pub(super) const CHOOSES_ITS_PATH: &str =
    "chooses its own path; instead of -x and -d, set UCRUX_TLS and UCRUX_NET_DEVICES";

fn memory_types(params: &Params) -> MemoryTypes {
    params.memory.unwrap_or(MemoryTypes::both(MemoryType::Host))
}

pub(super) fn validate(kind: Kind, ping_pong: bool, params: &Params) -> Result<()> {
    let size = params.size();
    let problem = match kind {
        _ if params.transport.is_some() || params.device.is_some() => CHOOSES_ITS_PATH,
        _ if kind.is_atomic() && memory_types(params).receive != MemoryType::Host => {
            "needs a target in host memory (-m)"
        }
        _ if params.outstanding > MAX_OUTSTANDING => "allows at most 65536 for -O",
        _ if params.verify
            && size.saturating_mul(params.outstanding.max(32)) > Params::MAX_SIZE =>
        {
            "needs a smaller -s or -O to verify, since each operation then has its own buffer"
        }
        _ if params.inject && !matches!(kind, Kind::Tag | Kind::Message | Kind::Put) => {
            "takes no --inject"
        }
        _ if params.probe && !matches!(kind, Kind::Tag | Kind::SyncTag) => "takes no -U",
        _ if params.stride != 0
            && (params.verify || params.sizes.iter().any(|&it| it > params.stride)) =>
        {
            "needs a distance (-i) of at least each size, and no --verify"
        }
        _ if params.stride.saturating_mul(params.sizes.len()) > Params::MAX_SIZE => {
            "needs a smaller distance (-i)"
        }
        Kind::Put | Kind::Get | Kind::Stream if size == 0 => "needs a size (-s) of at least 1",
        Kind::Put if ping_pong && params.sleep => "watches memory, which wakes nobody; use -E poll",
        Kind::Put if ping_pong && params.sizes.len() > 1 => "needs one size (-s), not a list",
        _ if kind.is_atomic() && !matches!(size, 4 | 8) => "needs a size (-s) of 4 or 8",
        _ => return Ok(()),
    };
    Err(Failure::usage(format_args!("{} {problem}", params.test)))
}

pub(super) fn run(kind: Kind, session: &Session<'_>, observer: Observer<'_>) -> Result<()> {
    let link = Link::connect(session)?;
    session.measure(&link, &mut loops::Side::new(kind, &link)?, observer)
}
