//! RC through ordinary verbs.

use ucrux_rdma_core_sys::*;
use ucrux_softnic::{Chaos, LinkLayer};

use crate::host::{ALL_RIGHTS, MEMORY, assert_violation, connected, hosts, pattern};

#[test]
fn messages_of_every_size_arrive_whole_and_in_order_despite_chaos() {
    const SIZES: [usize; 8] = [0, 1, 32, 33, 4096, 4097, 9, 20_000];
    for seed in 0..50 {
        let link_layer = [LinkLayer::InfiniBand, LinkLayer::Ethernet][seed as usize % 2];
        let (fabric, mut a, mut b, _) = hosts(seed, link_layer);
        a.connect(b.address(), b.number());
        b.connect(a.address(), a.number());
        fabric.set_chaos(Chaos {
            delay: 0.4,
            rnr: 0.3,
        });
        let data = pattern(30_000);
        a.fill(0, &data);
        for (index, size) in SIZES.into_iter().enumerate() {
            let place = index * 30_000;
            b.receive(
                index as u64,
                &[b.buffer(place, 7), b.buffer(place + 7, 20_000)],
            );
            let half = size / 2;
            a.send(
                index as u64,
                &[a.buffer(index, half), a.buffer(index + half, size - half)],
            );
        }
        while fabric.step() {}
        assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 8], "seed {seed}");
        let received: Vec<_> = b
            .poll()
            .iter()
            .map(|wc| (wc.wr_id, wc.byte_len as usize))
            .collect();
        assert_eq!(
            received,
            (0..).zip(SIZES).collect::<Vec<_>>(),
            "seed {seed}"
        );
        for (index, size) in SIZES.into_iter().enumerate() {
            assert!(
                b.bytes(index * 30_000, size) == data[index..index + size],
                "seed {seed}"
            );
        }
        assert_eq!(fabric.violations(), [""; 0]);
    }
}

#[test]
fn writes_reads_and_atomics_move_the_right_bytes() {
    let (fabric, a, b) = connected();
    a.fill(0, &pattern(70_000));
    b.fill(80_000, &40u64.to_ne_bytes());
    a.rdma(IBV_WR_RDMA_WRITE, b.at(1), b.key, &[a.buffer(0, 70_000)]);
    a.rdma(
        IBV_WR_RDMA_READ,
        b.at(1),
        b.key,
        &[a.buffer(100_000, 70_000)],
    );
    a.rdma(IBV_WR_RDMA_READ, b.at(1), b.key, &[a.buffer(90_000, 20)]);
    let atomics = [
        (IBV_WR_ATOMIC_FETCH_AND_ADD, 2),
        (IBV_WR_ATOMIC_CMP_AND_SWP, 41),
        (IBV_WR_ATOMIC_CMP_AND_SWP, 42),
    ];
    for (index, (opcode, compare_add)) in atomics.into_iter().enumerate() {
        let mut wr = ibv_send_wr {
            opcode,
            ..Default::default()
        };
        wr.wr.atomic = ibv_send_wr_atomic {
            remote_addr: b.at(80_000),
            compare_add,
            swap: 7,
            rkey: b.key,
        };
        a.post(wr, &[a.buffer(80_000 + index * 8, 8)]);
    }
    fabric.settle();
    assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 6]);
    assert!(b.bytes(1, 70_000) == pattern(70_000) && a.bytes(100_000, 70_000) == pattern(70_000));
    assert_eq!(a.bytes(90_000, 20), pattern(20));
    assert_eq!(
        a.bytes(80_000, 24),
        [40u64, 42, 42].map(u64::to_ne_bytes).as_flattened()
    );
    assert_eq!(b.bytes(80_000, 8), 7u64.to_ne_bytes());
}

#[test]
fn a_refused_write_changes_nothing_and_fails_both_ends() {
    for case in ["key", "range", "rights"] {
        let (fabric, a, b) = connected();
        let rights = if case == "rights" {
            ALL_RIGHTS & !IBV_ACCESS_REMOTE_WRITE
        } else {
            ALL_RIGHTS
        };
        // SAFETY: the registration is live.
        let key = unsafe { (*b.register(10_000, rights)).rkey } ^ u32::from(case == "key");
        a.fill(0, &pattern(10_000));
        a.rdma(
            IBV_WR_RDMA_WRITE,
            b.at((case == "range").into()),
            key,
            &[a.buffer(0, 10_000)],
        );
        a.send(1, &[]);
        b.receive(1, &[b.buffer(0, 8)]);
        fabric.settle();
        assert_eq!(
            a.statuses(),
            [IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR],
            "{case}"
        );
        assert_eq!(b.statuses(), [IBV_WC_WR_FLUSH_ERR]);
        assert_eq!(b.async_event(), Some(IBV_EVENT_QP_ACCESS_ERR));
        assert!(b.bytes(0, MEMORY).iter().all(|&byte| byte == 0), "{case}");
    }
}

#[test]
fn an_empty_write_needs_no_key() {
    let (fabric, a, _b) = connected();
    a.rdma(IBV_WR_RDMA_WRITE, 0, 0, &[]);
    fabric.settle();
    assert_eq!(a.statuses(), [IBV_WC_SUCCESS]);
}

