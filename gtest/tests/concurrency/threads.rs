//! Handles, the progress thread and events.

use std::{
    sync::{Arc, Barrier, mpsc},
    thread,
};

use ucrux::ucp::{
    Access, AsyncWorker, AtomicOp, Completion, Context, EndpointHandle, Envelope, Error, Hints,
    Idle, Level, Page, Threading, WorkerHandle, WorkerOptions,
    event::{Event, EventHandler, State},
    query,
};

use crate::{
    fixture::{bounded, context, joins_workers},
    heap::{LONG, SHORT},
};

crate::on_each_transport! {
    many_threads_submit_and_each_keeps_its_order,
    an_event_passes_through_its_states,
    remote_memory_and_active_messages_work,
    shutdown_completes_everything_with_its_buffer,
}

const _: () = {
    const fn is_shared<T: Send + Sync>() {}
    is_shared::<(
        WorkerHandle,
        EndpointHandle,
        Event<Completion>,
        EventHandler,
    )>();
};

/// A sender, its endpoint, and the receiver.
fn connected(context: &Context) -> (WorkerHandle, EndpointHandle, WorkerHandle) {
    let sender = WorkerHandle::spawn(context).unwrap();
    let receiver = match joins_workers(context) {
        true => WorkerHandle::spawn(context).unwrap(),
        false => sender.clone(),
    };
    let endpoint = sender.connect(&receiver.address()).unwrap();
    (sender, endpoint, receiver)
}

fn shm() -> WorkerHandle {
    WorkerHandle::spawn(&context(&[("TLS", "shm")])).unwrap()
}

fn finish(event: Event<Completion>) -> Completion {
    event.wait().unwrap();
    event.take().unwrap()
}

fn many_threads_submit_and_each_keeps_its_order(context: &Context) {
    let (sender, endpoint, receiver) = connected(context);
    let (endpoint, receiver) = (&endpoint, &receiver);
    let message = |index: u8| vec![index; if index % 50 == 7 { LONG } else { SHORT }];
    thread::scope(|scope| {
        for tag in 0..4 {
            scope.spawn(move || {
                let sends: Vec<_> = (0..100).map(|it| endpoint.send(tag, message(it))).collect();
                sends.iter().for_each(|it| it.wait().unwrap());
            });
            scope.spawn(move || {
                for index in 0..100 {
                    let received = finish(receiver.recv(tag, message(index).repeat(2)));
                    assert_eq!(received.into_vec().unwrap(), message(index));
                }
            });
        }
    });
    assert!(!sender.events().has_thread());
}

fn an_event_passes_through_its_states(context: &Context) {
    let (sender, endpoint, receiver) = connected(context);
    let (resume, paused) = mpsc::channel::<()>();
    sender.execute(move |_| paused.recv());
    let event = endpoint.send_at(Level::Matched, 1, vec![7; SHORT]);
    let (tell, told) = mpsc::channel();
    let report = move |event: &Event<Completion>| {
        let thread = thread::current().name().map(String::from);
        tell.send((event.state(), thread.unwrap())).unwrap();
    };
    event.on_submitted(report.clone());
    event.on_complete(report);
    assert_eq!(event.state(), State::Queued);
    drop(resume);
    assert_eq!(told.recv(), Ok((State::Submitted, "ucrux-events".into())));
    finish(receiver.recv(1, vec![0; SHORT]));
    assert_eq!(told.recv(), Ok((State::Complete, "ucrux-events".into())));
    assert_eq!(finish(event).into_vec().unwrap(), [7; SHORT]);
}

fn remote_memory_and_active_messages_work(context: &Context) {
    let (sender, endpoint, receiver) = connected(context);
    let region = context.allocate(64, Access::all()).unwrap();
    let key = endpoint.unpack_key(&region.pack_key()).unwrap();
    finish(endpoint.put(vec![1; 8], key.at(0)));
    finish(endpoint.flush());
    let swapped = finish(endpoint.atomic(AtomicOp::Swap(0u32), key.at(4)));
    assert_eq!(swapped.fetched, 0x0101_0101);
    let notice = Some(Envelope::tagged(1));
    endpoint.put_pages(vec![2, 3], key.at(0), [Page::new(1, 5, 1)], notice);
    finish(receiver.recv(1, Vec::new()));
    let got = finish(endpoint.get(vec![9; 6], key.at(0)));
    assert_eq!(got.into_vec().unwrap(), [1, 1, 1, 1, 0, 3]);
    let got = finish(endpoint.get_pages(vec![9; 2], key.at(0), [Page::new(1, 5, 1)], None));
    assert_eq!(got.buffer.into_vec(), [9, 3]);
    assert_eq!(
        endpoint.put(vec![0; 65], key.at(0)).wait(),
        Err(Error::OutOfRange)
    );

    let (tell, told) = mpsc::channel();
    let handler =
        move |it: ucrux::ucp::ActiveMessage<'_>| tell.send((it.header(), it.len())).unwrap();
    (receiver.execute(|it| it.set_am_handler(3, handler)).wait()).unwrap();
    endpoint.am_send(3, 42, vec![0; LONG]);
    assert_eq!(told.recv(), Ok((42, LONG)));
    finish(sender.flush());
    finish(endpoint.close());
}

