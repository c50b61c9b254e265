//! What the conformance suite cannot ask of `cuda_copy` and `cuda_ipc`.
#![allow(unsafe_code)]

use std::{ptr::NonNull, rc::Rc, task::Poll};

use ucrux::uct::{
    Access, AtomicOp, Completion, Error, Memory,
    MemoryType::{Cuda, Host},
    Pending, Piece, Step,
};
use ucrux_cuda::testing;
use ucrux_gtest::{Progress, Sleeping, Target, contents, payload, skip};

use super::{READ_WRITE, TYPES, driver, filled};

pub(crate) fn processor_stays_off(target: &Target) {
    let pair = target.pair();
    let window = pair.window(64);
    let mut memory = driver(target).allocate(0, 64).unwrap();
    assert_eq!(
        (memory.memory_type(), window.key.memory_type()),
        (Cuda, Cuda)
    );
    assert_eq!(memory.span(..).unwrap_err(), Error::Unsupported);
    assert_eq!(
        memory.atomic(0, AtomicOp::Add(1u64)),
        Err(Error::Unsupported)
    );
    assert_eq!(memory.as_mut_slice(), None);
    assert_eq!(memory.write(60, &[1; 5]), Err(Error::OutOfRange));
    assert_eq!(memory.read(65, &mut []), Err(Error::OutOfRange));
    let piece = window.region.iov(8..).unwrap();
    assert_eq!((piece.len(), piece.span().len()), (56, 0));
    let got = pair.endpoint.get_bcopy(&memory, .., window.key.at(0), None);
    assert_eq!(got, Err(Error::Unsupported));
    for host_only in ["self", "shm"] {
        let md = pair.sender.context.open_md(host_only, "memory").unwrap();
        let refused = md.register(memory.clone(), Access::READ).unwrap_err();
        assert_eq!(
            refused.to_string(),
            format!("{host_only} cannot use cuda memory")
        );
        md.allocate_as(Cuda, 8, Access::READ).unwrap_err();
    }
    assert_eq!(contents(&memory.into_vec().unwrap_err()), [0; 64]);
}

pub(crate) fn pairings(target: &Target) {
    const LEN: usize = 300_001;
    let pair = target.pair();
    let (md, endpoint) = (&pair.sender.md, &pair.endpoint);
    for (near, far) in TYPES
        .into_iter()
        .flat_map(|near| TYPES.map(|far| (near, far)))
    {
        let [source, sink] = [1, 2].map(|seed| filled(md, near, seed, LEN, Access::empty()));
        let window = pair.expose(filled(md, far, 3, LEN, READ_WRITE));
        let (from, into, at) = (
            source.iov(..).unwrap(),
            sink.iov(..).unwrap(),
            window.key.at(0),
        );
        assert!(endpoint.put_zcopy(&[from], at, None).unwrap().is_pending());
        endpoint.fence().unwrap();
        pair.complete(|done| endpoint.get_zcopy(&[into], at, Some(done)))
            .unwrap();
        assert!(contents(&sink) == payload(1, LEN), "{near} and {far}");
    }
}

/// `count` pieces that are shuffled on the remote side, of every alignment and many lengths.
fn scattered(count: usize, stride: usize) -> Vec<Piece> {
    let piece = |index: usize| Piece {
        local: index * stride + [0, 0, 4, 1, 16][index % 5],
        remote: index * 7919 % count * stride + [0, 8, 3][index % 3],
        len: (stride - 16).saturating_sub([0, 1, 17, usize::MAX, 0, 4, stride / 2][index % 7]),
    };
    (0..count).map(piece).collect()
}

