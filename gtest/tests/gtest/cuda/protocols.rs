//! Device buffers in the protocol layer. The target's settings choose the transports.

use std::{cell::Cell, ops::Range};

use ucrux::ucp::{
    self, Access, Buffer, Completion, CompletionQueue, Context, Endpoint, Envelope, Error, Hints,
    Level, Memory,
    MemoryType::{self, Cuda, Host},
    Method, Notify, Operation, Page, Rejected, Worker, WorkerAddress,
};
use ucrux_cuda::testing;
use ucrux_gtest::{Link, Log, Progress, Target, contents, payload, skip};

use super::{READ_WRITE, driver};

const PAIRINGS: [(MemoryType, MemoryType); 4] =
    [(Cuda, Cuda), (Cuda, Host), (Host, Cuda), (Host, Host)];
/// Around the change to a rendezvous, and several of the staging chunks.
const SIZES: [usize; 6] = [0, 8, 16_383, 16_384, 1 << 19, 1_600_001];

struct Side {
    worker: Worker,
    context: Context,
    queue: CompletionQueue,
    cuda: ucrux::Cuda,
    /// What progress has reported so far.
    events: Cell<usize>,
}

impl Progress for Side {
    fn progress(&self) -> usize {
        let events = self.worker.progress();
        self.events.update(|earlier| earlier + events);
        events
    }
}

fn hints() -> Hints {
    let mut hints = Hints::default();
    hints.memory_types.push(Cuda);
    hints
}

impl Side {
    fn new(target: &Target) -> Self {
        let cuda = driver(target);
        let context = Context::with_hints(&target.context(), &hints()).unwrap();
        let (worker, queue) = (Worker::new(&context).unwrap(), CompletionQueue::new(16));
        Self {
            worker,
            context,
            queue,
            cuda,
            events: Cell::new(0),
        }
    }

    fn connect_over(&self, link: &Link) -> Endpoint {
        link.send(self.worker.address().as_bytes());
        let address = WorkerAddress::from_bytes(&link.receive(self)).unwrap();
        let endpoint = self.worker.connect(&address).unwrap();
        self.wait_until(|| endpoint.paths().messages.is_some());
        link.meet(self);
        endpoint
    }

    fn memory(&self, memory_type: MemoryType, seed: u64, len: usize) -> Memory {
        let memory = match memory_type {
            Host => Memory::new(len),
            _ => self.cuda.allocate(0, len),
        };
        let memory = memory.unwrap();
        memory.write(0, &payload(seed, len)).unwrap();
        memory
    }

    fn has_ipc(&self) -> bool {
        (self.context.offer().devices.iter()).any(|(name, _)| name == "cuda_ipc")
    }

    fn counter(&self, name: &str) -> u64 {
        self.worker.counters().get(name).unwrap()
    }

    /// Starts an operation, and waits for its completion.
    #[track_caller]
    fn run<T>(&self, start: impl FnOnce(Notify) -> Result<T, Rejected>) -> Completion {
        start(self.queue.notify(0)).unwrap();
        self.wait_for(|| self.queue.pop())
    }

    #[track_caller]
    fn succeed<T>(&self, start: impl FnOnce(Notify) -> Result<T, Rejected>) -> Buffer {
        let completion = self.run(start);
        completion.result.unwrap();
        completion.buffer
    }
}

/// Runs `far` in another process, and `near` here.
macro_rules! between {
    ($target:expr, $near:expr, $far:expr) => {{
        fn play(target: &Target, link: &Link, role: fn(&Side, &Endpoint, &Link)) {
            let side = Side::new(target);
            let endpoint = side.connect_over(link);
            role(&side, &endpoint, link);
            link.meet(&side);
        }
        let peer = $target.process(|target, link| play(target, link, $far));
        play($target, &peer, $near);
        peer.join(&());
    }};
}