#[test]
fn a_bad_local_key_fails_in_its_turn() {
    let (fabric, a, b) = connected();
    a.rdma(IBV_WR_RDMA_WRITE, b.at(0), b.key, &[a.buffer(0, 8)]);
    a.rdma(
        IBV_WR_RDMA_WRITE,
        b.at(0),
        b.key,
        &[a.buffer(MEMORY - 4, 8)],
    );
    a.rdma(IBV_WR_RDMA_WRITE, b.at(0), b.key, &[a.buffer(0, 8)]);
    fabric.settle();
    assert_eq!(
        a.statuses(),
        [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]
    );
    assert_violation(
        &fabric,
        &["rc 0x", "request 1", "address", "leave the region"],
    );
}

#[test]
fn a_message_longer_than_its_buffer_fails_both_ends() {
    let (fabric, a, b) = connected();
    b.receive(1, &[b.buffer(0, 99)]);
    a.send(1, &[a.buffer(0, 100)]);
    fabric.settle();
    assert_eq!(
        (a.statuses(), b.statuses()),
        (vec![IBV_WC_REM_INV_REQ_ERR], vec![IBV_WC_LOC_LEN_ERR])
    );
}

#[test]
fn a_send_waits_for_a_receive_only_while_retries_remain() {
    for (rnr_retry, status) in [(7, IBV_WC_SUCCESS), (6, IBV_WC_RNR_RETRY_EXC_ERR)] {
        let (fabric, mut a, mut b, _) = hosts(1, LinkLayer::InfiniBand);
        a.attr.rnr_retry = rnr_retry;
        a.connect(b.address(), b.number());
        b.connect(a.address(), a.number());
        a.send(1, &[]);
        fabric.settle();
        b.receive(1, &[b.buffer(0, 8)]);
        fabric.settle();
        assert_eq!(a.statuses(), [status]);
    }
}

#[test]
fn a_send_waits_for_its_peer_to_connect_only_until_the_timeout() {
    for (timeout, status) in [(18, IBV_WC_SUCCESS), (8, IBV_WC_RETRY_EXC_ERR)] {
        let (fabric, mut a, mut b, _) = hosts(1, LinkLayer::InfiniBand);
        a.attr.timeout = timeout;
        a.connect(b.address(), b.number());
        a.rdma(IBV_WR_RDMA_WRITE, 0, 0, &[]);
        fabric.settle();
        b.connect(a.address(), a.number());
        fabric.settle();
        assert_eq!(a.statuses(), [status]);
    }
}

#[test]
fn a_paused_peer_holds_work_back_and_a_dead_one_fails_it() {
    let (fabric, mut a, mut b, far) = hosts(1, LinkLayer::InfiniBand);
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    far.pause(true);
    a.send(1, &[]);
    a.send(2, &[]);
    fabric.settle();
    assert_eq!(a.statuses(), []);
    far.kill();
    fabric.settle();
    assert_eq!(a.statuses(), [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]);
}

#[test]
fn a_fence_makes_a_write_carry_what_the_read_before_it_fetched() {
    for (send_flags, expected) in [(IBV_SEND_FENCE, pattern(100)), (0, vec![0; 100])] {
        let (fabric, a, b) = connected();
        b.fill(0, &pattern(100));
        a.rdma(IBV_WR_RDMA_READ, b.at(0), b.key, &[a.buffer(0, 100)]);
        let mut wr = ibv_send_wr {
            opcode: IBV_WR_RDMA_WRITE,
            send_flags,
            ..Default::default()
        };
        wr.wr.rdma = ibv_send_wr_rdma {
            remote_addr: b.at(1000),
            rkey: b.key,
        };
        a.post(wr, &[a.buffer(0, 100)]);
        fabric.settle();
        assert_eq!(b.bytes(1000, 100), expected);
    }
}

#[test]
fn arming_is_one_shot_and_misses_nothing() {
    let (fabric, a, b) = connected();
    let deliver = |send_flags| {
        b.receive(0, &[b.buffer(0, 8)]);
        a.post(
            ibv_send_wr {
                opcode: IBV_WR_SEND,
                send_flags,
                ..Default::default()
            },
            &[],
        );
        fabric.settle();
        b.take_event()
    };
    assert!(!deliver(0), "not armed");
    b.arm(false);
    fabric.settle();
    assert!(b.take_event(), "an unpolled completion fires at once");
    assert!(!deliver(IBV_SEND_SOLICITED), "the arming is spent");
    assert_eq!(b.poll().len(), 2);
    b.arm(true);
    assert!(!deliver(0), "unsolicited");
    assert!(deliver(IBV_SEND_SOLICITED));
}

#[test]
fn a_reset_queue_pair_loses_its_completions_and_works_again() {
    let (fabric, mut a, mut b) = connected();
    a.send(1, &[]);
    assert_eq!(a.modify(a.qp, IBV_QPS_ERR, 0), 0);
    fabric.settle();
    for host in [&a, &b] {
        assert_eq!(host.modify(host.qp, IBV_QPS_RESET, 0), 0);
    }
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    b.receive(2, &[b.buffer(0, 8)]);
    let imm_data = 0x0102_0304;
    a.post(
        ibv_send_wr {
            wr_id: 3,
            opcode: IBV_WR_SEND_WITH_IMM,
            imm_data,
            ..Default::default()
        },
        &[],
    );
    fabric.settle();
    assert_eq!(
        a.poll()
            .iter()
            .map(|wc| (wc.wr_id, wc.status))
            .collect::<Vec<_>>(),
        [(3, 0)]
    );
    assert_eq!(b.poll()[0].imm_data, imm_data);
    assert_eq!(fabric.violations(), [""; 0]);
}
