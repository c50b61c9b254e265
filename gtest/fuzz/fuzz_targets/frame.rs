//! The frames of tcp, and the session that acts on them.
#![no_main]

use ucrux_tcp::testing::Bench;

thread_local!(static BENCH: Bench = Bench::default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    BENCH.with(|bench| bench.check_frames(bytes));
});
