//! Remote keys, and accesses through those that parse. None may change a region that is read-only.
#![no_main]

use ucrux_fuzz::{Pair, damaged};
use ucrux_simulation::MemoryAccess;
use ucrux_ucp::{Access, AtomicOp, CompletionQueue, PeerId, RemoteKey};

const CONTENTS: [u8; 64] = [7; 64];

// On the first, accesses are emulated.
thread_local!(static PAIRS: [Pair; 2] = [MemoryAccess::None, MemoryAccess::Rdma].map(Pair::new));

fn check(pair: &Pair, offset: u8, is_raw: bool, input: &[u8]) {
    let memory = CONTENTS.to_vec().into();
    let region = pair.peer.context().register(memory, Access::READ).unwrap();
    let bytes = if is_raw {
        input
    } else {
        &damaged(&region.pack_key(), input)
    };
    // The handle of no connection parses a key as any other does, and costs nothing.
    let nobody = pair.worker.endpoint(PeerId::from_bits(1).unwrap());
    if nobody.unpack_key(bytes).is_err() {
        return;
    }
    let len = RemoteKey::packed_len(*bytes.first_chunk().unwrap());
    assert_eq!(len.unwrap(), bytes.len());

    let endpoint = pair.worker.connect(&pair.peer.address()).unwrap();
    let (key, queue) = (
        endpoint.unpack_key(bytes).unwrap(),
        CompletionQueue::new(usize::MAX),
    );
    let at = key.at(key.origin().wrapping_add(offset.into()));
    let accepted = [
        endpoint.get(vec![0; 8], at, queue.notify(0)).is_ok(),
        endpoint.put(vec![0; 8], at, queue.notify(0)).is_ok(),
        (endpoint.atomic(AtomicOp::Add(1u64), at, queue.notify(0))).is_ok(),
    ];
    pair.close(endpoint);
    assert_eq!(queue.len(), accepted.iter().filter(|&&it| it).count());
    assert_eq!(region.buffer(..).unwrap().into_vec(), CONTENTS);
}

libfuzzer_sys::fuzz_target!(|input: (bool, u8, bool, &[u8])| {
    let (is_direct, offset, is_raw, input) = input;
    PAIRS.with(|pairs| check(&pairs[usize::from(is_direct)], offset, is_raw, input));
});
