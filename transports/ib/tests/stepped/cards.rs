//! Cards and ports that differ, as they do in a cluster.

use std::{ptr::NonNull, task::Poll, time::Duration};

use ucrux_uct::{Access, Completion, Error, Memory};

use crate::{
    cluster::{Cluster, TRANSPORTS},
    faults::{count_messages, send},
};

/// Delivers a message between two cards, unless the address is refused, for the reason returned.
fn reach(transport: &'static str, settings: &str, models: [&str; 2]) -> Result<(), String> {
    let cluster = Cluster::new(transport, 0, &format!("IB_RX_QUEUE_LEN=31 {settings}"));
    let [a, b] = models.map(|model| cluster.node_of(model));
    if let Err(error) = a.iface.check_reachable(b.iface.address()) {
        assert_eq!(error.kind(), Error::Unreachable);
        return Err(error.to_string());
    }
    let ((endpoint, _partner), received) = (a.connect(&b), count_messages(&b));
    send(&endpoint).unwrap();
    cluster.settle(&[&a, &b]);
    assert_eq!(received.get(), 1, "{transport} {models:?}");
    Ok(())
}

#[test]
fn a_port_without_dc_is_refused_when_its_domain_opens() {
    let cluster = Cluster::new("dc_mlx5", 0, "");
    let adapter = cluster.fabric.add_adapter_of("cx5+no_dc".parse().unwrap());
    let error = cluster.open_md(&adapter).unwrap_err();
    assert_eq!(error.kind(), Error::Unsupported);
    assert!(error.to_string().contains("rc_mlx5"), "{error}");
    assert_eq!(reach("rc_mlx5", "", ["cx5+no_dc"; 2]), Ok(()));
}

#[test]
fn only_rc_joins_the_two_versions_of_dc() {
    assert_eq!(reach("dc_mlx5", "", ["cx4", "cx4"]), Ok(()));
    assert_eq!(reach("rc_mlx5", "", ["cx4", "cx5"]), Ok(()));
    let reason = reach("dc_mlx5", "", ["cx4", "cx5"]).unwrap_err();
    assert!(reason.contains("versions of DC"), "{reason}");
}

#[test]
fn full_membership_is_preferred_and_two_limited_members_are_refused() {
    let (tenant, limited) = ("cx5+pkeys=0x7fff/0x5/0x8005", "cx5+pkeys=0x7fff");
    for transport in TRANSPORTS {
        assert_eq!(reach(transport, "", [tenant; 2]), Ok(()));
        assert_eq!(reach(transport, "IB_PKEY=5", [tenant; 2]), Ok(()));
        assert_eq!(reach(transport, "", [limited, "cx5"]), Ok(()));
        let reason = reach(transport, "", [limited; 2]).unwrap_err();
        assert!(
            reason.contains("limited") && reason.contains("IB_PKEY"),
            "{reason}"
        );
    }
}

#[test]
fn another_infiniband_subnet_is_refused_at_once() {
    for transport in TRANSPORTS {
        assert_eq!(reach(transport, "", ["cx5+subnet=1"; 2]), Ok(()));
        let reason = reach(transport, "", ["cx5+subnet=1", "cx5"]).unwrap_err();
        assert!(reason.contains("subnet"), "{reason}");
    }
}

#[test]
fn a_roce_host_is_resolved_once_for_all_its_ranks_even_if_that_fails() {
    for (model, is_routed) in [("cx5", true), ("cx5+subnet=1", false)] {
        let cluster = Cluster::new("dc_mlx5", 1, "IB_RX_QUEUE_LEN=31");
        let (a, host) = (
            cluster.node(),
            cluster.fabric.add_adapter_of(model.parse().unwrap()),
        );
        let ranks = [(); 8].map(|()| cluster.node_on(&host));
        let connect = |rank: usize| a.iface.connect(ranks[rank].iface.address()).is_ok();
        assert!((0..7).all(|rank| connect(rank) == is_routed));
        assert_eq!(a.adapter.usage().resolutions, 1);
        a.pass_time(Duration::from_secs(6));
        assert_eq!((connect(7), a.adapter.usage().resolutions), (is_routed, 2));
    }
}

