//! The slots of `fi_msg` and `fi_tagged`.

use ucrux::ucp::{Buffer, Envelope};

use super::{This, send::Call, slots::slots};
use crate::{abi::*, error::Errno};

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

slots! {
    owning fn recv | recvv(it, buffer, from, context) {
        it.receive(it.rx_call(from, context), buffer)
    }

    described fn recvmsg(it, buffer, msg: &fi_msg, flags) {
        it.receive(Call::new(msg.addr, msg.context, flags), buffer()?)
    }

    owning fn send | sendv(it, buffer, to, context) {
        it.send(it.tx_call(to, context), Envelope::untagged(), buffer)
    }

    owning fn senddata(it, buffer, data, to, context) {
        it.send(it.tx_call(to, context), Envelope::untagged().with_data(data), buffer)
    }

    described fn sendmsg(it, buffer, msg: &fi_msg, flags) {
        let envelope = with_data_if_flagged(Envelope::untagged(), msg.data, flags);
        it.send(Call::new(msg.addr, msg.context, flags), envelope, buffer()?)
    }

    borrowing fn inject(it, bytes, to) {
        it.inject(to, Envelope::untagged(), bytes)
    }

    borrowing fn injectdata(it, bytes, data, to) {
        it.inject(to, Envelope::untagged().with_data(data), bytes)
    }

    owning fn trecv | trecvv(it, buffer, from, tag, ignore, context) {
        it.receive_tagged(it.rx_call(from, context), tag, ignore, buffer)
    }

    described fn trecvmsg(it, buffer, msg: &fi_msg_tagged, flags) {
        let call = Call::new(msg.addr, msg.context, flags);
        match flags & (FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) {
            _ if flags & FI_PEEK != 0 => it.peek(call, msg.tag, msg.ignore),
            0 => it.receive_tagged(call, msg.tag, msg.ignore, buffer()?),
            FI_CLAIM => it.receive_claimed(call, buffer()?),
            both if both == FI_CLAIM | FI_DISCARD => it.receive_claimed(call, Buffer::default()),
            _ => Err(Errno(FI_EBADFLAGS)),
        }
    }

    owning fn tsend | tsendv(it, buffer, to, tag, context) {
        it.send(it.tx_call(to, context), Envelope::tagged(tag), buffer)
    }

    owning fn tsenddata(it, buffer, data, to, tag, context) {
        it.send(it.tx_call(to, context), Envelope::tagged(tag).with_data(data), buffer)
    }

    described fn tsendmsg(it, buffer, msg: &fi_msg_tagged, flags) {
        let envelope = with_data_if_flagged(Envelope::tagged(msg.tag), msg.data, flags);
        it.send(Call::new(msg.addr, msg.context, flags), envelope, buffer()?)
    }

    borrowing fn tinject(it, bytes, to, tag) {
        it.inject(to, Envelope::tagged(tag), bytes)
    }

    borrowing fn tinjectdata(it, bytes, data, to, tag) {
        it.inject(to, Envelope::tagged(tag).with_data(data), bytes)
    }
}
