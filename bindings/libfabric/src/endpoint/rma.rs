//! Reads and writes. A key is one word, so the target's progress checks and makes each access.
#![allow(unsafe_code)]

use ucrux::ucp::{self, Buffer, EndpointRef, Level, Notify, Remote, Worker};

use super::{
    Endpoint, This,
    report::{Kind, Route, Routes},
    send::Call,
};
use crate::{
    abi::*,
    error::{INVALID, Result, ensure},
    memory::{buffer, gather},
    object::array,
};

/// The active message that follows a write with remote completion data. Its header is the data, and
/// its bytes are the write's length.
const WRITTEN: u16 = 0;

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
    let reporter = routes.of(Kind::RemoteWrite).share();
    worker.set_am_handler(WRITTEN, move |message| {
        let mut entry = reporter.entry(0, None);
        entry.tagged.data = message.header();
        entry.tagged.len = message
            .first_chunk()
            .map_or(0, |&it| u64::from_le_bytes(it) as usize);
        entry.source = reporter.source(message.source());
        reporter.push(entry);
    });
}

/// Tells the peer of a write once it has succeeded, and calls `finish` once that word has left.
fn then_announce(
    link: EndpointRef,
    data: u64,
    finish: impl Fn(ucp::Result<()>) + Clone + 'static,
) -> Notify {
    Notify::once(move |written| {
        let (len, later) = ((written.len as u64).to_le_bytes(), finish.clone());
        let notify = Notify::once(move |told| later(told.result)).at(Level::Transmitted);
        let started = (written.result)
            .and_then(|()| Ok(link.am_send(WRITTEN, data, len.to_vec(), notify)?));
        if started.is_err() {
            finish(started);
        }
    })
}

/// Counts an injected write or atomic once it has taken effect, or reports its refusal.
pub(super) fn count_when_applied(link: &EndpointRef, route: &Route) -> ucp::Result<()> {
    // A flush of the whole worker needs no room in the send queue.
    link.flush(route.notify(0, false))
        .or_else(|_| link.worker().flush(route.notify(0, false)))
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
            let notify = match data {
                None => route.notify(call.context, is_loud),
                Some(data) => {
                    let reporter = route.share();
                    then_announce(peer.link.clone(), data, move |result| {
                        reporter.finish(call.context, result, is_loud)
                    })
                }
            };
            Ok(peer.link.put(buffer, to, notify.at(Level::Delivered))?)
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
                link.am_inject(WRITTEN, data, &(bytes.len() as u64).to_le_bytes())?;
            }
            count_when_applied(link, route)
        };
        self.inject_with(Kind::Write, (address, bytes.len()), inject)
            .map(drop)
    }
}

/// The two ends of the access that `msg` describes.
unsafe fn ends(msg: &fi_msg_rma) -> Result<(Remote<'static>, Buffer)> {
    let [remote] = array(msg.rma_iov, msg.rma_iov_count)? else {
        return Err(INVALID);
    };
    let buffer = gather(msg.msg_iov, msg.desc, msg.iov_count)?;
    ensure(buffer.len() <= remote.len, INVALID)?;
    Ok((Remote::by_id(remote.key, remote.addr), buffer))
}

unsafe extern "C" fn read(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    let from = Remote::by_id(key, offset);
    this.enter(|it| it.read(it.tx_call(peer, context), from, buffer(start, len, desc)?))
}

unsafe extern "C" fn readv(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    let from = Remote::by_id(key, offset);
    this.enter(|it| it.read(it.tx_call(peer, context), from, gather(iov, descs, count)?))
}

unsafe extern "C" fn readmsg(this: &This, msg: &fi_msg_rma, flags: u64) -> isize {
    this.enter(|it| {
        let (from, buffer) = ends(msg)?;
        it.read(Call::new(msg.addr, msg.context, flags), from, buffer)
    })
}

unsafe extern "C" fn write(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    let to = Remote::by_id(key, offset);
    this.enter(|it| {
        it.write(
            it.tx_call(peer, context),
            to,
            buffer(start, len, desc)?,
            None,
        )
    })
}

unsafe extern "C" fn writev(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    let to = Remote::by_id(key, offset);
    this.enter(|it| {
        it.write(
            it.tx_call(peer, context),
            to,
            gather(iov, descs, count)?,
            None,
        )
    })
}

unsafe extern "C" fn writemsg(this: &This, msg: &fi_msg_rma, flags: u64) -> isize {
    let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
    this.enter(|it| {
        let (to, buffer) = ends(msg)?;
        it.write(Call::new(msg.addr, msg.context, flags), to, buffer, data)
    })
}

unsafe extern "C" fn writedata(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
    context: u64,
) -> isize {
    let to = Remote::by_id(key, offset);
    this.enter(|it| {
        it.write(
            it.tx_call(peer, context),
            to,
            buffer(start, len, desc)?,
            Some(data),
        )
    })
}

unsafe extern "C" fn inject(
    this: &This,
    start: *const u8,
    len: usize,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    this.enter(|it| it.inject_write(peer, Remote::by_id(key, offset), array(start, len)?, None))
}

unsafe extern "C" fn injectdata(
    this: &This,
    start: *const u8,
    len: usize,
    data: u64,
    peer: u64,
    offset: u64,
    key: u64,
) -> isize {
    let to = Remote::by_id(key, offset);
    this.enter(|it| it.inject_write(peer, to, array(start, len)?, Some(data)))
}
