//! DC through direct verbs.

use std::collections::BTreeSet;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::IBV_QPS_ERR;
use ucrux_softnic::Chaos;
use ucrux_softnic::LinkLayer::{Ethernet, InfiniBand};

use crate::direct::{Dci, Link, SLOT, data, inline, remote};
use crate::host::{MEMORY, pattern};

const FLUSHED: u8 = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
const UNREACHABLE: u8 = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;

#[test]
fn short_messages_land_in_the_completion_and_others_in_the_buffer() {
    for link_layer in [InfiniBand, Ethernet] {
        let link = Link::new(1, link_layer);
        // The last request wraps around the ring.
        for (index, len) in [1, 32, 33, 64, 65, 150, 150].into_iter().enumerate() {
            link.send(&pattern(len));
            link.fabric.settle();
            let entry = link.dct.cq.poll()[0];
            let in_buffer = link.b.bytes(index * SLOT, len);
            assert_eq!(usize::from(entry.counter()), index);
            match entry.scattered() {
                Some(bytes) => {
                    assert!(len <= 64 && bytes == pattern(len) && in_buffer == vec![0; len])
                }
                None => assert!(len > 64 && in_buffer == pattern(len)),
            }
        }
        let counters: Vec<_> = link
            .dci
            .cq
            .poll()
            .iter()
            .map(|entry| entry.counter())
            .collect();
        assert_eq!(counters, [0, 2, 4, 6, 9, 12, 16]);
        assert_eq!(link.fabric.violations(), [""; 0]);
    }
}

#[test]
fn nothing_happens_until_the_doorbell_rings() {
    let link = Link::new(1, InfiniBand);
    let wqe = link.dci.encode(MLX5_OPCODE_SEND, &link.vector, &[]);
    link.dci.write(&wqe);
    assert!(!link.fabric.step());
    link.dci.ring(&wqe);
    link.fabric.settle();
    assert_eq!(link.dci.cq.syndromes(), [0]);
}

#[test]
fn masked_atomics_change_only_their_fields() {
    let Link {
        fabric,
        a,
        b,
        dci,
        vector,
        dct: _dct,
    } = Link::new(1, InfiniBand);
    let words = |values: &[u32]| {
        values
            .iter()
            .flat_map(|value| value.to_be_bytes())
            .collect()
    };
    // Opcode, opmod, operands, the old word and the new.
    let cases: [(u8, u8, Vec<u8>, u64, u64); 5] = [
        (
            MLX5_OPCODE_ATOMIC_MASKED_FA,
            8,
            words(&[1, 0, 0, 0]),
            0xffff_ffff,
            0,
        ),
        (
            MLX5_OPCODE_ATOMIC_MASKED_FA,
            8,
            words(&[0x0101, 0x80, 0, 0]),
            0x01ff,
            0x0200,
        ),
        (
            MLX5_OPCODE_ATOMIC_MASKED_FA,
            9,
            words(&[3, 5, !0, !0]),
            1 << 32 | 6,
            2 << 32 | 3,
        ),
        (
            MLX5_OPCODE_ATOMIC_MASKED_CS,
            8,
            words(&[0xabcd, 0x04, 0xff00, 0x0f]),
            0x1234,
            0xab34,
        ),
        (
            MLX5_OPCODE_ATOMIC_MASKED_CS,
            9,
            words(&[9, 9, 0, 1, !0, !0, 0, 1]),
            2,
            2,
        ),
    ];
    for (opcode, modifier, operands, old, new) in cases {
        let width = if modifier == 8 { 4 } else { 8 };
        b.fill(0, &old.to_le_bytes());
        let segments = [remote(b.at(0), b.key), operands, data(a.buffer(0, width))];
        let mut wqe = dci.encode(opcode, &vector, &segments);
        wqe[0] = modifier;
        dci.submit(&wqe);
        fabric.settle();
        assert_eq!(
            dci.cq.poll()[0].scattered(),
            Some(&old.to_be_bytes()[8 - width..])
        );
        assert_eq!(b.bytes(0, 8), new.to_le_bytes());
    }
}

