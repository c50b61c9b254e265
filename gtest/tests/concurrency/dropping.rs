//! Dropping and forgetting futures, and dropping their worker.

use std::{cell::Cell, future, mem, task::Poll, thread, time::Instant};

use ucrux::ucp::{Access, AsyncWorker, AtomicOp, Context, Envelope, Error, Level, Page, Request};

use crate::{
    fixture::{Task, deadline, joins_workers},
    heap::{LONG, SHORT, live_buffers},
};

crate::on_each_transport! {
    dropping_at_each_await_point_leaks_nothing,
    a_dropped_send_arrives_whole,
    a_dropped_receive_takes_no_message,
    a_receive_dropped_after_its_match_puts_the_message_back,
    a_forgotten_request_keeps_its_buffer_in_the_worker,
    requests_outlive_their_worker,
}

const AWAIT_POINTS: usize = 15;

/// Awaits every kind of future, and counts them in `point`.
async fn script(worker: &AsyncWorker, peer: &AsyncWorker, key: &[u8], point: &Cell<usize>) {
    let step = async |request: Request| {
        point.set(point.get() + 1);
        request.await.result.unwrap();
    };
    let endpoint = worker.connect(&peer.address()).unwrap();
    let key = endpoint.unpack_key(key).unwrap();
    let pages = [Page::new(0, 4096, 8), Page::new(4096, 0, 100_000)];
    step(endpoint.send(1, vec![1; SHORT])).await;
    step(endpoint.send(1, vec![1; LONG])).await;
    step(endpoint.send_at(Level::Matched, 1, vec![1; SHORT])).await;
    step(endpoint.am_send(0, 0, vec![1; LONG])).await;
    step(endpoint.put(vec![1; LONG], key.at(0))).await;
    step(endpoint.get(vec![0; LONG], key.at(0))).await;
    step(endpoint.get_pages(vec![0; LONG], key.at(0), pages, None)).await;
    step(endpoint.atomic(AtomicOp::Add(1u64), key.at(0))).await;
    step(endpoint.flush()).await;
    let notice = Some(Envelope::tagged(1));
    step(endpoint.put_pages(vec![1; LONG], key.at(0), pages, notice)).await;
    step(worker.recv(2, vec![0; SHORT])).await;
    step(worker.recv(2, vec![0; LONG])).await;
    point.set(point.get() + 1);
    assert_eq!(
        worker.recv_vec(2, LONG).await.into_vec().unwrap(),
        [2; LONG]
    );
    step(worker.flush()).await;
    step(endpoint.close()).await;
}

/// The other side of the script. It stops at its first failure.
async fn counterpart(worker: &AsyncWorker) -> Result<(), Error> {
    let first = worker.recv(1, vec![0; SHORT]).await;
    let endpoint = worker.endpoint(first.message.ok_or(Error::Canceled)?.source);
    for _ in 0..3 {
        worker.recv(1, vec![0; LONG]).await.result?;
    }
    for len in [SHORT, LONG, LONG] {
        endpoint.send(2, vec![2; len]).await.result?;
    }
    Ok(())
}

fn is_empty(worker: &AsyncWorker) -> bool {
    let counters = worker.with(|it| it.counters());
    let is_zero = |name| counters.get(name) == Some(0);
    ["sends", "receives", "requests"].into_iter().all(is_zero)
        && format!("{worker:?}").ends_with("requests: 0 }")
}

fn dropping_at_each_await_point_leaks_nothing(context: &Context) {
    let region = context.allocate(1 << 20, Access::all()).unwrap();
    let key = region.pack_key();
    let workers = [(); 2].map(|()| AsyncWorker::new(context).unwrap());
    let (ours, theirs) = (&workers[0], &workers[usize::from(joins_workers(context))]);
    theirs.with(|it| it.set_am_handler(0, |_| {}));
    let mut drivers = workers.each_ref().map(Task::driving);
    // The delay moves the drop through the steps of the protocol behind one await point.
    for (target, delay) in (1..=AWAIT_POINTS).flat_map(|it| [0, 1, 2, 3, 6].map(|n| (it, n))) {
        let (point, end) = (Cell::new(0), Instant::now() + deadline());
        let mut turn = || {
            let counters = || workers.each_ref().map(|it| it.with(|it| it.counters()));
            assert!(
                Instant::now() < end,
                "stuck after {point:?} of {target}, delay {delay}: {:?}",
                counters()
            );
            drivers.iter_mut().for_each(Task::poll);
            if drivers.iter().all(|it| !it.is_woken()) {
                thread::yield_now();
            }
        };
        let mut victim = Task::new(script(ours, theirs, &key, &point));
        let mut other = Task::new(async { counterpart(theirs).await.unwrap_or(()) });
        while point.get() < target {
            turn();
            other.poll_if_woken();
            victim.poll_if_woken();
        }
        for _ in 0..delay {
            turn();
            other.poll_if_woken();
        }
        drop(victim);
        drop(other);

        // What was dropped goes on, and a long message ends only once it is received.
        let mut quiet_turns = 0;
        while quiet_turns < 20 {
            turn();
            let discard =
                |(worker, tag): (&AsyncWorker, u64)| worker.with(|it| it.claim(tag).is_none());
            let is_quiet = [(ours, 2), (theirs, 1)].map(discard) == [true; 2]
                && workers.iter().all(is_empty)
                && (workers.iter()).all(|it| it.with(|it| it.counters().get("peers")) == Some(0));
            quiet_turns = if is_quiet { quiet_turns + 1 } else { 0 };
        }
        // The engines keep for reuse the stashes of a round's three short messages, and one buffer
        // for reassembling active messages. A leak would add to those at every round.
        let kept = 3 + isize::from(target >= 4);
        assert!(
            live_buffers() <= kept,
            "await point {target}, delay {delay}"
        );
    }
    drop(drivers);
    drop(workers);
    assert_eq!(live_buffers(), 0);
}

