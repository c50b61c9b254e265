//! The transport `rc_verbs`, on the software adapter and on a device of the system's libibverbs.

use std::thread;

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use ucrux::uct::{Access, Error};
use ucrux_gtest::{Progress, Stream, Target, deadline};

use crate::suite::guest::{die, fork};

fn emulated() -> Target {
    let reason = "softnic's ibv_post_send allocates";
    Target::new("rc_verbs", "softnic0:1")
        .except("cost::short_sends_allocate_nothing", reason)
        .except("cost::short_puts_allocate_nothing", reason)
        .except("cost::pending_allocates_nothing", reason)
}

fn hardware() -> Target {
    Target::hardware("rc_verbs")
}

conformance!(softnic: emulated());
conformance!(device: hardware());

mod device_limits {
    ucrux_gtest::cases!(super::hardware(), super: locked_memory, oversized_queues_are_cut_to_fit,
        fork_hides_no_death_from_another_host);
}

fn locked_memory(target: &Target) {
    target.isolated(|target, _| {
        // This capability, which root has, lifts the limit. It goes first, since the kernel refuses
        // some verbs on a device that was opened under other credentials.
        let mut rights = capabilities(None).unwrap();
        rights.effective -= CapabilitySet::IPC_LOCK;
        set_capabilities(None, rights).unwrap();
        let pair = target
            .with("IB_RX_QUEUE_LEN", 15)
            .with("BLOCK_POOL_INITIAL_SIZE", "1m")
            .pair();
        let (sender, stream) = (&pair.sender, Stream::to(&pair.receiver, 0));
        let (limit, current) = (getrlimit(Resource::Memlock), Some(64 << 10));
        setrlimit(Resource::Memlock, Rlimit { current, ..limit }).unwrap();

        for error in [
            sender.md.allocate(1 << 20, Access::READ).unwrap_err(),
            sender.worker.open_iface(&sender.md).unwrap_err(),
        ] {
            assert_eq!(error.kind(), Error::LimitReached, "{error}");
            for part in ["RLIMIT_MEMLOCK", "64 KiB", "ulimit -l"] {
                assert!(error.to_string().contains(part), "{error}");
            }
        }
        stream.send_many(&pair, &pair.endpoint, 1000);
        pair.wait_until(|| stream.is_delivered());

        setrlimit(Resource::Memlock, limit).unwrap();
        sender.md.allocate(1 << 20, Access::READ).unwrap();
    });
}

fn oversized_queues_are_cut_to_fit(target: &Target) {
    let pair = target.with("RC_TX_CQ_LEN", 1 << 20).pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.send_many(&pair, &pair.endpoint, 1000);
    pair.wait_until(|| stream.is_delivered());
}

/// Only the card can tell of a death elsewhere, and it answers for as long as the child has the device.
fn fork_hides_no_death_from_another_host(target: &Target) {
    // This turns off the watch on a local peer's process.
    let target = target.with("RC_LOCAL_KEEPALIVE_INTERVAL", "inf");
    let entity = target.entity();
    let peer = target.process(|target, link| {
        let entity = target.entity();
        let _endpoint = entity.connect_over(link);
        link.meet(&entity);
        // It outlasts the test's wait, and is killed with its process group.
        fork(|| thread::sleep(2 * deadline()));
        die(1);
    });
    let endpoint = entity.connect_over(&peer);
    peer.meet(&entity);
    entity.wait_until(|| endpoint.check().is_err());
}
