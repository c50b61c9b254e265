//! Reads and writes. A key is one word, so the target's progress checks and makes each access.
#![allow(unsafe_code)]

use ucrux::ucp::{self, Buffer, EndpointRef, Level, Remote, Worker};

use super::{
    Endpoint, This,
    report::{Kind, Route, Routes, level},
    send::Call,
    slots::slots,
};
use crate::{
    abi::*,
    c::array,
    error::{INVALID, Result, ensure},
};

/// The active messages that carry a write's completion data and length: one that is sent once the
/// write has succeeded, and one that follows an injected write at once.
const WRITTEN: u16 = 0;
const INJECTED: u16 = 2;

pub(super) const OPS: fi_ops_rma = fi_ops_rma {
    read: read as Slot,
    readv: readv as Slot,
    readmsg: readmsg as Slot,
    write: write as Slot,
    writev: writev as Slot,
    writemsg: writemsg as Slot,
    inject: inject as Slot,
    writedata: writedata as Slot,
    injectdata: injectdata as Slot,
    ..fi_ops_rma::UNSUPPORTED
};

pub(super) fn report_remote_writes(worker: &Worker, routes: &Routes) {
    for id in [WRITTEN, INJECTED] {
        let reporter = routes.of(Kind::RemoteWrite).share();
        worker.set_am_handler(id, move |message| {
            let len = match id {
                WRITTEN => message.header_bytes(),
                _ if message.follows_refused_put() => return,
                _ => &message,
            };
            let mut entry = reporter.entry(0, None);
            entry.tagged.data = message.header();
            entry.tagged.len = len
                .first_chunk()
                .map_or(0, |&it| u64::from_le_bytes(it) as usize);
            entry.source = reporter.source(message.source());
            reporter.push(entry);
        });
    }
}

/// Counts an injected write or atomic once it has taken effect, or reports its refusal.
pub(super) fn count_when_applied(link: &EndpointRef, route: &Route) -> ucp::Result<()> {
    // A flush of the whole worker needs no room in the send queue.
    link.flush_memory(route.notify(0, false))
        .or_else(|_| link.worker().flush_memory(route.notify(0, false)))
}

impl Endpoint {
    fn read(&self, call: Call, from: Remote<'_>, buffer: Buffer) -> Result {
        self.transmit(Kind::Read, call, |peer, route, is_loud| {
            Ok(peer
                .link
                .get(buffer, from, route.notify(call.context, is_loud))?)
        })
    }

    /// Completes on delivery whatever the flags say, since only the target can refuse a key.
    fn write(&self, call: Call, to: Remote<'_>, buffer: Buffer, data: Option<u64>) -> Result {
        self.transmit(Kind::Write, call, |peer, route, is_loud| {
            let buffer = self.detach_if_injected(buffer, call.flags)?;
            let (link, notify) = (&peer.link, route.notify(call.context, is_loud));
            Ok(match data {
                None => link.put(buffer, to, notify.at(Level::Delivered)),
                // The level is then that of the notice, which follows the delivery.
                Some(data) => {
                    let level = level(call.flags).max(Level::Transmitted);
                    link.put_with_am(buffer, to, (WRITTEN, data), notify.at(level))
                }
            }?)
        })
    }

    fn inject_write(
        &self,
        address: u64,
        to: Remote<'_>,
        bytes: &[u8],
        data: Option<u64>,
    ) -> Result {
        let inject = |link: &EndpointRef, route: &Route| {
            link.put_inject(bytes, to)?;
            if let Some(data) = data {
                // It follows the bytes in one stream of packets. If it is refused, so is the call,
                // and the retry writes the same bytes again.
                link.am_inject(INJECTED, data, &(bytes.len() as u64).to_le_bytes())?;
            }
            count_when_applied(link, route)
        };
        self.inject_with(Kind::Write, address, inject).map(drop)
    }
}

/// Where the `len` bytes of the access that `msg` describes lie at the peer.
///
/// # Safety
///
/// `msg` must list `rma_iov_count` remote pieces.
unsafe fn remote(msg: &fi_msg_rma, len: usize) -> Result<Remote<'static>> {
    // SAFETY: the caller vouches for the list's length.
    let [remote] = (unsafe { array(msg.rma_iov, msg.rma_iov_count) })? else {
        return Err(INVALID);
    };
    ensure(len <= remote.len, INVALID).map(|()| Remote::by_id(remote.key, remote.addr))
}

slots! {
    owning fn read | readv(it, buffer, peer, offset, key, context) {
        it.read(it.tx_call(peer, context), Remote::by_id(key, offset), buffer)
    }

    described fn readmsg(it, buffer, msg: &fi_msg_rma, flags) {
        let buffer = buffer()?;
        // SAFETY: `fi_readmsg` gave this structure.
        let from = unsafe { remote(msg, buffer.len()) }?;
        it.read(Call::new(msg.addr, msg.context, flags), from, buffer)
    }

    owning fn write | writev(it, buffer, peer, offset, key, context) {
        it.write(it.tx_call(peer, context), Remote::by_id(key, offset), buffer, None)
    }

    owning fn writedata(it, buffer, data, peer, offset, key, context) {
        it.write(it.tx_call(peer, context), Remote::by_id(key, offset), buffer, Some(data))
    }

    described fn writemsg(it, buffer, msg: &fi_msg_rma, flags) {
        let (buffer, data) = (buffer()?, (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data));
        // SAFETY: `fi_writemsg` gave this structure.
        let to = unsafe { remote(msg, buffer.len()) }?;
        it.write(Call::new(msg.addr, msg.context, flags), to, buffer, data)
    }

    borrowing fn inject(it, bytes, peer, offset, key) {
        it.inject_write(peer, Remote::by_id(key, offset), bytes, None)
    }

    borrowing fn injectdata(it, bytes, data, peer, offset, key) {
        it.inject_write(peer, Remote::by_id(key, offset), bytes, Some(data))
    }
}
