//! Atomics on remote memory.

use std::{fmt::Debug, task::Poll};

use ucrux::uct::{
    Access, AtomicOp, AtomicWord, Capabilities, Completion, EndpointRef, Error, Remote,
};
use ucrux_gtest::{Entity, Link, Progress, Target, contents, payload, skip};

const ROUNDS: u64 = 300;

#[track_caller]
fn fetch<T: AtomicWord>(
    parties: &impl Progress,
    endpoint: &EndpointRef,
    op: AtomicOp<T>,
    at: Remote<'_>,
) -> T {
    let done = Completion::new();
    match parties
        .retry(|| endpoint.atomic_fetch(op, at, &done))
        .unwrap()
    {
        Poll::Ready(old) => old,
        Poll::Pending => parties.finish(&done).map(|()| done.fetched()).unwrap(),
    }
}

/// Tries each operation on a word whose neighbours must not change, at each aligned place.
fn every_op<T: AtomicWord + Debug + PartialEq>(
    target: &Target,
    narrow: fn(u64) -> T,
    fetching: bool,
) {
    const OLD: u64 = 0xfedc_ba98_f654_3210;
    const OPERAND: u64 = 0x1357_9bdf_8ace_f135;
    let (old, operand) = (narrow(OLD), narrow(OPERAND));
    // Differs from the word in its highest bit alone.
    let near_miss = narrow(OLD ^ 1 << (8 * size_of::<T>() - 1));
    let table = [
        (AtomicOp::Add(operand), OLD.wrapping_add(OPERAND)),
        (AtomicOp::And(operand), OLD & OPERAND),
        (AtomicOp::Or(operand), OLD | OPERAND),
        (AtomicOp::Xor(operand), OLD ^ OPERAND),
        (AtomicOp::Swap(operand), OPERAND),
        (
            AtomicOp::CompareSwap {
                expected: old,
                new: operand,
            },
            OPERAND,
        ),
        (
            AtomicOp::CompareSwap {
                expected: near_miss,
                new: operand,
            },
            OLD,
        ),
    ];
    let pair = target.pair();
    if !table.iter().any(|(op, _)| pair.sender.has(op.capability())) {
        skip("the transport has no atomic of this width");
    }
    let (window, width) = (pair.window(32), size_of::<T>());
    let image = |offset: usize, word: u64| {
        let mut bytes = payload(0, 32);
        bytes[offset..][..width].copy_from_slice(&word.to_le_bytes()[..width]);
        bytes
    };
    for (op, new) in table {
        if !pair.sender.has(op.capability()) {
            assert_eq!(
                pair.endpoint.atomic(op, window.key.at(0)),
                Err(Error::Unsupported)
            );
            continue;
        }
        for offset in (0..32).step_by(width) {
            window.region.write(0, &image(offset, OLD)).unwrap();
            let at = window.key.at(offset);
            if fetching {
                assert_eq!(fetch(&pair, &pair.endpoint, op, at), old, "{op:x?}");
            } else {
                pair.retry(|| pair.endpoint.atomic(op, at)).unwrap();
                pair.flush(&pair.endpoint).unwrap();
            }
            assert_eq!(
                contents(&window.region),
                image(offset, new),
                "{op:x?} at {offset}"
            );
        }
    }
}

pub(crate) fn post32(target: &Target) {
    every_op(target, |value| value as u32, false);
}

pub(crate) fn post64(target: &Target) {
    every_op(target, |value| value, false);
}

pub(crate) fn fetch32(target: &Target) {
    every_op(target, |value| value as u32, true);
}

pub(crate) fn fetch64(target: &Target) {
    every_op(target, |value| value, true);
}

pub(crate) fn misaligned(target: &Target) {
    let pair = target.require(Capabilities::ADD64).pair();
    let (window, done) = (pair.window(16), Completion::new());
    for at in (1..8).map(|offset| window.key.at(offset)) {
        assert_eq!(
            pair.endpoint.atomic(AtomicOp::Add(1u64), at),
            Err(Error::Misaligned)
        );
        assert_eq!(
            pair.endpoint.atomic_fetch(AtomicOp::Add(1u64), at, &done),
            Err(Error::Misaligned)
        );
    }
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(contents(&window.region), [0; 16]);
}

