//! Puts, gets and atomics: by the transport where it can, and otherwise *emulated*, in packets that
//! the target's worker applies.

mod atomic;
mod direct;
mod mover;
mod striped;
mod target;
mod transfer;

pub(crate) use atomic::Atomic;
pub(crate) use mover::{Mover, Progress};
pub(crate) use target::{Serve, Target};
pub(crate) use transfer::{Transfer, put_now};
use ucrux_uct::{EndpointRef, Error, Result};
use zerocopy::little_endian::U64;

use crate::{
    Buffer,
    connection::{
        Connection, Link, Stop,
        rails::{Traffic, Unflushed},
    },
    datatype::Pack,
    engine::Shared,
    key::Route,
    wire,
};

/// Sends one packet of an emulated access, unless that is a slower path than `STRICT` allows.
fn emulate<R>(
    has_key: bool,
    connection: &mut Connection,
    shared: &mut Shared,
    send: impl FnOnce(&mut Link) -> Result<R, Stop>,
) -> Result<R, Stop> {
    let rails = connection.link.rails.as_ref();
    if has_key && shared.is_strict() && !rails.is_some_and(|it| it.set.table.may_need_emulation()) {
        return Err(Error::Unsupported.into());
    }
    let sent = send(&mut connection.link)?;
    connection.order.emulated += 1;
    shared.counters.emulated += 1;
    Ok(sent)
}

/// Has `start` give the lane of `route` an access that completes before the peer acknowledges it. Rails keep
/// it, with the `bytes` of a put.
#[inline]
fn submit<R>(
    (access, bytes): (Unflushed, &[u8]),
    route: &Route,
    link: &mut Link,
    shared: &Shared,
    start: impl FnOnce(&EndpointRef) -> Result<R>,
) -> Result<R> {
    let Some(rails) = &mut link.rails else {
        return start(&link.lane(route.lane).endpoint);
    };
    rails.admit_access(route.lane.0, bytes.len(), shared)?;
    let started = rails.set.submit(route.lane.0, start)?;
    rails.keep_access(route.lane.0, access, bytes);
    if !matches!(access, Unflushed::FetchingAtomic) {
        rails.puts.add();
    }
    Ok(started)
}

/// Sends the next bytes of `pack` to the peer's `operation`, and returns how many.
pub(super) fn send_data(
    operation: U64,
    offset: usize,
    pack: &mut Pack,
    buffer: &mut Buffer,
    link: &mut Link,
    traffic: Traffic,
) -> Result<usize, Stop> {
    let offset = (offset as u64).into();
    let data = |padding| wire::Data {
        operation,
        offset,
        padding,
    };
    link.send_aligned(pack.next_address(buffer)?, data, traffic, |writer| {
        pack.write(buffer, writer)
    })
}
