//! Whatever a callback does, from whichever kind of callback.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    rc::Rc,
};

use ucrux::uct::{AmId, Capabilities, Completion, EndpointRef, Error, Pending, Result, Step};
use ucrux_gtest::{Log, Progress, Stream, Target};

use super::{ID, scene::Scene};

/// An id that neither of a scene's streams uses.
const TRIGGER: AmId = AmId::new(9);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Inside {
    Handler,
    Completion,
    Request,
    Packer,
}

/// Makes a callback of the sending side do `action`, once, and waits for that. Gives false if the
/// transport has no cause for such a callback.
fn act(scene: &Rc<Scene>, inside: Inside, action: impl FnOnce(&Scene) + 'static) -> bool {
    let action = Rc::new(Cell::new(Some(action)));
    let (left, weak) = (Rc::clone(&action), Rc::downgrade(scene));
    let acted = Rc::new(Cell::new(false));
    let flag = Rc::clone(&acted);
    let callback = move || {
        if let Some(action) = left.take() {
            flag.set(true);
            action(&weak.upgrade().unwrap());
        }
    };
    match inside {
        Inside::Handler => {
            scene
                .iface
                .borrow()
                .as_ref()
                .unwrap()
                .set_am_handler(TRIGGER, move |_| callback());
            // More follow, so that the action happens in the middle of a batch.
            scene
                .retry(|| scene.back.am_short(TRIGGER, 0, &[]))
                .unwrap();
            (0..3)
                .try_for_each(|_| scene.back.am_short(TRIGGER, 0, &[]))
                .ok();
        }
        Inside::Completion => {
            let done = || {
                let callback = callback.clone();
                Completion::with_callback(move |_| callback())
            };
            if scene.start_operations(done) == 0 {
                return false;
            }
        }
        Inside::Request => {
            let stream = &scene.streams[0];
            stream.block(&scene.handle, &stream.request(move |_| callback()));
            scene.handle.pending_add(&stream.request(|_| {})).unwrap();
        }
        Inside::Packer => {
            scene
                .retry(|| scene.handle.am_bcopy(TRIGGER, |_| callback()))
                .unwrap();
        }
    }
    scene.wait_until(|| acted.get());
    true
}

fn in_each_callback(target: &Target, case: impl Fn(&Rc<Scene>, Inside)) {
    for inside in [
        Inside::Handler,
        Inside::Completion,
        Inside::Request,
        Inside::Packer,
    ] {
        println!("inside: {inside:?}");
        case(&Scene::new(target), inside);
    }
}

/// Does `operation` now or, for want of resources, in a queued request.
fn now_or_queued(
    endpoint: &EndpointRef,
    operation: impl Fn(&EndpointRef) -> Result<()> + Clone + 'static,
) {
    let step = move |endpoint: &EndpointRef| match operation(endpoint) {
        Err(Error::NoResource) => Step::Blocked,
        outcome => outcome.map(|()| Step::Done).unwrap(),
    };
    let request = Pending::new(step.clone());
    ().wait_until(|| {
        step(endpoint) == Step::Done || endpoint.pending_add(&request) != Err(Error::Busy)
    });
}

pub(crate) fn sends(target: &Target) {
    in_each_callback(target, |scene, inside| {
        let send = move |scene: &Scene| {
            let stream = scene.streams[1].clone();
            if inside == Inside::Packer {
                assert_eq!(stream.send(&scene.handle), Err(Error::NoResource));
            }
            now_or_queued(&scene.handle, move |endpoint| stream.send(endpoint));
        };
        if act(scene, inside, send) {
            scene.wait_until(|| scene.streams[1].received() == 1);
        }
    });
}

pub(crate) fn flushes(target: &Target) {
    in_each_callback(target, |scene, inside| {
        let (done, started) = (Completion::new(), Log::new());
        let (completion, log) = (done.clone(), started.clone());
        let flush = move |endpoint: &EndpointRef| {
            endpoint.flush(Some(&completion)).map(|poll| log.push(poll))
        };
        if act(scene, inside, |scene| now_or_queued(&scene.handle, flush)) {
            scene.wait_until(|| started.len() == 1);
            scene.finish(&done).unwrap();
        }
    });
}

pub(crate) fn queues_and_purges(target: &Target) {
    in_each_callback(target, |scene, inside| {
        let outcomes = Log::new();
        let request = scene.streams[1].request(outcomes.sink());
        let queue = move |scene: &Scene| {
            let (stream, purged) = (
                &scene.streams[1],
                Pending::new(|_| unreachable!("it was purged")),
            );
            stream.block(&scene.handle, &purged);
            scene.handle.pending_purge(drop);
            stream.block(&scene.handle, &request);
        };
        if act(scene, inside, queue) {
            scene.wait_until(|| !outcomes.is_empty());
            assert_eq!(outcomes.take(), [Ok(())]);
            scene.assert_works();
        }
    });
}

