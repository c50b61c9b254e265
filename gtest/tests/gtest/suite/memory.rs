//! Regions and keys: rights, bounds, revocation and forgery.

use ucrux::uct::{Access, Capabilities, Error, Memory, MemoryType, Region};
use ucrux_gtest::{Pair, Progress, Target, contents, payload};

use super::{address::body_start, operation::Operation};

/// Places in a key's body, which the core lays out.
const LENGTH: usize = 8;
const ACCESS: usize = 16;
const TRANSPORT_PART: usize = 19;

fn filled(pair: &Pair, len: usize, access: Access) -> Region {
    let region = pair.receiver.md.allocate(len, access).unwrap();
    region.write(0, &payload(7, len)).unwrap();
    region
}

/// Whether `operation` gets through with the key `bytes`, on an endpoint that it may well break.
#[track_caller]
fn gets_through(
    pair: &Pair,
    operation: Operation,
    bytes: &[u8],
    offset: usize,
    target: &Memory,
) -> bool {
    let key = pair.sender.md.unpack_key(bytes);
    key.is_ok_and(|key| {
        operation
            .attempt(&pair.another(), key.at(offset), target)
            .is_ok()
    })
}

#[track_caller]
fn revoke(parties: &impl Progress, region: Region) -> Memory {
    let mut region = Some(region);
    parties.wait_for(|| {
        region
            .take()?
            .revoke()
            .map_err(|back| region = Some(back))
            .ok()
    })
}

pub(crate) fn allocation(target: &Target) {
    let pair = target.pair();
    for len in [0, 1, 4095, 4097, 1 << 20] {
        let window = pair.expose(pair.receiver.md.allocate(len, Access::READ).unwrap());
        assert!(contents(&window.region) == vec![0; len]);
        let key = &window.key;
        assert_eq!((key.len(), key.access()), (len, Access::READ));
        assert_eq!(key.address(), window.region.as_ptr().addr() as u64);
        assert_eq!(
            key.capabilities(),
            pair.sender.md.attributes().capabilities & Capabilities::GET
        );
    }
    for absurd in [1 << 60, usize::MAX] {
        pair.receiver.md.allocate(absurd, Access::READ).unwrap_err();
    }
}

pub(crate) fn rights(target: &Target) {
    let pair = target.pair();
    for access in (0..8).map(Access::from_bits_truncate) {
        let window = pair.expose(filled(&pair, 8, access));
        for operation in Operation::of(&pair.sender.md) {
            let expected = access
                .contains(operation.right())
                .then_some(())
                .ok_or(Error::AccessDenied);
            let outcome = operation.attempt(&pair, window.key.at(0), &window.region);
            assert_eq!(outcome, expected, "{operation:?} with {access:?}");
        }
    }
    pair.assert_healthy();
}

pub(crate) fn bounds(target: &Target) {
    let pair = target.pair();
    let window = pair.window(68);
    for operation in Operation::of(&pair.sender.md) {
        let attempt = |offset| operation.attempt(&pair, window.key.at(offset), &window.region);
        assert_eq!(attempt(56), Ok(()));
        for offset in [64, 72, usize::MAX - 7] {
            // A packer learns of the region's end as a lack of room.
            let is_packed = operation == Operation::PutBcopy && offset == 64;
            let expected = if is_packed {
                Error::TooLong
            } else {
                Error::OutOfRange
            };
            assert_eq!(attempt(offset), Err(expected), "{operation:?} at {offset}");
        }
    }
    pair.assert_healthy();
}

pub(crate) fn key_of_another_domain(target: &Target) {
    let pair = target.pair();
    let (window, other) = (pair.window(8), target.entity());
    let key = other.md.unpack_key(&window.region.pack_key()).unwrap();
    for operation in Operation::of(&pair.sender.md) {
        assert_eq!(
            operation.attempt(&pair, key.at(0), &window.region),
            Err(Error::InvalidKey)
        );
    }
}

pub(crate) fn forged_rights(target: &Target) {
    let pair = target.pair();
    for operation in Operation::of(&pair.sender.md) {
        for access in [
            Access::empty(),
            Access::READ_WRITE_ATOMIC - operation.right(),
        ] {
            let region = filled(&pair, 8, access);
            let mut key = region.pack_key();
            let start = body_start(&key);
            key[start + ACCESS] = Access::READ_WRITE_ATOMIC.bits();
            assert!(
                !gets_through(&pair, operation, &key, 0, &region),
                "{operation:?} with {access:?}"
            );
        }
    }
}

