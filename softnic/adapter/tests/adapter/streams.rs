//! The stream channels of a DCI.

use std::time::Duration;

use ucrux_mlx5_sys::*;
use ucrux_softnic::{Chaos, Fabric, LinkLayer, MLX5DV, dci_stream_id_reset};

use crate::direct::{Dci, Dct, Link, SLOT, data, inline};
use crate::host::{Host, pattern};

const FLUSHED: u8 = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
const UNREACHABLE: u8 = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;

fn host(fabric: &Fabric, model: &str) -> Host {
    fabric
        .add_adapter_of(model.parse().unwrap())
        .listed(Host::open)
}

fn link(seed: u64, streams: [u8; 2]) -> Link {
    let fabric = Fabric::new(seed, LinkLayer::InfiniBand);
    let (a, mut b) = (host(&fabric, "cx5+streams"), host(&fabric, "cx5"));
    let (dci, dct) = (
        Dci::with_streams(&a, Some(streams)).unwrap(),
        Dct::new(&mut b),
    );
    let vector = dct.vector(&a, &b);
    Link {
        fabric,
        a,
        b,
        dci,
        dct,
        vector,
    }
}

fn post(link: &Link, stream: u16, to: &mlx5_wqe_av, segment: Vec<u8>) {
    let mut wqe = link.dci.encode(MLX5_OPCODE_SEND, to, &[segment]);
    wqe[9..11].copy_from_slice(&stream.to_be_bytes());
    link.dci.submit(&wqe);
}

fn send(link: &Link, stream: u16, byte: u8) {
    post(link, stream, &link.vector, inline(&[byte]));
}

fn send_to_nobody(link: &Link, stream: u16) {
    post(
        link,
        stream,
        &mlx5_wqe_av {
            dc_key: 0,
            ..link.vector
        },
        inline(&[0]),
    );
}

fn arrivals(link: &Link) -> Vec<u8> {
    link.dct
        .cq
        .poll()
        .iter()
        .map(|it| it.scattered().unwrap()[0])
        .collect()
}

#[test]
fn the_limits_are_reported_and_enforced() {
    let fabric = Fabric::new(0, LinkLayer::InfiniBand);
    let (with, without) = (host(&fabric, "cx5+streams"), host(&fabric, "cx5"));
    let limits = [&with, &without].map(|host| {
        let mut out = mlx5dv_context {
            comp_mask: MLX5DV_CONTEXT_MASK_DCI_STREAMS,
            ..Default::default()
        };
        // SAFETY: the context is open.
        assert_eq!(unsafe { (MLX5DV.query_device)(host.context, &mut out) }, 0);
        out.dci_streams_caps
    });
    assert_eq!(limits, [[6, 4], [0, 0]]);
    let refusal = |host, streams| Dci::with_streams(host, Some(streams)).err()?.raw_os_error();
    assert_eq!(refusal(&with, [6, 4]), None);
    assert_eq!(refusal(&with, [7, 4]), Some(libc::EINVAL));
    assert_eq!(refusal(&with, [6, 5]), Some(libc::EINVAL));
    assert_eq!(refusal(&without, [1, 0]), Some(libc::EOPNOTSUPP));
}

#[test]
fn a_silent_target_holds_up_its_channel_and_the_completions_behind_it() {
    let link = link(0, [1, 1]);
    send_to_nobody(&link, 0);
    [0, 1, 2, 1]
        .into_iter()
        .zip(1..)
        .for_each(|(stream, byte)| send(&link, stream, byte));
    link.fabric.run_for(Duration::from_millis(1));
    assert_eq!(
        (arrivals(&link), link.dci.cq.syndromes()),
        (vec![2, 4], vec![])
    );
    link.fabric.settle();
    assert_eq!(
        link.dci.cq.syndromes(),
        [UNREACHABLE, FLUSHED, 0, FLUSHED, 0]
    );

    send(&link, 0, 5);
    link.fabric.settle();
    // SAFETY: the queue pair is live.
    assert_eq!(unsafe { dci_stream_id_reset(link.dci.qp, 0) }, 0);
    send(&link, 0, 6);
    link.fabric.settle();
    assert_eq!(
        (arrivals(&link), link.dci.cq.syndromes()),
        (vec![6], vec![FLUSHED, 0])
    );
    assert_eq!(link.fabric.violations(), [""; 0]);
}

#[test]
fn too_many_errored_channels_fail_the_dci() {
    let link = link(0, [2, 1]);
    for stream in [0, 1] {
        send_to_nobody(&link, stream);
        send(&link, 2, 0);
    }
    link.fabric.settle();
    assert_eq!(
        link.dci.cq.syndromes(),
        [UNREACHABLE, 0, UNREACHABLE, FLUSHED]
    );
    // SAFETY: the queue pair is live.
    let code = unsafe { dci_stream_id_reset(link.dci.qp, 0) };
    assert_eq!(code, libc::EOPNOTSUPP);
    link.dci.restart(&link.a);
    send(&link, 0, 0);
    link.fabric.settle();
    assert_eq!(link.dci.cq.syndromes(), [0]);
}

#[test]
fn long_messages_of_two_channels_interleave_and_stay_whole() {
    let mut overtaken = 0;
    for seed in 0..20 {
        let link = link(seed, [1, 0]);
        link.fabric.set_chaos(Chaos {
            delay: 0.3,
            rnr: 0.1,
        });
        link.a.fill(0, &pattern(SLOT));
        for (index, stream) in [0, 1, 0, 1].into_iter().enumerate() {
            post(
                &link,
                stream,
                &link.vector,
                data(link.a.buffer(0, 12_000 + index)),
            );
        }
        link.fabric.settle();
        let mut order = Vec::new();
        for entry in link.dct.cq.poll() {
            let len = u32::from_be(entry.cqe.byte_cnt) as usize;
            assert_eq!(
                link.b.bytes(usize::from(entry.counter()) * SLOT, len),
                pattern(len)
            );
            order.push(len - 12_000);
        }
        overtaken += usize::from(!order.is_sorted());
        order.sort_by_key(|index| index % 2);
        assert_eq!(order, [0, 2, 1, 3]);
        let counters: Vec<_> = link.dci.cq.poll().iter().map(|it| it.counter()).collect();
        assert_eq!(counters, [0, 2, 4, 6]);
    }
    assert!(overtaken > 0);
}
