//! The block pool beside malloc: `cargo bench -p ucrux-bench --bench block_pool`.
//!
//! Each thread allocates some blocks, then frees them, over and over. Neither side touches the
//! memory. A figure is the median of five runs, in nanoseconds for one allocation and its free.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ucrux::block_pool::{BlockPool, BlockPoolSettings, SizeClass};
use ucrux::config::Bytes;

const RUN: Duration = Duration::from_millis(30);

fn run<T>(held: usize, alloc: impl Fn() -> T) -> f64 {
    let mut blocks = Vec::with_capacity(held);
    let (start, mut pairs) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        for _ in 0..1024 / held {
            blocks.extend((0..held).map(|_| alloc()));
            black_box(&mut blocks).clear();
        }
        pairs += 1024;
    }
    start.elapsed().as_nanos() as f64 / f64::from(pairs)
}

/// The slowest thread's median. The main thread is the first, so that malloc keeps its
/// single-threaded fast path until there really are two.
fn measure<T>(threads: usize, held: usize, alloc: impl Fn() -> T + Sync) -> f64 {
    let together = Barrier::new(threads);
    let median = || {
        let mut runs = [(); 5].map(|()| {
            together.wait();
            run(held, &alloc)
        });
        runs.sort_by(f64::total_cmp);
        runs[2]
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(median)).collect();
        let own = median();
        let others = others.into_iter().map(|other| other.join().unwrap());
        others.fold(own, f64::max)
    })
}

fn main() {
    let mut settings = BlockPoolSettings::default();
    settings.growth_size = Bytes(128 << 20);
    println!("threads  block   held  pool ns  malloc ns");
    for threads in [1, 2] {
        for class in [SizeClass::Small, SizeClass::Medium, SizeClass::Large] {
            for held in [1, 16, 256] {
                let pool = BlockPool::new(&settings, |_, _| Ok(())).unwrap();
                let size = black_box(class.size());
                let ours = measure(threads, held, || pool.alloc(size).unwrap());
                let malloc = measure(threads, held, || Box::<[u8]>::new_uninit_slice(size));
                println!("{threads:>7}  {class:<6}  {held:>4}  {ours:>7.1}  {malloc:>9.1}");
            }
        }
    }
}
