//! Our work requests against those that the inline functions of `mlx5dv.h` build, byte for byte.

use std::ptr::without_provenance_mut;

use ucrux_mlx5_sys::mlx5_wqe_av;
use ucrux_testkit::probe;
use ucrux_uct::{AmId, AtomicOp};

use super::wqe::{self, MAX_WQE, QpnField, UNIT};
use crate::{
    queue::{Payload, Request, Segment, Target, Work},
    wire::Tag,
};

/// The header has functions for three segments, and structures for the others.
const PRELUDE: &str = r#"
#include <endian.h>
#include <stdio.h>
#include <string.h>
static _Alignas(64) unsigned char wqe[256];
static unsigned used;
static void *next(unsigned bytes) { void *at = wqe + used; used += (bytes + 15) & ~15u; return at; }
static void start(int addressed) {
    memset(wqe, 0, sizeof wqe);
    used = 16;
    uint8_t mac[6] = {1, 2, 3, 4, 5, 6}, gid[16] = {0xfe, 0x80, [15] = 9};
    if (addressed)
        mlx5dv_set_dgram_seg(next(sizeof(struct mlx5_wqe_datagram_seg)), 0x0102030405060708, 0xabcdef,
                             1, 0x12, 0x34, 0xc001, mac, 106, 255, 0x40312345, gid);
}
static void data(uint32_t len) { mlx5dv_set_data_seg(next(16), len, 0x11223344, 0x7f0011223340); }
static void remote(void) {
    *(struct mlx5_wqe_raddr_seg *)next(16) =
        (struct mlx5_wqe_raddr_seg){.raddr = htobe64(0x7e5566778898), .rkey = htobe32(0x99aabbcc)};
}
static void copied(const char *bytes) {
    struct mlx5_wqe_inl_data_seg *seg = next(sizeof *seg + strlen(bytes));
    seg->byte_count = htobe32(strlen(bytes) | MLX5_INLINE_SEG);
    memcpy(seg + 1, bytes, strlen(bytes));
}
static void operands(uint64_t swap_add, uint64_t compare) {
    *(struct mlx5_wqe_atomic_seg *)next(16) =
        (struct mlx5_wqe_atomic_seg){.swap_add = htobe64(swap_add), .compare = htobe64(compare)};
}
static void finish(uint8_t opcode, uint32_t imm, uint8_t flags) {
    mlx5dv_set_ctrl_seg((void *)wqe, 0xfedc, opcode, 0, 0x123456, flags, used / 16, 0, htobe32(imm));
    for (unsigned i = 0; i < used; i++) printf("%02x", wqe[i]);
    puts("");
}
"#;

