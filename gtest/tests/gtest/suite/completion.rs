//! Each accepted operation completes exactly once, whatever happens to its owners.

use std::{ptr::NonNull, rc::Rc, sync::Arc, task::Poll};

use ucrux::uct::{
    Access, Capabilities, Completion, EndpointState, Error, Memory, transport::Allocation,
};
use ucrux_gtest::{Log, Progress, Target, contents, payload};

use super::scene::Scene;

pub(crate) fn exactly_once(target: &Target) {
    let scene = Scene::new(target);
    let in_flight = scene.start_logged();
    scene.wait_until(|| in_flight.is_over());
    scene.settle();
    in_flight.assert_each_finished_once(Ok(()));
}

pub(crate) fn shared_and_reused(target: &Target) {
    let (scene, calls) = (Scene::new(target), Log::new());
    let log = calls.clone();
    let done =
        Completion::with_callback(move |end| log.push((end.result(), end.endpoint().clone())));
    for _ in 0..3 {
        let count = scene.start_operations(|| done.clone());
        assert_eq!(done.outstanding(), count);
        scene.finish(&done).unwrap();
        assert_eq!(
            calls.take(),
            vec![(Ok(()), scene.handle.clone()); count.min(1)]
        );
    }
}

pub(crate) fn before_endpoint_close(target: &Target) {
    let scene = Scene::new(target);
    let in_flight = Rc::new(scene.start_logged());
    let earlier = Rc::clone(&in_flight);
    let closed = Completion::with_callback(move |_| assert!(earlier.is_over()));
    let started = scene.handle.close(Some(&closed));
    assert_eq!(started.is_ready(), in_flight.is_over());
    assert_eq!(scene.handle.state(), EndpointState::Closed);
    scene.finish(&closed).unwrap();
    scene.settle();
    in_flight.assert_each_finished_once(Err(Error::Canceled));
    assert_eq!(scene.failures.take(), []);
}

pub(crate) fn on_iface_close(target: &Target) {
    let scene = Scene::new(target);
    let in_flight = scene.start_logged();
    scene.iface.take();
    scene.sender().progress();
    in_flight.assert_each_finished_once(Err(Error::Canceled));
}

pub(crate) fn on_worker_close(target: &Target) {
    let scene = Scene::new(target);
    let in_flight = scene.start_logged();
    scene.worker.take();
    in_flight.assert_each_finished_once(Err(Error::Canceled));
}

pub(crate) fn refused_leaves_no_trace(target: &Target) {
    let (scene, done) = (Scene::new(target), Completion::new());
    let stream = &scene.streams[0];
    stream.block(&scene.handle, &stream.request(Result::unwrap));
    assert_eq!(scene.start_operations(|| done.clone()), 0);
    assert_eq!(done.status(), Poll::Ready(Ok(())));
    scene.assert_works();
}

/// Memory whose witness shows whether it still exists.
pub(crate) fn watched_memory(bytes: Vec<u8>) -> (Memory, impl Fn() -> bool) {
    struct Watched(Memory, #[expect(dead_code)] Arc<()>);
    // SAFETY: the inner memory owns the bytes, and nothing else has it.
    #[allow(unsafe_code)]
    unsafe impl Allocation for Watched {
        fn bytes(&self) -> NonNull<[u8]> {
            NonNull::slice_from_raw_parts(NonNull::new(self.0.as_ptr()).unwrap(), self.0.len())
        }
    }
    let witness = Arc::new(());
    let memory = Memory::from_allocation(Watched(bytes.into(), Arc::clone(&witness)));
    (memory, move || Arc::strong_count(&witness) > 1)
}

pub(crate) fn keeps_memory_alive(target: &Target) {
    let pair = target.require(Capabilities::PUT_ZCOPY).pair();
    let len = pair.sender.md.attributes().put.max_zcopy.min(1 << 20);
    let (window, (memory, exists)) = (pair.window(len), watched_memory(payload(1, len)));
    let source = pair.sender.md.register(memory, Access::empty()).unwrap();
    let started = pair.retry(|| {
        pair.endpoint
            .put_zcopy(&[source.iov(..)?], window.key.at(0), None)
    });
    drop(source);
    assert_eq!(exists(), started.unwrap().is_pending());
    pair.flush(&pair.endpoint).unwrap();
    assert!(!exists());
    assert!(contents(&window.region) == payload(1, len));
}