pub(crate) fn messages(target: &Target) {
    between!(
        target,
        |side, endpoint, link| {
            for ((from, _), len) in PAIRINGS
                .into_iter()
                .flat_map(|it| SIZES.map(|len| (it, len)))
            {
                let staged = side.counter("staged");
                let back =
                    side.succeed(|done| endpoint.send(1, side.memory(from, len as u64, len), done));
                assert_eq!((back.memory_type(), back.len()), (from, len));
                let is_direct = side.has_ipc() && len >= 16_384;
                assert_eq!(
                    side.counter("staged") - staged,
                    u64::from(from == Cuda && !is_direct)
                );
                link.meet(side);
            }
            let path = endpoint.path_from(&side.memory(Cuda, 0, 8)).unwrap();
            match side.has_ipc() {
                true => assert_eq!(path.to_string(), "cuda_ipc/cuda, directly"),
                false => assert!(
                    path.to_string()
                        .contains("staged through host memory (no transport")
                ),
            }
        },
        |side, _, link| {
            for ((from, to), len) in PAIRINGS
                .into_iter()
                .flat_map(|it| SIZES.map(|len| (it, len)))
            {
                let memory = side.memory(to, 9, len + 10);
                let inside = Buffer::from(memory.clone()).slice(3..).unwrap();
                let staged = side.counter("staged");
                assert_eq!(side.run(|done| side.worker.recv(1, inside, done)).len, len);
                if len >= 1 << 19 {
                    let is_staged = to == Cuda && !side.has_ipc();
                    assert_eq!(side.counter("staged") - staged, u64::from(is_staged));
                }
                let mut expected = payload(9, len + 10);
                expected[3..][..len].copy_from_slice(&payload(len as u64, len));
                assert!(contents(&memory) == expected, "{len} from {from} to {to}");
                link.meet(side);
            }
        }
    );
}

/// Regions, truncation, scatter lists and active messages.
pub(crate) fn other_messages(target: &Target) {
    const LEN: usize = 700_000;
    fn mixed(side: &Side, seed: u64) -> Buffer {
        let part = |kind, range| {
            Buffer::from(side.memory(kind, seed, LEN))
                .slice(range)
                .unwrap()
        };
        Buffer::list([
            part(Cuda, 0..9),
            part(Host, 9..70_000),
            part(Cuda, 70_000..LEN),
        ])
    }
    between!(
        target,
        |side, endpoint, link| {
            let region = side
                .context
                .register(side.memory(Cuda, 1, LEN), Access::READ)
                .unwrap();
            for _ in 0..3 {
                side.succeed(|done| endpoint.send(1, region.buffer(..).unwrap(), done));
            }
            assert_eq!(side.counter("staged"), if side.has_ipc() { 1 } else { 3 });
            side.succeed(|done| endpoint.send(1, mixed(side, 2), done));
            link.meet(side);
            side.succeed(|done| endpoint.am_send(7, 0, region.buffer(..).unwrap(), done));
        },
        |side, _, link| {
            let receive = |buffer: Buffer| side.run(|done| side.worker.recv(1, buffer, done));
            let pinned = side
                .context
                .register(side.memory(Host, 0, LEN), Access::empty())
                .unwrap();
            assert!(receive(pinned.buffer(..).unwrap()).into_vec().unwrap() == payload(1, LEN));
            let short = receive(side.memory(Cuda, 0, 600_000).into());
            assert_eq!(short.result, Err(Error::Truncated));
            assert!(short.buffer.into_vec() == payload(1, 600_000));
            assert!(receive(mixed(side, 0)).into_vec().unwrap() == payload(1, LEN));
            assert!(
                receive(side.memory(Cuda, 0, LEN).into())
                    .into_vec()
                    .unwrap()
                    == payload(2, LEN)
            );
            let messages = Log::new();
            let log = messages.clone();
            side.worker
                .set_am_handler(7, move |message| log.push(message.into_vec()));
            link.meet(side);
            side.wait_until(|| !messages.is_empty());
            assert!(messages.take() == [payload(1, LEN)]);
        }
    );
}

