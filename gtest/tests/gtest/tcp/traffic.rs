//! Established connections: gathering, buffers, and transfers that are interrupted.

use std::{task::Poll, time::Instant};

use ucrux::uct::{Access, AmId, Completion, EndpointState, Error, Memory, Region};
use ucrux_gtest::{Log, Pair, Progress, Sleeping, Stream, Target, Window, contents, payload};

use super::{PEER_TIMEOUT, impatient, on};

mod case {
    ucrux_gtest::cases!(super::on("lo"), super:
        lone_message_leaves_at_once, burst_of_gets_is_gathered, message_passes_endless_gets,
        handler_sees_no_later_put, flush_of_messages_needs_only_the_kernel,
        idle_peer_holds_no_buffer, dry_pool, mutual_floods_of_gets, long_pause_is_no_failure,
        revoked_during_a_get, revoked_during_a_put, cancel_keeps_the_stream_in_step,
        fence_protects_a_long_get, refusal_spares_other_endpoints,
        refusals_outnumber_the_buffer,
    );
}

/// More than the kernel buffers for a peer that does not read.
const HUGE: usize = 16 << 20;

/// A pair with no frame left in either direction.
fn quiet_pair(target: &Target) -> Pair {
    let pair = target.pair();
    pair.wait_until(|| pair.receiver.counter("connections") == 1);
    pair.settle();
    pair
}

fn filled(pair: &Pair, byte: u8) -> Window {
    let (md, access) = (&pair.receiver.md, Access::READ_WRITE_ATOMIC);
    pair.expose(md.register(vec![byte; HUGE].into(), access).unwrap())
}

fn local(pair: &Pair, byte: u8) -> Region {
    let memory = vec![byte; HUGE].into();
    pair.sender.md.register(memory, Access::empty()).unwrap()
}

fn byte_at(region: &Region, offset: usize) -> u8 {
    let mut byte = [0];
    region.read(offset, &mut byte).unwrap();
    byte[0]
}

/// Checks that the connection still carries messages.
fn assert_in_step(pair: &Pair) {
    let (other, stream) = (pair.another(), Stream::to(&pair.receiver, 0));
    stream.send_many(pair, &other.endpoint, 10);
    pair.flush(&other.endpoint).unwrap();
    assert!(stream.is_delivered());
}

fn lone_message_leaves_at_once(target: &Target) {
    let pair = quiet_pair(target);
    let stream = Stream::to(&pair.receiver, 0);
    for burst in [0, 100, 0] {
        stream.send_many(&pair, &pair.endpoint, burst);
        pair.settle();
        stream.send(&pair.endpoint).unwrap();
        pair.receiver.wait_until(|| stream.is_delivered());
    }
}

fn burst_of_gets_is_gathered(target: &Target) {
    let pair = quiet_pair(target);
    let (window, landing, done) = (pair.window(8), pair.sender.buffer(0, 8), Completion::new());
    let (before, into) = (pair.sender.counter("writes"), [landing.iov(..).unwrap()]);
    for _ in 0..100 {
        let started = pair
            .endpoint
            .get_zcopy(&into, window.key.at(0), Some(&done));
        assert_eq!(started, Ok(Poll::Pending));
    }
    pair.sender.progress();
    assert_eq!(pair.sender.counter("writes") - before, 2);
    pair.finish(&done).unwrap();
}

/// The target always has answers to write, and a message must not wait behind them in the process.
fn message_passes_endless_gets(target: &Target) {
    let pair = target.pair();
    let (back, window, landing) = (pair.reversed(), filled(&pair, 1), local(&pair, 0));
    let (stream, done) = (Stream::to(&pair.sender, 0), Completion::new());
    let into = [landing.iov(..1 << 20).unwrap()];
    let keep_getting = || {
        let get = || {
            pair.endpoint
                .get_zcopy(&into, window.key.at(0), Some(&done))
        };
        while done.outstanding() < 32 && get().is_ok() {}
    };
    keep_getting();
    (0..2).for_each(|_| _ = pair.progress());
    pair.wait_until(|| {
        keep_getting();
        stream.sent() == 3 || stream.send(&back.endpoint).is_ok() && stream.sent() == 3
    });
    pair.wait_until(|| stream.is_delivered());
    pair.finish(&done).unwrap();
}

fn handler_sees_no_later_put(target: &Target) {
    let pair = quiet_pair(target);
    let (window, id, seen) = (pair.window(8), AmId::new(0), Log::new());
    let (memory, log) = (Memory::clone(&window.region), seen.clone());
    (pair.receiver.iface).set_am_handler(id, move |_| log.push(contents(&memory)[0]));
    for value in 1..=3 {
        pair.endpoint.put_short(&[value], window.key.at(0)).unwrap();
        pair.endpoint.am_short(id, 0, &[]).unwrap();
    }
    pair.wait_until(|| seen.len() == 3);
    assert_eq!(seen.take(), [1, 2, 3]);
}