pub(crate) fn lists(target: &Target) {
    let pair = target.pair();
    let (md, endpoint) = (&pair.sender.md, &pair.endpoint);
    let most = md.attributes().max_list;
    for (count, stride) in [(1, 64), (3, 1 << 19), (105, 20_000), (most, 48)] {
        for memory_type in TYPES {
            let (pieces, len) = (scattered(count, stride), count * stride);
            let [source, sink] =
                [1, 2].map(|seed| filled(md, memory_type, seed, len, Access::empty()));
            let window = pair.expose(filled(&pair.receiver.md, Cuda, 3, len, READ_WRITE));
            let (from, into, at) = (
                source.iov(..).unwrap(),
                sink.iov(..).unwrap(),
                window.key.at(0),
            );
            let calls = || ["copy_calls", "kernel_launches"].map(|name| pair.sender.counter(name));
            let before: u64 = calls().iter().sum();
            pair.complete(|done| endpoint.put_list(from, at, &pieces, Some(done)))
                .unwrap();
            pair.complete(|done| endpoint.get_list(into, at, &pieces, Some(done)))
                .unwrap();
            assert_eq!(
                calls().iter().sum::<u64>(),
                before + 2,
                "one call for each list"
            );

            let [sent, mut got, mut put] = [1, 2, 3].map(|seed| payload(seed, len));
            for &Piece { local, remote, len } in &pieces {
                put[remote..][..len].copy_from_slice(&sent[local..][..len]);
                got[local..][..len].copy_from_slice(&sent[local..][..len]);
            }
            assert!(
                contents(&window.region) == put,
                "{count} from {memory_type}"
            );
            assert!(contents(&sink) == got, "{count} into {memory_type}");
        }
    }
    // Lists share a ring, which this takes round several times.
    let (pieces, done) = (scattered(most - 1, 48), Completion::new());
    let (local, window) = (
        filled(md, Cuda, 1, most * 48, Access::empty()),
        pair.window(most * 48),
    );
    for _ in 0..20 {
        let (from, to) = (local.iov(..).unwrap(), window.key.at(0));
        assert!(
            pair.retry(|| endpoint.put_list(from, to, &pieces, Some(&done)))
                .unwrap()
                .is_pending()
        );
    }
    pair.finish(&done).unwrap();
    assert_eq!(contents(&window.region)[..32], payload(1, 32));
}

pub(crate) fn lists_are_checked(target: &Target) {
    let pair = target.pair();
    let (local, window) = (pair.sender.buffer(0, 64), pair.window(64));
    let put = |pieces: &[Piece]| {
        let (from, to) = (local.iov(8..).unwrap(), window.key.at(16));
        pair.complete(|done| pair.endpoint.put_list(from, to, pieces, Some(done)))
    };
    let good = Piece {
        local: 0,
        remote: 0,
        len: 8,
    };
    for (local, remote, len) in [
        (49, 0, 8),
        (0, 41, 8),
        (usize::MAX, 0, 2),
        (0, 1, usize::MAX),
    ] {
        assert_eq!(
            put(&[good, Piece { local, remote, len }]),
            Err(Error::OutOfRange)
        );
    }
    let too_many = vec![good; pair.sender.md.attributes().max_list + 1];
    assert_eq!(put(&too_many), Err(Error::TooLong));
    assert_eq!((put(&[]), contents(&window.region)), (Ok(()), vec![0; 64]));

    // No kernel reaches a small vector, so this is a slower path.
    assert_eq!(
        (put(&[good; 3]), pair.sender.counter("fallbacks")),
        (Ok(()), 1)
    );
    assert_eq!(contents(&window.region)[16..24], payload(0, 16)[8..]);
}

