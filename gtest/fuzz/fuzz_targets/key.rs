//! Remote keys: the envelope, the region, and tcp's part.
#![no_main]

use ucrux_tcp::testing::Bench;

thread_local!(static BENCH: Bench = Bench::default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| BENCH.with(|bench| bench.check_key(bytes)));
