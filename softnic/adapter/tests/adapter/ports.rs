//! Ports that go down and come back, and targets that are gone.

use std::time::Duration;

use ucrux_rdma_core_sys::*;
use ucrux_softnic::{Adapter, Chaos, Fabric, LinkLayer, VERBS};

use crate::host::{Host, MEMORY, pattern};

/// Just under and just over the retry time of a [`Host`], which is 8.59 s.
const ALMOST: Duration = Duration::from_millis(8500);
const THE_REST: Duration = Duration::from_millis(200);

fn connected(seed: u64) -> (Fabric, [Host; 2], [Adapter; 2]) {
    let fabric = Fabric::new(seed, LinkLayer::InfiniBand);
    let adapters = [(); 2].map(|()| fabric.add_adapter());
    let [mut a, mut b] = adapters.each_ref().map(|it| it.listed(Host::open));
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    (fabric, [a, b], adapters)
}

fn state(host: &Host) -> u32 {
    let mut port = ibv_port_attr::default();
    // SAFETY: the context is open.
    assert_eq!(unsafe { (VERBS.query_port)(host.context, 1, &mut port) }, 0);
    port.state
}

#[test]
fn every_context_sees_each_change_once() {
    let (fabric, [a, b], [adapter, _]) = connected(0);
    let sibling = adapter.listed(Host::open);
    for (is_down, expected, event) in [
        (true, IBV_PORT_DOWN, IBV_EVENT_PORT_ERR),
        (false, IBV_PORT_ACTIVE, IBV_EVENT_PORT_ACTIVE),
    ] {
        (0..2).for_each(|_| adapter.set_port_down(is_down));
        for host in [&a, &sibling] {
            assert_eq!((state(host), host.async_event()), (expected, Some(event)));
            assert_eq!(host.async_event(), None);
        }
        assert_eq!((state(&b), b.async_event()), (IBV_PORT_ACTIVE, None));
    }
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn requests_fail_after_the_retry_time_and_no_sooner() {
    let cuts: [fn(&[Adapter; 2], &Host); 4] = [
        |[near, _], _| near.set_port_down(true),
        |[_, far], _| far.set_port_down(true),
        |[_, far], _| far.kill(),
        |_, target| assert_eq!(target.modify(target.qp, IBV_QPS_ERR, 0), 0),
    ];
    for cut in cuts {
        let (fabric, [a, b], adapters) = connected(0);
        cut(&adapters, &b);
        (0..2).for_each(|_| a.rdma(IBV_WR_RDMA_WRITE, b.at(0), b.key, &[a.buffer(0, 8)]));
        fabric.run_for(ALMOST);
        assert_eq!(a.statuses(), []);
        fabric.run_for(THE_REST);
        assert_eq!(a.statuses(), [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]);
    }
}

/// Starts a long message and an atomic, and takes one of the ports down at some point of them.
fn interrupt(seed: u64) -> (Fabric, [Host; 2], Adapter) {
    let (fabric, [a, b], adapters) = connected(seed);
    fabric.set_chaos(Chaos {
        delay: 0.3,
        rnr: 0.0,
    });
    a.fill(0, &pattern(20_000));
    (0..2).for_each(|id| b.receive(id, &[b.buffer(0, 20_000)]));
    a.send(1, &[a.buffer(0, 20_000)]);
    let mut add = ibv_send_wr {
        opcode: IBV_WR_ATOMIC_FETCH_AND_ADD,
        ..Default::default()
    };
    add.wr.atomic = ibv_send_wr_atomic {
        remote_addr: b.at(MEMORY - 8),
        compare_add: 1,
        swap: 0,
        rkey: b.key,
    };
    a.post(add, &[a.buffer(MEMORY - 8, 8)]);
    (0..seed / 2 % 4).for_each(|_| _ = fabric.step());
    let adapter = adapters[seed as usize % 2].clone();
    adapter.set_port_down(true);
    (fabric, [a, b], adapter)
}

fn sum(target: &Host) -> u64 {
    u64::from_ne_bytes(target.bytes(MEMORY - 8, 8).try_into().unwrap())
}

#[test]
fn work_is_done_exactly_once_across_a_short_outage() {
    for seed in 0..64 {
        let (fabric, [a, b], adapter) = interrupt(seed);
        fabric.run_for(ALMOST / 2);
        adapter.set_port_down(false);
        fabric.settle();
        assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 2], "seed {seed}");
        assert_eq!((b.statuses(), sum(&b)), (vec![IBV_WC_SUCCESS], 1));
        assert!(b.bytes(0, 20_000) == pattern(20_000));
        assert_eq!(fabric.violations(), [""; 0]);
    }
}

#[test]
fn work_that_fails_in_a_long_outage_may_have_taken_effect() {
    let sum_after_failure = |seed| {
        let (fabric, [a, b], _) = interrupt(seed);
        fabric.run_for(ALMOST + THE_REST);
        (a.statuses()[1] != IBV_WC_SUCCESS).then(|| sum(&b))
    };
    let sums: Vec<_> = (0..64).filter_map(sum_after_failure).collect();
    assert!(sums.contains(&0) && sums.contains(&1), "{sums:?}");
}
