//! Futures on several executors, and their wake-ups.

use std::{
    cell::Cell,
    future,
    pin::pin,
    rc::Rc,
    task::{Poll, Waker},
    thread,
    time::Duration,
};

use tokio::{runtime, task};
use ucrux::ucp::{
    Access, AsyncEndpoint, AsyncWorker, AtomicOp, Context, EndpointRef, Error, Idle, Notify,
    Selector, WorkerHandle, event::Event,
};

use crate::{
    fixture::{Task, joins_workers},
    heap::{LONG, SHORT, allocations},
};

crate::on_each_transport! {
    tasks_talk_to_a_thread_in_every_idle_mode,
    work_started_after_arming_wakes_the_driver,
    an_idle_worker_sleeps_and_other_threads_wake_its_tasks,
    operations_give_their_buffers_back,
    a_receive_from_a_peer_that_ends_fails,
    a_worker_has_one_driver_at_a_time,
}

fn on_tokio<T>(future: impl Future<Output = T>) -> T {
    let runtime = runtime::Builder::new_current_thread().enable_io().build();
    task::LocalSet::new().block_on(&runtime.unwrap(), future)
}

const ROUNDS: usize = 20;

async fn ask(worker: &AsyncWorker, endpoint: &AsyncEndpoint, client: u64) {
    for len in [SHORT, LONG, 0, 8].into_iter().cycle().take(ROUNDS) {
        let question = vec![client as u8; len];
        let question = endpoint.send(client, question).await.into_vec().unwrap();
        let answer = worker.recv(100 + client, vec![0; LONG]).await;
        assert_eq!(answer.into_vec().unwrap(), question);
    }
}

async fn answer(worker: &AsyncWorker, clients: usize) {
    for _ in 0..clients * ROUNDS {
        let question = worker.recv_vec(Selector::masked(0, !3), LONG).await;
        let message = question.message.unwrap();
        let endpoint = worker.endpoint(message.source);
        let answered = endpoint.send(100 + message.envelope.tag(), question.buffer);
        answered.await.result.unwrap();
    }
    // The client may have closed by now.
    worker.flush().await;
}

fn tasks_talk_to_a_thread_in_every_idle_mode(context: &Context) {
    for idle in [Idle::Tokio, Idle::Thread, Idle::Spin] {
        let worker = Rc::new(AsyncWorker::new(context).unwrap());
        let (tell, told) = std::sync::mpsc::channel();
        let server = joins_workers(context).then(|| {
            let context = context.clone();
            thread::spawn(move || {
                let worker = AsyncWorker::new(&context).unwrap();
                tell.send(worker.address()).unwrap();
                worker.block_on(answer(&worker, 3)).unwrap();
            })
        });
        let address = told.recv().unwrap_or(worker.address());
        let endpoint = Rc::new(worker.connect(&address).unwrap());
        on_tokio(async {
            let driver = Rc::clone(&worker);
            task::spawn_local(async move { driver.run(idle, future::pending::<()>()).await });
            let clients = [0, 1, 2].map(|client| {
                let (worker, endpoint) = (Rc::clone(&worker), Rc::clone(&endpoint));
                task::spawn_local(async move { ask(&worker, &endpoint, client).await })
            });
            if server.is_none() {
                answer(&worker, 3).await;
            }
            for client in clients {
                client.await.unwrap();
            }
        });
        drop((endpoint, worker));
        server.into_iter().for_each(|it| it.join().unwrap());
    }
}

fn work_started_after_arming_wakes_the_driver(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let mut driver = Task::driving(&worker);
    let mut wakes = |what: &str, action: &mut dyn FnMut()| {
        driver.poll_until_asleep();
        action();
        assert!(driver.is_woken(), "{what} did not wake the driver");
    };
    let (mut endpoint, mut receive) = (None, None);
    wakes("connect", &mut || {
        endpoint = worker.connect(&worker.address()).ok()
    });
    let mut endpoint = endpoint.map(Rc::new);
    let same = endpoint.clone().unwrap();
    wakes("send", &mut || drop(same.send(1, vec![0; SHORT])));
    wakes("inject", &mut || {
        same.with(|it| it.inject(1, b"x").unwrap_or(()))
    });
    wakes("recv", &mut || {
        receive = Some(worker.recv(2, vec![0; SHORT]))
    });
    wakes("cancel", &mut || receive = None);
    wakes("recv_vec", &mut || {
        Task::new(async { drop(worker.recv_vec(1, 1).await) }).poll()
    });
    let kept = same.with(EndpointRef::clone);
    wakes("a kept endpoint's send", &mut || {
        kept.send(3, vec![0; 8], Notify::once(drop)).unwrap()
    });
    while kept.worker().peek(3).is_none() {
        wakes("a kept endpoint's flush", &mut || {
            kept.flush(Notify::none()).unwrap()
        });
    }
    wakes("a kept worker's receive", &mut || {
        kept.worker()
            .recv(3, vec![0; 8], Notify::once(drop))
            .unwrap();
    });
    wakes("a kept endpoint's flush", &mut || {
        kept.flush(Notify::none()).unwrap()
    });
    drop(same);
    wakes("close", &mut || endpoint = None);
}

