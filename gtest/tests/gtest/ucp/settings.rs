//! Environments that were written for UCX, and hosts on which a device does not work.

use std::{net::TcpListener, rc::Rc};

use ucrux::{
    config::Config,
    ucp::{Context, Error, Worker},
};
use ucrux_gtest::{Progress, Target};

use super::fixture::{Duo, Node, only};

const SOFTNIC: &str = "softnic0:1";

fn config(variables: &[(&str, &str)]) -> Config {
    let always = [("UCX_NET_DEVICES", "lo"), ("UCRUX_TCP_LINGER", "10ms")];
    Config::from_vars(always.iter().chain(variables).copied()).unwrap()
}

fn duo(variables: &[(&str, &str)]) -> Duo {
    let transports = ucrux::builder().config(config(variables)).build().unwrap();
    let context = Context::new(&transports).unwrap();
    let node = || Rc::new(Node::on(context.clone(), &Default::default()));
    let sender = node();
    let is_alone = variables.contains(&("UCX_TLS", "self"));
    let receiver = if is_alone { Rc::clone(&sender) } else { node() };
    Duo::of(sender, receiver)
}

fn transport_of(duo: &Duo) -> String {
    duo.endpoint.paths().messages.unwrap().transport.to_string()
}

#[track_caller]
fn assert_carries(duo: &Duo, len: usize) {
    let (bytes, receiver) = (vec![7; len], &duo.receiver);
    receiver.recv(1, vec![0; len], receiver.notify(0)).unwrap();
    (duo.endpoint.send(1, bytes.clone(), duo.sent.notify(0))).unwrap();
    assert!(duo.next_received().into_vec().unwrap() == bytes);
    duo.next_sent().result.unwrap();
}

/// Tries the ends of each type's syntax in UCX, on each of `settings`.
fn assert_any_value_works(transport: &str, device: &str, settings: &[(&str, &[&str])]) {
    for (names, values) in settings {
        for name in names.split_whitespace() {
            for value in *values {
                println!("UCX_{name}={value}");
                let duo = duo(&[
                    ("UCX_TLS", transport),
                    ("UCX_NET_DEVICES", device),
                    ("UCX_IB_RX_QUEUE_LEN", "255"),
                    ("UCRUX_RC_LINGER", "0"),
                    (&format!("UCX_{name}"), value),
                ]);
                assert_eq!(transport_of(&duo), transport);
                for len in [8, 20_000, 300_000] {
                    assert_carries(&duo, len);
                }
            }
        }
    }
}

const SIZES: &[&str] = &["0", "1", "300", "1100", "128k", "1g", "inf", "auto"];
const COUNTS: &[&str] = &["0", "1", "100000", "inf"];
const TIMES: &[&str] = &["inf", "2000msec"];
const SHARES: &[&str] = &["0", "0.6", "1"];

#[test]
fn any_value_of_ucx_leaves_self_shm_and_tcp_working() {
    assert_any_value_works("self", "lo", &[("SELF_SEG_SIZE", SIZES)]);
    let shm = [
        ("MM_SEG_SIZE RNDV_THRESH ZCOPY_THRESH", SIZES),
        ("POSIX_FIFO_MAX_POLL NUM_EPS", COUNTS),
        ("SYSV_FIFO_MAX_POLL", &["auto"]),
    ];
    assert_any_value_works("shm", "lo", &shm);
    let tcp = [
        ("TCP_TX_SEG_SIZE", SIZES),
        ("TCP_SNDBUF TCP_RCVBUF", &["1t", "inf"]),
        ("TCP_PORT_RANGE", &["0-9", "64000-70000"]),
    ];
    assert_any_value_works("tcp", "lo", &tcp);
}

