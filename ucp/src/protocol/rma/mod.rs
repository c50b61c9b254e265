//! Puts, gets and atomics: by the transport where it can, and otherwise *emulated*, in packets that
//! the target's worker applies.

mod atomic;
mod direct;
mod target;
mod transfer;

pub(crate) use atomic::Atomic;
pub(crate) use direct::Direct;
pub(crate) use target::{Serve, Target};
pub(crate) use transfer::{Transfer, put_now};
use ucrux_uct::{Error, Result};
use zerocopy::little_endian::U64;

use crate::{
    Buffer,
    connection::{Connection, Link, Stop},
    datatype::Pack,
    engine::Shared,
    wire,
};

/// Sends one packet of an emulated access, unless that is a slower path than `STRICT` allows.
fn emulate<R>(
    has_key: bool,
    connection: &mut Connection,
    shared: &mut Shared,
    send: impl FnOnce(&mut Link) -> Result<R, Stop>,
) -> Result<R, Stop> {
    if has_key && shared.is_strict() {
        return Err(Error::Unsupported.into());
    }
    let sent = send(&mut connection.link)?;
    connection.order.emulated += 1;
    shared.counters.emulated += 1;
    Ok(sent)
}

/// Sends the next bytes of `pack` to the peer's `operation`, and returns how many.
pub(super) fn send_data(
    operation: U64,
    offset: usize,
    pack: &mut Pack,
    buffer: &mut Buffer,
    link: &mut Link,
) -> Result<usize, Stop> {
    let offset = (offset as u64).into();
    let data = |padding| wire::Data {
        operation,
        offset,
        padding,
    };
    link.send_aligned(pack.next_address(buffer)?, data, |writer| {
        pack.write(buffer, writer)
    })
}
