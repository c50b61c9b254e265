//! Remote keys: the envelope, the region, and tcp's part.
#![no_main]

use ucrux_tcp::testing::Harness;

thread_local!(static HARNESS: Harness = Harness::default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| HARNESS.with(|harness| harness.check_key(bytes)));