fn flush_of_messages_needs_only_the_kernel(target: &Target) {
    let pair = quiet_pair(target);
    let (stream, window) = (Stream::to(&pair.receiver, 0), pair.window(8));
    let sender = Sleeping(&pair.sender.worker);
    stream.send_many(&(), &pair.endpoint, 10);
    sender.flush(&pair.endpoint).unwrap();

    let done = Completion::new();
    pair.endpoint.put_short(&[1], window.key.at(0)).unwrap();
    assert_eq!(pair.endpoint.flush(Some(&done)), Ok(Poll::Pending));
    (0..8).for_each(|_| pair.sender.settle());
    assert_eq!(done.status(), Poll::Pending, "the put is not applied yet");
    pair.finish(&done).unwrap();

    let (done, into) = (Completion::new(), local(&pair, 1));
    let got = (pair.endpoint).get_zcopy(&[into.iov(..8).unwrap()], window.key.at(0), Some(&done));
    assert_eq!(got, Ok(Poll::Pending));
    pair.finish(&done).unwrap();
    stream.send_many(&(), &pair.endpoint, 1);
    sender
        .flush(&pair.endpoint)
        .expect("a get that is answered is not outstanding");
}

fn idle_peer_holds_no_buffer(target: &Target) {
    let pair = target.pair();
    let (window, source) = (filled(&pair, 0), local(&pair, 1));
    let started = (pair.endpoint).put_zcopy(&[source.iov(..).unwrap()], window.key.at(0), None);
    assert_eq!(started, Ok(Poll::Pending));
    pair.sender.progress();
    assert_eq!(pair.sender.counter("buffers_in_use"), 1);
    pair.flush(&pair.endpoint).unwrap();
    pair.settle();
    for side in [&pair.sender, &pair.receiver] {
        assert_eq!(side.counter("buffers_in_use"), 0);
    }
}

/// The pool's only region serves blocks that are too small.
fn dry_pool(target: &Target) {
    let pair = target.with("BLOCK_POOL_MAX_REGIONS", 1).pair();
    assert_in_step(&pair);
    assert!(pair.receiver.counter("buffers_unpooled") > 0);
}

/// Each side fills the connection with messages and gets before either reads.
fn mutual_floods_of_gets(target: &Target) {
    const SIZES: [usize; 5] = [8, 64, 2000, 5000, 70_000];
    let one_way = target.with("TCP_SNDBUF", "16k").pair();
    let (other_way, done) = (one_way.reversed(), Completion::new());
    let sides = [&one_way, &other_way].map(|pair| {
        let (window, landing) = (pair.window(70_000), pair.sender.buffer(0, 70_000));
        window.region.write(0, &payload(1, 70_000)).unwrap();
        (pair, window, landing, Stream::to(&pair.receiver, 0))
    });
    let mut sizes = SIZES.iter().cycle().take(4000).peekable();
    one_way.wait_until(|| {
        for (pair, window, landing, stream) in &sides {
            while let Some(&&size) = sizes.peek() {
                let into = [landing.iov(..size).unwrap()];
                match pair
                    .endpoint
                    .get_zcopy(&into, window.key.at(0), Some(&done))
                {
                    Err(Error::NoResource) => break,
                    started => assert_eq!(started, Ok(Poll::Pending)),
                }
                if sizes.next() == Some(&8) {
                    let _ = stream.send_large(&pair.endpoint);
                }
            }
        }
        sizes.peek().is_none()
    });
    one_way.finish(&done).unwrap();
    for (pair, _, landing, stream) in &sides {
        pair.wait_until(|| stream.is_delivered());
        assert!(contents(landing) == payload(1, 70_000));
        pair.assert_healthy();
    }
}

/// One peer has a full connection, one an idle one, and one has yet to answer a hello.
fn long_pause_is_no_failure(target: &Target) {
    let target = impatient(target);
    let (full, idle, late) = (target.pair(), target.pair(), target.entity());
    let stream = Stream::to(&full.receiver, 0);
    let connecting = idle.sender.connect(&late);
    let end = Instant::now() + PEER_TIMEOUT * 3 / 2;
    (&full.sender, &idle.sender).wait_until(|| {
        stream.fill(&full.endpoint);
        Instant::now() > end
    });
    full.wait_until(|| stream.is_delivered());
    (&idle, &late).wait_connected(&connecting);
    full.assert_healthy();
    idle.assert_healthy();
}

