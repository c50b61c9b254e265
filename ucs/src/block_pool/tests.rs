use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucrux_config::{Bytes, Config};

use super::SizeClass::{Large, Medium, Small};
use super::*;
use crate::Error;

const MIB: usize = 1 << 20;

/// Counts the live registrations, and checks that each ends while its memory is mapped.
struct Key {
    start: usize,
    len: usize,
    live: Arc<AtomicUsize>,
}

impl Drop for Key {
    fn drop(&mut self) {
        if !cfg!(miri) {
            let memory = File::open("/proc/self/mem").unwrap();
            let read = memory.read_exact_at(&mut [0], self.start as u64);
            read.expect("the region was unmapped before it was deregistered");
        }
        self.live.fetch_sub(1, SeqCst);
    }
}

fn settings(initial: usize, growth: usize, max_regions: usize) -> BlockPoolSettings {
    BlockPoolSettings {
        initial_size: Bytes(initial),
        growth_size: Bytes(growth),
        max_regions,
        buckets: 4,
    }
}

fn pool(initial: usize, growth: usize, max_regions: usize) -> (BlockPool<Key>, Arc<AtomicUsize>) {
    let live = Arc::new(AtomicUsize::new(0));
    let counter = live.clone();
    let pool = BlockPool::new(
        &settings(initial, growth, max_regions),
        move |start, len| {
            counter.fetch_add(1, SeqCst);
            let (start, live) = (start.addr().get(), counter.clone());
            Ok(Key { start, len, live })
        },
    );
    (pool.unwrap(), live)
}

fn take<K>(pool: &BlockPool<K>, class: SizeClass, count: usize) -> Vec<Block<K>> {
    (0..count)
        .map(|_| pool.alloc(class.size()).unwrap())
        .collect()
}

fn in_use<K>(pool: &BlockPool<K>) -> [usize; 3] {
    let usage = pool.usage();
    SizeClass::ALL.map(|class| usage.class(class).in_use)
}

#[test]
fn a_request_gets_the_smallest_class_that_fits() {
    let (pool, _) = pool(MIB, 2 * MIB, 16);
    let sizes = [1, 8192, 8193, 65536, 65537, 2 * MIB];
    for (size, class) in sizes
        .into_iter()
        .zip([Small, Small, Medium, Medium, Large, Large])
    {
        let block = pool.alloc(size).unwrap();
        assert_eq!((block.class(), block[..].len()), (class, class.size()));
        assert_eq!(block.as_ptr().addr() % 4096, 0);
    }
    for size in [0, 2 * MIB + 1, usize::MAX] {
        assert_eq!(pool.alloc(size).unwrap_err(), Error::InvalidArgument);
    }
}

#[test]
fn an_address_maps_to_its_region_and_a_foreign_one_to_none() {
    let (pool, _) = pool(MIB, 2 * MIB, 16);
    let found = |address: usize| {
        let (key, class) = pool.lookup(std::ptr::without_provenance(address))?;
        Some((key.start, class))
    };
    for class in SizeClass::ALL {
        let block = pool.alloc(class.size()).unwrap();
        let Key { start, len, .. } = *block.key();
        for inside in [start, block.as_ptr().addr() + 5, start + len - 1] {
            assert_eq!(found(inside), Some((start, class)));
        }
        for outside in [start - 1, start + len] {
            assert_ne!(found(outside), Some((start, class)));
        }
    }
    let foreign = Box::new(0_u8);
    for address in [0, usize::MAX, (&raw const *foreign).addr()] {
        assert_eq!(found(address), None);
    }
}

#[test]
fn it_grows_to_sixteen_regions_and_never_shrinks() {
    let (pool, live) = pool(64 * MIB, 64 * MIB, 16);
    assert_eq!(live.load(SeqCst), 1);
    assert_eq!(pool.usage().regions[0].class, Small);
    let blocks = take(&pool, Large, 15 * 32);
    assert_eq!(live.load(SeqCst), 16);
    assert_eq!(pool.alloc(2 * MIB).unwrap_err(), Error::OutOfMemory);
    drop(blocks);
    assert_eq!((pool.usage().regions.len(), in_use(&pool)), (16, [0; 3]));
    take(&pool, Large, 15 * 32);
    assert_eq!(live.load(SeqCst), 16);
}

