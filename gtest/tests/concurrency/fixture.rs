//! Contexts, a deadline, and an executor that the test steps by hand.

use std::{
    future::pending,
    panic,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    task::{self, Poll, Wake, Waker},
    thread,
    time::Duration,
};

use ucrux::{
    config::Config,
    ucp::{AsyncWorker, Context, Features},
};

pub(crate) fn context(settings: &[(&str, &str)]) -> Context {
    let mut config = Config::default();
    config.set("RNDV_THRESH", "64k").set("TCP_LINGER", "10ms");
    for (name, value) in settings {
        config.set(name, value);
    }
    Context::new(&ucrux::builder().config(config).build().unwrap()).unwrap()
}

/// Whether two workers can talk, or only one to itself.
pub(crate) fn joins_workers(context: &Context) -> bool {
    (context.offer().provides.features).contains(Features::INTER_PROCESS)
}

/// How long any one wait may take.
pub(crate) fn deadline() -> Duration {
    Duration::from_secs(std::env::var("GTEST_DEADLINE").map_or(30, |it| it.parse().unwrap()))
}

/// Fails a case that hangs, as one does that loses a wake-up.
pub(crate) fn bounded(case: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _alive = alive;
        case();
    });
    let outcome = ended.recv_timeout(4 * deadline());
    assert_ne!(outcome, Err(RecvTimeoutError::Timeout), "the case hangs");
    thread.join().unwrap_or_else(|it| panic::resume_unwind(it));
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A future with a waker of its own.
pub(crate) struct Task<'a> {
    future: Option<Pin<Box<dyn Future<Output = ()> + 'a>>>,
    woken: Arc<Flag>,
}

impl<'a> Task<'a> {
    pub(crate) fn new(future: impl Future<Output = ()> + 'a) -> Self {
        Self {
            future: Some(Box::pin(future)),
            woken: Arc::new(Flag(true.into())),
        }
    }

    /// Drives `worker` with a reactor that never wakes it.
    pub(crate) fn driving(worker: &'a AsyncWorker) -> Self {
        Self::new(async { worker.run_with(|_| Poll::Pending, pending()).await.unwrap() })
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.future.is_none()
    }

    pub(crate) fn poll(&mut self) {
        self.woken.0.store(false, SeqCst);
        let waker = Waker::from(Arc::clone(&self.woken));
        let context = &mut task::Context::from_waker(&waker);
        (self.future).take_if(|future| future.as_mut().poll(context).is_ready());
    }

    pub(crate) fn poll_if_woken(&mut self) {
        if self.is_woken() {
            self.poll();
        }
    }

    pub(crate) fn poll_until_asleep(&mut self) {
        self.poll();
        while self.is_woken() {
            thread::yield_now();
            self.poll();
        }
    }
}