pub(crate) fn puts_gets_and_pages(target: &Target) {
    const LEN: usize = 20_000 * 64;
    /// More than one list holds. Each leaves a gap on both sides.
    fn pages() -> Vec<Page> {
        let page = |index: usize| {
            Page::new(
                index * 64,
                (index * 7919 % 20_000 * 64) as u64,
                33 + index % 31,
            )
        };
        (0..20_000).map(page).collect()
    }
    between!(
        target,
        |side, endpoint, link| {
            for (near, far) in PAIRINGS {
                let key = endpoint.unpack_key(&link.receive(side)).unwrap();
                let method = endpoint.path_to(&key, Operation::Put).unwrap().method;
                let expected = if side.has_ipc() {
                    Method::Direct
                } else {
                    Method::Staged
                };
                assert!(far == Host || method == expected, "{method:?}");
                let (emulated, whole) = (side.counter("emulated"), payload(1, LEN));
                side.succeed(|done| {
                    endpoint.put(
                        side.memory(near, 1, LEN),
                        key.at(0),
                        done.at(Level::Delivered),
                    )
                });
                for (offset, len) in [(0, LEN), (5, 8)] {
                    let got = side.succeed(|done| {
                        endpoint.get(side.memory(near, 0, len), key.at(offset as u64), done)
                    });
                    assert!(got.into_vec() == whole[offset..][..len], "{near} and {far}");
                }
                let local = side
                    .context
                    .register(side.memory(near, 2, LEN), Access::empty())
                    .unwrap();
                let (from, notice) = (local.buffer(..).unwrap(), Some(Envelope::tagged(5)));
                side.succeed(|done| endpoint.put_pages(from, key.at(0), pages(), notice, done));
                link.meet(side);
                let (into, events) = (side.memory(near, 3, LEN), side.events.get());
                let got =
                    side.succeed(|done| endpoint.get_pages(into, key.at(0), pages(), None, done));
                let (sent, mut expected) = (payload(2, LEN), payload(3, LEN));
                for Page { local, len, .. } in pages() {
                    expected[local..][..len].copy_from_slice(&sent[local..][..len]);
                }
                assert!(got.into_vec() == expected, "{near} and {far}");
                if side.has_ipc() && far == Cuda {
                    assert_eq!(side.counter("emulated"), emulated);
                    assert!(side.events.get() - events < 100, "a copy for each page");
                }
                // Nothing follows this one, and it must land all the same.
                side.retry(|| endpoint.put_inject(b"last", key.at(0)))
                    .unwrap();
                link.meet(side);
                link.meet(side);
                let stale =
                    side.run(|done| endpoint.get(side.memory(Cuda, 0, 99), key.at(0), done));
                assert_eq!(stale.result, Err(Error::InvalidKey));
            }
        },
        |side, _, link| {
            for (near, far) in PAIRINGS {
                let region = side
                    .context
                    .register(side.memory(far, 0, LEN), READ_WRITE)
                    .unwrap();
                link.send(&region.pack_key());
                side.succeed(|done| side.worker.recv(5, Vec::new(), done));
                let (sent, mut expected) = (payload(2, LEN), payload(1, LEN));
                for Page {
                    local, remote, len, ..
                } in pages()
                {
                    expected[remote as usize..][..len].copy_from_slice(&sent[local..][..len]);
                }
                assert!(contents(&region) == expected, "{near} and {far}");
                link.meet(side);
                let mut start = [0; 4];
                side.wait_until(|| region.read(0, &mut start).is_ok() && start == *b"last");
                link.meet(side);
                drop(region);
                link.meet(side);
            }
        }
    );
}

pub(crate) fn a_card_moves_dma_bufs(target: &Target) {
    const LEN: usize = 300_000;
    /// Neither is at the start of a page.
    const SENT_FROM: usize = 5000;
    const RECEIVED_AT: usize = 9001;
    between!(
        target,
        |side, endpoint, link| {
            for (from, _) in PAIRINGS {
                let part = Buffer::from(side.memory(from, 1, LEN)).slice(SENT_FROM..);
                side.succeed(|done| endpoint.send(1, part.unwrap(), done));
            }
            let key = endpoint.unpack_key(&link.receive(side)).unwrap();
            let memory = side.memory(Cuda, 2, LEN);
            assert_eq!(endpoint.path_from(&memory).unwrap().method, Method::Direct);
            side.succeed(|done| endpoint.put(memory, key.at(0), done.at(Level::Delivered)));
            let got = side.succeed(|done| endpoint.get(side.memory(Cuda, 0, 99), key.at(7), done));
            assert!(got.into_vec() == payload(2, LEN)[7..][..99]);
            assert_eq!(["staged", "emulated"].map(|it| side.counter(it)), [0, 0]);
            link.meet(side);
        },
        |side, _, link| {
            for (from, to) in PAIRINGS {
                let memory = side.memory(to, 9, 2 * LEN);
                let part = Buffer::from(memory.clone()).slice(RECEIVED_AT..);
                side.succeed(|done| side.worker.recv(1, part.unwrap(), done));
                let (sent, mut expected) = (&payload(1, LEN)[SENT_FROM..], payload(9, 2 * LEN));
                expected[RECEIVED_AT..][..sent.len()].copy_from_slice(sent);
                assert!(contents(&memory) == expected, "{from} to {to}");
            }
            let region = side.context.register(side.memory(Cuda, 0, LEN), READ_WRITE);
            let region = region.unwrap();
            link.send(&region.pack_key());
            link.meet(side);
            assert!(contents(&region) == payload(2, LEN));
            assert_eq!(side.counter("staged"), 0);
        }
    );
}

