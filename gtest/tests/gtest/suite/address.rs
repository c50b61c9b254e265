//! Addresses and keys as byte strings, and connecting with them.
//!
//! A damaged address is only ever parsed, never connected to: it might name a stranger.

use std::rc::Rc;

use ucrux::uct::{Access, Address, Capabilities, EndpointState, Error, SetupError};
use ucrux_gtest::{Entity, Log, Progress, Stream, Target};

use super::{ID, fails_to_reach};

const VERSION: usize = 2;
const NAME: usize = 4;

/// Where the body of an address or key starts.
pub(crate) fn body_start(bytes: &[u8]) -> usize {
    NAME + usize::from(bytes[NAME - 1]) + 2
}

/// The same envelope around a body that is cut, or padded, to `len` bytes.
fn with_body_len(bytes: &[u8], len: usize) -> Vec<u8> {
    let (mut bytes, start) = (bytes.to_vec(), body_start(bytes));
    bytes.resize(start + len, 0);
    bytes[start - 2..start].copy_from_slice(&(len as u16).to_le_bytes());
    bytes
}

/// Good bytes of one kind, and what reads them.
struct Sample<'a> {
    bytes: &'a [u8],
    invalid: Error,
    read: &'a dyn Fn(&[u8]) -> Result<(), SetupError>,
}

impl Sample<'_> {
    #[track_caller]
    fn refuse(&self, bytes: &[u8], kind: Error) -> String {
        let error = (self.read)(bytes).expect_err("bad bytes are refused");
        assert_eq!(error.kind(), kind, "{error}");
        error.to_string()
    }
}

