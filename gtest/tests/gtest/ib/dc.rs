//! `dc_mlx5`: the pool of DCIs, and the shared cases under each policy.

use std::{cell::Cell, rc::Rc, task::Poll};

use ucrux::uct::{Completion, EndpointRef, Error, Step};
use ucrux_gtest::{Progress, Target, cases};
use ucrux_ib::testing::Internals;

use super::{
    dc_with, flow, queues,
    scene::{Scene, counted, exhaust, send, uncallable},
};

fn target() -> Target {
    dc_with("dcs_quota")
}

mod test_dc {
    use super::*;
    cases!(target(), super: dcs_single, dcs_multi, dcs_ep_destroy, dcs_ep_flush_destroy);
    cases!(target(), super: dcs_ep_flush_pending, dcs_ep_purge_pending);
    cases!(target(), super: rand_dci_many_eps, rand_dci_pending_purge);
    cases!(target(), queues: stress_iface_ops, fence_am_short_consumed);
    cases!(target(), queues: reorder_list, reorder_cyclic);
}

mod test_dc_iface_attrs {
    use super::*;
    cases!(target(), queues: iface_attrs);
}

mod test_dc_get_limit {
    use super::*;
    cases!(target(), queues::get_limit: refuses_everything, keeps_pending_order, cancel_restores);
}

mod fc_deadlock {
    use super::*;
    cases!(target(), super: basic);
}

use flow::deadlock as basic;

macro_rules! under_each {
    ($($policy:ident)+) => {$(
        mod $policy {
            use super::*;

            fn target() -> Target {
                dc_with(stringify!($policy))
            }

            mod test_dc_flow_control {
                use super::*;
                cases!(target(), flow: general_enabled, general_disabled, pending_grant);
                cases!(target(), flow: fc_disabled_flush, fc_disabled_pending_no_dci);
                cases!(target(), flow: soft_request, flush_destroy, dci_leak);
            }

            mod test_dc_flow_control_with_hard_req_resend {
                use super::*;
                cases!(target(), flow::with_hard_req_resend: pending_grant);
            }

            mod stats {
                use super::*;
                cases!(target(), flow::stats: general, fc_ep);
            }
        }
    )+};
}

under_each!(dcs dcs_quota dcs_hybrid rand hw_dcs);

/// Checks that the endpoint has no DCI, sends, and checks that it then holds the stack's `position`.
#[track_caller]
fn takes(inside: Internals<'_>, endpoint: &EndpointRef, position: usize) {
    assert_eq!(inside.dci(endpoint), None);
    assert_eq!(send(endpoint), Ok(()));
    owns(inside, endpoint, position);
}

#[track_caller]
fn owns(inside: Internals<'_>, endpoint: &EndpointRef, position: usize) {
    let dci = inside.stack()[position];
    assert_eq!(
        (inside.dci(endpoint), inside.stack_top()),
        (Some(dci), position + 1)
    );
    assert!(inside.is_owner(dci, endpoint));
}

fn dcs_single(target: &Target) {
    let scene = Scene::new(target);
    let (inside, ep) = (scene.e1.inside(), &scene.e1.ep);
    takes(inside, ep, 0);
    scene.drain();
    assert_eq!(
        (inside.dci(ep), inside.stack_top(), inside.stack()[0]),
        (None, 0, 0)
    );
}

fn dcs_multi(target: &Target) {
    let scene = Scene::new(target);
    let inside = scene.e1.inside();
    let count = inside.stack().len();
    let endpoints = scene.endpoints(count + 1);
    (0..count).for_each(|position| takes(inside, &endpoints[position], position));
    assert_eq!(send(&endpoints[count]), Err(Error::NoResource));
    scene.drain();
    assert_eq!(inside.stack_top(), 0);
    assert!(
        endpoints
            .iter()
            .all(|endpoint| inside.dci(endpoint).is_none())
    );
}

fn dcs_ep_destroy(target: &Target) {
    let scene = Scene::new(target);
    let (inside, ep) = (scene.e1.inside(), scene.endpoints(1).remove(0));
    takes(inside, &ep, 0);
    assert_eq!(send(&ep), Ok(()));
    owns(inside, &ep, 0);
    drop(ep);
    assert_eq!(inside.stack_top(), 1);
    scene.drain();
    assert_eq!(inside.stack_top(), 0);
}

