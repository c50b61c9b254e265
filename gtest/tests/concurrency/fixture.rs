//! Contexts, a deadline, and an executor that the test steps by hand.

use std::{
    future::pending,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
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
    ucp::{AsyncWorker, Context, EndpointHandle, Features, WorkerHandle},
};

pub(crate) const LOOPBACK: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0));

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

/// Runs `case` as a task of a multi-threaded runtime, which also shows that it is `Send`.
pub(crate) fn on_threads(case: impl Future<Output = ()> + Send + 'static) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(3).enable_all().build().unwrap();
    let outcome = runtime.block_on(runtime.spawn(case));
    outcome.unwrap_or_else(|it| panic::resume_unwind(it.into_panic()));
}

/// One end of a connection between workers that tokio drives.
pub(crate) struct Side {
    pub(crate) context: Context,
    pub(crate) worker: WorkerHandle,
    pub(crate) endpoint: EndpointHandle,
}

impl Side {
    /// A client and a server, which have met at a listener.
    pub(crate) async fn pair(context: &Context) -> [Self; 2] {
        let [ours, theirs] = [(); 2].map(|()| WorkerHandle::on_tokio(context).unwrap());
        let listener = theirs.listen(LOOPBACK, &Default::default()).unwrap();
        let (client, server) = tokio::join!(ours.dial(listener.address()), listener.accept());
        [(ours, client.unwrap()), (theirs, server.unwrap())].map(|(worker, endpoint)| Self {
            context: context.clone(),
            worker,
            endpoint,
        })
    }

    pub(crate) fn counter(&self, name: &str) -> u64 {
        self.worker.counters().unwrap().get(name).unwrap()
    }
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    let end = std::time::Instant::now() + deadline();
    while !condition() {
        assert!(std::time::Instant::now() < end, "the wait timed out");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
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
