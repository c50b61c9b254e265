use std::{
    fs,
    pin::pin,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use ucrux_config::Config;

use super::*;
use ucrux_ucs::{Error, lock};

const DEADLINE: Duration = Duration::from_secs(30);

fn threaded() -> EventHandler {
    EventHandler::new(&EventSettings::default())
}

fn manual() -> EventHandler {
    let config = Config::from_vars([("UCRUX_EVENT_THREAD", "n")]).unwrap();
    EventHandler::new(&config.read().unwrap())
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "the wait timed out");
        thread::sleep(Duration::from_millis(1));
    }
}

fn wait_for_sleep_on<T: Send + 'static>(event: &Event<T>, handler: &EventHandler) {
    let awaited = || Some(lock(&handler.registry.table).awaited.as_ref()?.id());
    wait_until(|| awaited() == Some(event.id()));
}

/// Which callbacks ran.
struct Log(Sender<&'static str>, Receiver<&'static str>);

impl Log {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self(sender, receiver)
    }

    fn note<T>(&self, name: &'static str) -> impl FnOnce(&Event<T>) + Send + use<T> {
        let sender = self.0.clone();
        move |_| sender.send(name).unwrap()
    }

    fn next(&self) -> &'static str {
        self.1.recv_timeout(DEADLINE).unwrap()
    }

    fn so_far(&self) -> Vec<&'static str> {
        self.1.try_iter().collect()
    }
}

#[test]
fn the_first_registration_that_must_wait_starts_the_thread() {
    let handler = threaded();
    let (event, trigger) = handler.event();
    assert!(!handler.has_thread());
    let (tell, told) = mpsc::channel();
    event.on_complete(move |_| tell.send(thread::current()).unwrap());
    assert!(handler.has_thread());
    trigger.complete(Ok(()), ());
    let runner = told.recv_timeout(DEADLINE).unwrap();
    assert_eq!(runner.name(), Some("ucrux-events"));
}

#[test]
fn a_state_already_reached_needs_no_thread() {
    let (handler, log) = (threaded(), Log::new());
    let (event, trigger) = handler.event();
    trigger.submit();
    event.on_submitted(log.note("submitted"));
    trigger.complete(Ok(()), ());
    event.on_complete(log.note("complete"));
    assert_eq!(log.so_far(), ["submitted", "complete"]);
    assert_eq!((handler.has_thread(), handler.held()), (false, 0));
}

#[test]
fn the_user_runs_the_callbacks_of_a_user_event() {
    let (event, trigger) = Event::user();
    let (tell, told) = mpsc::channel();
    event.on_complete(move |it| tell.send((thread::current().id(), it.take())).unwrap());
    trigger.submit();
    assert!(told.try_recv().is_err());
    trigger.complete(Ok(()), 7);
    assert_eq!(told.try_recv(), Ok((thread::current().id(), Some(7))));
}

#[test]
fn each_callback_runs_once_at_its_state_when_processed() {
    let (handler, log) = (manual(), Log::new());
    let (event, trigger) = handler.event();
    event.on_complete(log.note("first"));
    event.clone().on_complete(log.note("second"));
    event.on_submitted(log.note("submitted"));
    assert_eq!((handler.has_thread(), handler.held()), (false, 1));
    assert_eq!((event.state(), handler.process()), (State::Queued, 0));

    trigger.submit();
    trigger.submit();
    assert!(log.so_far().is_empty());
    assert_eq!((event.state(), handler.process()), (State::Submitted, 1));
    assert_eq!((log.so_far(), handler.held()), (vec!["submitted"], 1));

    trigger.complete(Err(Error::Io), ());
    event.on_complete(log.note("late"));
    assert_eq!((handler.process(), handler.process()), (3, 0));
    assert_eq!(log.so_far(), ["first", "second", "late"]);
    assert_eq!((event.result(), handler.held()), (Some(Err(Error::Io)), 0));
}

#[test]
fn an_event_is_held_exactly_while_it_has_callbacks() {
    let (handler, log, value) = (manual(), Log::new(), Arc::new(()));
    let (event, trigger) = handler.event();
    event.on_submitted(log.note("submitted"));
    trigger.submit();
    assert_eq!((handler.process(), handler.held()), (1, 0));

    event.on_complete(log.note("complete"));
    drop(event);
    trigger.complete(Ok(()), Arc::clone(&value));
    assert_eq!(Arc::strong_count(&value), 2);
    assert_eq!((handler.process(), Arc::strong_count(&value)), (1, 1));
}

#[test]
fn a_pass_takes_the_oldest_event_first() {
    let (handler, log) = (manual(), Log::new());
    let (old, young) = (handler.event::<()>(), handler.event::<()>());
    young.0.on_complete(log.note("young"));
    old.0.on_complete(log.note("old"));
    drop((young, old));
    handler.process();
    assert_eq!(log.so_far(), ["old", "young"]);
}

#[test]
fn a_pass_returns_the_oldest_event_that_still_has_callbacks() {
    let handler = Arc::new(manual());
    let oldest = {
        let handler = Arc::clone(&handler);
        move || handler.registry.pass().oldest.map(|it| it.id())
    };
    let [_bare, first, second, third] = [(); 4].map(|()| handler.event::<()>());
    assert_eq!(oldest(), None);
    third.0.on_complete(|_| {});
    first.0.on_submitted(|_| {});
    let (tell, told) = mpsc::channel();
    let nested = oldest.clone();
    second.0.on_complete(move |_| tell.send(nested()).unwrap());
    assert_eq!(oldest(), Some(first.0.id()));

    first.1.submit();
    assert_eq!(oldest(), Some(second.0.id()), "the first has none left");
    drop(second.1);
    assert_eq!(oldest(), Some(third.0.id()));
    assert_eq!(
        told.try_recv(),
        Ok(Some(third.0.id())),
        "while its last ran"
    );
    drop(third.1);
    assert_eq!(oldest(), None);
}

