//! The parsers and the session on damaged input. Behaviour over sockets is tested in `gtest/`.

use ucrux_config::Value;

use crate::{
    settings::Advertised,
    testing::{Bench, check_greeting, sample_frames},
    wire::greeting::{BadGreeting, Greeting},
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
    let bench = Bench::default();
    let outcomes: Vec<_> = (damaged(&sample_frames()).map(|it| bench.check_frames(&it))).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

#[test]
fn sessions_take_frames_in_pieces_of_any_size() {
    let (bench, mut bytes) = (Bench::default(), sample_frames());
    for size in [0, 1, 2, 5, 20, 100, 255] {
        (bytes[0], bytes[1]) = (size, size / 5 * 5);
        assert!(bench.check_frames(&bytes), "the goodbye is reached");
    }
}

#[test]
fn greetings_survive_the_wire() {
    let (identity, secret) = (u64::MAX - 1, 2);
    for greeting in [
        Greeting::Hello { identity, secret },
        Greeting::Welcome { identity },
        Greeting::Refusal,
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
    assert!(text.contains("version 7") && text.contains("version 1"));
}

#[test]
fn advertised_addresses_may_have_ports() {
    let expected = ["10.0.0.1:0", "[fd00::1]:7000"].map(|it| it.parse().unwrap());
    let parsed = Advertised::parse("10.0.0.1, [fd00::1]:7000");
    assert_eq!(parsed, Some(Advertised(expected.into())));
    for bad in ["", "host", "0.0.0.0", "10.0.0.1,", &["::1"; 17].join(",")] {
        assert_eq!(Advertised::parse(bad), None, "{bad:?}");
    }
}