pub(crate) fn what_a_card_cannot_register_is_staged(target: &Target) {
    const LEN: usize = 300_000;
    for (target, reason) in [
        (target.clone(), "cannot export GPU memory as a dma-buf"),
        (target.with("IB_GPU_DIRECT_RDMA", "n"), "no transport"),
        (target.with("SOFTNIC_DEVICES", "cx5"), "no transport"),
    ] {
        let sides @ [near, far] = &[(); 2].map(|()| Side::new(&target));
        let endpoint = near.worker.connect(&far.worker.address()).unwrap();
        let managed = near.cuda.allocate_managed(0, LEN).unwrap();
        managed.write(0, &payload(1, LEN)).unwrap();
        (far.worker
            .recv(1, far.memory(Cuda, 0, LEN), far.queue.notify(0)))
        .unwrap();
        endpoint.send(1, managed.clone(), Notify::none()).unwrap();
        let got = (near, far).wait_for(|| far.queue.pop());
        assert!(got.into_vec().unwrap() == payload(1, LEN));
        assert_eq!(sides.each_ref().map(|it| it.counter("staged")), [1, 1]);
        let path = endpoint.path_from(&managed).unwrap();
        assert!(path.to_string().contains(reason), "{path}");
    }
}

pub(crate) fn to_itself(target: &Target) {
    let side = Side::new(target);
    let endpoint = side.worker.connect(&side.worker.address()).unwrap();
    for (from, to) in PAIRINGS {
        endpoint
            .send(1, side.memory(from, 1, 100_000), Notify::none())
            .unwrap();
        let got = side.succeed(|done| side.worker.recv(1, side.memory(to, 0, 100_000), done));
        assert!(got.into_vec() == payload(1, 100_000), "{from} to {to}");
    }
}

pub(crate) fn sender_is_killed(target: &Target) {
    let mut peer = target.process(|target, link| {
        let side = Side::new(target);
        let endpoint = side.connect_over(link);
        endpoint
            .send(1, side.memory(Cuda, 1, 1 << 20), Notify::none())
            .unwrap();
        link.meet(&side);
        link.receive(&());
    });
    let side = Side::new(target);
    let _endpoint = side.connect_over(&peer);
    side.wait_until(|| side.worker.peek(1).is_some());
    peer.meet(&side);
    peer.kill();
    let lost = side.run(|done| side.worker.recv(1, side.memory(Cuda, 0, 1 << 20), done));
    assert_eq!(
        (lost.result, side.counter("requests")),
        (Err(Error::ConnectionReset), 0)
    );
}

pub(crate) fn part_of_a_region(target: &Target) {
    const LEN: usize = 1 << 20;
    const PART: Range<usize> = 500_001..900_000;
    between!(
        target,
        |side, endpoint, _| {
            for (from, _) in PAIRINGS {
                let region = side
                    .context
                    .register(side.memory(from, 1, LEN), Access::READ);
                side.succeed(|done| endpoint.send(1, region.unwrap().buffer(PART).unwrap(), done));
            }
        },
        |side, _, _| {
            for (from, to) in PAIRINGS {
                let into = side.memory(to, 0, PART.len());
                let got = side.succeed(|done| side.worker.recv(1, into, done));
                assert!(got.into_vec() == payload(1, LEN)[PART], "{from} to {to}");
            }
        }
    );
}

/// Has `side` ask for a long message from the host, and returns once its sender can have heard.
fn ask_for_put(side: &Side, len: usize) {
    side.wait_until(|| side.worker.peek(1).is_some());
    (side
        .worker
        .recv(1, side.memory(Cuda, 0, len), side.queue.notify(0)))
    .unwrap();
    while side.progress() > 0 {}
}