fn shutdown_completes_everything_with_its_buffer(context: &Context) {
    let (sender, endpoint, _receiver) = connected(context);
    let unfinished = [
        endpoint.send(1, vec![7; LONG]),
        sender.recv(2, vec![7; LONG]),
    ];
    let (tell, told) = mpsc::channel();
    for (event, tell) in unfinished.into_iter().zip([tell.clone(), tell]) {
        event.on_complete(move |it| tell.send(it.take().unwrap()).unwrap());
    }
    sender.shutdown();
    let ended = told.try_iter().map(|it| (it.result, it.buffer.len()));
    assert_eq!(ended.collect::<Vec<_>>(), [(Err(Error::Canceled), LONG); 2]);
    assert_eq!(
        (sender.events().has_thread(), sender.events().held()),
        (false, 0)
    );

    let late = endpoint.send(1, vec![7; SHORT]);
    assert_eq!(late.result(), Some(Err(Error::Closed)));
    assert_eq!(late.take().unwrap().buffer.len(), SHORT);
    assert_eq!(
        sender.connect(&sender.address()).unwrap_err().kind(),
        Error::Closed
    );
}

#[test]
fn without_the_event_thread_callbacks_wait_for_process() {
    bounded(|| {
        let worker =
            WorkerHandle::spawn(&context(&[("TLS", "shm"), ("EVENT_THREAD", "n")])).unwrap();
        let (other, receive) = (worker.recv(1, vec![0; 8]), worker.recv(1, vec![0; 8]));
        let (tell, told) = mpsc::channel();
        receive.on_complete(move |_| tell.send(thread::current().id()).unwrap());
        worker.cancel(&receive);
        assert_eq!(
            (receive.wait(), other.result()),
            (Err(Error::Canceled), None)
        );
        assert!(told.try_recv().is_err() && !worker.events().has_thread());
        assert_eq!(worker.events().process(), 1);
        assert_eq!(told.try_recv(), Ok(thread::current().id()));
    });
}

#[test]
fn the_progress_thread_survives_a_panic_and_never_waits_for_itself() {
    bounded(|| {
        let worker = shm();
        let panicked: Event<()> = worker.execute(|_| panic!("on purpose"));
        assert_eq!(panicked.wait(), Err(Error::Canceled));
        let same = worker.clone();
        let nested = worker.execute(move |it| same.connect(&it.address()).unwrap_err().kind());
        assert_eq!((nested.wait(), nested.take()), (Ok(()), Some(Error::Busy)));
        let same = worker.clone();
        let nested = worker.execute(move |_| same.flush().wait());
        assert_eq!(
            (nested.wait(), nested.take()),
            (Ok(()), Some(Err(Error::Busy)))
        );
    });
}

#[test]
fn the_last_handle_may_be_dropped_on_either_of_its_threads() {
    bounded(|| {
        for on_event_thread in [false, true] {
            let worker = shm();
            let unfinished = worker.recv(1, vec![0; 8]);
            let (resume, paused) = mpsc::channel::<()>();
            let pause = worker.execute(move |_| paused.recv());
            let last = worker.clone();
            match on_event_thread {
                true => pause.on_complete(move |_| drop(last)),
                false => drop(worker.execute(move |_| drop(last))),
            }
            drop(worker);
            drop(resume);
            assert_eq!(unfinished.wait(), Err(Error::Canceled));
        }
    });
}

#[test]
fn a_call_does_not_wait_for_a_worker_that_is_in_use() {
    bounded(|| {
        let mut options = WorkerOptions::default();
        options.receive_queue = 20_000;
        let worker = WorkerHandle::spawn_with(&context(&[("TLS", "self")]), &options).unwrap();
        let (resume, paused) = mpsc::channel::<()>();
        worker.execute(move |_| paused.recv());
        let _posted: Vec<_> = (0..20_000).map(|_| worker.recv(1, vec![])).collect();
        let last = worker.recv(1, vec![0; 8]);
        assert_eq!(last.state(), State::Queued);
        drop(resume);
        assert_eq!(last.wait(), Err(Error::NoResource));
        assert_eq!(last.take().unwrap().buffer.len(), 8);
    });
}

#[test]
fn progress_threads_that_call_each_other_do_not_deadlock() {
    bounded(|| {
        let (workers, both) = ([(); 2].map(|()| shm()), Arc::new(Barrier::new(2)));
        let calls = [0, 1].map(|from| {
            let (other, both) = (workers[1 - from].clone(), Arc::clone(&both));
            workers[from].execute(move |_| {
                both.wait();
                let flush = other.flush();
                both.wait();
                flush
            })
        });
        for call in calls {
            call.wait().unwrap();
            finish(call.take().unwrap());
        }
    });
}

#[test]
fn a_context_for_single_threads_starts_none() {
    let transports = context(&[("TLS", "self")]).transports().clone();
    for threading in [Threading::Single, Threading::Multiple] {
        let mut hints = Hints::default();
        hints.threading = threading;
        let offer = query(&transports, &hints).unwrap().remove(0);
        assert_eq!(offer.provides.threading, threading);
        let context = Context::open(&transports, &offer).unwrap();
        let worker = AsyncWorker::new(&context).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let watched = runtime.block_on(worker.run(Idle::Thread, async {}));
        for outcome in [WorkerHandle::spawn(&context).map(drop), watched] {
            let refusal = outcome
                .err()
                .map(|it| (it.kind(), it.to_string().contains("threading")));
            let expected = (threading == Threading::Single).then_some((Error::Unsupported, true));
            assert_eq!(refusal, expected);
        }
    }
}