#[test]
fn at_the_maximum_a_class_without_a_region_fails_and_the_rest_work() {
    let (pool, _) = pool(64 * MIB, 64 * MIB, 2);
    let mut large = take(&pool, Large, 32);
    assert_eq!(pool.alloc(64 << 10).unwrap_err(), Error::OutOfMemory);
    assert!(pool.alloc(1).is_ok());
    large.pop();
    assert!(pool.alloc(2 * MIB).is_ok());
}

#[test]
fn pages_are_touched_only_on_use() {
    let (pool, _) = pool(MIB, 64 * MIB, 2);
    drop(take(&pool, Large, 32));
    let mut blocks = take(&pool, Large, 32);
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    let resident = |block: &Block<Key>| {
        let (page, mut entry) = (block.as_ptr().addr() / rustix::param::page_size(), [0; 8]);
        pagemap.read_exact_at(&mut entry, page as u64 * 8).unwrap();
        u64::from_ne_bytes(entry) >> 63 == 1
    };
    // A huge page of a neighbouring mapping may cover the region's edge.
    assert!(blocks.iter().filter(|block| resident(block)).count() <= 2);
    blocks.iter_mut().for_each(|block| block[0] = 1);
    assert!(blocks.iter().all(resident));
}

#[test]
fn a_registration_that_fails_or_panics_leaves_the_pool_usable() {
    let mut calls = 0;
    let pool = BlockPool::new(&settings(MIB, 2 * MIB, 2), move |_, _| {
        calls += 1;
        match calls {
            2 => Err(Error::LimitReached),
            3 => panic!("on purpose"),
            _ => Ok(calls),
        }
    });
    let pool = pool.unwrap();
    assert_eq!(pool.alloc(MIB).unwrap_err(), Error::LimitReached);
    thread::scope(|s| assert!(s.spawn(|| pool.alloc(MIB)).join().is_err()));
    assert_eq!(*pool.alloc(MIB).unwrap().key(), 4);
}

#[test]
fn settings_are_bounded_however_they_are_given() {
    let mut no_buckets = settings(MIB, 2 * MIB, 1);
    no_buckets.buckets = 0;
    for bad in [
        settings(8191, 2 * MIB, 1),
        settings(usize::MAX, 2 * MIB, 1),
        settings(MIB, MIB, 1),
        settings(MIB, 2 * MIB, 0),
        settings(MIB, 2 * MIB, 17),
        no_buckets,
    ] {
        let error = BlockPool::new(&bad, |_, _| Ok(())).unwrap_err();
        assert_eq!(error, Error::InvalidArgument, "{bad:?}");
    }
    let config = Config::from_vars([("UCRUX_BLOCK_POOL_MAX_REGIONS", "17")]).unwrap();
    let error = config.read::<BlockPoolSettings>().unwrap_err();
    assert!(error.to_string().ends_with("allowed: 1 to 16"), "{error}");
}

#[test]
fn usage_is_shown_by_class_and_region() {
    let (pool, _) = pool(MIB + 1, 5 * MIB, 16);
    let _held = (take(&pool, Small, 5), take(&pool, Large, 3));
    drop(take(&pool, Small, 100));
    let expected = "\
class   region    blocks    in use
8 KiB      all       128         5
8 KiB        0       128         5
64 KiB     all         0         0
2 MiB      all         4         3
2 MiB        1         2         2
2 MiB        2         2         1
";
    assert_eq!(pool.usage().to_string(), expected);
}

#[test]
fn blocks_cached_by_exited_threads_are_used_before_growing() {
    let (pool, live) = pool(16 * 8192, 2 * MIB, 16);
    for _ in 0..100 {
        thread::scope(|s| drop(s.spawn(|| drop(take(&pool, Small, 16)))));
    }
    assert_eq!(live.load(SeqCst), 1);
}