/// The lane is full when the put is over, so the word of it must wait for room.
pub(crate) fn a_put_message_needs_no_further_call(target: &Target) {
    const LEN: usize = 2 << 20;
    require_ipc(target);
    between!(
        target,
        |side, endpoint, link| {
            testing::activate(side.cuda, 0);
            endpoint
                .send(1, payload(1, LEN), side.queue.notify(0))
                .unwrap();
            link.receive(&());
            while endpoint.am_inject(9, 0, &[]).is_ok() {}
            let early = (0..100_000).find_map(|_| {
                side.progress();
                side.queue.pop()
            });
            link.send(&[]);
            early
                .unwrap_or_else(|| side.wait_for(|| side.queue.pop()))
                .result
                .unwrap();
            link.receive(&());
        },
        |side, _, link| {
            side.worker.set_am_handler(9, |_| {});
            ask_for_put(side, LEN);
            link.send(&[]);
            link.receive(&());
            assert!(side.wait_for(|| side.queue.pop()).into_vec().unwrap() == payload(1, LEN));
            assert_eq!(side.counter("staged"), 0);
            link.send(&[]);
        }
    );
}

pub(crate) fn a_putting_sender_is_killed(target: &Target) {
    const LEN: usize = 64 << 20;
    require_ipc(target);
    let mut peer = target.process(|target, link| {
        let side = Side::new(target);
        let endpoint = side.connect_over(link);
        testing::activate(side.cuda, 0);
        endpoint.send(1, vec![1; LEN], Notify::none()).unwrap();
        link.receive(&());
        // This starts the first of many copies.
        while side.progress() == 0 {}
        link.send(&[]);
        link.receive(&());
    });
    let side = Side::new(target);
    let _endpoint = side.connect_over(&peer);
    ask_for_put(&side, LEN);
    peer.send(&[]);
    peer.receive(&());
    peer.kill();
    let lost = side.wait_for(|| side.queue.pop());
    assert_eq!(
        (lost.result, side.counter("requests")),
        (Err(Error::ConnectionReset), 0)
    );
}

pub(crate) fn only_when_asked_for(target: &Target) {
    let (cuda, transports) = (driver(target), target.context());
    let names_cuda = |offer: &ucp::Offer| offer.devices.iter().any(|(_, device)| device == "cuda");
    assert!(
        !ucp::query(&transports, &Hints::default())
            .unwrap()
            .iter()
            .any(names_cuda)
    );
    assert!(
        ucp::query(&transports, &hints())
            .unwrap()
            .iter()
            .all(names_cuda)
    );
    let (context, memory) = (
        Context::new(&transports).unwrap(),
        cuda.allocate(0, 8).unwrap(),
    );
    let refused = Worker::new(&context)
        .unwrap()
        .recv(1, memory.clone(), Notify::none());
    assert_eq!(refused.unwrap_err().error, Error::Unsupported);
    assert!(
        context
            .register(memory, Access::READ)
            .unwrap_err()
            .to_string()
            .contains("hints")
    );
    let without = target.with("TLS", "shm,cuda_ipc").context();
    let unmet = Context::with_hints(&without, &hints()).unwrap_err();
    assert!(unmet.to_string().contains("memory_types = cuda"), "{unmet}");
}

fn require_ipc(target: &Target) {
    if !Side::new(target).has_ipc() {
        skip("it needs cuda_ipc");
    }
}

/// A large message pins a `Memory` that it half fills for good, and no other host memory.
pub(crate) fn host_memory_stays_pinned(target: &Target) {
    const LEN: usize = 9 << 20;
    require_ipc(target);
    between!(
        target,
        |side, endpoint, _| {
            let source = side.memory(Cuda, 1, LEN);
            for _ in 0..4 {
                side.succeed(|done| endpoint.send(1, source.clone(), done));
            }
            assert_eq!(side.counter("staged"), 0);
        },
        |side, _, _| {
            testing::activate(side.cuda, 0);
            let (expected, mut memory) = (payload(1, LEN), Memory::from(vec![0; LEN]));
            let receive = |buffer: Buffer| side.succeed(|done| side.worker.recv(1, buffer, done));
            for _ in 0..2 {
                receive(memory.clone().into());
                assert!(testing::is_pinned(side.cuda, memory.as_ptr()));
                let bytes = memory.as_mut_slice().expect("the pin holds no clone");
                assert!(*bytes == expected);
                bytes.fill(0);
            }
            let (vector, mostly_idle) = (memory.into_vec().unwrap(), Memory::new(3 * LEN).unwrap());
            for (start, buffer) in [
                (vector.as_ptr(), vector.into()),
                (mostly_idle.as_ptr(), mostly_idle.into()),
            ] {
                let received = receive(buffer);
                assert!(!testing::is_pinned(side.cuda, start));
                assert!(received.into_vec()[..LEN] == expected);
            }
        }
    );
}

