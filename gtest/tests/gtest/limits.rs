//! The limits of `docs/limits.md`: that they are what it says, and that settings past them are
//! refused. The suite's `beyond_limits` cases send past them.

use ucrux::uct::{Error, Worker};
use ucrux_gtest::Target;

const KIB: usize = 1 << 10;
const GIB: usize = 1 << 30;
const ANY: usize = usize::MAX;

fn target(transport: &str) -> Target {
    let device = match transport {
        "self" | "shm" => "memory",
        "tcp" => "lo",
        _ => "softnic0:1",
    };
    Target::new(transport, device)
}

#[test]
fn sizes_are_as_documented() {
    // Short, buffered and zero-copy messages; short puts; zero-copy puts and gets; their pieces.
    for (transport, documented) in [
        ("self", [8 * KIB, 8 * KIB, 8 * KIB, ANY, ANY, ANY, 16]),
        ("shm", [2 * KIB, 32_832, 32_832, ANY, ANY, ANY, 16]),
        ("tcp", [17 * KIB, 17 * KIB, 65_532, 17 * KIB, GIB, GIB, 64]),
        ("rc_verbs", [256, 8 * KIB, 8 * KIB, 256, GIB, GIB, 8]),
        ("rc_mlx5", [236, 8 * KIB, 8 * KIB, 220, GIB, GIB, 14]),
        ("dc_mlx5", [188, 8 * KIB, 8 * KIB, 172, GIB, GIB, 11]),
    ] {
        let attributes = target(transport).attributes();
        let (am, put, get) = (attributes.am, attributes.put, attributes.get);
        let actual = [
            am.max_short,
            am.max_bcopy,
            am.max_zcopy,
            put.max_short,
            put.max_zcopy,
            get.max_zcopy,
            put.max_iov,
        ];
        assert_eq!(actual, documented, "{transport}");
    }
}

#[test]
fn a_setting_past_its_limit_is_refused_by_name() {
    for (transport, name, values) in [
        ("self", "SELF_SEG_SIZE", ["63", "1025k"]),
        ("shm", "SHM_SEG_SIZE", ["63", "17m"]),
        ("shm", "SHM_RING_SIZE", ["2k", "2g"]),
        ("tcp", "TCP_PEER_TIMEOUT", ["2s", "3601s"]),
        ("rc_verbs", "IB_SEG_SIZE", ["192", "4m"]),
        ("rc_verbs", "IB_TX_QUEUE_LEN", ["3", "4097"]),
        ("rc_mlx5", "IB_RX_QUEUE_LEN", ["0", "32768"]),
        ("rc_mlx5", "RC_TX_CQ_LEN", ["7", "1048577"]),
        ("dc_mlx5", "DC_NUM_DCI", ["0", "1025"]),
    ] {
        for value in values {
            let target = target(transport).with(name, value);
            let opened = ucrux::builder()
                .config(target.config())
                .build()
                .and_then(|context| {
                    let md = context.open_md(transport, &target.device(&context))?;
                    Worker::new(&context)?.open_iface(&md).map(drop)
                });
            let error = opened.unwrap_err();
            assert_eq!(error.kind(), Error::InvalidArgument, "{error}");
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}