fn an_idle_worker_sleeps_and_other_threads_wake_its_tasks(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let spell = async || {
        endpoint.flush().await.result.unwrap();
        let (event, trigger) = Event::user();
        let timer = thread::spawn(|| {
            thread::sleep(Duration::from_millis(200));
            trigger.complete(Ok(()), ());
        });
        let (mut completed, polls) = (pin!(event.completed()), Cell::new(0));
        let counted = future::poll_fn(|context| {
            polls.set(polls.get() + 1);
            completed.as_mut().poll(context)
        });
        counted.await.unwrap();
        timer.join().unwrap();
        // The driver polls this on each of its turns, of which spinning makes many thousands.
        assert!(polls.get() < 100, "{} turns while idle", polls.get());
    };
    worker.block_on(spell()).unwrap();
    on_tokio(worker.run(Idle::Tokio, spell())).unwrap();
    on_tokio(worker.run(Idle::Thread, spell())).unwrap();
}

fn operations_give_their_buffers_back(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let region = context.allocate(LONG, Access::all()).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let key = endpoint.unpack_key(&region.pack_key()).unwrap();
    let main = async {
        let bytes = vec![1; LONG];
        let start = bytes.as_ptr();
        let refused = endpoint.put(bytes, key.at(1)).await;
        assert_eq!(refused.result, Err(Error::OutOfRange));
        let mut bytes = endpoint
            .put(refused.buffer, key.at(0))
            .await
            .into_vec()
            .unwrap();
        endpoint.flush().await.result.unwrap();
        let atomic = endpoint.atomic(AtomicOp::Swap(0u32), key.at(0)).await;
        assert_eq!((atomic.result, atomic.fetched), (Ok(()), 0x0101_0101));
        bytes.fill(9);
        let bytes = endpoint.get(bytes, key.at(0)).await.into_vec().unwrap();
        assert_eq!((bytes.as_ptr(), &bytes[2..6]), (start, &[0, 0, 1, 1][..]));

        let (sent, received) = (endpoint.send(1, bytes), worker.recv_vec(1, SHORT).await);
        assert_eq!(received.result, Err(Error::Truncated));
        assert_eq!((received.len, received.message.unwrap().len), (SHORT, LONG));
        assert_eq!(sent.await.buffer.len(), LONG);
    };
    worker.block_on(main).unwrap();
}

fn a_receive_from_a_peer_that_ends_fails(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let peer = WorkerHandle::spawn(context).unwrap();
    let address = if joins_workers(context) {
        peer.address()
    } else {
        worker.address()
    };
    let endpoint = worker.connect(&address).unwrap();
    let selector = Selector::tag(1).source(endpoint.peer());
    worker.block_on(endpoint.flush()).unwrap().result.unwrap();
    let posted = worker.recv(selector, vec![0; SHORT]);
    let mut probing =
        Task::new(async { assert!(worker.recv_vec(selector, 1).await.result.is_err()) });
    probing.poll();
    match joins_workers(context) {
        true => drop(
            peer.execute(|it| it.counters())
                .wait()
                .map(|()| peer.shutdown()),
        ),
        false => endpoint.abort(),
    }
    let failed = worker.block_on(posted).unwrap();
    assert!(failed.result.is_err() && failed.buffer.len() == SHORT);
    probing.poll_if_woken();
    assert!(probing.is_done());
}

fn a_worker_has_one_driver_at_a_time(context: &Context) {
    let worker = AsyncWorker::new(context).unwrap();
    let mut driver = Task::driving(&worker);
    driver.poll();
    assert_eq!(worker.block_on(async {}).unwrap_err().kind(), Error::Busy);
    drop(driver);
    assert_eq!(worker.block_on(async { 7 }), Ok(7));
}

#[test]
fn a_short_exchange_allocates_nothing() {
    let worker = AsyncWorker::new(&crate::fixture::context(&[("TLS", "shm")])).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let main = async {
        let (mut out, mut back, mut before) = (vec![1; 8], vec![0; 8], 0);
        for round in 0..200 {
            before = if round == 100 { allocations() } else { before };
            let receive = worker.recv(1, back);
            out = endpoint.send(1, out).await.into_vec().unwrap();
            back = receive.await.into_vec().unwrap();
        }
        allocations() - before
    };
    assert_eq!(worker.block_on(main), Ok(0));
}

#[test]
fn a_request_that_finds_its_queue_full_fails_with_its_buffer() {
    let mut options = ucrux::ucp::WorkerOptions::default();
    (options.send_queue, options.receive_queue) = (1, 1);
    let context = crate::fixture::context(&[("TLS", "self")]);
    let worker = AsyncWorker::with_options(&context, &options).unwrap();
    let endpoint = worker.connect(&worker.address()).unwrap();
    let _waiting = (endpoint.send(1, vec![0; LONG]), worker.recv(2, vec![]));
    for request in [endpoint.send(1, vec![0; 8]), worker.recv(2, vec![0; 8])] {
        let context = &mut std::task::Context::from_waker(Waker::noop());
        let Poll::Ready(refused) = pin!(request).poll(context) else {
            panic!("it was accepted");
        };
        assert_eq!(
            (refused.result, refused.buffer.len()),
            (Err(Error::NoResource), 8)
        );
    }
}