const RDMA: [(&str, &[&str]); 6] = [
    ("IB_SEG_SIZE RC_MAX_GET_ZCOPY", SIZES),
    (
        "IB_RX_INLINE IB_TX_INLINE_RESP RC_TX_NUM_GET_BYTES",
        &["0", "1", "inf", "auto"],
    ),
    (
        "IB_TX_QUEUE_LEN IB_RX_QUEUE_LEN IB_RX_MAX_BATCH IB_TX_MAX_BUFS IB_RX_MAX_BUFS IB_SL \
         IB_TRAFFIC_CLASS IB_HOP_LIMIT RC_MAX_RD_ATOMIC RC_FC_WND_SIZE RC_TX_MAX_BB",
        COUNTS,
    ),
    ("RC_RETRY_COUNT RC_RNR_RETRY_COUNT IB_GID_INDEX", &["inf"]),
    ("RC_TIMEOUT RC_RNR_TIMEOUT", TIMES),
    ("RC_FC_HARD_THRESH", SHARES),
];

#[test]
fn any_value_of_ucx_leaves_rc_working() {
    let own = [
        ("RC_TX_CQ_LEN RC_TX_CQ_MODERATION", COUNTS),
        ("RC_FC_SOFT_THRESH", SHARES),
    ];
    for transport in ["rc_mlx5", "rc_verbs"] {
        assert_any_value_works(transport, SOFTNIC, &[&RDMA[..], &own].concat());
    }
}

#[test]
fn any_value_of_ucx_leaves_dc_working() {
    let own = [
        (
            "DC_MLX5_NUM_DCI DC_MLX5_QUOTA DC_MLX5_RAND_DCI_SEED",
            COUNTS,
        ),
        ("DC_MLX5_TX_POLICY", &["hw_dcs", "dcs_hybrid"]),
        ("DC_MLX5_FC_HARD_REQ_TIMEOUT", &["0", "inf", "auto"]),
        ("IB_GPU_DIRECT_RDMA IB_FORK_INIT", &["try", "no"]),
        ("IB_PATH_MTU", &["512", "4096"]),
        ("RCACHE_ENABLE", &["yes", "try", "no"]),
        (
            "RCACHE_MAX_REGIONS RCACHE_MAX_SIZE",
            &["0", "1", "inf", "auto"],
        ),
    ];
    assert_any_value_works("dc_mlx5", SOFTNIC, &[&RDMA[..], &own].concat());
}

#[test]
fn the_rendezvous_threshold_may_differ_within_and_between_hosts() {
    let threshold = |transport, value| {
        let devices = ("UCX_NET_DEVICES", SOFTNIC);
        let duo = duo(&[("UCX_TLS", transport), devices, ("UCX_RNDV_THRESH", value)]);
        duo.endpoint.paths().rendezvous_threshold
    };
    let usual = threshold("shm", "auto");
    for (value, expected) in [
        ("intra:8k,inter:64k", [8 << 10, 64 << 10]),
        ("inter:4mb,16k", [16 << 10, 4 << 20]),
        ("intra:auto,inter:1,inter:2kbytes", [usual, 2 << 10]),
    ] {
        assert_eq!(["shm", "dc"].map(|it| threshold(it, value)), expected);
    }
    let ambiguous = config(&[("UCRUX_RNDV_THRESH", "65,536")]);
    assert!(ucrux::builder().config(ambiguous).build().is_err());
}

#[test]
fn with_an_infinite_threshold_a_long_send_needs_no_receive() {
    let duo = duo(&[("UCX_TLS", "shm"), ("UCX_RNDV_THRESH", "inf")]);
    (duo.endpoint.send(1, vec![0; 8 << 20], duo.sent.notify(0))).unwrap();
    duo.next_sent().result.unwrap();
    assert_eq!(duo.sender.count("rendezvous"), 0);
}

#[test]
fn lists_select_what_they_would_in_ucx() {
    for (transports, devices, expected) in [
        ("^posix", "lo", "shm"),
        ("^sysv,cma", "lo", "shm"),
        ("^posix,sysv", "lo", "tcp"),
        ("^sm", "lo", "tcp"),
        ("xpmem,tcp", "lo", "shm"),
        (r"\tcp,ud:aux", "lo,mlx9_[0-3]:1", "tcp"),
        ("ud", SOFTNIC, "rc_mlx5"),
        ("dc,ud", "softnic[0-1]", "dc_mlx5"),
    ] {
        let duo = duo(&[("UCX_TLS", transports), ("UCX_NET_DEVICES", devices)]);
        assert_eq!(transport_of(&duo), expected, "{transports}");
    }
}

