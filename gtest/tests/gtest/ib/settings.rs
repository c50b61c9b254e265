//! Settings that cannot work, and peers whose settings differ.

use std::rc::Rc;

use ucrux::uct::{Access, Error, Worker};
use ucrux_gtest::{Pair, Progress, Stream, Target};

use super::on_device;

#[track_caller]
fn refused(target: &Target, named: &str) {
    let opened = ucrux::builder()
        .config(target.config())
        .build()
        .and_then(|context| {
            let md = context.open_md(target.transport(), &target.device(&context))?;
            Worker::new(&context)?.open_iface(&md).map(drop)
        });
    let error = opened.unwrap_err();
    assert!(error.to_string().contains(named), "{error}");
}

#[test]
fn a_bad_setting_is_named() {
    let dc = on_device("dc_mlx5");
    for (name, value) in [
        ("DC_NUM_DCI", "0"),
        ("DC_TX_POLICY", "hash"),
        ("DC_NUM_DCI_CHANNELS", "0"),
        ("DC_FC_HARD_REQ_TIMEOUT", "auto"),
        ("IB_SEG_SIZE", "100"),
        ("IB_GID_INDEX", "200"),
        ("IB_PKEY", "0x1234"),
    ] {
        refused(&dc.with(name, value), name);
    }
    let no_region_left = dc
        .with("BLOCK_POOL_MAX_REGIONS", 1)
        .with("IB_SEG_SIZE", "64k");
    refused(&no_region_left, "BLOCK_POOL_");
}

#[test]
fn a_peer_that_differs_is_refused_with_the_setting_to_change() {
    let dc = on_device("dc_mlx5");
    let entity = dc.entity();
    for (name, value) in [("IB_SEG_SIZE", "4k"), ("IB_PATH_MTU", "256")] {
        let error = entity
            .iface
            .connect(dc.with(name, value).entity().iface.address())
            .unwrap_err();
        assert_eq!(error.kind(), Error::Unreachable);
        assert!(error.to_string().contains(name), "{error}");
    }
}

/// The size that clusters set for UCX, which is no class of the block pool.
#[test]
fn any_segment_size_is_cut_from_blocks() {
    let pair = on_device("dc_mlx5")
        .with("IB_SEG_SIZE", 8256)
        .with("IB_IS_GLOBAL", "y")
        .pair();
    assert_eq!(pair.sender.md.attributes().am.max_bcopy, 8256);
    let stream = Stream::to(&pair.receiver, 0);
    (0..50).for_each(|_| pair.retry(|| stream.send_large(&pair.endpoint)).unwrap());
    pair.wait_until(|| stream.is_delivered());
}

/// The same account holds all three transports of the port.
#[test]
fn every_transport_opens_and_works_under_the_usual_locked_memory_limit() {
    let entities = ["dc_mlx5", "rc_mlx5", "rc_verbs"].map(|transport| {
        Rc::new(
            Target::new(transport, "softnic0:1")
                .with("SOFTNIC_MEMLOCK", "8m")
                .entity(),
        )
    });
    let error = entities[0].md.allocate(7 << 20, Access::READ).unwrap_err();
    assert_eq!(error.kind(), Error::LimitReached);
    for entity in &entities {
        let pair = Pair::new(Rc::clone(entity), Rc::clone(entity));
        let stream = Stream::to(&pair.receiver, 0);
        stream.send_many(&pair, &pair.endpoint, 1000);
        pair.wait_until(|| stream.is_delivered());
    }
}

#[test]
fn busy_interfaces_leave_later_ones_three_quarters_of_the_limit() {
    const MIB: usize = 1 << 20;
    on_device("rc_mlx5")
        .with("SOFTNIC_MEMLOCK", "32m")
        .isolated(|target, _| {
            let entities = [(); 8].map(|()| Rc::new(target.entity()));
            let allocate = |len| entities[0].md.allocate(len, Access::READ);
            let room = || (1..32).rev().find(|it| allocate(it * MIB).is_ok());
            let pairs = entities.each_ref().map(|it| (Rc::clone(it), Rc::clone(it)));
            let idle = room().unwrap();
            let _busy = pairs.map(|(sender, receiver)| {
                let pair = Pair::new(sender, receiver);
                let stream = Stream::to(&pair.receiver, 0);
                (0..300).for_each(|_| pair.retry(|| stream.send_large(&pair.endpoint)).unwrap());
                pair.wait_until(|| stream.is_delivered());
                pair
            });
            // Each interface may take 512 KiB beyond the quarter, and its connection locks a little.
            let taken = idle - room().unwrap_or(0);
            assert!((4..=8 + 4).contains(&taken), "{taken} MiB of {idle}");
            target.entity();
        });
}