/// Calls `check` with an interface address and with a key.
fn each_sample(target: &Target, check: impl Fn(&Sample<'_>)) {
    let entity = target.entity();
    let region = entity.md.allocate(64, Access::READ).unwrap();
    let samples = [
        Sample {
            bytes: entity.iface.address().as_bytes(),
            invalid: Error::InvalidAddress,
            read: &|bytes| entity.iface.check_reachable(&Address::from_bytes(bytes)?),
        },
        Sample {
            bytes: &region.pack_key(),
            invalid: Error::InvalidKey,
            read: &|bytes| entity.md.unpack_key(bytes).map(drop),
        },
    ];
    for sample in &samples {
        (sample.read)(sample.bytes).unwrap();
        check(sample);
    }
}

pub(crate) fn round_trip(target: &Target) {
    let (entity, other) = (target.entity(), target.entity());
    let address = entity.iface.address();
    assert_eq!(&Address::from_bytes(address.as_bytes()).unwrap(), address);
    assert_eq!(address.transport(), target.transport());
    assert_ne!(address, other.iface.address());
    assert_ne!(address, entity.sibling().iface.address());
}

pub(crate) fn truncated(target: &Target) {
    each_sample(target, |sample| {
        for len in 0..sample.bytes.len() {
            let text = sample.refuse(&sample.bytes[..len], sample.invalid);
            assert!(text.contains("truncated"), "{text}");
        }
        for len in 0..sample.bytes.len() - body_start(sample.bytes) {
            sample.refuse(&with_body_len(sample.bytes, len), sample.invalid);
        }
    });
}

pub(crate) fn extended(target: &Target) {
    each_sample(target, |sample| {
        let len = sample.bytes.len() - body_start(sample.bytes);
        sample.refuse(&[sample.bytes, &[0]].concat(), sample.invalid);
        sample.refuse(&with_body_len(sample.bytes, len + 1), sample.invalid);
    });
}

pub(crate) fn wrong_kind(target: &Target) {
    let entity = target.entity();
    let key = entity.md.allocate(8, Access::READ).unwrap().pack_key();
    assert_eq!(
        Address::from_bytes(&key).unwrap_err().kind(),
        Error::InvalidAddress
    );
    let error = entity
        .md
        .unpack_key(entity.iface.address().as_bytes())
        .unwrap_err();
    assert_eq!(error.kind(), Error::InvalidKey);
    if entity.has(Capabilities::CONNECT_TO_ENDPOINT) {
        let (endpoint, address) = entity.iface.create_endpoint().unwrap();
        for refused in [
            endpoint.connect_to(entity.iface.address()),
            entity.iface.check_reachable(&address),
        ] {
            assert_eq!(refused.unwrap_err().kind(), Error::InvalidAddress);
        }
    }
}

pub(crate) fn wrong_transport(target: &Target) {
    each_sample(target, |sample| {
        let mut bytes = sample.bytes.to_vec();
        bytes[NAME] = b'Z';
        let (text, ours) = (sample.refuse(&bytes, sample.invalid), target.transport());
        assert!(
            text.contains(ours) && text.contains(&format!("Z{}", &ours[1..])),
            "{text}"
        );
    });
}

pub(crate) fn newer_version(target: &Target) {
    each_sample(target, |sample| {
        let mut bytes = sample.bytes.to_vec();
        bytes[VERSION] = 200;
        let text = sample.refuse(&bytes, Error::VersionMismatch);
        for version in [200, sample.bytes[VERSION]] {
            assert!(text.contains(&format!("version {version}")), "{text}");
        }
    });
}

/// Damage to the envelope is always noticed. Damage to the body may show only in use.
pub(crate) fn each_byte_altered(target: &Target) {
    each_sample(target, |sample| {
        // `tcp` would look up a route to whichever host the damaged body names.
        let names_hosts = target.transport() == "tcp" && sample.invalid == Error::InvalidAddress;
        let end = if names_hosts {
            body_start(sample.bytes)
        } else {
            sample.bytes.len()
        };
        for at in 0..end {
            for flip in [0x01, 0x80, 0xff] {
                let mut bytes = sample.bytes.to_vec();
                bytes[at] ^= flip;
                let noticed = (sample.read)(&bytes).is_err();
                let is_older = at == VERSION && bytes[at] < sample.bytes[at];
                assert!(
                    noticed || is_older || at >= body_start(sample.bytes),
                    "byte {at}"
                );
            }
        }
    });
}

pub(crate) fn reachability(target: &Target) {
    let (entity, other) = (target.entity(), target.entity());
    entity
        .iface
        .check_reachable(entity.iface.address())
        .unwrap();
    let reached = entity.iface.check_reachable(other.iface.address());
    let expected = entity
        .has(Capabilities::INTER_PROCESS)
        .then_some(())
        .ok_or(Error::Unreachable);
    assert_eq!(reached.map_err(|error| error.kind()), expected);
}

pub(crate) fn of_closed_iface(target: &Target) {
    let entity = target.require(Capabilities::CONNECT_TO_IFACE).entity();
    let address = target.entity().iface.address().clone();
    fails_to_reach(&entity, &address);
}

pub(crate) fn unpaired_endpoint_waits(target: &Target) {
    let sender = Rc::new(target.require(Capabilities::CONNECT_TO_ENDPOINT).entity());
    let receiver = target.neighbour(&sender);
    let (both, stream, outcomes) = ((&sender, &receiver), Stream::to(&receiver, 0), Log::new());
    let create = |entity: &Entity| entity.iface.create_endpoint().unwrap();
    let ((endpoint, near), (partner, far)) = (create(&sender), create(&receiver));

    assert_eq!(endpoint.am_short(ID, 0, &[]), Err(Error::NoResource));
    endpoint
        .pending_add(&stream.request(outcomes.sink()))
        .unwrap();
    both.settle();
    assert_eq!(
        (endpoint.state(), outcomes.len()),
        (EndpointState::Connecting, 0)
    );

    let start = body_start(far.as_bytes());
    for len in 0..far.as_bytes().len() - start {
        let cut = Address::from_bytes(&with_body_len(far.as_bytes(), len)).unwrap();
        assert_eq!(
            endpoint.connect_to(&cut).unwrap_err().kind(),
            Error::InvalidAddress
        );
    }
    partner.connect_to(&near).unwrap();
    endpoint.connect_to(&far).unwrap();
    both.wait_until(|| stream.received() == 1);
    assert_eq!(
        endpoint.connect_to(&far).unwrap_err().kind(),
        Error::InvalidArgument
    );
}
