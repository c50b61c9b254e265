//! Credits, fences and receive queues, on DC and RC.

use std::task::Poll;

use ucrux::uct::{Access, AmId, AtomicOp, Completion, Error, Pending, Region, RemoteKey, Step};
use ucrux_gtest::{Log, Progress, Stream, Target, contents};

use super::scene::{Scene, send};

/// A region of the second entity, and the first one's key to it.
fn expose(scene: &Scene, len: usize) -> (Region, RemoteKey) {
    let region = scene
        .e2
        .md
        .allocate(len, Access::READ_WRITE_ATOMIC)
        .unwrap();
    let key = scene.e1.md.unpack_key(&region.pack_key()).unwrap();
    (region, key)
}

/// Flushes take no credits: a fifth as many rounds as there are, and none is refused.
pub(super) fn stress_iface_ops(target: &Target) {
    let scene = Scene::new(&target.with("DC_NUM_DCI", 1).with("RC_TX_CQ_LEN", 16));
    let e1 = &scene.e1;
    let credits = if e1.is_paired() {
        16
    } else {
        e1.inside().dci_queue(0).available
    };
    let ((window, key), source) = (expose(&scene, 1024), e1.buffer(1, 1024));
    let count = e1.md.attributes().put.max_iov;
    let piece = |i| {
        source
            .iov(1024 * i / count..1024 * (i + 1) / count)
            .unwrap()
    };
    let (pieces, done) = ((0..count).map(piece).collect::<Vec<_>>(), Completion::new());
    for _ in 0..credits / 5 {
        assert_eq!(
            e1.ep.put_zcopy(&pieces, key.at(0), Some(&done)),
            Ok(Poll::Pending)
        );
        (0..10).for_each(|_| assert_eq!(e1.ep.flush(Some(&done)), Ok(Poll::Pending)));
    }
    assert_eq!(done.outstanding(), 11 * (credits / 5) as usize);
    scene.drain();
    assert_eq!(done.status(), Poll::Ready(Ok(())));
    assert_eq!(contents(&window), contents(&source));
}

pub(super) fn iface_attrs(target: &Target) {
    let attributes = target.attributes();
    let (am, put, get) = (attributes.am, attributes.put, attributes.get);
    let (pieces, short) = match target.transport() {
        "dc_mlx5" => ((256 - 16 - 48 - 16) / 16, (188, 172, 140)),
        _ => (14, (236, 220, 188)),
    };
    assert_eq!((am.max_iov, put.max_iov, get.max_iov), (3, pieces, pieces));
    assert_eq!(
        (am.max_short, put.max_short, attributes.max_am_header),
        short
    );
}

pub(super) fn fence_am_short_consumed(target: &Target) {
    let scene = Scene::new(&target.with("RC_FENCE", "weak"));
    let e1 = &scene.e1;
    let is_due = || e1.inside().queue(&e1.ep).unwrap().fence_due;
    e1.send(1);
    for fence in [&|| e1.ep.fence(), &(|| e1.iface.fence()) as &dyn Fn() -> _] {
        assert!(!is_due());
        assert_eq!(fence(), Ok(()));
        assert!(is_due());
        e1.send(1);
        assert!(!is_due());
    }
    scene.drain();
}

/// Short messages overtake long ones, so the receive queue finishes its entries out of order.
fn reorder(target: &Target) {
    let pair = target.pair();
    let other = pair.another();
    let (large, small) = (Stream::to(&pair.receiver, 0), Stream::to(&pair.receiver, 1));
    for number in 0..10_000_u64 {
        pair.retry(|| large.send_large(&pair.endpoint)).unwrap();
        let id = AmId::new(1);
        let sent = pair.retry(|| {
            other
                .endpoint
                .am_bcopy(id, |to| to.put(&number.to_le_bytes()))
        });
        assert_eq!(sent, Ok(8));
    }
    pair.wait_until(|| (large.received(), small.received()) == (10_000, 10_000));
    pair.assert_healthy();
    other.assert_healthy();
}