#[test]
fn the_thread_moves_to_whichever_event_is_oldest() {
    let handler = threaded();
    let [old, young] = [(); 2].map(|()| handler.event::<()>());
    young.0.on_complete(|_| {});
    wait_for_sleep_on(&young.0, &handler);
    old.0.on_complete(|_| {});
    wait_for_sleep_on(&old.0, &handler);
    drop(old);
    wait_for_sleep_on(&young.0, &handler);
}

#[test]
fn it_sleeps_on_the_oldest_event_and_wakes_for_new_work() {
    let (handler, log) = (threaded(), Log::new());
    let (oldest, trigger) = handler.event();
    let (tell, told) = mpsc::channel();
    oldest.on_submitted(move |_| tell.send(fs::canonicalize("/proc/thread-self")).unwrap());
    oldest.on_complete(log.note("oldest"));
    trigger.submit();
    let task = told.recv_timeout(DEADLINE).unwrap().unwrap();
    // A thread that spins is never sleeping, and one that polls keeps switching.
    let status = || {
        let status = fs::read_to_string(task.join("status")).unwrap();
        let is_wanted = |line: &&str| line.starts_with("State") || line.contains("ctxt_switches");
        status.lines().filter(is_wanted).collect::<String>()
    };
    wait_until(|| {
        let before = status();
        thread::sleep(Duration::from_millis(100));
        before.contains("sleeping") && before == status()
    });

    let (younger, overtake) = handler.event();
    younger.on_complete(log.note("younger"));
    overtake.complete(Ok(()), ());
    assert_eq!(log.next(), "younger");
    wait_for_sleep_on(&oldest, &handler);
    trigger.complete(Ok(()), ());
    assert_eq!(log.next(), "oldest");
    wait_until(|| handler.held() == 0);
}

#[test]
fn shutdown_wakes_it_and_releases_unfinished_events() {
    let (handler, log) = (threaded(), Log::new());
    let (event, trigger) = handler.event();
    event.on_complete(log.note("before"));
    wait_for_sleep_on(&event, &handler);
    handler.shutdown();
    event.on_complete(log.note("after"));
    assert_eq!((handler.has_thread(), handler.held()), (false, 0));
    assert!(log.so_far().is_empty());
    trigger.complete(Ok(()), ());
    assert_eq!(log.so_far(), ["before", "after"]);
}

#[test]
fn shutdown_makes_a_last_pass() {
    let (handler, log) = (manual(), Log::new());
    let (event, trigger) = handler.event();
    event.on_complete(log.note("due"));
    trigger.complete(Ok(()), ());
    drop(handler);
    assert_eq!(log.so_far(), ["due"]);
}

#[test]
fn a_callback_may_shut_down_and_the_thread_makes_the_last_pass() {
    let (handler, log) = (Arc::new(threaded()), Log::new());
    let ((first, start), (second, finish)) = (handler.event(), handler.event());
    second.on_complete(log.note("due"));
    let same = Arc::clone(&handler);
    first.on_complete(move |_| {
        finish.complete(Ok(()), ());
        same.shutdown();
    });
    start.complete(Ok(()), ());
    assert_eq!((log.next(), handler.held()), ("due", 0));
}

#[test]
fn a_dropped_trigger_cancels_and_a_panic_stops_no_other_callback() {
    let (handler, log) = (threaded(), Log::new());
    let (event, trigger) = handler.event::<()>();
    event.on_submitted(|_| panic!("on purpose"));
    let nested = log.note("nested");
    event.on_complete(|event| event.on_complete(nested));
    assert_eq!(event.wait_timeout(Duration::from_millis(1)), None);
    drop(trigger);
    assert_eq!((event.wait(), event.take()), (Err(Error::Canceled), None));
    assert_eq!(log.next(), "nested");
}

#[test]
fn completion_wakes_a_task_once() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let count = Arc::new(Count(AtomicUsize::new(0)));
    let waker = Waker::from(Arc::clone(&count));
    let (event, trigger) = Event::user();
    let mut future = pin!(event.completed());
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    assert_eq!((poll(), poll()), (Poll::Pending, Poll::Pending));
    trigger.complete(Ok(()), ());
    assert_eq!((count.0.load(SeqCst), poll()), (1, Poll::Ready(Ok(()))));
}

#[test]
fn races_with_completion_and_shutdown_lose_no_callback() {
    const EVENTS: usize = 200;
    for _ in 0..30 {
        let (handler, ran, start) = (threaded(), Arc::new(AtomicUsize::new(0)), Barrier::new(3));
        let (events, triggers): (Vec<_>, Vec<_>) = (0..EVENTS).map(|_| handler.event()).unzip();
        let counting = |state| {
            let ran = Arc::clone(&ran);
            move |event: &Event<()>| {
                ran.fetch_add(usize::from(event.state() >= state), SeqCst);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                start.wait();
                for event in &events {
                    event.on_complete(counting(State::Complete));
                    event.on_submitted(counting(State::Submitted));
                }
            });
            scope.spawn(|| {
                start.wait();
                for trigger in triggers {
                    trigger.submit();
                    trigger.complete(Ok(()), ());
                }
            });
            start.wait();
            events[EVENTS / 2].wait().unwrap();
            handler.shutdown();
        });
        assert_eq!((ran.load(SeqCst), handler.held()), (2 * EVENTS, 0));
    }
}
