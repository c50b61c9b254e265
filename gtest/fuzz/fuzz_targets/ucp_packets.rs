//! Every kind of packet, `Hello` included. Two workers start operations of each kind, and the input
//! passes on, damages, repeats, drops and forges the packets between them. Whatever a worker gets
//! has the prefix that it expects next, so that it is not simply ignored.
#![no_main]

use std::collections::VecDeque;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use ucrux_fuzz::network;
use ucrux_simulation::{MemoryAccess, Network, Packet, Port};
use ucrux_ucp::{
    Access, AmProtocol, AtomicOp, Buffer, CompletionQueue, Endpoint, Envelope, Level, Notify,
    Operation, Page, Region, RegionOptions, RemoteKey, Selector, Worker,
};

const SETTINGS: &str =
    "RNDV_THRESH=3k EAGER_WINDOW=64k UNEXPECTED_BUDGET=0 MAX_UNMATCHED=2 AM_MAX_SIZE=64k";
/// For one packet, several, a rendezvous, and one whose single copy both sides share.
const LENGTHS: [usize; 5] = [0, 8, 2000, 4000, 33_000];
/// Fills what no packet may change.
const CANARY: u8 = 7;
/// How much of that lies before and after the longest receive into a region.
const GUARD: usize = 64;
const INBOX_LEN: usize = 33_000 + 2 * GUARD;
const KINDS: u8 = 21;
const HELLO: u8 = 14;
const NEXT_IN_SEQUENCE: u64 = 1 << 48;

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Start { call: Call, size: u8, level: u8 },
    Pass(u8),
    Damage { offset: u8, bytes: &'a [u8] },
    Truncate(u8),
    Relabel(u8),
    Repeat,
    Drop,
    Forge { kind: u8, body: &'a [u8] },
}

#[derive(Arbitrary, Debug)]
enum Call {
    Send,
    SendUntagged,
    Receive,
    ReceiveInRegion,
    ReceiveUntagged,
    ReceiveMany,
    Active,
    StreamSend,
    StreamReceive,
    Put,
    Get,
    Atomic,
    Flush,
    Fence,
    Close,
    Abort,
}

struct Node {
    worker: Worker,
    port: Port,
    /// The regions have ids that are easy to guess, so that forged accesses find them.
    writable: Region,
    read_only: Region,
    /// Closed to the peer, and open to receives and gets from `GUARD` up to `inbox_end`.
    inbox: Region,
    inbox_end: usize,
    endpoint: Option<(Endpoint, RemoteKey)>,
    queue: CompletionQueue,
    /// Whether the operation with each context has completed.
    operations: Vec<bool>,
    intercepted: VecDeque<Packet>,
    /// The prefix that it expects next.
    prefix: Option<u64>,
}

impl Node {
    fn new(network: &Network) -> Self {
        let (context, port) = network.attach(SETTINGS);
        let register = |id, bytes: Vec<u8>, access| {
            let mut options = RegionOptions::from(access);
            options.id = Some(id);
            context.register(bytes.into(), options).unwrap()
        };
        let worker = Worker::new(&context).unwrap();
        worker.set_am_recv_handler(0, |message| {
            let _ = message.into_claim().recv(vec![0; 3000], Notify::none());
        });
        Self {
            worker,
            port,
            writable: register(0, vec![0; 4096], Access::READ_WRITE_ATOMIC),
            read_only: register(1, vec![CANARY; GUARD], Access::READ),
            inbox: register(2, vec![CANARY; INBOX_LEN], Access::empty()),
            inbox_end: GUARD,
            endpoint: None,
            queue: CompletionQueue::new(usize::MAX),
            operations: Vec::new(),
            intercepted: VecDeque::new(),
            prefix: None,
        }
    }

    fn connect(&self, peer: &Self) -> (Endpoint, RemoteKey) {
        let endpoint = self.worker.connect(&peer.worker.address()).unwrap();
        let key = endpoint.unpack_key(&peer.writable.pack_key()).unwrap();
        (endpoint, key)
    }

    /// Returns whether a completion is due.
    fn start(&mut self, call: Call, len: usize, notify: Notify) -> bool {
        let Some((endpoint, key)) = &self.endpoint else {
            return false;
        };
        let (worker, bytes, at) = (&self.worker, vec![CANARY; len], key.at(0));
        let mut in_region = || {
            self.inbox_end = self.inbox_end.max(GUARD + len);
            self.inbox.buffer(GUARD..GUARD + len).unwrap()
        };
        let pages = [Page::new(0, 0, len / 2), Page::new(len / 2, 2048, len / 2)];
        let (untagged, notice) = (Envelope::untagged(), Some(Envelope::tagged(1).with_data(2)));
        match call {
            Call::Send => endpoint.send(1, bytes, notify),
            Call::SendUntagged => endpoint.send(untagged, bytes, notify),
            Call::Receive => worker.recv(1, bytes, notify).map(drop),
            Call::ReceiveInRegion => worker.recv(1, in_region(), notify).map(drop),
            Call::ReceiveUntagged => {
                (worker.recv(Selector::untagged(), Buffer::up_to(len), notify)).map(drop)
            }
            Call::ReceiveMany => worker.recv_multi(1, bytes, 8, notify).map(drop),
            Call::Active => {
                endpoint.am_send_with(0, &vec![0; len / 16], bytes, AmProtocol::Auto, notify)
            }
            Call::StreamSend => endpoint.stream_send(bytes, notify),
            Call::StreamReceive => endpoint.stream_recv_exact(bytes, notify),
            Call::Put => endpoint.put_pages(bytes, at, pages, notice, notify),
            Call::Get => endpoint.get_pages(in_region(), at, pages, notice, notify),
            Call::Atomic => return endpoint.atomic(AtomicOp::Add(1u64), at, notify).is_ok(),
            Call::Flush => return endpoint.flush(notify).is_ok(),
            Call::Fence => {
                let _ = endpoint.fence();
                return false;
            }
            Call::Abort => {
                endpoint.abort();
                return false;
            }
            Call::Close => {
                self.endpoint.take().unwrap().0.close(notify);
                Ok(())
            }
        }
        .is_ok()
    }

    fn take(&mut self, step: Step<'_>, network: &Network) {
        let next = match step {
            Step::Start { call, size, level } => {
                let levels = [Level::Local, Level::Transmitted, Level::Matched];
                let notify = self.queue.notify(self.operations.len() as u64);
                let notify = notify.at(levels[usize::from(level) % levels.len()]);
                if self.start(call, LENGTHS[usize::from(size) % LENGTHS.len()], notify) {
                    self.operations.push(false);
                }
                None
            }
            Step::Pass(count) => {
                for _ in 0..usize::from(count).min(self.intercepted.len()) {
                    self.take(Step::Repeat, network);
                    self.take(Step::Drop, network);
                }
                None
            }
            Step::Damage { offset, bytes } => self.intercepted.pop_front().map(|mut packet| {
                let tail = packet.bytes.iter_mut().skip(offset.into());
                tail.zip(bytes).for_each(|(byte, change)| *byte ^= change);
                packet
            }),
            Step::Truncate(len) => self.intercepted.pop_front().map(|mut packet| {
                packet.bytes.truncate(len.into());
                packet
            }),
            Step::Relabel(kind) => self.intercepted.pop_front().map(|packet| Packet {
                id: kind % KINDS,
                ..packet
            }),
            Step::Repeat => self.intercepted.front().cloned(),
            Step::Drop => self.intercepted.pop_front().and(None),
            Step::Forge { kind, body } => Some(Packet {
                id: kind % KINDS,
                bytes: [&[0; 8], body].concat(),
            }),
        };
        if let Some(packet) = next {
            self.deliver(packet, network);
        }
    }

    fn deliver(&mut self, mut packet: Packet, network: &Network) {
        if let (Some(prefix), Some(start)) = (&mut self.prefix, packet.bytes.first_chunk_mut())
            && packet.id != HELLO
        {
            *start = prefix.to_le_bytes();
            *prefix = prefix.wrapping_add(NEXT_IN_SEQUENCE);
        }
        network.deliver(self.port, packet);
    }

    /// Lets it run, and holds back what it sends to `peer`.
    fn run(&mut self, peer: &mut Self, network: &Network) {
        while self.worker.progress_at(network.advance(1)) > 0 {}
        for packet in network.intercept(peer.port) {
            if packet.id == HELLO {
                let own_id = u64::from_le_bytes(packet.bytes.as_chunks().0[2]);
                self.prefix.get_or_insert(own_id);
            }
            peer.intercepted.push_back(packet);
        }
    }

    /// Drops the worker, which must complete each operation exactly once.
    fn finish(mut self) {
        drop(self.worker);
        while let Some(completion) = self.queue.pop() {
            let is_complete = &mut self.operations[completion.context as usize];
            assert!(!std::mem::replace(is_complete, !completion.more));
            if matches!(
                completion.operation,
                Operation::Send | Operation::ActiveMessage | Operation::Put
            ) {
                assert_untouched(&completion.buffer.into_vec());
            }
        }
        assert!(!self.operations.contains(&false));
        for (region, range) in [
            (&self.read_only, 0..GUARD),
            (&self.inbox, 0..GUARD),
            (&self.inbox, self.inbox_end..self.inbox_end + GUARD),
        ] {
            assert_untouched(&region.buffer(range).unwrap().into_vec());
        }
    }
}

#[track_caller]
fn assert_untouched(bytes: &[u8]) {
    assert!(bytes == vec![CANARY; bytes.len()], "a canary was written");
}

/// Each step is for the first node or the second.
#[derive(Arbitrary, Debug)]
struct Input<'a> {
    memory_access: u8,
    starts_connected: bool,
    steps: Vec<(bool, Step<'a>)>,
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    let kinds = [MemoryAccess::None, MemoryAccess::Rdma, MemoryAccess::Loans];
    let network = network(kinds[usize::from(input.memory_access) % kinds.len()]);
    let [mut a, mut b] = [(); 2].map(|()| Node::new(&network));
    (a.endpoint, b.endpoint) = (Some(a.connect(&b)), Some(b.connect(&a)));
    a.run(&mut b, &network);
    b.run(&mut a, &network);

    let wire_up = [true, false, true].map(|is_first| (is_first, Step::Pass(u8::MAX)));
    let wire_up = wire_up.into_iter().filter(|_| input.starts_connected);
    for (is_first, step) in wire_up.chain(input.steps) {
        let (node, peer) = match is_first {
            true => (&mut a, &mut b),
            false => (&mut b, &mut a),
        };
        node.take(step, &network);
        node.run(peer, &network);
    }
    network.settle(&[&a.worker, &b.worker]);
    a.finish();
    b.finish();
    assert!(network.is_unused(), "a worker has leaked");
});
