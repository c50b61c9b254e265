//! Worker addresses in both forms, and connecting to those that parse.
#![no_main]

use ucrux_fuzz::{Pair, damaged};
use ucrux_simulation::MemoryAccess;
use ucrux_ucp::WorkerAddress;

thread_local!(static PAIR: Pair = Pair::new(MemoryAccess::None));

fn check(pair: &Pair, input: &[u8]) {
    let full = damaged(pair.peer.address().as_bytes(), input);
    let compact = damaged(pair.peer.compact_address().unwrap().as_bytes(), input);
    for bytes in [input, &full, &compact] {
        let Ok(address) = WorkerAddress::from_bytes(bytes) else {
            continue;
        };
        assert_eq!(address.as_bytes(), bytes);
        let len = WorkerAddress::packed_len(*bytes.first_chunk().unwrap());
        assert_eq!(len.unwrap(), bytes.len());
        if let Ok(endpoint) = pair.worker.connect(&address) {
            pair.settle();
            pair.close(endpoint);
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| PAIR.with(|pair| check(pair, input)));