pub(crate) fn forged_length(target: &Target) {
    let pair = target.pair();
    let region = filled(&pair, 68, Access::READ_WRITE_ATOMIC);
    let mut key = region.pack_key();
    let start = body_start(&key);
    key[start + LENGTH..][..8].copy_from_slice(&(1u64 << 40).to_le_bytes());
    for operation in Operation::of(&pair.sender.md) {
        for offset in [64, 1 << 30] {
            assert!(
                !gets_through(&pair, operation, &key, offset, &region),
                "{operation:?} at {offset}"
            );
        }
    }
}

/// No altered key opens a read-only region for writing, and not every one opens a writable one.
pub(crate) fn forged_bytes(target: &Target) {
    let (pair, put) = (
        target.require(Capabilities::PUT_SHORT).pair(),
        Operation::PutShort,
    );
    let opens = |region: &Region, from: usize| {
        let mut key = region.pack_key();
        let start = body_start(&key);
        key[start + ACCESS] = Access::READ_WRITE_ATOMIC.bits();
        let altered = |at| {
            let mut key = key.clone();
            key[at] ^= 0x55;
            gets_through(&pair, put, &key, 0, region)
        };
        (start + from..key.len()).map(altered).collect::<Vec<_>>()
    };
    assert!(!opens(&filled(&pair, 8, Access::READ), 0).contains(&true));
    assert!(opens(&filled(&pair, 8, Access::WRITE), TRANSPORT_PART).contains(&false));
}

/// The key was used before, so whatever the transport remembers of it must go too.
pub(crate) fn revocation(target: &Target) {
    let first = target.pair();
    for operation in Operation::of(&first.sender.md) {
        let pair = first.another();
        let window = pair.expose(filled(&pair, 8, Access::READ_WRITE_ATOMIC));
        operation
            .attempt(&pair, window.key.at(0), &window.region)
            .unwrap();
        let before = contents(&window.region);
        let mut memory = revoke(&pair, window.region);
        let on_host = memory.memory_type() == MemoryType::Host;
        assert_eq!(
            memory.as_mut_slice().as_deref(),
            on_host.then_some(&*before)
        );
        operation
            .attempt(&pair, window.key.at(0), &memory)
            .expect_err("the key is revoked");
    }
}

pub(crate) fn stale_key(target: &Target) {
    let pair = target.pair();
    for operation in Operation::of(&pair.sender.md) {
        let (used, window) = (pair.another(), pair.window(8));
        operation
            .attempt(&used, window.key.at(0), &window.region)
            .unwrap();
        let bytes = window.region.pack_key();
        drop(window.region);
        // It may well get the same place, in memory and in the transport's tables.
        let successor = filled(&pair, 8, Access::READ_WRITE_ATOMIC);
        operation
            .attempt(&used, window.key.at(0), &successor)
            .expect_err("the region is gone");
        assert!(
            !gets_through(&pair, operation, &bytes, 0, &successor),
            "{operation:?}"
        );
    }
}

pub(crate) fn revocation_under_fire(target: &Target) {
    let entity = target
        .require(Capabilities::PUT_SHORT | Capabilities::INTER_PROCESS)
        .entity();
    let peer = target.process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        let key = entity.md.unpack_key(&link.receive(&entity)).unwrap();
        let mut count = 0u64;
        entity.wait_until(|| {
            count += 1;
            !matches!(
                endpoint.put_short(&count.to_le_bytes(), key.at(0)),
                Ok(()) | Err(Error::NoResource)
            )
        });
        link.meet(&entity);
    });
    let (_endpoint, region) = (
        entity.connect_over(&peer),
        entity.md.allocate(8, Access::WRITE).unwrap(),
    );
    peer.send(&region.pack_key());
    entity.wait_until(|| contents(&region) != [0; 8]);
    let memory = revoke(&entity, region);
    let last = contents(&memory);
    peer.meet(&entity);
    peer.join(&entity);
    assert_eq!(contents(&memory), last);
}

pub(crate) fn slices_only_when_private(target: &Target) {
    let entity = target.entity();
    let register = |access| entity.md.register(vec![5; 16].into(), access).unwrap();
    let mut local = register(Access::empty());
    assert_eq!(local.as_mut_slice().as_deref(), Some(&[5; 16][..]));
    let alias = Memory::clone(&local);
    assert_eq!(local.as_mut_slice(), None);
    drop(alias);

    for mut exposed in [
        register(Access::READ),
        entity.md.allocate(16, Access::WRITE).unwrap(),
    ] {
        assert_eq!(exposed.as_mut_slice(), None);
        assert_eq!(Memory::clone(&exposed).as_mut_slice(), None);
    }
    assert_eq!(
        revoke(&entity, register(Access::WRITE)).into_vec().unwrap(),
        [5; 16]
    );
}
