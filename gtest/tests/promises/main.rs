//! Samples of what releases have promised. A sample is never changed: add one for a new version.

mod layers;

use std::{path::Path, time::Duration};

use ucrux::{
    config::{AllowList, Auto, Bytes, Config, Limit, PortRange, Ternary},
    uct::{Access, Address, Error, Md, MemoryType, Worker},
};

// A check of the API looks at one package at a time, and so would miss the loss of a re-export.
#[allow(unused_imports)]
use ucrux::{
    Cuda, block_pool,
    transports::{
        CudaCopy, CudaIpc, DcMlx5, Emulator, Loopback, RcMlx5, RcVerbs, SOFTNIC, Shm, Tcp,
    },
    ucp::{self, event},
    uct::{Counters, Result, SetupError},
};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/promises");

fn context() -> ucrux::uct::Context {
    ucrux::builder().config(Config::default()).build().unwrap()
}

fn loopback() -> Md {
    context().open_md("self", "memory").unwrap()
}

fn read(file: &str) -> Config {
    Config::from_vars([("UCRUX_CONFIG_FILE", Path::new(HERE).join(file))]).unwrap()
}

#[test]
fn every_setting_keeps_its_name() {
    let described = Config::default().describe(context().settings());
    let declared = described
        .entries
        .into_iter()
        .filter(|it| it.overrides.is_none());
    let list = Path::new(HERE).join("settings.txt");
    ucrux_testkit::assert_promises_kept(list, declared.map(|it| it.name));
}

#[test]
fn every_prefix_and_choice_is_still_accepted() {
    let context = context();
    assert_eq!(read("names.conf").check(context.settings()), Ok(vec![]));
    for (setting, choices) in [
        (
            "LOG_LEVEL",
            "fatal error warn info diag debug trace req data async func poll",
        ),
        ("ATOMIC_MODE", "cpu guess device"),
        ("IB_PATH_MTU", "default 256 512 1024 2048 4096"),
        ("RC_FENCE", "auto weak none"),
        ("DC_TX_POLICY", "dcs lifo dcs_quota dcs_hybrid rand hw_dcs"),
        ("SOFTNIC_LINK_LAYER", "ib eth"),
    ] {
        for choice in choices.split(' ') {
            let mut config = Config::default();
            config
                .set(setting, choice)
                .check(context.settings())
                .unwrap();
        }
    }
}

ucrux::config::settings! {
    /// One setting of each type.
    struct Sample in ["SAMPLE_"] {
        flag: bool = "n";
        wish: Ternary = "n";
        number: u32 = "0";
        share: f64 = "0";
        size: Auto<Bytes> = "auto";
        time: Duration = "0";
        bound: Limit<u32> = "0";
        list: AllowList = "all";
        ports: PortRange = "0";
        plain: String = "";
        single: String = "";
        double: String = "";
    }
}

#[test]
fn a_configuration_file_keeps_its_meaning() {
    let sample: Sample = read("syntax.conf").read().unwrap();
    assert_eq!((sample.flag, sample.wish), (true, Ternary::Try));
    assert_eq!((sample.number, sample.share), (255, 0.001));
    assert_eq!(sample.size, Auto::Value(Bytes(8192)));
    assert_eq!(sample.time, Duration::from_secs(90));
    assert_eq!(sample.bound, Limit::Unlimited);
    assert_eq!(
        ["tcp", "rc", "shm"].map(|it| sample.list.allows(it)),
        [false, false, true]
    );
    assert_eq!(sample.ports.ports(), 7000..=7010);
    assert_eq!(sample.plain, "$HOME/a#1;b");
    assert_eq!(sample.single, r"a\n # b");
    assert_eq!(sample.double, "\"a\"\\\n\r\t\u{1b}");
}

#[test]
fn addresses_keep_their_envelope() {
    const IFACE: &[u8] = b"ui\x01\x04self\x08\x00identity";
    const ENDPOINT: &[u8] = b"ue\x01\x08rc_verbs\x03\x00abc";

    let worker = Worker::new(&context()).unwrap();
    let iface = worker.open_iface(&loopback()).unwrap();
    let written = iface.address().as_bytes();
    assert_eq!((&written[..10], written.len()), (&IFACE[..10], IFACE.len()));

    // It is understood, and names another interface.
    let read = iface.check_reachable(&Address::from_bytes(IFACE).unwrap());
    assert_eq!(read.unwrap_err().kind(), Error::Unreachable);
    assert_eq!(
        Address::from_bytes(ENDPOINT).unwrap().transport(),
        "rc_verbs"
    );
}

#[test]
fn keys_keep_their_envelope() {
    const KEY: &[u8] = b"uk\x01\x04self\x23\x00\
        \x00\x10\x32\x54\x76\x00\x00\x00\
        \x02\x01\x00\x00\x00\x00\x00\x00\
        \x05\x00\x01\
        \x00\x00\x00\x00\x00\x00\x00\x00a secret";
    let (md, rights) = (loopback(), Access::READ | Access::ATOMIC);

    let key = md.unpack_key(KEY).unwrap();
    assert_eq!((key.address(), key.len()), (0x76_5432_1000, 0x102));
    assert_eq!(
        (key.access(), key.memory_type()),
        (rights, MemoryType::Host)
    );

    let region = md.allocate(0x102, rights).unwrap();
    let (written, mut expected) = (region.pack_key(), KEY.to_vec());
    expected[10..18].copy_from_slice(&(region.as_ptr() as u64).to_le_bytes());
    expected[37..].copy_from_slice(&written[37..]);
    assert_eq!(written, expected);
}