#[test]
fn a_wrong_address_fails_the_initiator_which_a_reset_revives() {
    let mistakes: [(_, fn(&mut mlx5_wqe_av)); 5] = [
        (InfiniBand, |vector| vector.dc_key ^= 1),
        (InfiniBand, |vector| vector.dqp_dct ^= 1 << 20),
        (InfiniBand, |vector| vector.rlid = 99u16.to_be()),
        (Ethernet, |vector| vector.rmac[3] ^= 1),
        (Ethernet, |vector| vector.rgid[13] ^= 1),
    ];
    for (link_layer, mistake) in mistakes {
        let link = Link::new(1, link_layer);
        let mut wrong = link.vector;
        mistake(&mut wrong);
        link.dci.post(MLX5_OPCODE_SEND, &wrong, &[]);
        link.send(b"behind");
        link.fabric.settle();
        link.send(b"later");
        link.fabric.settle();
        assert_eq!(link.dci.cq.syndromes(), [UNREACHABLE, FLUSHED, FLUSHED]);
        link.dci.restart(&link.a);
        link.send(b"revived");
        link.fabric.settle();
        assert_eq!(link.dci.cq.syndromes(), [0]);
        assert_eq!(link.dct.cq.poll()[0].scattered(), Some(&b"revived"[..]));
    }
}

/// The order in which two DCIs' long messages finish, as entries and sources.
fn arrivals(seed: u64) -> Vec<(u16, u32)> {
    let link = Link::new(seed, InfiniBand);
    link.fabric.set_chaos(Chaos {
        delay: 0.3,
        rnr: 0.1,
    });
    let other = Dci::new(&link.a);
    for dci in [&link.dci, &other, &link.dci, &other] {
        dci.post(
            MLX5_OPCODE_SEND,
            &link.vector,
            &[inline(b"head"), data(link.a.buffer(0, 12_000))],
        );
    }
    link.fabric.settle();
    link.dct
        .cq
        .poll()
        .iter()
        .map(|entry| (entry.counter(), entry.cqe.flags_rqpn))
        .collect()
}

#[test]
fn initiators_interleave_differently_by_seed_and_alike_for_one() {
    let counters = |seed| {
        arrivals(seed)
            .iter()
            .map(|arrival| arrival.0)
            .collect::<Vec<_>>()
    };
    let orders: BTreeSet<_> = (0..40).map(counters).collect();
    assert!(
        orders.len() > 2 && orders.iter().all(|order| order.len() == 4),
        "{orders:?}"
    );
    assert_eq!(arrivals(3), arrivals(3));
}

#[test]
fn a_message_cut_short_returns_its_receive_entry() {
    let link = Link::new(1, InfiniBand);
    let roomy = data(link.b.buffer(0, 2 * MEMORY));
    // SAFETY: the first entry's data segment is inside the queue.
    unsafe {
        link.dct
            .srq
            .buf
            .cast::<u8>()
            .add(16)
            .copy_from(roomy.as_ptr(), 16)
    };
    // The message is larger than the window, so one step cannot finish it.
    let segments = [inline(b"head"), data(link.a.buffer(0, MEMORY))];
    link.dci.post(MLX5_OPCODE_SEND, &link.vector, &segments);
    link.fabric.step();
    assert_eq!(link.a.modify(link.dci.qp, IBV_QPS_ERR, 0), 0);
    link.fabric.settle();
    assert_eq!(link.dci.cq.syndromes(), [FLUSHED]);
    assert_eq!(
        link.dct.cq.syndromes(),
        [MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR]
    );
}

#[test]
fn a_lost_message_is_acknowledged_and_a_failed_target_is_unreachable() {
    let link = Link::new(1, InfiniBand);
    link.fabric
        .lose_next(|message| message.payload() == b"grant");
    for text in [&b"first"[..], b"grant", b"grant"] {
        link.send(text);
    }
    link.fabric.settle();
    assert_eq!(
        (link.dci.cq.syndromes(), link.dct.cq.poll().len()),
        (vec![0; 3], 2)
    );
    // SAFETY: the target is live.
    assert!(link.fabric.fail_qp(unsafe { (*link.dct.qp).qp_num }));
    link.send(b"late");
    link.fabric.settle();
    assert_eq!(link.dci.cq.syndromes(), [UNREACHABLE]);
}