fn dcs_ep_flush_destroy(target: &Target) {
    let scene = Scene::new(target);
    let (inside, ep) = (scene.e1.inside(), scene.endpoints(1).remove(0));
    takes(inside, &ep, 0);
    let (handle, owner) = (ep.handle(), Cell::new(Some(ep)));
    let done = Completion::with_callback(move |finished| {
        assert_eq!(finished.result(), Ok(()));
        drop(owner.take().unwrap());
    });
    assert_eq!(
        (handle.flush(Some(&done)), done.outstanding()),
        (Ok(Poll::Pending), 1)
    );
    scene.wait_until(|| done.outstanding() == 0);
    assert_eq!((inside.stack_top(), send(&handle)), (0, Err(Error::Closed)));
}

/// One DCI with few credits.
fn cramped(target: &Target) -> Rc<Scene> {
    let scene = Scene::new(&target.with("DC_NUM_DCI", 1));
    scene.e1.inside().set_available(0, 8);
    Rc::new(scene)
}

fn dcs_ep_flush_pending(target: &Target) {
    let scene = cramped(target);
    let (ep0, ep1) = (&scene.e1.ep, &scene.endpoints(1)[0]);
    exhaust(ep1);
    assert_eq!(ep0.flush(None), Err(Error::NoResource));
    let seen = Rc::clone(&scene);
    let (request, turns) = counted(move |ep| {
        assert!(seen.e1.inside().dci(ep).is_some());
        assert_eq!(ep.flush(None), Ok(Poll::Ready(())));
        Step::Done
    });
    assert_eq!(ep0.pending_add(&request), Ok(()));
    assert_eq!(send(ep0), Err(Error::NoResource));
    scene.wait_until(|| turns.get() == 1);
    scene.drain();
    assert_eq!(send(ep0), Ok(()));
    scene.drain();
    assert_eq!(scene.e1.inside().stack_top(), 0);
}

fn dcs_ep_purge_pending(target: &Target) {
    let scene = cramped(target);
    let (inside, ep) = (scene.e1.inside(), &scene.e1.ep);
    exhaust(ep);
    assert_eq!(ep.flush(None), Err(Error::NoResource));
    assert_eq!(ep.pending_add(&uncallable()), Ok(()));
    let mut seen = Vec::new();
    ep.pending_purge(|_| seen.push(inside.dci(ep)));
    assert_eq!(seen, [Some(0)]);
    scene.drain();
    assert_eq!(inside.dci(ep), None);
}

fn rand_dci_many_eps(target: &Target) {
    let (scene, third) = (
        Scene::new(target),
        target.with("DC_TX_POLICY", "rand").entity(),
    );
    let inside = Internals(&third.iface);
    let count = 2 * third.counter("dcis") as usize;
    let endpoints: Vec<_> = (0..count).map(|_| third.connect(&scene.e2)).collect();
    assert!(
        endpoints
            .iter()
            .all(|endpoint| inside.dci(endpoint).is_some())
    );
    endpoints
        .iter()
        .for_each(|endpoint| assert_eq!(send(endpoint), Ok(())));
    let parties = (&scene, &third);
    parties.wait_until(|| third.iface.flush() == Ok(Poll::Ready(())));
    parties.wait_until(|| scene.e2.handled[0].get() as usize >= count);
    scene.drain();
    assert_eq!(scene.e2.handled[0].get() as usize, count);
}

fn rand_dci_pending_purge(target: &Target) {
    let scene = Scene::new(&target.with("DC_TX_POLICY", "rand"));
    let inside = scene.e1.inside();
    let endpoints = scene.endpoints(5 * scene.e1.counter("dcis") as usize);
    for endpoint in &endpoints {
        let dci = inside.dci(endpoint).unwrap();
        let available = inside.dci_queue(dci).available;
        inside.set_available(dci, 0);
        (0..10).for_each(|_| assert_eq!(endpoint.pending_add(&uncallable()), Ok(())));
        inside.set_available(dci, available);
    }
    for endpoint in &endpoints {
        let mut purged = 0;
        endpoint.pending_purge(|_| purged += 1);
        assert_eq!(purged, 10);
    }
    scene.drain();
}