/// Whatever `end` takes away, the endpoint is closed and nothing is left waiting.
fn ends(target: &Target, end: fn(&Scene)) {
    in_each_callback(target, |scene, inside| {
        if act(scene, inside, end) {
            assert_eq!(scene.streams[0].send(&scene.handle), Err(Error::Closed));
            scene.wait_until(|| scene.handle.counters().iter().all(|(_, count)| count == 0));
            assert_eq!(scene.failures.take(), []);
        }
    });
}

pub(crate) fn closes_endpoint(target: &Target) {
    ends(target, |scene| drop(scene.endpoint.take()));
}

pub(crate) fn drops_iface(target: &Target) {
    ends(target, |scene| drop(scene.iface.take()));
}

pub(crate) fn drops_worker(target: &Target) {
    ends(target, |scene| drop(scene.worker.take()));
}

pub(crate) fn nests_progress(target: &Target) {
    in_each_callback(target, |scene, inside| {
        act(scene, inside, |scene| {
            let worker = scene.sender().unwrap();
            assert_eq!(worker.progress(), 0);
            assert_eq!(worker.arm(), Err(Error::Busy));
            worker.wait(None).unwrap();
        });
        scene.assert_works();
    });
}

pub(crate) fn opens_iface(target: &Target) {
    in_each_callback(target, |scene, inside| {
        let opened = Log::new();
        let log = opened.clone();
        let acted = act(scene, inside, move |scene| {
            let md = scene.iface.borrow().as_ref().unwrap().md().clone();
            log.push(scene.sender().unwrap().open_iface(&md).unwrap());
        });
        assert_eq!(opened.len(), usize::from(acted));
        scene.assert_works();
    });
}

pub(crate) fn panics(target: &Target) {
    struct OnPurpose;
    in_each_callback(target, |scene, inside| {
        let fail = || act(scene, inside, |_| panic::resume_unwind(Box::new(OnPurpose)));
        match panic::catch_unwind(AssertUnwindSafe(fail)) {
            Ok(acted) => assert!(!acted, "the panic passes through"),
            Err(cause) => assert!(cause.is::<OnPurpose>()),
        }
        scene.assert_works();
        scene.flush(&scene.handle).unwrap();
    });
}

pub(crate) fn panics_lose_no_message(target: &Target) {
    let pair = target
        .require(Capabilities::AM_SHORT | Capabilities::AM_BCOPY)
        .pair();
    let seen = Log::new();
    let log = seen.clone();
    pair.receiver.iface.set_am_handler(ID, move |message| {
        log.push(message.split_header().unwrap().0);
        panic::resume_unwind(Box::new(()));
    });
    let half_packed = || {
        pair.retry(|| {
            pair.endpoint.am_bcopy(ID, |writer| {
                writer.put(&[0xff; 8]);
                panic::resume_unwind(Box::new(()));
            })
        })
    };
    panic::catch_unwind(AssertUnwindSafe(half_packed)).unwrap_err();

    let stream = Stream::new(0);
    ().wait_until(|| {
        (stream.sent()..20)
            .try_for_each(|_| stream.send(&pair.endpoint))
            .ok();
        panic::catch_unwind(AssertUnwindSafe(|| pair.progress())).is_ok() && seen.len() >= 20
    });
    assert!(seen.take().into_iter().eq(0..20));
    assert_eq!(pair.receiver.counter("am_received"), 20);
}

/// Each handler answers at once, so the exchange runs on callbacks alone.
pub(crate) fn ping_pong(target: &Target) {
    let there = target.require(Capabilities::AM_SHORT).pair();
    let (back, latest) = (there.reversed(), Rc::new(Cell::new(0)));
    for (id, pair) in [(0, &there), (1, &back)] {
        let (endpoint, latest) = (pair.endpoint.handle(), Rc::clone(&latest));
        pair.sender
            .iface
            .set_am_handler(AmId::new(id), move |message| {
                let count = message.split_header().unwrap().0;
                assert_eq!(count, latest.replace(count) + 1);
                if count < 300 {
                    now_or_queued(&endpoint, move |endpoint| {
                        endpoint.am_short(AmId::new(1 - id), count + 1, &[])
                    });
                }
            });
    }
    there
        .retry(|| there.endpoint.am_short(AmId::new(1), 1, &[]))
        .unwrap();
    there.wait_until(|| latest.get() == 300);
}
