//! Memory that is taken away while it is registered.

use std::ptr::null_mut;

use ucrux_rdma_core_sys::*;
use ucrux_softnic::VERBS;

use crate::host::{ALL_RIGHTS, connected, created, pattern};

#[test]
fn every_access_to_it_succeeds_and_harms_nothing() {
    const LEN: usize = 64 << 10;
    let (fabric, a, b) = connected();
    let (rights, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the mapping is this test's. An inaccessible one replaces it, which keeps other tests
    // from getting its addresses.
    let (start, key) = unsafe {
        let start = libc::mmap(null_mut(), LEN, rights, flags, -1, 0);
        let key = (*created((VERBS.reg_mr)(b.pd, start, LEN, ALL_RIGHTS))).rkey;
        let replaced = libc::mmap(start, LEN, libc::PROT_NONE, flags | libc::MAP_FIXED, -1, 0);
        assert_eq!(replaced, start);
        (start.addr() as u64, key)
    };
    a.fill(0, &pattern(LEN));
    for len in [1, 8, LEN] {
        a.rdma(IBV_WR_RDMA_WRITE, start, key, &[a.buffer(0, len)]);
    }
    a.rdma(IBV_WR_RDMA_READ, start, key, &[a.buffer(0, LEN)]);
    let mut add = ibv_send_wr {
        opcode: IBV_WR_ATOMIC_FETCH_AND_ADD,
        ..Default::default()
    };
    add.wr.atomic = ibv_send_wr_atomic {
        remote_addr: start,
        compare_add: 1,
        swap: 0,
        rkey: key,
    };
    a.post(add, &[a.buffer(0, 8)]);
    fabric.settle();
    assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 5]);
    assert!(a.bytes(0, LEN) == [0; LEN]);
}