#[test]
fn a_fence_orders_puts_and_gets_after_a_put_under_adaptive_routing() {
    for transport in ["dc_mlx5", "rc_mlx5"] {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node_of("cx5+reorder"));
        let (endpoint, _partner) = a.connect(&b);
        cluster.settle(&[&a, &b]);
        // What a get right behind two puts reads, and then what a later one does.
        let outcome = |fence: &dyn Fn()| {
            let region =
                b.md.register(vec![0].into(), Access::READ | Access::WRITE)
                    .unwrap();
            let key = a.md.unpack_key(&region.pack_key()).unwrap();
            for value in [1, 2] {
                endpoint.put_short(&[value], key.at(0)).unwrap();
                fence();
            }
            [(); 2].map(|()| {
                let done = Completion::new();
                assert_eq!(
                    endpoint.get_short(&mut [0], key.at(0), &done),
                    Ok(Poll::Pending)
                );
                cluster.settle(&[&a, &b]);
                done.reply()[0]
            })
        };
        assert_eq!(outcome(&|| {}), [0, 1], "the card does reorder");
        assert_eq!(
            outcome(&|| endpoint.fence().unwrap()),
            [2, 2],
            "{transport}"
        );
        assert_eq!(outcome(&|| a.iface.fence().unwrap()), [2, 2], "{transport}");
    }
}

#[test]
#[allow(unsafe_code)]
fn read_only_memory_can_be_a_source() {
    static TEXT: [u8; 8] = *b"constant";
    let cluster = Cluster::new("dc_mlx5", 0, "IB_RX_QUEUE_LEN=31");
    let [a, b] = [(); 2].map(|()| cluster.node());
    // SAFETY: the bytes live for ever, and are only read.
    let memory = || unsafe { Memory::from_raw(NonNull::from(&TEXT[..])) };
    assert!(b.md.register(memory(), Access::WRITE).is_err());
    let region = b.md.register(memory(), Access::READ).unwrap();
    let key = a.md.unpack_key(&region.pack_key()).unwrap();
    let ((endpoint, _), done) = (a.connect(&b), Completion::new());
    let started = endpoint.get_short(&mut [0; 8], key.at(0), &done);
    cluster.settle(&[&a, &b]);
    assert_eq!(
        (started, &done.reply()[..8]),
        (Ok(Poll::Pending), &TEXT[..])
    );
}

#[test]
fn a_devices_transports_share_a_protection_domain_but_two_openings_do_not() {
    for (transport, expected) in [
        ("rc_mlx5", Ok(())),
        ("rc_verbs", Ok(())),
        ("dc_mlx5", Err(Error::InvalidKey)),
    ] {
        let cluster = Cluster::new("dc_mlx5", 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let other = cluster.open_md_of(transport, &b.adapter).unwrap();
        let memory = Memory::from(vec![7]);
        let regions = [&b.md, &other].map(|md| md.register(memory.clone(), Access::READ).unwrap());
        // A packed key ends in the card's.
        let [mut key, foreign] = regions.each_ref().map(|it| it.pack_key().to_vec());
        *key.last_chunk_mut::<4>().unwrap() = *foreign.last_chunk().unwrap();
        let key = a.md.unpack_key(&key).unwrap();
        let ((endpoint, _), done) = (a.connect(&b), Completion::new());
        assert_eq!(
            endpoint.get_short(&mut [0], key.at(0), &done),
            Ok(Poll::Pending)
        );
        cluster.settle(&[&a, &b]);
        assert_eq!(done.status(), Poll::Ready(expected), "{transport}");
    }
}

#[test]
fn pci_ordering_is_relaxed_only_where_peers_cannot_write() {
    for (wish, expected) in [("try", [1, 1, 0, 0]), ("n", [0; 4])] {
        let cluster = Cluster::new("dc_mlx5", 0, &format!("IB_PCI_RELAXED_ORDERING={wish}"));
        let node = cluster.node();
        let before = node.adapter.relaxed_regions();
        assert_eq!(before > 0, wish == "try", "the interface's own buffers");
        let added = [Access::empty(), Access::READ, Access::WRITE, Access::ATOMIC].map(|access| {
            let _region = node.md.register(vec![0; 8].into(), access).unwrap();
            node.adapter.relaxed_regions() - before
        });
        assert_eq!(added, expected);
    }
}