fn revoked_during_a_get(target: &Target) {
    let pair = target.pair();
    let (Window { key, region }, landing) = (filled(&pair, 1), local(&pair, 0));
    let (into, done) = ([landing.iov(..).unwrap()], Completion::new());
    let started = pair.endpoint.get_zcopy(&into, key.at(0), Some(&done));
    assert_eq!(started, Ok(Poll::Pending));
    pair.wait_until(|| byte_at(&landing, 0) == 1);
    let mut memory = region.revoke().unwrap();
    memory.as_mut_slice().unwrap().fill(2);
    assert_eq!(pair.finish(&done), Err(Error::InvalidKey));
    assert!(
        !contents(&landing).contains(&2),
        "read after the revocation"
    );
    assert_in_step(&pair);
}

fn revoked_during_a_put(target: &Target) {
    let pair = target.pair();
    let (Window { key, region }, source) = (filled(&pair, 0), local(&pair, 1));
    let started = (pair.endpoint).put_zcopy(&[source.iov(..).unwrap()], key.at(0), None);
    assert_eq!(started, Ok(Poll::Pending));
    pair.wait_until(|| byte_at(&region, 0) == 1);
    let mut memory = region.revoke().unwrap();
    memory.as_mut_slice().unwrap().fill(2);
    assert_eq!(pair.flush(&pair.endpoint), Err(Error::InvalidKey));
    assert_in_step(&pair);
    assert!(
        !contents(&memory).contains(&1),
        "written after the revocation"
    );
}

fn cancel_keeps_the_stream_in_step(target: &Target) {
    let pair = target.pair();
    let (window, mut source, done) = (filled(&pair, 0), local(&pair, 1), Completion::new());
    let from = [source.iov(..).unwrap()];
    let started = pair
        .endpoint
        .put_zcopy(&from, window.key.at(0), Some(&done));
    assert_eq!(started, Ok(Poll::Pending));
    assert_eq!(pair.endpoint.cancel(None), Ok(Poll::Pending));
    assert_eq!(pair.sender.finish(&done), Err(Error::Canceled));
    source.as_mut_slice().unwrap().fill(2);
    assert_in_step(&pair);
    assert!(
        !contents(&window.region).contains(&2),
        "read after the cancellation"
    );
}

fn fence_protects_a_long_get(target: &Target) {
    let pair = target.pair();
    let (window, landing) = (filled(&pair, 1), local(&pair, 0));
    let started = (pair.endpoint).get_zcopy(&[landing.iov(..).unwrap()], window.key.at(0), None);
    assert_eq!(started, Ok(Poll::Pending));
    pair.endpoint.fence().unwrap();
    let last = window.key.at(HUGE - 1);
    pair.retry(|| pair.endpoint.put_short(&[2], last)).unwrap();
    pair.flush(&pair.endpoint).unwrap();
    assert_eq!(byte_at(&landing, HUGE - 1), 1);
    assert_eq!(byte_at(&window.region, HUGE - 1), 2);
}

fn refusal_spares_other_endpoints(target: &Target) {
    let pair = target.pair();
    let (sibling, Window { key, region }) = (pair.another(), pair.window(8));
    drop(region);
    while pair.endpoint.put_short(&[1], key.at(0)).is_ok() {}
    pair.wait_until(|| pair.endpoint.state() == EndpointState::Failed(Error::InvalidKey));
    assert_in_step(&pair);
    assert_eq!(sibling.endpoint.state(), EndpointState::Connected);
    assert_eq!(pair.sender.failures.len(), 1);
    assert!(pair.receiver.counter("accesses_refused") > 1000);
}

/// The target's output is blocked while it owes more refusals than its buffer holds.
fn refusals_outnumber_the_buffer(target: &Target) {
    const COUNT: u64 = 4000;
    let pair = target.pair();
    let (back, Window { key, region }) = (pair.reversed(), pair.window(8));
    let doomed: Vec<_> = (0..COUNT)
        .map(|_| pair.sender.connect(&pair.receiver))
        .collect();
    pair.settle();
    drop(region);
    let (flooded, done) = (filled(&back, 0), Completion::new());
    let source = local(&back, 1);
    let flood =
        (back.endpoint).put_zcopy(&[source.iov(..).unwrap()], flooded.key.at(0), Some(&done));
    assert_eq!(flood, Ok(Poll::Pending));
    // The sender does not progress, and so reads nothing.
    for endpoint in &doomed {
        endpoint.put_short(&[1], key.at(0)).unwrap();
        pair.receiver.progress();
    }
    assert!(pair.sender.iface.flush().unwrap().is_pending());
    pair.receiver.wait_until(|| {
        pair.receiver.counter("accesses_refused") == COUNT || !back.endpoint.state().is_alive()
    });
    pair.wait_until(|| doomed.iter().all(|it| !it.state().is_alive()));
    assert!(doomed.iter().all(|it| it.check() == Err(Error::InvalidKey)));
    pair.finish(&done).unwrap();
    assert_in_step(&pair);
}
