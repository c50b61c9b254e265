//! Closing an interface, or exiting, while messages have not all arrived.

use std::{process, thread, time::Duration};

use ucrux_gtest::{Progress, Stream, Target};

/// The receiver has four buffers, and computes for longer than goodbyes may take.
fn outwaits_a_slow_receiver(target: &Target, closes_the_endpoint_first: bool) {
    const COUNT: u64 = 20;
    let target = target.with("IB_RX_QUEUE_LEN", 4).with("RC_FC_ENABLE", "n");
    let receiver = target.entity();
    let stream = Stream::to(&receiver, 0);
    let sender = target.process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        let closes_first = link.receive(&entity) == [1];
        Stream::new(0).send_many(&entity, &endpoint, COUNT);
        let _kept = (!closes_first).then_some(endpoint);
        drop(entity);
    });
    let _endpoint = receiver.connect_over(&sender);
    sender.send(&[closes_the_endpoint_first.into()]);
    thread::sleep(Duration::from_millis(1500));
    receiver.wait_until(|| stream.received() == COUNT);
    sender.join(&receiver);
}

pub(super) fn an_open_endpoints_messages_arrive(target: &Target) {
    outwaits_a_slow_receiver(target, false);
}

pub(super) fn a_closed_endpoints_messages_arrive(target: &Target) {
    outwaits_a_slow_receiver(target, true);
}

pub(super) fn messages_arrive_after_an_exit_that_drops_nothing(target: &Target) {
    const COUNT: u64 = 20;
    let receiver = target.entity();
    let stream = Stream::to(&receiver, 0);
    let sender = target.process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        link.meet(&entity);
        // The software adapter looks for doorbells least often when it has been idle.
        thread::sleep(Duration::from_millis(200));
        Stream::new(0).send_many(&entity, &endpoint, COUNT);
        process::exit(0);
    });
    let _endpoint = receiver.connect_over(&sender);
    sender.meet(&receiver);
    receiver.wait_until(|| stream.received() == COUNT);
}
