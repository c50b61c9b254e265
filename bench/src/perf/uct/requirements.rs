//! What a test needs of its parameters and of its transport.

use ucrux::uct::{Capabilities as Can, Limits, Md, MemoryType};

use super::{Kind, SEQUENCE_LEN, header_len, memory_types};
use crate::{
    Failure, Result,
    perf::{
        Layout, Params,
        session::{Role, Session},
    },
};

pub(in crate::perf) fn validate(kind: Kind, params: &Params) -> Result<()> {
    let (size, header) = (params.size(), header_len(params));
    let first_piece = params.sizes.first().copied().unwrap_or(0);
    let is_atomic = !matches!(kind, Kind::Message | Kind::Put | Kind::Get);
    let problem = match (kind, params.layout) {
        _ if params.transport.is_none() || params.device.is_none() => {
            "needs a transport (-x) and a device (-d); `ucrux info` lists them"
        }
        _ if size == 0 => "needs a size (-s) of at least 1",
        _ if is_atomic && !matches!(size, 4 | 8) => "needs a size (-s) of 4 or 8",
        (_, Layout::Bcopy | Layout::Zcopy) if is_atomic => "needs the layout (-D) short",
        (Kind::Message, _) if size < SEQUENCE_LEN => "needs a size (-s) of at least 8",
        (Kind::Message, _) if params.window == 0 => "needs a window (-W) of at least 1",
        (Kind::Message, Layout::Short) if header != SEQUENCE_LEN => {
            "needs a header (-H) of 8 in the layout short"
        }
        (Kind::Message, Layout::Zcopy) if header > first_piece => {
            "needs a header (-H) that fits in the first size of -s"
        }
        _ => return Ok(()),
    };
    Err(Failure::usage(format_args!("{} {problem}", params.test)))
}

/// Opens the test's transport, unless its attributes rule the test out.
pub(super) fn open(kind: Kind, session: &Session<'_>) -> Result<Md> {
    let params = session.params;
    let [transport, device] =
        [&params.transport, &params.device].map(|name| name.as_deref().unwrap_or_default());
    let mut md = session.context.open_md(transport, device)?;
    if transport == "tcp" && md.attributes().capabilities.contains(Can::INTER_HOST) {
        // Otherwise the routing table could have another device measured.
        let mut config = session.context.config().clone();
        config.set("NET_DEVICES", device);
        md = (ucrux::builder().config(config).build()?).open_md(transport, device)?;
    }
    match obstacle(kind, session, &md) {
        Some(obstacle) => Err(Failure::new(format_args!("{transport} {obstacle}"))),
        None => Ok(md),
    }
}

fn obstacle(kind: Kind, session: &Session<'_>, md: &Md) -> Option<String> {
    let (params, attributes) = (session.params, md.attributes());
    let Params { test, layout, .. } = params;
    let size = params.size();
    let data = |limits: Limits, [short, bcopy, zcopy]: [Can; 3]| match layout {
        Layout::Short => (short, limits.max_short, usize::MAX),
        Layout::Bcopy => (bcopy, limits.max_bcopy, usize::MAX),
        Layout::Zcopy => (zcopy, limits.max_zcopy, limits.max_iov),
    };
    let atomic = |narrow, wide| (if size == 4 { narrow } else { wide }, size, usize::MAX);
    let (needed, max_size, max_pieces) = match kind {
        Kind::Message => data(attributes.am, [Can::AM_SHORT, Can::AM_BCOPY, Can::AM_ZCOPY]),
        Kind::Put => data(
            attributes.put,
            [Can::PUT_SHORT, Can::PUT_BCOPY, Can::PUT_ZCOPY],
        ),
        Kind::Get => data(
            attributes.get,
            [Can::GET_SHORT, Can::GET_BCOPY, Can::GET_ZCOPY],
        ),
        Kind::Add | Kind::FetchAdd => atomic(Can::ADD32, Can::ADD64),
        Kind::Swap => atomic(Can::SWAP32, Can::SWAP64),
        Kind::CompareSwap => atomic(Can::CSWAP32, Can::CSWAP64),
    };
    let (can, max_header) = (attributes.capabilities, attributes.max_am_header);
    if session.role != Role::Loopback && !can.contains(Can::INTER_PROCESS) {
        Some("does not reach other processes; use -l".into())
    } else if !can.contains(needed) {
        Some(format!(
            "cannot run {test} with -D {layout} -s {size}; `ucrux info` lists what it can do"
        ))
    } else if memory_types(params, md).send != MemoryType::Host && *layout != Layout::Zcopy {
        Some("takes device memory only with -D zcopy; use that, or -m host,cuda".into())
    } else if size > max_size {
        Some(format!(
            "takes at most {max_size} bytes in {test} with -D {layout}; lower -s or change -D"
        ))
    } else if params.sizes.len() > max_pieces {
        Some(format!(
            "takes at most {max_pieces} pieces in {test}; shorten -s"
        ))
    } else if needed == Can::AM_ZCOPY && header_len(params) > max_header {
        Some(format!(
            "takes a header of at most {max_header} bytes; lower -H"
        ))
    } else {
        None
    }
}