pub(crate) fn queue_and_cancel(target: &Target) {
    let pair = target.with("CUDA_TX_QUEUE_LEN", 2).pair();
    let (window, other) = (Rc::new(pair.window(8)), pair.another());
    let put = |byte| pair.endpoint.put_short(&[byte; 8], window.key.at(0));
    assert_eq!(
        [put(1), put(2), put(3)],
        [Ok(()), Ok(()), Err(Error::NoResource)]
    );
    let to = Rc::clone(&window);
    let request = Pending::new(move |endpoint| {
        endpoint.put_short(&[3; 8], to.key.at(0)).unwrap();
        Step::Done
    });
    pair.endpoint.pending_add(&request).unwrap();
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(contents(&window.region), [3; 8]);

    let mut local = pair
        .sender
        .md
        .allocate_as(Host, 8, Access::empty())
        .unwrap();
    let [canceled, spared] = [&pair, &other].map(|pair| {
        let (into, done) = (local.iov(..).unwrap(), Completion::new());
        let started = pair
            .endpoint
            .get_zcopy(&[into], window.key.at(0), Some(&done));
        assert_eq!(started, Ok(Poll::Pending));
        done
    });
    assert_eq!(local.as_mut_slice(), None);
    pair.complete(|done| pair.endpoint.cancel(Some(done)))
        .unwrap();
    assert_eq!(canceled.status(), Poll::Ready(Err(Error::Canceled)));
    pair.finish(&spared).unwrap();
    assert_eq!(local.as_mut_slice().unwrap(), [3; 8]);

    // Closing waits for the copy, after which its memory can go.
    other.endpoint.put_short(&[4; 8], window.key.at(0)).unwrap();
    drop((pair, other));
    assert_eq!(contents(&window.region), [4; 8]);
}

pub(crate) fn sleeper_sees_copies_end(target: &Target) {
    let pair = target.pair();
    let (window, sleeper) = (pair.window(8), Sleeping(&pair.sender.worker));
    for number in 0..200_u64 {
        let put = || {
            pair.endpoint
                .put_short(&number.to_le_bytes(), window.key.at(0))
        };
        sleeper.retry(put).unwrap();
    }
    sleeper.flush(&pair.endpoint).unwrap();
    assert_eq!(contents(&window.region), 199_u64.to_le_bytes());
}

pub(crate) fn pins_are_shared(target: &Target) {
    let (pair, other) = (target.with("STRICT", "y").pair(), target.entity());
    // Neighbours on the heap, which may well share a page.
    let vectors = [1, 2, 3].map(|seed| Memory::from(payload(seed, 70_001)));
    let first = other
        .md
        .register(vectors[0].clone(), Access::empty())
        .unwrap();
    let regions = vectors.map(|memory| pair.sender.md.register(memory, Access::empty()).unwrap());
    drop(first);
    let (window, pieces) = (
        pair.window(3 * 70_001),
        regions.each_ref().map(|it| it.iov(..).unwrap()),
    );
    pair.complete(|done| {
        pair.endpoint
            .put_zcopy(&pieces, window.key.at(0), Some(done))
    })
    .unwrap();
    assert!(contents(&window.region) == [1, 2, 3].map(|seed| payload(seed, 70_001)).concat());
    assert_eq!(pair.sender.counter("kernel_launches"), 1);
}

/// The driver pins no byte twice, and refuses a copy that is partly pinned.
pub(crate) fn pins_overlap(target: &Target) {
    const LEN: usize = 400_000;
    let (pair, bytes) = (target.with("STRICT", "y").pair(), payload(1, LEN));
    let register = |range: std::ops::Range<usize>| {
        // SAFETY: the vector outlives the regions, which are only read.
        let part = unsafe { Memory::from_raw(bytes[range].into()) };
        pair.sender.md.register(part, Access::empty()).unwrap()
    };
    let (window, inner) = (pair.window(LEN), register(100_000..200_000));
    window.region.write(0, &bytes).unwrap();
    assert!(contents(&window.region) == bytes);

    let outer = register(1..300_001);
    drop(inner);
    let (from, to) = (outer.iov(..).unwrap(), window.key.at(0));
    pair.complete(|done| pair.endpoint.put_zcopy(&[from], to, Some(done)))
        .unwrap();
    assert!(contents(&window.region)[..300_000] == bytes[1..300_001]);
}

pub(crate) fn programs_own_pins(target: &Target) {
    const LEN: usize = 400_000;
    let (cuda, bytes) = (driver(target), &*payload(1, LEN).leak());
    testing::pin_plainly(cuda, &bytes[100_001..200_003]);
    for range in [0..LEN, 150_000..LEN, 0..150_000, 200_002..200_005] {
        let memory = cuda.allocate(0, range.len()).unwrap();
        memory.write(0, &bytes[range.clone()]).unwrap();
        assert!(contents(&memory) == bytes[range]);
    }
}

