//! The frames of tcp, and the session that acts on them.
#![no_main]

use ucrux_tcp::testing::Harness;

thread_local!(static HARNESS: Harness = Harness::default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    HARNESS.with(|harness| harness.check_frames(bytes));
});
