//! Puts and gets.

use ucrux::uct::{Access, Capabilities, Completion, Error, Memory, MemoryType};
use ucrux_gtest::{Pair, Progress, Target, Window, contents, payload, sizes};

use super::operation::Operation::{self, *};

/// Untouched bytes on either side of each transfer.
const MARGIN: usize = 16;

/// Moves `len` bytes at an odd place, and checks both sides and the bytes around.
#[track_caller]
fn transfer(pair: &Pair, window: &Window, operation: Operation, len: usize) {
    let (offset, seed) = (MARGIN + len % 7, len as u64);
    let mut expected = payload(seed, offset + len + MARGIN);
    window.region.write(0, &expected).unwrap();
    let local = pair.sender.buffer(!seed, len);
    operation
        .perform(pair, &pair.endpoint, &local, window.key.at(offset))
        .unwrap();
    if operation.right() == Access::WRITE {
        expected[offset..][..len].copy_from_slice(&payload(!seed, len));
    }
    let mut remote = vec![0; expected.len()];
    window.region.read(0, &mut remote).unwrap();
    assert!(
        remote == expected,
        "{operation:?} of {len} bytes: the target differs"
    );
    assert!(
        contents(&local) == expected[offset..][..len],
        "{operation:?} of {len} bytes: the initiator differs"
    );
}

fn all_sizes(target: &Target, operation: Operation) {
    let pair = target.require(operation.capability()).pair();
    let sizes = sizes(operation.limit(pair.sender.md.attributes()));
    let window = pair.window(sizes[sizes.len() - 1] + 3 * MARGIN);
    for len in sizes {
        transfer(&pair, &window, operation, len);
    }
}

pub(crate) fn put_short(target: &Target) {
    all_sizes(target, PutShort);
}

pub(crate) fn put_bcopy(target: &Target) {
    all_sizes(target, PutBcopy);
}

pub(crate) fn put_zcopy(target: &Target) {
    all_sizes(target, PutZcopy);
}

pub(crate) fn get_short(target: &Target) {
    all_sizes(target, GetShort);
}

pub(crate) fn get_bcopy(target: &Target) {
    all_sizes(target, GetBcopy);
}

pub(crate) fn get_zcopy(target: &Target) {
    all_sizes(target, GetZcopy);
}

pub(crate) fn megabytes(target: &Target) {
    const LEN: usize = (3 << 20) + 5;
    let pair = target
        .require(PutZcopy.capability() | GetZcopy.capability())
        .pair();
    let window = pair.window(LEN + 3 * MARGIN);
    for operation in [PutZcopy, GetZcopy] {
        transfer(
            &pair,
            &window,
            operation,
            operation.limit(pair.sender.md.attributes()).min(LEN),
        );
    }
}

pub(crate) fn pieces(target: &Target) {
    let pair = target
        .require(PutZcopy.capability() | GetZcopy.capability())
        .pair();
    let (endpoint, attributes) = (&pair.endpoint, pair.sender.md.attributes());
    let window = pair.window(1 << 16);
    for count in 0..=attributes.put.max_iov.min(attributes.get.max_iov).min(16) {
        // The second piece is empty, and the first byte of each buffer is not in its piece.
        let buffer = |seed, index| {
            pair.sender.buffer(
                seed + index as u64,
                if index == 1 { 1 } else { 30 + 97 * index },
            )
        };
        let [sources, sinks] = [count as u64, 100].map(|seed| {
            (0..count)
                .map(|index| buffer(seed, index))
                .collect::<Vec<_>>()
        });
        let [from, into] = [&sources, &sinks].map(|buffers| {
            buffers
                .iter()
                .map(|buffer| buffer.iov(1..).unwrap())
                .collect::<Vec<_>>()
        });
        pair.complete(|done| endpoint.put_zcopy(&from, window.key.at(5), Some(done)))
            .unwrap();
        pair.flush(endpoint).unwrap();
        let sent: Vec<_> = sources
            .iter()
            .flat_map(|source| contents(source).split_off(1))
            .collect();
        assert!(
            contents(&window.region)[5..].starts_with(&sent),
            "{count} pieces"
        );

        pair.complete(|done| endpoint.get_zcopy(&into, window.key.at(5), Some(done)))
            .unwrap();
        for (seed, (source, sink)) in (100..).zip(sources.iter().zip(&sinks)) {
            let expected = [&payload(seed, 1), &contents(source)[1..]].concat();
            assert!(contents(sink) == expected, "{count} pieces");
        }
    }
}

