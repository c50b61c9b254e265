//! GPU rows, and their comparison with plain calls of the CUDA driver.
//!
//! Starting the driver takes most of a second, so a comparison keeps one pair of processes, and
//! alternates between ucrux and the plain calls inside them.

mod peer;
mod protocols;
mod transports;

use std::time::{Duration, Instant};

pub use peer::serve as serve_gpu_peer;
use ucrux::{
    Cuda,
    uct::{Context, MemoryType},
};

use super::{
    Comparison,
    Metric::{Bandwidth, Latency},
    Row, compare_runs,
    rows::Case,
};
use crate::{Failure, Result};

/// The length of a large copy, and of the buffers that pages are scattered over.
const LARGE: usize = 256 << 20;
const PAGES: usize = 4096;
const PAGE: usize = 32 << 10;
const RUN_TIME: Duration = Duration::from_millis(20);

#[rustfmt::skip]
const SURVEYED: &[Case] = &[
    ("cuda_ipc_lat", Latency,   "-t get -x cuda_ipc -d cuda -D zcopy", 0.0, 0.0),
    ("cuda_ipc_bw",  Bandwidth, "-t put_bw -x cuda_ipc -d cuda -D zcopy -s 67108864", 0.0, 0.0),
    ("cuda_copy_bw", Bandwidth, "-l -t put_bw -x cuda_copy -d cuda -m cuda,host -D zcopy -s 16777216", 0.0, 0.0),
    ("cuda_tag_lat", Latency,   "UCX_NET_DEVICES=lo -t tag_lat -m cuda", 0.0, 0.0),
    ("cuda_tag_bw",  Bandwidth, "UCX_NET_DEVICES=lo -t tag_bw -m cuda -s 16777216", 0.0, 0.0),
];

/// Does a row's operation once and waits for it: through ucrux, or with plain calls.
type Side<'a> = &'a mut dyn FnMut() -> Result<()>;
/// Times both sides of a row.
type Timer<'a> = &'a mut dyn FnMut([Side<'_>; 2]) -> Result<Comparison>;
type Benchmark = fn(&Context, Timer<'_>) -> Result<Comparison>;

/// In place of flags, these say what the plain side does.
#[rustfmt::skip]
const COMPARED: &[(Case, usize, Benchmark)] = &[
    (("ipc_lat",   Latency,   "a copy into a peer's memory", 0.0,  0.0),   8,            transports::ipc::<8>),
    (("ipc_bw",    Bandwidth, "a copy into a peer's memory", 0.9,  1.0),   LARGE,        transports::ipc::<LARGE>),
    (("ipc_pages", Bandwidth, "a copy for each page",        50.0, 150.0), PAGES * PAGE, transports::pages),
    (("copy_bw",   Bandwidth, "a copy to pageable memory",   2.0,  2.0),   LARGE,        transports::to_host),
    (("tag_bw",    Bandwidth, "a copy from a peer's memory", 0.9,  1.0),   LARGE,        protocols::to_device),
    (("get_pages", Bandwidth, "a copy for each page",        50.0, 150.0), PAGES * PAGE, protocols::pages),
    (("tag_pinned", Bandwidth, "a copy to pageable memory",  2.0,  2.0),   LARGE,        protocols::to_region),
    (("tag_host",  Bandwidth, "a copy to pageable memory",   2.0,  2.0),   LARGE,        protocols::to_memory),
    (("tag_staged", Bandwidth, "a copy to pageable memory",  2.0,  2.0),   LARGE,        protocols::to_raw_bytes),
];

/// The survey's rows, if there is a GPU.
pub fn gpu_survey_rows(context: &Context) -> Vec<Row> {
    let has_gpu = context.discover().iter().any(|found| {
        (found.devices.iter().flatten())
            .filter(|device| device.memory_type == MemoryType::Cuda)
            .any(|device| context.open_md(found.transport, &device.name).is_ok())
    });
    if !has_gpu {
        return Vec::new();
    }
    let rows = SURVEYED.iter().map(Row::of_case);
    rows.filter(|row| row.is_available(context)).collect()
}

/// The rows that are compared with plain calls.
pub fn gpu_comparison_rows() -> Vec<Row> {
    let sized = |(case, size, _): &(Case, usize, Benchmark)| {
        let mut row = Row::of_case(case);
        row.size = *size;
        row
    };
    COMPARED.iter().map(sized).collect()
}

/// The name of the GPU that the rows run on.
pub fn gpu_name() -> Result<&'static str> {
    Ok(Cuda::get()?.gpus().next().unwrap_or_default())
}

/// Runs one of the [`gpu_comparison_rows`] `pairs` times on each side, and checks the bytes.
pub fn compare_with_cuda(context: &Context, row: &Row, pairs: usize) -> Result<Comparison> {
    let found = COMPARED.iter().find(|(case, ..)| case.0 == row.name);
    let (.., benchmark) = found.ok_or_else(|| Failure::usage("that is no GPU row"))?;
    benchmark(context, &mut |mut sides| {
        // The first call maps memory and compiles the kernel.
        sides.iter_mut().try_for_each(|side| side())?;
        compare_runs(
            row,
            pairs,
            |_| {},
            |side| {
                let (started, mut count) = (Instant::now(), 0.0);
                while started.elapsed() < RUN_TIME {
                    sides[side]()?;
                    count += 1.0;
                }
                Ok(count / started.elapsed().as_secs_f64())
            },
        )
    })
}

/// `len` bytes that differ from page to page.
fn pattern(len: usize) -> Vec<u8> {
    /// No two pages start at the same place in it.
    const PERIOD: usize = (1 << 20) + 8;
    let word = |index: u64| {
        (index + 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .to_le_bytes()
    };
    let period: Vec<u8> = (0..len.min(PERIOD) as u64 / 8).flat_map(word).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Each page's offset in the source and in the destination, both scattered.
fn page_offsets() -> impl Iterator<Item = (usize, usize)> + Clone {
    let slot = |index: usize, step: usize| index * step % (LARGE / PAGE) * PAGE;
    (0..PAGES).map(move |index| (slot(index, 2741), slot(index, 5003)))
}

/// What a zeroed destination holds once the pages of `source` have been copied.
fn scattered(source: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; LARGE];
    for (from, to) in page_offsets() {
        bytes[to..][..PAGE].copy_from_slice(&source[from..][..PAGE]);
    }
    bytes
}

fn check(is_right: bool) -> Result<()> {
    match is_right {
        true => Ok(()),
        false => Err(Failure::new("verification failed: the bytes differ")),
    }
}
