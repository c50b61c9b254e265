//! What the adapter refuses, and what it says.

use std::ptr::null_mut;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;
use ucrux_softnic::LinkLayer::{Ethernet, InfiniBand};
use ucrux_softnic::VERBS;

use crate::direct::{Link, data};
use crate::host::{ALL_RIGHTS, TO_INIT, TO_RTS, assert_violation, connected, hosts};

#[test]
fn attribute_masks_are_exact() {
    let Link {
        fabric,
        a,
        b,
        dci,
        dct,
        ..
    } = Link::new(1, InfiniBand);
    assert_eq!(a.modify(dci.qp, IBV_QPS_RESET, 0), 0);
    let cases = [
        (
            &a,
            dci.qp,
            IBV_QPS_INIT,
            TO_INIT | IBV_QP_ACCESS_FLAGS,
            "does not take ACCESS_FLAGS",
        ),
        (
            &a,
            dci.qp,
            IBV_QPS_INIT,
            IBV_QP_PORT,
            "RESET to INIT needs PKEY_INDEX",
        ),
        (&a, a.qp, IBV_QPS_INIT, TO_INIT, "needs ACCESS_FLAGS"),
        (&a, a.qp, IBV_QPS_RTS, TO_RTS, "RESET to RTS is illegal"),
        (&b, dct.qp, IBV_QPS_ERR, 0, "RTR to ERR is illegal"),
    ];
    for (host, qp, state, mask, rule) in cases {
        assert_eq!(host.modify(qp, state, mask), libc::EINVAL);
        assert_violation(&fabric, &[rule]);
    }
}

#[test]
fn a_malformed_request_names_its_queue_and_field() {
    // Link layer, byte, bits to flip, and the field at fault.
    let cases = [
        (InfiniBand, 0, 1, "ctrl.opmod"),
        (InfiniBand, 3, 0x70, "ctrl.opcode"),
        (InfiniBand, 7, 5 ^ 3, "ctrl.ds"),
        (InfiniBand, 10, 1, "ctrl.stream_id"),
        (InfiniBand, 24, 0x80, "av.dqp_dct"),
        (InfiniBand, 47, 1, "av.grh_gid_fl"),
        (InfiniBand, 67, 8, "data.byte_count"),
        (InfiniBand, 64, 0x81, "ctrl.ds"),
        (InfiniBand, 71, 1, "key"),
        (Ethernet, 30, 0x80, "av.rlid"),
        (Ethernet, 44, 0x40, "av.grh_gid_fl"),
    ];
    for (link_layer, byte, bits, field) in cases {
        let Link {
            fabric,
            a,
            dci,
            vector,
            b: _b,
            ..
        } = Link::new(1, link_layer);
        let mut wqe = dci.encode(MLX5_OPCODE_SEND, &vector, &[data(a.buffer(0, 8))]);
        wqe[byte] ^= bits;
        dci.submit(&wqe);
        fabric.settle();
        assert_ne!(dci.cq.syndromes()[0], 0, "{field}");
        assert_violation(&fabric, &["dci 0x", "request 0", field]);
    }
}

#[test]
fn a_doorbell_must_follow_the_record_and_match_the_ring() {
    let link = Link::new(1, InfiniBand);
    let mut wqe = link.dci.encode(MLX5_OPCODE_SEND, &link.vector, &[]);
    link.dci.ring(&wqe);
    link.fabric.settle();
    assert_violation(
        &link.fabric,
        &["dci 0x", "doorbell record (0) does not cover"],
    );
    link.dci.write(&wqe);
    wqe[3] = MLX5_OPCODE_NOP;
    link.dci.ring(&wqe);
    link.fabric.settle();
    assert_violation(&link.fabric, &["dci 0x", "but the ring has"]);
}

#[test]
fn overflow_of_a_send_ring_or_shared_queue_is_reported() {
    let link = Link::new(1, InfiniBand);
    (0..9).for_each(|_| link.send(b"two blocks"));
    link.fabric.settle();
    assert!(link.fabric.violations()[0].contains("18 unfinished blocks in a ring of 16"));
    assert_eq!(link.a.async_event(), Some(IBV_EVENT_QP_FATAL));

    link.dci.restart(&link.a);
    // SAFETY: the queue is live.
    unsafe { link.dct.srq.dbrec.write(8u32.to_be()) };
    link.send(b"into the tail");
    link.fabric.settle();
    assert_violation(&link.fabric, &["srq 0x", "8 posted of 7"]);
}

#[test]
fn overrun_is_fatal_to_a_completion_queue() {
    let (fabric, a, b) = connected();
    for count in 1..=65 {
        assert_eq!(b.async_event(), None, "after {count}");
        b.receive(0, &[b.buffer(0, 8)]);
        a.send(0, &[]);
        fabric.settle();
        assert_eq!(a.statuses(), [IBV_WC_SUCCESS]);
    }
    assert_eq!(b.async_event(), Some(IBV_EVENT_CQ_ERR));
    assert_violation(&fabric, &["cq 0x", "overrun"]);
}

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    let (fabric, a, _b) = connected();
    // SAFETY: each object is live until its destroy succeeds.
    unsafe {
        assert_eq!((VERBS.dealloc_pd)(a.pd), libc::EBUSY);
        assert_eq!((VERBS.destroy_comp_channel)(a.channel), libc::EBUSY);
        assert_eq!((VERBS.destroy_cq)(a.cq), libc::EBUSY);
        assert_violation(&fabric, &["cq 0x", "destroy"]);
        assert_eq!((VERBS.destroy_qp)(a.qp), 0);
        assert_eq!((VERBS.destroy_cq)(a.cq), 0);
        assert_eq!((VERBS.destroy_comp_channel)(a.channel), 0);
    }
}

#[test]
fn what_cannot_be_pinned_or_addressed_is_refused() {
    static READ_ONLY: [u8; 8] = [1; 8];
    let (fabric, a, b, _) = hosts(1, Ethernet);
    let errno =
        |is_null: bool| is_null.then(|| std::io::Error::last_os_error().raw_os_error().unwrap());
    // SAFETY: the domain is live, and no registration is used.
    let register = |start: *const u8, rights| unsafe {
        errno((VERBS.reg_mr)(a.pd, start.cast_mut().cast(), 8, rights).is_null())
    };
    assert_eq!(register(null_mut(), 0), Some(libc::EFAULT));
    assert_eq!(register(READ_ONLY.as_ptr(), ALL_RIGHTS), Some(libc::EFAULT));
    assert_eq!(register(READ_ONLY.as_ptr(), IBV_ACCESS_REMOTE_READ), None);
    assert_eq!(
        register(a.memory, IBV_ACCESS_REMOTE_WRITE),
        Some(libc::EINVAL)
    );
    assert_eq!(register(a.memory, IBV_ACCESS_ON_DEMAND), None);

    // SAFETY: the domain is live.
    let resolve = |mut attr| errno(unsafe { (VERBS.create_ah)(a.pd, &mut attr) }.is_null());
    assert_eq!(
        resolve(ibv_ah_attr {
            is_global: 0,
            ..b.address()
        }),
        Some(libc::EINVAL)
    );
    assert_violation(&fabric, &["is_global"]);
    let mut other_family = b.address();
    other_family.grh.sgid_index = 1;
    assert_eq!(resolve(other_family), Some(libc::EHOSTUNREACH));
}
