//! Active messages, and their handler.

use ucrux_ucp::{ActiveMessage, AmProtocol, MAX_AM_HEADER};

use super::{
    receive,
    send::{MAX_INJECT, buffer_for, compose, expect_sent, record_sent},
    some_level,
};
use crate::{
    buffers::BYTES,
    model::{NodeId, connections::SideId, messages::Channel},
    scenario::pick,
    world::World,
};

pub(crate) const HANDLER: u16 = 9;

/// One that fits in the short packet, or one that does not.
fn some_word(world: &mut World) -> u64 {
    world.rng.u64(..) >> pick(&mut world.rng, &[0, 16])
}

pub(super) fn send(world: &mut World, side: SideId) {
    let (len, level) = (world.some_len(), some_level(world));
    let mut message = compose(world, side, Channel::Active, len);
    let buffer = buffer_for(world, &mut message);
    let (context, notify) = world.notify(world.connections[side].node);
    let (handle, notify) = (world.handle(side), notify.at(level));
    let protocols = [
        None,
        Some(AmProtocol::Auto),
        Some(AmProtocol::Eager),
        Some(AmProtocol::Rendezvous),
    ];
    let result = match pick(&mut world.rng, &protocols) {
        None => {
            message.header.0 = some_word(world);
            handle.am_send(HANDLER, message.header.0, buffer, notify)
        }
        Some(protocol) => {
            let len = world.some_len().min(MAX_AM_HEADER);
            message.header.1 = world.some_payload(len);
            handle.am_send_with(
                HANDLER,
                &BYTES[message.header.1.clone()],
                buffer,
                protocol,
                notify,
            )
        }
    };
    if world.is_accepted(side, result) {
        expect_sent(world, context, message, level);
    }
}

pub(super) fn inject(world: &mut World, side: SideId) {
    let len = world.some_len() % MAX_INJECT;
    let mut message = compose(world, side, Channel::Active, len);
    message.header.0 = some_word(world);
    let bytes = &BYTES[message.payload.clone()];
    if world.is_injected(
        side,
        world
            .handle(side)
            .am_inject(HANDLER, message.header.0, bytes),
    ) {
        record_sent(world, message);
    }
}

pub(crate) fn on_message(world: &mut World, node: NodeId, arrived: ActiveMessage<'_>) {
    let id = receive::take(
        world,
        node,
        Channel::Active,
        arrived.body_len(),
        arrived.source(),
    );
    let message = &world.messages.0[id];
    let mut waiting =
        (world.messages.0.iter()).filter(|it| it.channel == Channel::Active && !it.is_taken);
    assert!(
        !waiting.any(|it| it.precedes(message)),
        "{message:?} has overtaken another"
    );
    assert_eq!(arrived.header(), message.header.0);
    assert!(*arrived.header_bytes() == BYTES[message.header.1.clone()]);
    assert!(arrived.is_rendezvous() || *arrived == BYTES[message.payload.clone()]);
    let choice = world.rng.u8(..3);
    if choice > 0 {
        world.nodes[node].claims.push((arrived.into_claim(), id));
    }
    if choice > 1 {
        receive::use_claim(world, node);
    }
}