/// A process that has not chosen its GPU exchanges messages with a peer's in packets.
pub(crate) fn receiving_makes_no_context(target: &Target) {
    const LEN: usize = 600_000;
    between!(
        target,
        |side, endpoint, _| {
            side.succeed(|done| endpoint.send(1, side.memory(Cuda, 1, LEN), done));
            let echo = side.succeed(|done| side.worker.recv(1, side.memory(Cuda, 0, LEN), done));
            assert!(echo.into_vec() == payload(1, LEN));
        },
        |side, endpoint, _| {
            let got = side.succeed(|done| side.worker.recv(1, vec![0; LEN], done));
            let region = side.context.register(got.into_vec().into(), Access::READ);
            side.succeed(|done| endpoint.send(1, region.unwrap().buffer(..).unwrap(), done));
            assert!(!testing::active_gpus(side.cuda).contains(&true));
        }
    );
}

/// As between two GPUs that cannot reach each other.
pub(crate) fn unmappable_memory(target: &Target) {
    const LEN: usize = 100_000;
    require_ipc(target);
    if driver(target).gpus().next() != Some("stand-in") {
        skip("only the stand-in refuses on demand");
    }
    between!(
        target,
        |side, endpoint, link| {
            let memory = testing::allocate_unmappable(LEN);
            memory.write(0, &payload(1, LEN)).unwrap();
            side.succeed(|done| endpoint.send(1, memory.clone(), done));
            let region = side.context.register(memory, READ_WRITE).unwrap();
            link.send(&region.pack_key());
            link.meet(side);
            assert!(contents(&region) == [b"last", &payload(2, LEN)[4..]].concat());
        },
        |side, endpoint, link| {
            let device = |seed| side.memory(Cuda, seed, LEN);
            let got = side.succeed(|done| side.worker.recv(1, device(0), done));
            assert!(got.into_vec() == payload(1, LEN));
            let key = endpoint.unpack_key(&link.receive(side)).unwrap();
            for kind in [Cuda, Host] {
                let (from, into) = (side.memory(kind, 2, LEN), side.memory(kind, 0, LEN));
                side.succeed(|done| endpoint.put(from, key.at(0), done.at(Level::Delivered)));
                let got = side.succeed(|done| endpoint.get(into, key.at(0), done));
                assert!(got.into_vec() == payload(2, LEN), "{kind}");
            }
            side.retry(|| endpoint.put_inject(b"last", key.at(0)))
                .unwrap();
            endpoint.flush(side.queue.notify(0)).unwrap();
            side.wait_for(|| side.queue.pop()).result.unwrap();
            link.meet(side);
        }
    );
}

pub(crate) fn unexportable_memory(target: &Target) {
    require_ipc(target);
    between!(
        target,
        |side, endpoint, link| {
            let memory = side.cuda.allocate_managed(0, 100_000).unwrap();
            memory.write(0, &payload(1, 100_000)).unwrap();
            let path = endpoint.path_from(&memory).unwrap();
            assert_eq!(path.method, Method::Staged);
            assert!(path.reason.unwrap().contains("cudaMalloc"));
            side.succeed(|done| endpoint.send(1, memory.clone(), done));
            // The receiver's memory can be exported, so this side has put the bytes there.
            assert_eq!(["fallbacks", "staged"].map(|it| side.counter(it)), [1, 0]);
            let region = side.context.register(memory, READ_WRITE).unwrap();
            link.send(&region.pack_key());
            link.meet(side);
        },
        |side, endpoint, link| {
            let got = side.succeed(|done| side.worker.recv(1, side.memory(Cuda, 0, 100_000), done));
            assert!(got.into_vec() == payload(1, 100_000));
            let key = endpoint.unpack_key(&link.receive(side)).unwrap();
            assert_eq!(
                endpoint.path_to(&key, Operation::Get).unwrap().method,
                Method::Staged
            );
            let got =
                side.succeed(|done| endpoint.get(side.memory(Cuda, 0, 100_000), key.at(0), done));
            assert!(got.into_vec() == payload(1, 100_000));
            link.meet(side);
        }
    );
}