#[test]
fn a_dropped_pool_goes_at_once_though_a_living_thread_has_cached_its_blocks() {
    let (to_thread, blocks) = mpsc::channel::<Block<Key>>();
    let (freed, wait) = mpsc::channel();
    thread::spawn(move || {
        blocks
            .into_iter()
            .map(drop)
            .try_for_each(|()| freed.send(()))
    });
    for _ in 0..50 {
        let (pool, live) = pool(MIB, 2 * MIB, 16);
        to_thread.send(pool.alloc(1).unwrap()).unwrap();
        wait.recv().unwrap();
        drop(pool);
        assert_eq!(live.load(SeqCst), 0);
    }
}

#[test]
fn blocks_outlive_their_pool() {
    let (pool, live) = pool(MIB, 2 * MIB, 16);
    let (first, mut last) = (pool.alloc(1).unwrap(), pool.alloc(9000).unwrap());
    drop(pool);
    thread::spawn(|| drop(first)).join().unwrap();
    last.fill(7);
    assert_eq!((live.load(SeqCst), last.key().len), (2, 2 * MIB));
    drop(last);
    assert_eq!(live.load(SeqCst), 0);
}

#[test]
fn dropping_the_pool_races_with_freeing() {
    for _ in 0..if cfg!(miri) { 4 } else { 100 } {
        let (pool, live) = pool(MIB, 2 * MIB, 1);
        let start = Barrier::new(3);
        thread::scope(|s| {
            for blocks in [take(&pool, Small, 8), take(&pool, Small, 8)] {
                s.spawn(|| {
                    start.wait();
                    drop(blocks);
                });
            }
            start.wait();
            drop(pool);
        });
        assert_eq!(live.load(SeqCst), 0);
    }
}

#[test]
fn thirty_two_threads_allocate_all_classes_and_free_each_others_blocks() {
    let (pool, live) = pool(MIB, 64 * MIB, 16);
    let (start, swap) = (Barrier::new(32), Mutex::new(Vec::new()));
    let work = |thread: u64| {
        start.wait();
        for round in 0..300 {
            let stamp = (thread << 32 | round).to_ne_bytes();
            let mut blocks = SizeClass::ALL.map(|class| pool.alloc(class.size()).unwrap());
            blocks
                .iter_mut()
                .for_each(|b| b[..8].copy_from_slice(&stamp));
            let mut swap = swap.lock().unwrap();
            swap.insert(0, (stamp, blocks));
            let oldest = (swap.len() > 16).then(|| swap.pop().unwrap());
            drop(swap);
            if let Some((stamp, blocks)) = oldest {
                assert!(blocks.iter().all(|block| block[..8] == stamp));
            }
        }
    };
    thread::scope(|s| (0..32).for_each(|thread| drop(s.spawn(move || work(thread)))));
    assert_eq!(in_use(&pool), [16; 3]);
    drop((pool, swap));
    assert_eq!(live.load(SeqCst), 0);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each step sets how many blocks of a class are wanted.
    #[test]
    fn it_matches_a_counting_model(steps in prop::collection::vec((0..3_usize, 0..400_usize), 1..20)) {
        let (pool, _) = pool(MIB, 8 * MIB, 8);
        let mut held: [Vec<Block<Key>>; 3] = Default::default();
        let (mut capacity, mut regions) = ([128, 0, 0], 1);
        for (index, wanted) in steps {
            let size = SizeClass::ALL[index].size();
            let wanted = if index == 2 { wanted / 20 } else { wanted };
            held[index].truncate(wanted);
            while capacity[index] < wanted && regions < 8 {
                capacity[index] += 8 * MIB / size;
                regions += 1;
            }
            let missing = wanted - held[index].len();
            held[index].extend((0..missing).map_while(|_| pool.alloc(size).ok()));
            prop_assert_eq!(held[index].len(), wanted.min(capacity[index]));
            prop_assert_eq!(pool.usage().regions.len(), regions);
            prop_assert_eq!(in_use(&pool), held.each_ref().map(Vec::len));
            let distinct: HashSet<_> = held[index].iter().map(Block::as_ptr).collect();
            prop_assert_eq!(distinct.len(), held[index].len());
        }
    }
}