pub(crate) fn foreign_memory(target: &Target) {
    let (cuda, on_host) = (driver(target), [0_u8; 8]);
    let owner = cuda.allocate(0, 100).unwrap();
    let [part, too_long, not_device] = [
        (owner.as_ptr().addr() + 10, 3),
        (owner.as_ptr().addr() + 10, 1 << 30),
        (on_host.as_ptr().addr(), 8),
    ]
    // SAFETY: the owner outlives the part, and the others are refused.
    .map(|(address, len)| unsafe { cuda.memory_from_raw(address as u64, len) });
    part.unwrap().write(0, b"abc").unwrap();
    assert_eq!(&contents(&owner)[9..14], b"\0abc\0");
    for refused in [too_long, not_device] {
        assert_eq!(refused.unwrap_err().kind(), Error::InvalidArgument);
    }
    assert_eq!(cuda.allocate(99, 1).unwrap_err().kind(), Error::NoDevice);
    assert_eq!(
        cuda.allocate(0, 1 << 50).unwrap_err().kind(),
        Error::OutOfMemory
    );
}

pub(crate) fn device_pointer_as_host_memory(target: &Target) {
    let (cuda, entity) = (driver(target), target.entity());
    let register = |memory: &Memory| {
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(memory.as_ptr()).unwrap(), 8);
        // SAFETY: nothing is accessed through it.
        let raw = unsafe { Memory::from_raw(bytes) };
        let registered = entity.md.register(raw, Access::empty()).map(drop);
        (cuda.memory_type(memory.as_ptr().addr() as u64), registered)
    };
    let (memory_type, refused) = register(&cuda.allocate(0, 8).unwrap());
    let refused = refused.unwrap_err();
    assert_eq!(
        (memory_type, refused.kind()),
        (Cuda, Error::InvalidArgument)
    );
    assert!(refused.to_string().contains("memory_from_raw"), "{refused}");
    let pinned = filled(&entity.md, Host, 1, 4096, Access::empty());
    for host in [&Memory::from(vec![0; 8]), &pinned] {
        assert!(matches!(register(host), (Host, Ok(()))));
    }
    // The processor can use managed memory. Eight bytes within a page are not pinned.
    let managed = cuda.allocate_managed(0, 64).unwrap();
    // SAFETY: the owner outlives the part.
    let part = unsafe { cuda.memory_from_raw(managed.as_ptr().addr() as u64 + 8, 8) };
    assert!(matches!(register(&part.unwrap()), (Cuda, Ok(()))));
}

pub(crate) fn across_gpus(target: &Target) {
    let (cuda, pair) = (driver(target), target.pair());
    if cuda.gpus().len() < 2 {
        skip("it needs two GPUs");
    }
    let on = |gpu, access| {
        pair.sender
            .md
            .register(cuda.allocate(gpu, 99).unwrap(), access)
    };
    let [source, sink] = [1, 0].map(|gpu| on(gpu, Access::empty()).unwrap());
    let window = pair.expose(on(0, READ_WRITE).unwrap());
    source.write(0, &payload(1, 99)).unwrap();
    let thirds = [0..33, 33..66, 66..99].map(|range| source.iov(range).unwrap());
    assert!(
        pair.endpoint
            .put_zcopy(&thirds, window.key.at(0), None)
            .unwrap()
            .is_pending()
    );
    let into = [sink.iov(..).unwrap()];
    pair.complete(|done| pair.endpoint.get_zcopy(&into, window.key.at(0), Some(done)))
        .unwrap();
    assert_eq!(contents(&sink), payload(1, 99));
}

pub(crate) fn revocation_waits_for_copies(target: &Target) {
    let pair = target.pair();
    let window = pair.window(8);
    pair.endpoint.put_short(&[1; 8], window.key.at(0)).unwrap();
    let region = window.region.revoke().expect_err("a copy is in flight");
    assert_eq!(
        pair.endpoint.put_short(&[2; 8], window.key.at(0)),
        Err(Error::InvalidKey)
    );
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(contents(&region.revoke().unwrap()), [1; 8]);
}
