//! The slots of `fi_msg` and `fi_tagged`.
#![allow(unsafe_code)]

use ucrux::ucp::Envelope;

use super::{This, send::Call};
use crate::{
    abi::*,
    error::Errno,
    memory::{buffer, gather},
    object::array,
};

pub(super) const UNTAGGED: fi_ops_msg = fi_ops_msg {
    recv: recv as Slot,
    recvv: recvv as Slot,
    recvmsg: recvmsg as Slot,
    send: send as Slot,
    sendv: sendv as Slot,
    sendmsg: sendmsg as Slot,
    inject: inject as Slot,
    senddata: senddata as Slot,
    injectdata: injectdata as Slot,
    ..fi_ops_msg::UNSUPPORTED
};

pub(super) const TAGGED: fi_ops_tagged = fi_ops_tagged {
    recv: trecv as Slot,
    recvv: trecvv as Slot,
    recvmsg: trecvmsg as Slot,
    send: tsend as Slot,
    sendv: tsendv as Slot,
    sendmsg: tsendmsg as Slot,
    inject: tinject as Slot,
    senddata: tsenddata as Slot,
    injectdata: tinjectdata as Slot,
    ..fi_ops_tagged::UNSUPPORTED
};

#[inline(always)]
fn with_data_if_flagged(envelope: Envelope, data: u64, flags: u64) -> Envelope {
    match flags & FI_REMOTE_CQ_DATA {
        0 => envelope,
        _ => envelope.with_data(data),
    }
}

unsafe extern "C" fn recv(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    from: u64,
    context: u64,
) -> isize {
    this.enter(|it| it.receive(it.rx_call(from, context), buffer(start, len, desc)?))
}

unsafe extern "C" fn recvv(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    from: u64,
    context: u64,
) -> isize {
    this.enter(|it| it.receive(it.rx_call(from, context), gather(iov, descs, count)?))
}

unsafe extern "C" fn recvmsg(this: &This, msg: &fi_msg, flags: u64) -> isize {
    let call = Call::new(msg.addr, msg.context, flags);
    this.enter(|it| it.receive(call, gather(msg.msg_iov, msg.desc, msg.iov_count)?))
}

unsafe extern "C" fn send(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    to: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.send(
            it.tx_call(to, context),
            Envelope::untagged(),
            buffer(start, len, desc)?,
        )
    })
}

unsafe extern "C" fn sendv(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    to: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.send(
            it.tx_call(to, context),
            Envelope::untagged(),
            gather(iov, descs, count)?,
        )
    })
}

unsafe extern "C" fn sendmsg(this: &This, msg: &fi_msg, flags: u64) -> isize {
    let call = Call::new(msg.addr, msg.context, flags);
    let envelope = with_data_if_flagged(Envelope::untagged(), msg.data, flags);
    this.enter(|it| {
        it.send(
            call,
            envelope,
            gather(msg.msg_iov, msg.desc, msg.iov_count)?,
        )
    })
}

unsafe extern "C" fn senddata(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    data: u64,
    to: u64,
    context: u64,
) -> isize {
    let envelope = Envelope::untagged().with_data(data);
    this.enter(|it| it.send(it.tx_call(to, context), envelope, buffer(start, len, desc)?))
}

unsafe extern "C" fn inject(this: &This, start: *const u8, len: usize, to: u64) -> isize {
    this.enter(|it| it.inject(to, Envelope::untagged(), array(start, len)?))
}

unsafe extern "C" fn injectdata(
    this: &This,
    start: *const u8,
    len: usize,
    data: u64,
    to: u64,
) -> isize {
    this.enter(|it| it.inject(to, Envelope::untagged().with_data(data), array(start, len)?))
}

unsafe extern "C" fn trecv(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    from: u64,
    tag: u64,
    ignore: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.receive_tagged(
            it.rx_call(from, context),
            tag,
            ignore,
            buffer(start, len, desc)?,
        )
    })
}

unsafe extern "C" fn trecvv(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    from: u64,
    tag: u64,
    ignore: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.receive_tagged(
            it.rx_call(from, context),
            tag,
            ignore,
            gather(iov, descs, count)?,
        )
    })
}

unsafe extern "C" fn trecvmsg(this: &This, msg: &fi_msg_tagged, flags: u64) -> isize {
    let call = Call::new(msg.addr, msg.context, flags);
    this.enter(|it| {
        if flags & FI_PEEK != 0 {
            return it.peek(call, msg.tag, msg.ignore);
        }
        // A discarding call need not describe a buffer.
        let count = if flags & FI_DISCARD == 0 {
            msg.iov_count
        } else {
            0
        };
        let buffer = gather(msg.msg_iov, msg.desc, count)?;
        match flags & (FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) {
            0 => it.receive_tagged(call, msg.tag, msg.ignore, buffer),
            _ if flags & FI_CLAIM != 0 => it.receive_claimed(call, buffer),
            _ => Err(Errno(FI_EBADFLAGS)),
        }
    })
}

unsafe extern "C" fn tsend(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    to: u64,
    tag: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.send(
            it.tx_call(to, context),
            Envelope::tagged(tag),
            buffer(start, len, desc)?,
        )
    })
}

unsafe extern "C" fn tsendv(
    this: &This,
    iov: *const iovec,
    descs: *const Desc,
    count: usize,
    to: u64,
    tag: u64,
    context: u64,
) -> isize {
    this.enter(|it| {
        it.send(
            it.tx_call(to, context),
            Envelope::tagged(tag),
            gather(iov, descs, count)?,
        )
    })
}

unsafe extern "C" fn tsendmsg(this: &This, msg: &fi_msg_tagged, flags: u64) -> isize {
    let call = Call::new(msg.addr, msg.context, flags);
    let envelope = with_data_if_flagged(Envelope::tagged(msg.tag), msg.data, flags);
    this.enter(|it| {
        it.send(
            call,
            envelope,
            gather(msg.msg_iov, msg.desc, msg.iov_count)?,
        )
    })
}

unsafe extern "C" fn tsenddata(
    this: &This,
    start: *mut u8,
    len: usize,
    desc: Desc,
    data: u64,
    to: u64,
    tag: u64,
    context: u64,
) -> isize {
    let envelope = Envelope::tagged(tag).with_data(data);
    this.enter(|it| it.send(it.tx_call(to, context), envelope, buffer(start, len, desc)?))
}

unsafe extern "C" fn tinject(
    this: &This,
    start: *const u8,
    len: usize,
    to: u64,
    tag: u64,
) -> isize {
    this.enter(|it| it.inject(to, Envelope::tagged(tag), array(start, len)?))
}

unsafe extern "C" fn tinjectdata(
    this: &This,
    start: *const u8,
    len: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> isize {
    this.enter(|it| {
        it.inject(
            to,
            Envelope::tagged(tag).with_data(data),
            array(start, len)?,
        )
    })
}