pub(super) fn reorder_list(target: &Target) {
    reorder(target);
}

/// The queue is always a list. A shorter one is gone round many more times.
pub(super) fn reorder_cyclic(target: &Target) {
    reorder(&target.with("IB_RX_QUEUE_LEN", 1023));
}

pub(super) mod get_limit {
    use super::*;

    const LIMIT: isize = 8749;
    const MAX_GET: usize = 4096;

    /// A scene whose gets in flight have used up the limit.
    struct Spent {
        scene: Scene,
        local: Region,
        key: RemoteKey,
        _window: Region,
    }

    fn spend(target: &Target) -> Spent {
        let target = target.with("RC_TX_NUM_GET_BYTES", LIMIT);
        let scene = Scene::new(&target.with("RC_MAX_GET_ZCOPY", MAX_GET));
        let ((_window, key), local) =
            (expose(&scene, 2 * MAX_GET), scene.e1.buffer(0, 2 * MAX_GET));
        let get = |len| {
            scene
                .e1
                .ep
                .get_zcopy(&[local.iov(..len).unwrap()], key.at(0), None)
        };
        assert_eq!(get(MAX_GET + 1), Err(Error::TooLong));
        assert_eq!([MAX_GET; 3].map(get), [Ok(Poll::Pending); 3]);
        assert_eq!(get(1), Err(Error::NoResource));
        assert_eq!(scene.e1.inside().reads_left(), LIMIT - 3 * MAX_GET as isize);
        Spent {
            scene,
            local,
            key,
            _window,
        }
    }

    pub(in super::super) fn refuses_everything(target: &Target) {
        let Spent {
            scene,
            local,
            key,
            _window,
        } = spend(target);
        let (ep, at, done) = (&scene.e1.ep, key.at(0), Completion::new());
        let (id, pieces) = (AmId::new(0), [local.iov(..8).unwrap()]);
        let refusals = [
            send(ep).err(),
            ep.am_bcopy(id, |_| {}).err(),
            ep.am_zcopy(id, &[], &pieces, None).err(),
            ep.put_short(&[1], at).err(),
            ep.put_bcopy(|_| {}, at).err(),
            ep.put_zcopy(&pieces, at, None).err(),
            ep.get_short(&mut [0], at, &done).err(),
            ep.get_bcopy(&local, ..8, at, None).err(),
            ep.atomic(AtomicOp::Add(1_u64), at).err(),
            ep.atomic_fetch(AtomicOp::Add(1_u64), at, &done).err(),
            ep.flush(None).err(),
        ];
        assert_eq!(refusals, [Some(Error::NoResource); 11]);
        scene.drain();
        assert_eq!(scene.e1.inside().reads_left(), LIMIT);
    }

    pub(in super::super) fn keeps_pending_order(target: &Target) {
        let Spent {
            scene,
            local,
            key,
            _window,
        } = spend(target);
        let (order, shared) = (Log::new(), std::rc::Rc::new((local, key)));
        for number in 0..10 {
            let (order, shared) = (order.clone(), std::rc::Rc::clone(&shared));
            let request = Pending::new(move |ep| {
                let started = ep.get_bcopy(&shared.0, ..MAX_GET, shared.1.at(0), None);
                started
                    .map(|_| order.push(number))
                    .map_or(Step::Blocked, |()| Step::Done)
            });
            assert_eq!(scene.e1.ep.pending_add(&request), Ok(()));
        }
        scene.wait_until(|| order.len() == 10);
        assert_eq!(order.take(), Vec::from_iter(0..10));
        scene.drain();
        assert_eq!(scene.e1.inside().reads_left(), LIMIT);
    }

    pub(in super::super) fn cancel_restores(target: &Target) {
        let spent = spend(target);
        let e1 = &spent.scene.e1;
        assert_eq!(
            spent.scene.complete(|done| e1.ep.cancel(Some(done))),
            Ok(())
        );
        assert_eq!(e1.inside().reads_left(), LIMIT);
    }
}
