//! `rc_mlx5`: signalling, credits and keepalive, and the shared cases.

use std::task::Poll;

use ucrux::uct::Error;
use ucrux_gtest::{Progress, Target, cases};

use super::{
    flow, on_device, queues,
    scene::{Scene, exhaust, send},
};

fn target() -> Target {
    on_device("rc_mlx5")
}

mod test_rc {
    use super::*;
    cases!(target(), super: tx_cq_moderation, flush_fc, send_limit);
    cases!(target(), queues: stress_iface_ops, iface_attrs, fence_am_short_consumed);
    cases!(target(), queues: reorder_list, reorder_cyclic);
}

mod test_rc_flow_control {
    use super::*;
    cases!(target(), flow: general_enabled, general_disabled, pending_grant, fc_disabled_flush);
    cases!(target(), flow: pending_only_fc, pending_purge);
}

mod stats {
    use super::*;
    cases!(target(), flow::stats: general, soft_request);
}

mod test_rc_get_limit {
    use super::*;
    cases!(target(), queues::get_limit: refuses_everything, keeps_pending_order, cancel_restores);
}

mod keepalive {
    use super::*;
    cases!(target(), super: pending);
}

fn tx_cq_moderation(target: &Target) {
    let scene = Scene::new(target);
    let e1 = &scene.e1;
    let credits = || e1.inside().queue(&e1.ep).unwrap().available;
    let all = credits();
    e1.send(8);
    scene.wait_until(|| scene.e2.handled[0].get() == 8);
    scene.settle();
    assert_eq!(credits(), all - 8);
    scene.drain();
    assert_eq!(credits(), all);
}

/// A flush does not wait for a grant.
fn flush_fc(target: &Target) {
    let scene = Scene::new(target);
    scene.e1.fc(8, 4, 2);
    assert_eq!(exhaust(&scene.e1.ep), 8);
    scene
        .e1
        .wait_until(|| scene.e1.ep.flush(None) == Ok(Poll::Ready(())));
    assert_eq!(scene.e1.window(), 0);
}

fn send_limit(target: &Target) {
    let scene = Scene::new(&target.with("RC_TX_MAX_BB", 32));
    assert_eq!(exhaust(&scene.e1.ep), 32);
    assert_eq!(scene.retry(|| send(&scene.e1.ep)), Ok(()));
}

/// A check that finds no credits is made when they return.
fn pending(target: &Target) {
    let Scene { e1, e2 } = Scene::new(&target.with("RC_LINGER", 0));
    e1.inside().set_blocked(true);
    assert_eq!(e1.ep.check(), Ok(()));
    e2.vanish();
    e1.settle();
    assert_eq!(e1.failures.take(), []);
    e1.inside().set_blocked(false);
    e1.wait_until(|| !e1.failures.is_empty());
    e1.settle();
    assert_eq!(e1.failures.take(), [(0, Error::TimedOut)]);
}
