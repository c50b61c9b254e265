//! The cache's bounds, and the locked-memory limit.

use std::{fs, rc::Rc};

use rustix::process::{Resource, Rlimit, getuid, setrlimit};
use ucrux::{
    config::Config,
    ucp::{Access, Context, Worker},
    uct::{Md, Memory},
};
use ucrux_gtest::{Progress, Target, logged};

use super::{LEN, Pages, assert_carries, duo, registrations, require};
use crate::ucp::fixture::{Duo, Node, only};

const MIB: usize = 1 << 20;

/// The sender and the receiver have a context each.
pub(super) fn the_bounds_evict_the_oldest(target: &Target) {
    for (name, bound) in [("RCACHE_MAX_REGIONS", 4), ("RCACHE_MAX_SIZE", 5 * LEN - 1)] {
        let (duo, pages) = (
            duo(&target.with(name, bound)),
            [(); 3].map(|()| Pages::pair()),
        );
        for (index, expected) in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)] {
            assert_carries(&duo, &pages[index], expected);
            assert_eq!(registrations(&duo), [expected; 2], "{name}");
        }
    }
}

pub(super) fn a_context_evicts_anothers_registrations_but_none_in_use(target: &Target) {
    let target = require(target).with("RCACHE_MAX_REGIONS", 1);
    let [first, other] = [(); 2].map(|()| target.entity());
    let memory = Memory::new(4096).unwrap();
    let register = |md: &Md| {
        md.register_cached(memory.clone(), Access::empty(), Some(&memory))
            .unwrap()
    };
    let in_use = register(&first.md);
    let log = logged(|| assert!((0..2).all(|_| !register(&other.md).is_reused())));
    assert_eq!(log.matches("has no room").count(), 1, "{log}");
    drop(in_use);
    assert!(register(&first.md).is_reused());
    assert!(!register(&other.md).is_reused() && register(&other.md).is_reused());
    assert!(!register(&first.md).is_reused());
}

/// Sends from and to more buffers than 8 MiB hold, and then locks memory in other ways.
fn exceed_8_mib(duo: &Duo) -> [Pages; 2] {
    let fill = || {
        let pages: Vec<_> = (0..5 * MIB / LEN).map(|_| Pages::pair()).collect();
        pages.iter().for_each(|it| assert_carries(duo, it, 0));
        pages[pages.len() - 1]
    };
    fill();
    drop(duo.sender.context.allocate(MIB, Access::READ).unwrap());
    let last = fill();
    let before = registrations(duo);
    assert_carries(duo, &last, 1);
    assert_eq!(registrations(duo), before);
    Worker::new(&duo.sender.context).unwrap();
    assert_eq!(
        [&duo.sender, &duo.receiver].map(|it| it.count("fallbacks")),
        [0, 0]
    );
    last
}

pub(super) fn softnics_limit_evicts(target: &Target) {
    let target = target.with("SOFTNIC_MEMLOCK", "8m").with("STRICT", "y");
    exceed_8_mib(&duo(&target));
}

#[test]
fn a_region_is_locked_once_for_all_of_a_cards_transports() {
    let target = (only("dc_mlx5", "softnic0:1").with("TLS", "dc,rc_x,rc_v"))
        .with("SOFTNIC_MEMLOCK", "3m")
        .with("STRICT", "y");
    target.isolated(|target, _| {
        let context = Context::new(&target.context()).unwrap();
        assert_eq!(context.offer().devices.len(), 3);
        for _ in 0..2 {
            let region = context.allocate(2 * MIB, Access::READ).unwrap();
            context.allocate(2 * MIB, Access::READ).unwrap_err();
            region.revoke().unwrap();
        }
    });
}

/// What the kernel has charged to this process.
fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("VmPin:"));
    let kibibytes: usize = line.unwrap().trim_end_matches("kB").trim().parse().unwrap();
    kibibytes << 10
}

pub(super) fn an_ordinary_user_gets_by_with_8_mib(target: &Target) {
    let device = target.device(&target.context());
    let limit = Some(8 * MIB as u64);
    let (current, maximum) = (limit, limit);
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: it touches no memory.
    let is_ordinary = !getuid().is_root() || unsafe { libc::setuid(61_000) } == 0;
    assert!(is_ordinary);
    let node = |config| {
        let transports = ucrux::builder().config(config).build().unwrap();
        Rc::new(Node::on(
            Context::new(&transports).unwrap(),
            &Default::default(),
        ))
    };

    let default = node(Config::default());
    let mut ports = default.context.offer().devices.clone();
    ports.retain(|(transport, _)| transport.starts_with("rc_"));
    assert!(ports.iter().any(|(_, port)| *port == device), "{ports:?}");
    println!("a default worker pins {} KiB for {ports:?}", pinned() >> 10);
    assert!((1..4 * MIB * ports.len()).contains(&pinned()));
    drop(default);

    let mut config = Config::default();
    config.set("TLS", "rc");
    config.set("NET_DEVICES", device + ",lo");
    let duo = Duo::of(node(config.clone()), node(config));
    let last = exceed_8_mib(&duo);
    assert_carries(&duo, &last, 2);
    let before = pinned();
    last.into_iter().for_each(Pages::unmap);
    duo.wait_until(|| pinned() <= before - 2 * LEN);
}