pub(crate) fn beyond_limits(target: &Target) {
    let pair = target.pair();
    let (attributes, done) = (pair.sender.md.attributes(), Completion::new());
    let window = pair.window(1 << 20);
    for operation in
        Operation::of(&pair.sender.md).filter(|operation| operation.right() != Access::ATOMIC)
    {
        let limit = operation.limit(attributes);
        if limit < window.region.len() {
            let local = pair.sender.buffer(0, limit + 1);
            let refused =
                pair.retry(|| operation.start(&pair.endpoint, &local, window.key.at(0), &done));
            assert_eq!(refused, Err(Error::TooLong), "{operation:?}");
        }
    }
    if pair.sender.has(Capabilities::PUT_ZCOPY) {
        let local = pair.sender.buffer(0, 1);
        let pieces = vec![local.iov(..).unwrap(); attributes.put.max_iov + 1];
        assert_eq!(
            pair.endpoint
                .put_zcopy(&pieces, window.key.at(0), Some(&done)),
            Err(Error::TooLong)
        );
    }
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(done.outstanding(), 0);
    assert!(contents(&window.region) == vec![0; window.region.len()]);
}

pub(crate) fn registered_memory(target: &Target) {
    let pair = target.pair();
    let md = &pair.receiver.md;
    let memory = match md.device().memory_type {
        MemoryType::Host => vec![0; 200].into(),
        _ => Memory::clone(&md.allocate(200, Access::empty()).unwrap()),
    };
    let region = md.register(memory, Access::READ_WRITE_ATOMIC);
    let window = pair.expose(region.unwrap());
    let supported = pair.sender.md.attributes().on_registered_memory;
    assert_eq!(
        window.key.capabilities(),
        supported & Capabilities::REMOTE_MEMORY
    );
    for operation in Operation::of(&pair.sender.md) {
        let outcome = operation.attempt(&pair, window.key.at(0), &window.region);
        if !supported.contains(operation.capability()) {
            assert_eq!(outcome, Err(Error::Unsupported), "{operation:?}");
            continue;
        }
        assert_eq!(outcome, Ok(()), "{operation:?}");
        if operation.right() != Access::ATOMIC {
            transfer(&pair, &window, operation, 8);
        }
    }
}

pub(crate) fn get_into_plain_memory(target: &Target) {
    let pair = target.require(Capabilities::GET_BCOPY).pair();
    let (window, into) = (pair.window(8), Memory::from(vec![0; 12]));
    window.region.write(0, b"abcdefgh").unwrap();
    pair.complete(|done| {
        pair.endpoint
            .get_bcopy(&into, 2..10, window.key.at(0), Some(done))
    })
    .unwrap();
    assert_eq!(into.into_vec().unwrap(), b"\0\0abcdefgh\0\0");
}

/// Far more than any queue holds, with no wait but for resources.
pub(crate) fn many_in_flight(target: &Target) {
    const COUNT: usize = 1500;
    let pair = target.pair();
    let (window, done) = (pair.window(8 * COUNT), Completion::new());
    let locals: Vec<_> = (0..4).map(|seed| pair.sender.buffer(seed, 8)).collect();
    let mut places = Vec::new();
    for (index, operation) in Operation::of(&pair.sender.md)
        .collect::<Vec<_>>()
        .into_iter()
        .cycle()
        .take(COUNT)
        .enumerate()
    {
        let local = &locals[if operation.right() == Access::WRITE {
            1 + index % 3
        } else {
            0
        }];
        pair.retry(|| operation.start(&pair.endpoint, local, window.key.at(8 * index), &done))
            .map(drop)
            .unwrap();
        places.extend(match operation.right() {
            Access::WRITE => contents(local),
            right => u64::from(right == Access::ATOMIC).to_ne_bytes().to_vec(),
        });
    }
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(done.status(), Ok(()).into());
    assert!(contents(&window.region) == places);
}

pub(crate) fn many_regions(target: &Target) {
    let pair = target.require(Capabilities::PUT_SHORT).pair();
    let windows: Vec<_> = (0..40).map(|_| pair.window(8)).collect();
    for (seed, window) in (0..).zip(&windows) {
        pair.retry(|| pair.endpoint.put_short(&payload(seed, 8), window.key.at(0)))
            .unwrap();
    }
    pair.flush(&pair.endpoint).unwrap();
    for (seed, window) in (0..).zip(&windows) {
        assert_eq!(contents(&window.region), payload(seed, 8));
    }
}

pub(crate) fn one_sided(target: &Target) {
    let pair = target.require(Capabilities::ONE_SIDED).pair();
    let (window, local) = (pair.window(8), pair.sender.buffer(0, 8));
    for operation in Operation::of(&pair.sender.md) {
        // The first use of a key may have to wait for the target.
        operation
            .perform(&pair, &pair.endpoint, &local, window.key.at(0))
            .unwrap();
        window.region.write(0, &[0; 8]).unwrap();
        local.write(0, &1u64.to_ne_bytes()).unwrap();
        operation
            .perform(&pair.sender, &pair.endpoint, &local, window.key.at(0))
            .unwrap();
        assert_eq!(contents(&window.region), contents(&local), "{operation:?}");
    }
}