#[test]
fn rc_verbs_opens_beside_rc_mlx5_only_if_it_is_named() {
    for (list, direct_verbs, expected) in [
        ("all", "try", "rc_mlx5"),
        ("rc", "try", "rc_mlx5"),
        ("rc_x,rc_v", "try", "rc_mlx5 rc_verbs"),
        ("^rc_mlx5", "try", "rc_verbs"),
        ("all", "n", "rc_verbs"),
    ] {
        let variables = [
            ("UCX_TLS", list),
            ("UCX_NET_DEVICES", "lo,softnic0:1"),
            ("UCX_IB_MLX5_DV", direct_verbs),
        ];
        let transports = ucrux::builder().config(config(&variables)).build();
        let context = Context::new(&transports.unwrap()).unwrap();
        let open = context.offer().devices.iter().map(|it| it.0.as_str());
        let open: Vec<_> = open.filter(|it| it.starts_with("rc_")).collect();
        assert_eq!(open.join(" "), expected, "{list}");
    }
}

#[test]
fn a_bad_value_matters_only_where_there_is_a_device() {
    let build = |variable| ucrux::builder().config(config(&[(variable, "?")])).build();
    assert!(build("UCX_MM_SEG_SIZE").is_err() && build("UCX_RNDV_THRESH").is_err());
    let without_cuda = config(&[
        ("UCRUX_CUDA_ENABLE", "n"),
        ("UCRUX_CUDA_IPC_CACHE_LINGER", "?"),
    ]);
    assert_eq!(
        ucrux::builder().config(without_cuda).build().map(drop),
        Ok(())
    );
    assert_carries(&duo(&[("RC_TIMEOUT", "never"), ("IB_SL", "")]), 8);
}

/// A target on which tcp cannot listen, for as long as the socket lives.
fn without_port(target: &Target) -> (Target, TcpListener) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    (target.with("TCP_PORT_RANGE", port), taken)
}

#[test]
fn an_interface_that_fails_to_open_is_left_out() {
    // dc_mlx5 comes after tcp, so keys must name it by the place that it has in the context.
    let whole = only("dc_mlx5", "lo,softnic0:1").with("TLS", "tcp,dc");
    let (lacking, _taken) = without_port(&whole);
    for targets in [[&whole, &lacking], [&lacking, &whole]] {
        let [sender, receiver] = targets.map(|it| Rc::new(Node::new(it)));
        let duo = Duo::of(sender, receiver);
        assert_eq!(transport_of(&duo), "dc_mlx5");
        assert_carries(&duo, 1 << 20);
        let (region, key) = duo.window(8, false);
        (duo.endpoint.put(vec![9; 8], key.at(0), duo.sent.notify(0))).unwrap();
        duo.flushed().unwrap();
        let mut written = [0; 8];
        region.read(0, &mut written).unwrap();
        assert_eq!((written, duo.sender.count("emulated")), ([9; 8], 0));

        let compact = duo.receiver.compact_address().unwrap();
        let other = Node::new(&whole);
        let endpoint = other.connect(&compact).unwrap();
        (&other, &duo).wait_until(|| endpoint.paths().messages.is_some());
    }
}

#[test]
fn a_worker_fails_if_it_is_strict_or_has_no_interface_left() {
    let (target, _taken) = without_port(&only("tcp", "lo"));
    for target in [target.with("TLS", "shm,tcp").with("STRICT", "y"), target] {
        let error = Worker::new(&Context::new(&target.context()).unwrap()).unwrap_err();
        assert_ne!(error.kind(), Error::NoDevice);
        assert!(error.to_string().contains("TCP_PORT_RANGE"), "{error}");
    }
}
