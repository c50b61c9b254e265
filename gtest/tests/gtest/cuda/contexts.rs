//! Sharing the GPUs' primary contexts with the program. A case that looks at them, or resets one,
//! has a process of its own.
#![allow(unsafe_code)]

use ucrux::uct::{
    Access, Error, Memory,
    MemoryType::{Cuda, Host},
    Region,
};
use ucrux_cuda::{
    plain::Plain,
    testing::{self, Occupancy},
};
use ucrux_gtest::{Link, Pair, Progress, Target, contents, payload, skip};

use super::{READ_WRITE, driver, filled};

const LEN: usize = 3 << 16;

/// Puts `source`, which holds `payload(1, LEN)`, on GPU `gpu`: by the kernel, so it must be pinned.
fn put_by_kernel(target: &Target, pair: &Pair, source: &Region, gpu: usize) {
    let memory = driver(target).allocate(gpu, LEN).unwrap();
    let window = pair.expose(pair.receiver.md.register(memory, READ_WRITE).unwrap());
    let thirds = [0, 1, 2].map(|it| source.iov(it << 16..(it + 1) << 16).unwrap());
    let (launches, to) = (pair.sender.counter("kernel_launches"), window.key.at(0));
    pair.complete(|done| pair.endpoint.put_zcopy(&thirds, to, Some(done)))
        .unwrap();
    assert_eq!(pair.sender.counter("kernel_launches"), launches + 1);
    assert!(contents(&window.region) == payload(1, LEN));
}

fn only_the_last(count: usize) -> Vec<bool> {
    (1..=count).map(|number| number == count).collect()
}

pub(crate) fn pinning_makes_no_context(target: &Target) {
    target.with("STRICT", "y").isolated(|target, _| {
        let (cuda, pair) = (driver(target), target.pair());
        let pinned = || filled(&pair.sender.md, Host, 1, LEN, Access::empty());
        let (early, count) = (pinned(), cuda.gpus().len());
        drop(pinned());
        assert_eq!(testing::active_gpus(cuda), vec![false; count]);
        testing::activate(cuda, count - 1);
        for source in [pinned(), early] {
            put_by_kernel(target, &pair, &source, count - 1);
        }
        assert_eq!(testing::active_gpus(cuda), only_the_last(count));
    });
}

/// Offers a region on GPU 0.
fn exporter(target: &Target, link: &Link) {
    let entity = target.entity();
    let _endpoint = entity.connect_over(link);
    let region = filled(&entity.md, Cuda, 1, 8, Access::READ);
    link.send(&region.pack_key());
    link.receive(&entity);
}

pub(crate) fn importing_makes_no_second_context(target: &Target) {
    if driver(target).gpus().len() < 2 {
        skip("it needs two GPUs");
    }
    target.isolated(|target, _| {
        let (cuda, entity) = (driver(target), target.entity());
        let count = cuda.gpus().len();
        testing::activate(cuda, count - 1);
        let peer = target.process(exporter);
        let endpoint = entity.connect_over(&peer);
        let key = entity.md.unpack_key(&peer.receive(&entity)).unwrap();
        let sink = entity.buffer(0, 8);
        let into = [sink.iov(..).unwrap()];
        match entity.complete(|done| endpoint.get_zcopy(&into, key.at(0), Some(done))) {
            Ok(()) => assert_eq!(contents(&sink), payload(1, 8)),
            // The two GPUs cannot reach each other.
            Err(error) => assert_eq!(error, Error::Unsupported),
        }
        assert_eq!(testing::active_gpus(cuda), only_the_last(count));
    });
}

/// `cudaMemset` alone returns at once, and ucrux's streams do not wait for it.
pub(crate) fn memset_has_finished(target: &Target) {
    const LEN: usize = 256 << 20;
    let cuda = driver(target);
    // SAFETY: the memory is never freed.
    let foreign = unsafe { cuda.memory_from_raw(testing::allocate_plainly(cuda, LEN), LEN) };
    for memory in [foreign.unwrap(), cuda.allocate(0, LEN).unwrap()] {
        for value in [1, 2] {
            let mut last = [0];
            testing::memset(cuda, &memory, value);
            memory.read(LEN - 1, &mut last).unwrap();
            assert_eq!(last, [value]);
        }
    }
}

