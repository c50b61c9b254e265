//! Memory windows.

use ucrux_rdma_core_sys::*;
use ucrux_softnic::{Fabric, VERBS};

use crate::host::{Host, assert_violation, connected, created, pattern};

/// A window of the second host, and a region of 64 bytes there.
struct Scene {
    fabric: Fabric,
    reader: Host,
    owner: Host,
    region: *mut ibv_mr,
    window: *mut ibv_mw,
}

impl Scene {
    fn new(rights: u32) -> Self {
        let (fabric, reader, owner) = connected();
        // SAFETY: the domain is live.
        let window = created(unsafe { ibv_alloc_mw(owner.pd, IBV_MW_TYPE_1) });
        let region = owner.register(64, rights);
        Self {
            fabric,
            reader,
            owner,
            region,
            window,
        }
    }

    /// Posts a binding of `length` bytes at offset 8, and gives its key.
    fn bind(&self, length: u64) -> Option<u32> {
        let bind_info = ibv_mw_bind_info {
            mr: self.region,
            addr: self.owner.at(8),
            length,
            mw_access_flags: IBV_ACCESS_REMOTE_READ,
        };
        let mut request = ibv_mw_bind {
            wr_id: 7,
            send_flags: IBV_SEND_SIGNALED,
            bind_info,
        };
        // SAFETY: the objects are live.
        unsafe {
            (ibv_bind_mw(self.owner.qp, self.window, &mut request) == 0)
                .then(|| (*self.window).rkey)
        }
    }

    fn read(&self, key: u32, len: usize) -> Vec<u32> {
        self.fabric.settle();
        let into = [self.reader.buffer(0, len)];
        self.reader
            .rdma(IBV_WR_RDMA_READ, self.owner.at(8), key, &into);
        self.fabric.settle();
        self.reader.statuses()
    }
}

#[test]
fn a_window_opens_only_its_bytes() {
    let scene = Scene::new(IBV_ACCESS_MW_BIND);
    scene.owner.fill(8, &pattern(16));
    let key = scene.bind(16).unwrap();
    assert_eq!(scene.read(key, 16), [IBV_WC_SUCCESS]);
    assert_eq!(scene.reader.bytes(0, 16), pattern(16));
    let done = scene.owner.poll()[0];
    assert_eq!((done.wr_id, done.opcode), (7, IBV_WC_BIND_MW));
    assert_eq!(scene.read(key, 17), [IBV_WC_REM_ACCESS_ERR]);
}

#[test]
fn the_next_binding_ends_a_key() {
    for next_length in [0, 16] {
        let scene = Scene::new(IBV_ACCESS_MW_BIND);
        let key = scene.bind(16).unwrap();
        assert_ne!(scene.bind(next_length).unwrap(), key);
        assert_eq!(scene.read(key, 16), [IBV_WC_REM_ACCESS_ERR]);
    }
}

#[test]
fn a_region_must_allow_a_window_and_outlast_its_binding() {
    let scene = Scene::new(IBV_ACCESS_REMOTE_READ);
    assert_eq!(scene.bind(16), None);
    assert_violation(&scene.fabric, &["mw", "lacks access flag"]);

    let scene = Scene::new(IBV_ACCESS_MW_BIND);
    assert_eq!(scene.bind(57), None);
    let key = scene.bind(56).unwrap();
    scene.fabric.settle();
    // SAFETY: the objects are live until they are destroyed.
    unsafe {
        assert_ne!((VERBS.dereg_mr)(scene.region), 0);
        assert_violation(&scene.fabric, &["mr", "destroy"]);
        assert_eq!(ibv_dealloc_mw(scene.window), 0);
        assert_eq!((VERBS.dereg_mr)(scene.region), 0);
    }
    assert_eq!(scene.read(key, 16), [IBV_WC_REM_ACCESS_ERR]);
}
