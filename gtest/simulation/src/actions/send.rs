//! Sending tagged and untagged messages, and what they share with active messages and notices.

use std::task::Poll;

use ucrux_ucp::{Buffer, Envelope, Level};

use super::some_level;
use crate::{
    buffers::{self, BYTES},
    model::{
        Time,
        connections::SideId,
        messages::{Channel, Message, MessageId},
    },
    scenario::{one_in, pick},
    world::World,
};

/// They differ in each half, and some share one.
pub(super) const TAGS: [u64; 3] = [1, 2, 1 << 40 | 1];
/// Every packet size allows an inject of this, and of the few bytes more that make a length unique.
pub(super) const MAX_INJECT: usize = 600;

pub(super) fn some_envelope(world: &mut World) -> Envelope {
    let rng = &mut world.rng;
    let envelope = if one_in(rng, 4) {
        Envelope::untagged()
    } else {
        Envelope::tagged(pick(rng, &TAGS))
    };
    if one_in(rng, 5) {
        envelope.with_data(rng.u64(..))
    } else {
        envelope
    }
}

/// A message of `len` bytes, or of the next length that is free.
pub(super) fn compose(world: &mut World, side: SideId, channel: Channel, len: usize) -> Message {
    let (to, sent) = (world.connections[side].remote, world.now());
    let len = (len..).find(|&len| world.messages.find(to, channel, len).is_none());
    Message {
        side,
        to,
        channel,
        payload: world.some_payload(len.unwrap()),
        header: (0, 0..0),
        sent,
        ordered_from: Some(sent),
        writes: world.memory.writes_of(side, |it| it.is_fenced),
        is_faulty: false,
        completed: None,
        is_transmitted: false,
        is_taken: false,
    }
}

pub(super) fn buffer_for(world: &mut World, message: &mut Message) -> Buffer {
    message.is_faulty = world.scenario.datatypes_fail && one_in(&mut world.rng, 6);
    match message.is_faulty {
        true => buffers::faulty(&mut world.rng, BYTES[message.payload.clone()].into()),
        false => world.source(
            world.connections[message.side].node,
            message.payload.clone(),
        ),
    }
}

pub(super) fn record(world: &mut World, message: Message) -> MessageId {
    tracing::trace!("{message:?}");
    world.messages.0.push(message);
    world.messages.0.len() - 1
}

/// Notes a message whose send was over within its call.
pub(super) fn record_sent(world: &mut World, message: Message) {
    let completed = Some(message.sent);
    record(
        world,
        Message {
            completed,
            ..message
        },
    );
}

/// Notes a message whose send was accepted.
pub(super) fn expect_sent(world: &mut World, context: Time, message: Message, level: Level) {
    let side = message.side;
    let id = record(world, message);
    tracing::trace!("its level is {level:?}");
    world.expect(context, "send", Some(side), move |world, done| {
        match done.result {
            Err(error) if world.is_datatype_failure(error) => return,
            Err(error) => return world.connections.check_failure(side, error),
            Ok(()) => {}
        }
        let now = world.now();
        let message = &mut world.messages.0[id];
        assert_eq!(
            (done.len, done.buffer.len()),
            (message.payload.len(), done.len)
        );
        (message.completed, message.is_transmitted) =
            (Some(now), message.is_transmitted || level > Level::Local);
        match (message.channel, level) {
            (Channel::Active, Level::Delivered | Level::Matched) => {
                assert!(message.is_taken, "{message:?} is not delivered yet")
            }
            (_, Level::Matched) => world.matching.on_synchronous(id),
            _ => {}
        }
    });
}

fn start(world: &mut World, side: SideId, is_immediate: bool) {
    let (envelope, len, level) = (some_envelope(world), world.some_len(), some_level(world));
    let mut message = compose(world, side, Channel::Matched(envelope), len);
    let buffer = buffer_for(world, &mut message);
    let (context, notify) = world.notify(world.connections[side].node);
    let (handle, notify) = (world.handle(side), notify.at(level));
    let result = match is_immediate {
        true => handle.send_immediate(envelope, buffer, notify),
        false => handle
            .send(envelope, buffer, notify)
            .map(|()| Poll::Pending),
    };
    if let Ok(Poll::Ready(_)) = result {
        assert_eq!(level, Level::Local);
        record_sent(world, message);
    } else if world.is_accepted(side, result) {
        expect_sent(world, context, message, level);
    }
}

pub(super) fn send(world: &mut World, side: SideId) {
    start(world, side, false);
}

pub(super) fn send_immediate(world: &mut World, side: SideId) {
    start(world, side, true);
}

pub(super) fn inject(world: &mut World, side: SideId) {
    let (envelope, len) = (some_envelope(world), world.some_len() % MAX_INJECT);
    let message = compose(world, side, Channel::Matched(envelope), len);
    let result = world
        .handle(side)
        .inject(envelope, &BYTES[message.payload.clone()]);
    if world.is_injected(side, result) {
        record_sent(world, message);
    }
}

/// Long messages, which together mostly need more than a window.
pub(super) fn flood(world: &mut World, side: SideId) {
    let share = std::mem::replace(&mut world.scenario.long_share, 100);
    (0..5).for_each(|_| send(world, side));
    world.scenario.long_share = share;
}