fn encode(request: Request<'_>, addressed: bool, signal: bool, fence: bool) -> String {
    #[repr(align(64))]
    struct Room([u8; MAX_WQE]);
    let vector = mlx5_wqe_av {
        stat_rate_sl: 0x12,
        fl_mlid: 0x34,
        rlid: 0xc001_u16.to_be(),
        rmac: [1, 2, 3, 4, 5, 6],
        tclass: 106,
        hop_limit: 255,
        grh_gid_fl: 0x4031_2345_u32.to_be(),
        rgid: (0xfe80 << 112 | 9_u128).to_be_bytes(),
        ..Default::default()
    };
    let destination = wqe::destination(vector, 0xab_cdef, 0x0102_0304_0506_0708);
    let work = Work {
        request,
        destination: addressed.then_some(&destination),
        channel: 0,
        signal,
        fence,
    };
    let mut room = Room([0; MAX_WQE]);
    // SAFETY: the room is aligned and long enough.
    let units = unsafe {
        wqe::encode(
            room.0.as_mut_ptr(),
            0xfedc,
            QpnField::new(0x12_3456),
            wqe::Fence::WEAK,
            work,
        )
    };
    if let (
        Request::Send(
            tag,
            Payload {
                word: Some(word),
                inline,
                ..
            },
        ),
        true,
        false,
    ) = (request, addressed, fence)
        && 8 + inline.len() <= wqe::MAX_SMALL_MESSAGE
    {
        let mut small = Room([0; MAX_WQE]);
        let start = small.0.as_mut_ptr();
        let (blocks, place) = (
            [start, start.wrapping_add(64)],
            (0xfedc, QpnField::new(0x12_3456)),
        );
        // SAFETY: the room holds two aligned blocks.
        unsafe {
            wqe::encode_small(
                blocks,
                place,
                &destination,
                (tag, &word.to_le_bytes(), inline),
            )
        };
        assert_eq!(small.0, room.0);
    }
    room.0[..units * UNIT]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[test]
fn work_requests_match_the_header_s_inline_functions() {
    let segment = |len| Segment {
        start: without_provenance_mut(0x7f00_1122_3340),
        len,
        key: 0x1122_3344,
    };
    let target = Target {
        address: 0x7e55_6677_8898,
        key: 0x99aa_bbcc,
    };
    let (tag, text) = (
        Tag::message(AmId::new(21), Tag::GRANT),
        "0123456789".repeat(18),
    );
    let word = Some(u64::from_le_bytes(*b"a header"));
    let swap = AtomicOp::CompareSwap {
        expected: 0x1122_u64,
        new: 0x3344,
    };
    let send = "MLX5_OPCODE_SEND_IMM, 0x95000000";

    let mut cases = vec![
        (Request::Nop, String::new(), "MLX5_OPCODE_NOP, 0"),
        (Request::Send(tag, Payload::default()), String::new(), send),
        (
            Request::Send(tag, Payload::buffer(segment(0))),
            String::new(),
            send,
        ),
        (
            Request::Send(tag, Payload::buffer(segment(8192))),
            "data(8192);".into(),
            send,
        ),
        (
            Request::Send(
                tag,
                Payload {
                    buffer: Some(segment(7)),
                    ..Payload::inline(b"abc")
                },
            ),
            r#"copied("abc"); data(7);"#.into(),
            send,
        ),
        (
            Request::Write(target, Payload::default()),
            "remote();".into(),
            "MLX5_OPCODE_RDMA_WRITE, 0",
        ),
        (
            Request::Write(target, Payload::inline(b"thirteen byte")),
            r#"remote(); copied("thirteen byte");"#.into(),
            "MLX5_OPCODE_RDMA_WRITE, 0",
        ),
        (
            Request::Read(target, Payload::buffer(segment(1 << 30))),
            "remote(); data(1 << 30);".into(),
            "MLX5_OPCODE_RDMA_READ, 0",
        ),
        (
            Request::Atomic(target, AtomicOp::Add(0x55_u64).into(), segment(8)),
            "remote(); operands(0x55, 0); data(8);".into(),
            "MLX5_OPCODE_ATOMIC_FA, 0",
        ),
        (
            Request::Atomic(target, swap.into(), segment(8)),
            "remote(); operands(0x3344, 0x1122); data(8);".into(),
            "MLX5_OPCODE_ATOMIC_CS, 0",
        ),
    ];
    cases.extend([0, 1, 4, 5, 20, 52, 53, 180].map(|len| {
        let payload = Payload {
            word,
            ..Payload::inline(&text.as_bytes()[..len])
        };
        (
            Request::Send(tag, payload),
            format!(r#"copied("a header{}");"#, &text[..len]),
            send,
        )
    }));
    let variants = [
        (false, false, false, "0"),
        (true, true, false, "MLX5_WQE_CTRL_CQ_UPDATE"),
        (
            true,
            true,
            true,
            "MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_FENCE",
        ),
    ];

    let (mut ours, mut calls) = (Vec::new(), Vec::new());
    for (request, segments, ending) in &cases {
        for (addressed, signal, fence, flags) in variants {
            ours.push(encode(*request, addressed, signal, fence));
            let flags = match request {
                Request::Nop => format!("{flags} | MLX5_WQE_CTRL_FENCE"),
                _ => flags.to_owned(),
            };
            calls.push(format!(
                "start({}); {segments} finish({ending}, {flags});\n",
                u8::from(addressed)
            ));
        }
    }
    let source = format!("{PRELUDE}int main(void) {{\n{}}}\n", calls.concat());
    let executable = std::env::current_exe().unwrap().with_extension("probe");
    let Some(theirs) = probe::run_c("infiniband/mlx5dv.h", &source, &executable) else {
        return;
    };
    assert_eq!(theirs.lines().count(), ours.len());
    for ((ours, theirs), call) in ours.iter().zip(theirs.lines()).zip(calls) {
        assert_eq!(ours, theirs, "{call}");
    }
}
