//! The parsers and the session on golden and damaged input. Behaviour over sockets is tested in `gtest/`.

use ucrux_config::Value;
use ucrux_uct::{AmId, AtomicOp, Error};

use crate::{
    settings::Advertised,
    testing::{Harness, check_greeting, sample_frames},
    wire::{
        address::{Candidate, IfaceAddress},
        frame::{Frame, Place},
        greeting::{BadGreeting, Greeting},
    },
};

/// Each beginning of `bytes`, and `bytes` with each byte changed in a few ways.
fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len()).flat_map(|at| {
        let changed = [0x01, 0x80].map(|bit| {
            let mut changed = bytes.to_vec();
            changed[at] ^= bit;
            changed
        });
        changed.into_iter().chain([bytes[..at].to_vec()])
    })
}

#[test]
fn sessions_withstand_damaged_frames() {
    let harness = Harness::default();
    let outcomes: Vec<_> =
        (damaged(&sample_frames()).map(|it| harness.check_frames(&it))).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn sessions_take_frames_in_pieces_of_any_size() {
    let (harness, mut bytes) = (Harness::default(), sample_frames());
    for size in [0, 1, 2, 5, 20, 100, 255] {
        (bytes[0], bytes[1]) = (size, size / 5 * 5);
        assert!(harness.check_frames(&bytes), "the goodbye is reached");
    }
}

#[test]
fn greetings_survive_the_wire() {
    let (identity, secret) = (u64::MAX - 1, 2);
    for greeting in [
        Greeting::Hello { identity, secret },
        Greeting::Welcome { identity },
        Greeting::Refusal,
        Greeting::Exhausted,
    ] {
        assert_eq!(Greeting::decode(&greeting.encode()), Ok(Some(greeting)));
        damaged(&greeting.encode()).for_each(|bytes| check_greeting(&bytes));
    }
}

#[test]
fn another_version_is_named_beside_this_one() {
    let Err(BadGreeting::Version(mismatch)) = Greeting::decode(b"ucrx\x07\0") else {
        panic!("the version is not noticed");
    };
    let text = mismatch.to_string();
    assert!(text.contains("version 7") && text.contains("version 2"));
}

#[test]
fn advertised_addresses_may_have_ports() {
    let expected = [
        ("10.0.0.1", 0),
        ("[fd00::1]", 7000),
        ("node1", 80),
        ("fe80::1%lo", 0),
    ];
    let expected = expected.map(|(host, port)| (host.to_owned(), port));
    let parsed = Advertised::parse("10.0.0.1, [fd00::1]:7000,node1:80,fe80::1%lo");
    assert_eq!(parsed, Some(Advertised(expected.into())));
    for bad in ["", "a b", "0.0.0.0", "10.0.0.1,", &["::1"; 17].join(",")] {
        assert_eq!(Advertised::parse(bad), None, "{bad:?}");
    }
}

/// The bytes that `text` spells in hexadecimal, where spaces mean nothing.
fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[test]
fn version_two_keeps_its_address() {
    let candidate = |socket: &str, is_detour| Candidate {
        socket: socket.parse().unwrap(),
        is_detour,
    };
    let address = IfaceAddress {
        identity: 0x11,
        secret: 0x22,
        stack: 0x33,
        candidates: vec![
            candidate("192.0.2.1:7000", false),
            candidate("[2001:db8::1]:7001", true),
        ],
    };
    let mut bytes = Vec::new();
    address.encode(&mut bytes);
    let golden = "0200 1100000000000000 2200000000000000 3300000000000000 02 \
                  00 581b c0000201 03 591b 20010db8000000000000000000000001";
    assert_eq!(bytes, hex(golden));
}

#[test]
fn version_two_keeps_its_greetings() {
    let (identity, secret) = (0x11, 0x22);
    for (greeting, golden) in [
        (
            Greeting::Hello { identity, secret },
            "0100 1100000000000000 2200000000000000",
        ),
        (
            Greeting::Welcome { identity },
            "0200 1100000000000000 0000000000000000",
        ),
        (
            Greeting::Exhausted,
            "0400 0000000000000000 0000000000000000",
        ),
        (Greeting::Refusal, "0300 0000000000000000 0000000000000000"),
    ] {
        let golden = [&b"ucrx\x02\0"[..], &hex(golden)].concat();
        assert_eq!(greeting.encode()[..], golden);
        assert_eq!(Greeting::decode(&golden), Ok(Some(greeting)));
    }
}

#[test]
fn version_two_keeps_its_frames() {
    let place = Place {
        endpoint: 0x11,
        key: [0x22, 0x33],
        offset: 0x40,
        size: 8,
    };
    let atomic = |op: AtomicOp<u64>, fetch| Frame::Atomic {
        place,
        atomic: op.into(),
        fetch,
    };
    let refused = |cause| Frame::Refused {
        endpoint: 0x11,
        cause,
    };
    let swap = AtomicOp::CompareSwap {
        expected: 0x66,
        new: 0x55,
    };
    // Each frame's header, the words of its body, and then any other bytes.
    let at = |more: &[u64]| [&[0x11, 0x22, 0x33, 0x40, 8], more].concat();
    for (frame, header, words, rest) in [
        (
            Frame::Message(AmId::new(3), b"hi"),
            "01 03 0200",
            vec![],
            "hi",
        ),
        (Frame::Put(place), "02 00 2800", at(&[]), ""),
        (Frame::Get(place), "03 00 2800", at(&[]), ""),
        (
            atomic(AtomicOp::Add(0x55), false),
            "04 00 3800",
            at(&[0x55, 0]),
            "",
        ),
        (
            atomic(AtomicOp::And(0x55), false),
            "04 01 3800",
            at(&[0x55, 0]),
            "",
        ),
        (
            atomic(AtomicOp::Or(0x55), false),
            "04 02 3800",
            at(&[0x55, 0]),
            "",
        ),
        (
            atomic(AtomicOp::Xor(0x55), false),
            "04 03 3800",
            at(&[0x55, 0]),
            "",
        ),
        (
            atomic(AtomicOp::Swap(0x55), true),
            "04 84 3800",
            at(&[0x55, 0]),
            "",
        ),
        (atomic(swap, true), "04 85 3800", at(&[0x55, 0x66]), ""),
        (Frame::Value(b"hi"), "05 00 0200", vec![], "hi"),
        (Frame::Data(100), "06 00 0800", vec![100], ""),
        (Frame::Done(Ok(())), "07 00 0000", vec![], ""),
        (
            Frame::Done(Err(Error::InvalidKey)),
            "07 01 0000",
            vec![],
            "",
        ),
        (refused(Error::AccessDenied), "08 02 0800", vec![0x11], ""),
        (refused(Error::OutOfRange), "08 03 0800", vec![0x11], ""),
        (refused(Error::Misaligned), "08 04 0800", vec![0x11], ""),
        (Frame::Flush, "09 00 0000", vec![], ""),
        (Frame::Ack(7), "0a 00 0800", vec![7], ""),
        (Frame::Ping, "0b 00 0000", vec![], ""),
        (Frame::Bye(7), "0c 00 0800", vec![7], ""),
        (Frame::Pause, "0d 00 0000", vec![], ""),
    ] {
        let words = words.into_iter().flat_map(u64::to_le_bytes).collect();
        let room = &mut [0; 128];
        let len = frame.encode(room);
        assert_eq!(
            room[..len],
            [hex(header), words, rest.into()].concat(),
            "{frame:?}"
        );
    }
}