pub(crate) fn fetches_in_flight(target: &Target) {
    let pair = target.require(Capabilities::ADD64).pair();
    let window = pair.window(8);
    let start = |_| {
        let done = Completion::new();
        let started = pair.retry(|| {
            pair.endpoint
                .atomic_fetch(AtomicOp::Add(1u64), window.key.at(0), &done)
        });
        (started.unwrap(), done)
    };
    let started: Vec<_> = (0..ROUNDS).map(start).collect();
    pair.flush(&pair.endpoint).unwrap();
    let value = |(started, done): (Poll<u64>, Completion)| match started {
        Poll::Ready(old) => old,
        Poll::Pending => done.fetched(),
    };
    let mut seen: Vec<_> = started.into_iter().map(value).collect();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..ROUNDS));
}

/// Draws numbers from the counter of the entity at the other end, and reports them.
fn draw_numbers(target: &Target, link: &Link) {
    let entity = target.entity();
    let endpoint = entity.connect_over(link);
    let key = entity.md.unpack_key(&link.receive(&entity)).unwrap();
    let draw = |_| fetch(&entity, &endpoint, AtomicOp::Add(1u64), key.at(0)).to_le_bytes();
    link.send(&(0..ROUNDS).flat_map(draw).collect::<Vec<_>>());
    link.meet(&entity);
}

/// No number may be drawn twice, by the peers or, where that is promised, by the owner's processor.
fn serve_numbers(entity: &Entity, peers: &[&Link]) {
    let counter = entity.md.allocate(8, Access::ATOMIC).unwrap();
    let _endpoints: Vec<_> = peers.iter().map(|link| entity.connect_over(link)).collect();
    peers.iter().for_each(|link| link.send(&counter.pack_key()));
    let mut drawn = Vec::new();
    for link in peers {
        let report = entity.wait_for(|| {
            if entity.has(Capabilities::CPU_ATOMICS) {
                drawn.push(counter.atomic(0, AtomicOp::Add(1u64)).unwrap());
            }
            link.try_receive()
        });
        drawn.extend(report.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    }
    peers.iter().for_each(|link| link.meet(entity));
    drawn.sort_unstable();
    let total = counter.atomic(0, AtomicOp::Add(0u64)).unwrap();
    assert!(drawn.into_iter().eq(0..total));
}

pub(crate) fn from_threads(target: &Target) {
    let entity = target
        .require(Capabilities::ADD64 | Capabilities::INTER_PROCESS)
        .entity();
    let peers = [(); 3].map(|()| target.thread(draw_numbers));
    serve_numbers(&entity, &peers.each_ref().map(|peer| &**peer));
    peers.into_iter().for_each(|peer| peer.join(&entity));
}

pub(crate) fn from_processes(target: &Target) {
    let entity = target
        .require(Capabilities::ADD64 | Capabilities::INTER_PROCESS)
        .entity();
    let peers = [(); 3].map(|()| target.process(draw_numbers));
    serve_numbers(&entity, &peers.each_ref().map(|peer| &**peer));
    peers.into_iter().for_each(|peer| peer.join(&entity));
}

/// Workers on several threads share one memory domain, one region and one key.
pub(crate) fn through_one_domain(target: &Target) {
    let owner = target.require(Capabilities::ADD64).entity();
    let counter = owner.md.allocate(8, Access::ATOMIC).unwrap();
    let (md, key) = (&owner.md, owner.md.unpack_key(&counter.pack_key()).unwrap());
    let context = &owner.context;
    let add = || {
        let entity = target.entity_on(context, md);
        let endpoint = entity.connect(&entity);
        for _ in 0..10 * ROUNDS {
            entity
                .retry(|| endpoint.atomic(AtomicOp::Add(1u64), key.at(0)))
                .unwrap();
        }
        entity.flush(&endpoint).unwrap();
    };
    std::thread::scope(|scope| drop([(); 3].map(|()| scope.spawn(add))));
    assert_eq!(counter.atomic(0, AtomicOp::Add(0u64)), Ok(30 * ROUNDS));
}