/// Runs `case` on a worker that is connected to itself.
fn alone(context: &Context, case: impl AsyncFnOnce(&AsyncWorker, ucrux::ucp::AsyncEndpoint)) {
    let worker = AsyncWorker::new(context).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    worker.block_on(case(&worker, endpoint)).unwrap();
    drop(worker);
    assert_eq!(live_buffers(), 0);
}

fn a_dropped_send_arrives_whole(context: &Context) {
    alone(context, async |worker, endpoint| {
        for len in [SHORT, LONG] {
            drop(endpoint.send(1, vec![7; len]));
            let arrived = worker.recv_vec(1, LONG).await.into_vec().unwrap();
            assert_eq!(arrived, vec![7; len]);
        }
    });
}

fn a_dropped_receive_takes_no_message(context: &Context) {
    alone(context, async |worker, endpoint| {
        drop(worker.recv(1, vec![0; SHORT]));
        let mut cancelled = worker.recv(1, vec![3; SHORT]);
        assert!(cancelled.cancel());
        let cancelled = cancelled.await;
        assert_eq!(cancelled.result, Err(Error::Canceled));
        assert_eq!(cancelled.buffer.into_vec(), [3; SHORT]);

        let mut matched = worker.recv(1, vec![0; SHORT]);
        let sent = endpoint.send_at(Level::Matched, 1, vec![7; 3]).await;
        assert_eq!((sent.result, matched.cancel()), (Ok(()), false));
        assert_eq!(matched.await.into_vec().unwrap(), [7; 3]);
    });
}

/// Lets the worker's driver run once.
async fn yield_now() {
    let mut has_yielded = false;
    future::poll_fn(|context| {
        context.waker().wake_by_ref();
        match mem::replace(&mut has_yielded, true) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
    .await;
}

fn a_receive_dropped_after_its_match_puts_the_message_back(context: &Context) {
    alone(context, async |worker, endpoint| {
        endpoint.flush().await.result.unwrap();
        // The drop comes at each step of the transfer, and after its end.
        for (len, steps) in [SHORT, LONG]
            .into_iter()
            .flat_map(|it| (0..12).map(move |n| (it, n)))
        {
            let dropped = worker.recv(1, vec![0; len]);
            let sends = [endpoint.send(1, vec![1; len]), endpoint.send(1, vec![2; 3])];
            for _ in 0..steps {
                yield_now().await;
            }
            drop(dropped);
            for expected in [vec![1; len], vec![2; 3]] {
                let arrived = worker.recv_vec(1, LONG).await.into_vec().unwrap();
                assert!(arrived == expected, "{len} bytes, after {steps} steps");
            }
            for sent in sends {
                sent.await.result.unwrap();
            }
        }
    });
}

fn a_forgotten_request_keeps_its_buffer_in_the_worker(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    mem::forget(worker.recv(1, vec![0; LONG]));
    let sent = worker.block_on(endpoint.send(1, vec![7; LONG])).unwrap();
    assert_eq!((sent.result, live_buffers()), (Ok(()), 2));
}

fn requests_outlive_their_worker(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let unfinished = [
        endpoint.send(1, vec![7; LONG]),
        worker.recv(2, vec![7; LONG]),
    ];
    worker.block_on(worker.until(|it| it.peek(1))).unwrap();
    let mut task = Task::new(async {
        for request in unfinished {
            let completion = request.await;
            assert_eq!(completion.result, Err(Error::Canceled));
            assert_eq!(completion.buffer.into_vec(), [7; LONG]);
        }
        let refused = endpoint.send(1, vec![7; SHORT]).await;
        assert!(refused.result.is_err() && refused.buffer.len() == SHORT);
        assert_eq!(endpoint.close().await.result, Err(Error::Closed));
    });
    task.poll();
    drop(worker);
    task.poll_if_woken();
    assert!(task.is_done());
    assert_eq!(live_buffers(), 0);
}
