//! Memory that is taken away while it is registered.

use std::ptr::null_mut;

use ucrux_rdma_core_sys::*;
use ucrux_softnic::{Fabric, LinkLayer, VERBS};

use crate::host::{ALL_RIGHTS, Host, connected, created, pattern};

fn add_one(host: &Host, remote_addr: u64, rkey: u32) {
    let mut add = ibv_send_wr {
        opcode: IBV_WR_ATOMIC_FETCH_AND_ADD,
        ..Default::default()
    };
    add.wr.atomic = ibv_send_wr_atomic {
        remote_addr,
        compare_add: 1,
        swap: 0,
        rkey,
    };
    host.post(add, &[host.buffer(0, 8)]);
}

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
    add_one(&a, start, key);
    fabric.settle();
    assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 5]);
    assert!(a.bytes(0, LEN) == [0; LEN]);
}

#[test]
fn a_pinning_card_stays_with_the_old_pages_when_their_address_is_mapped_again() {
    const LEN: usize = 40 << 10;
    let fabric = Fabric::new(1, LinkLayer::InfiniBand);
    let [near, far] = ["cx5", "cx5+pin"].map(|it| fabric.add_adapter_of(it.parse().unwrap()));
    let mut parameters = [0u32; 30];
    // SAFETY: the array has the size of `io_uring_params`, and the descriptor is this test's.
    if unsafe {
        libc::close(libc::syscall(libc::SYS_io_uring_setup, 1, &raw mut parameters) as i32)
    } != 0
    {
        return eprintln!("skipped: this system forbids io_uring");
    }
    let (mut a, mut b) = (near.listed(Host::open), far.listed(Host::open));
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    let (rights, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    );
    // SAFETY: the mappings are this test's.
    let (start, [stale, fresh]) = unsafe {
        let start = libc::mmap(null_mut(), LEN, rights, flags, -1, 0);
        let keys = [1, 2].map(|byte| {
            assert_eq!(
                libc::mmap(start, LEN, rights, flags | libc::MAP_FIXED, -1, 0),
                start
            );
            start.write_bytes(byte, LEN);
            (*created((VERBS.reg_mr)(b.pd, start, LEN, ALL_RIGHTS))).rkey
        });
        (start.addr() as u64, keys)
    };
    let read = |key| {
        a.rdma(IBV_WR_RDMA_READ, start, key, &[a.buffer(0, LEN)]);
        fabric.settle();
        a.bytes(0, LEN)
    };
    assert!(read(stale) == [1; LEN]);

    let mut expected = pattern(LEN);
    a.fill(0, &expected);
    a.rdma(IBV_WR_RDMA_WRITE, start, stale, &[a.buffer(0, LEN)]);
    fabric.settle();
    add_one(&a, start, stale);
    expected[0] += 1;
    assert!(read(stale) == expected && read(fresh) == [2; LEN]);
    assert_eq!(a.statuses(), [IBV_WC_SUCCESS; 5]);
}
