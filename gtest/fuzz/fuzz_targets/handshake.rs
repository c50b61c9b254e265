//! The greetings of tcp.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucrux_tcp::testing::check_greeting(bytes));