pub(crate) fn reset_is_survived(target: &Target) {
    target.with("STRICT", "y").isolated(|target, _| {
        let (cuda, pair) = (driver(target), target.pair());
        let mut stale = cuda.allocate(0, LEN).unwrap();
        let source = filled(&pair.sender.md, Host, 1, LEN, Access::empty());
        for gpu in [0, 0, cuda.gpus().len() - 1, 0] {
            // The driver may well give the stale memory's address to this.
            let fresh = cuda.allocate(0, LEN).unwrap();
            drop(std::mem::replace(&mut stale, Memory::clone(&fresh)));
            fresh.write(0, b"alive").unwrap();
            put_by_kernel(target, &pair, &source, gpu);
            // SAFETY: the put is complete, and the memory is only dropped.
            unsafe { testing::reset(cuda, 0) };
        }
        drop((stale, source, pair));
        assert!(!testing::active_gpus(cuda)[0], "closing made a context");
    });
}

pub(crate) fn reset_importer_maps_again(target: &Target) {
    target.isolated(|target, _| {
        let (entity, peer) = (target.entity(), target.process(exporter));
        let endpoint = entity.connect_over(&peer);
        let key = entity.md.unpack_key(&peer.receive(&entity)).unwrap();
        for opened in 1..3 {
            let sink = entity.buffer(0, 8);
            let into = [sink.iov(..).unwrap()];
            entity
                .complete(|done| endpoint.get_zcopy(&into, key.at(0), Some(done)))
                .unwrap();
            assert_eq!(contents(&sink), payload(1, 8));
            assert_eq!(entity.counter("mappings_opened"), opened);
            // SAFETY: the get is complete, and this process has no device memory.
            unsafe { testing::reset(driver(target), 0) };
        }
    });
}

/// A GPU that is full for a while must not lose the kernel for good.
pub(crate) fn kernel_is_loaded_once_there_is_room(target: &Target) {
    if driver(target).gpus().next() != Some("stand-in") {
        skip("only the stand-in can be filled without harm to others");
    }
    target.isolated(|target, _| {
        let (cuda, pair) = (driver(target), target.pair());
        let source = filled(&pair.sender.md, Host, 1, LEN, Access::empty());
        let window = pair.window(3);
        let free = Plain::new(cuda).unwrap().free_bytes();
        let rest = cuda.allocate(0, free.unwrap()).unwrap();
        let (bytes, to) = ([source.iov(..1).unwrap(); 3], window.key.at(0));
        pair.complete(|done| pair.endpoint.put_zcopy(&bytes, to, Some(done)))
            .unwrap();
        assert_eq!(pair.sender.counter("kernel_launches"), 0);
        drop(rest);
        put_by_kernel(target, &pair, &source, 0);
    });
}

pub(crate) fn a_list_reaches_a_kernel_that_waits_for_it(target: &Target) {
    if driver(target).gpus().next() != Some("stand-in") {
        skip("only the stand-in tells a deadlock from a delay");
    }
    target.with("STRICT", "y").isolated(|target, _| {
        testing::activate(driver(target), 0);
        for (setting, occupancy, launches) in
            [("y", Occupancy::Partial, 1), ("n", Occupancy::Full, 0)]
        {
            let pair = target.with("CUDA_LIST_KERNEL", setting).pair();
            let source = filled(&pair.sender.md, Host, 1, LEN, Access::empty());
            let window = pair.window(LEN);
            let thirds = [0, 1, 2].map(|it| source.iov(it << 16..(it + 1) << 16).unwrap());
            testing::occupy(occupancy);
            pair.complete(|done| {
                pair.endpoint
                    .put_zcopy(&thirds, window.key.at(0), Some(done))
            })
            .unwrap();
            testing::occupy(Occupancy::Idle);
            assert_eq!(pair.sender.counter("kernel_launches"), launches);
            assert!(contents(&window.region) == payload(1, LEN));
        }
    });
}
