//! The handle to a shared worker.

use std::{
    fmt, mem,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle, ThreadId},
};

use ucrux_ucp::{
    Buffer, Completion, Context, Counters, Endpoint, EndpointOptions, Error, Notify, Operation,
    PeerId, Rejected, Selector, SetupError, Worker, WorkerAddress, WorkerOptions, WorkerRef,
};
use ucrux_ucs::lock;

use super::{
    EndpointHandle,
    access::{self, Access},
    back_pressure::{BackPressure, Total},
    driver,
    host::{self, Host, Started},
};
use crate::event::{Abandon, Event, EventHandler, Home, Trigger};

/// A worker that any task or thread can use, and that sleeps when idle. Clones are the same worker.
/// Dropping the last of them and of their endpoints and listeners [shuts it down](Self::shutdown).
///
/// Operations start on the caller's thread, in the order of its calls, and return an [`Event`]. Await
/// that, wait for it, or give it callbacks. Its value is the [`Completion`], with the buffer, and the
/// event's id as its context. If another thread is using the worker, the operation is *queued* for the
/// task or thread that drives it, and the call does not wait.
#[derive(Clone)]
pub struct WorkerHandle(Arc<Owner>);

struct Owner {
    access: Arc<Access>,
    address: WorkerAddress,
    events: EventHandler,
    unawaited: Total,
    /// That of the progress thread. `None` if a task drives the worker.
    thread_id: Option<ThreadId>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl WorkerHandle {
    /// A worker on each of the context's transports, which a task of the current tokio runtime drives.
    /// It stops with that runtime.
    ///
    /// # Errors
    ///
    /// `Unsupported` outside a runtime, and as for [`spawn`](Self::spawn).
    ///
    /// # Panics
    ///
    /// If the runtime does not have I/O enabled.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(context: &Context) -> Result<Self, SetupError> {
        Self::on_tokio_with(context, &WorkerOptions::default())
    }

    /// Like [`on_tokio`](Self::on_tokio), with options.
    #[cfg(feature = "tokio")]
    pub fn on_tokio_with(context: &Context, options: &WorkerOptions) -> Result<Self, SetupError> {
        let (access, events) = Owner::prepare(context)?;
        let worker = Worker::with_options(context, options)?;
        let install = |worker| Owner::install(worker, Arc::clone(&access), events, None);
        let owner = driver::on_tokio(Arc::clone(&access), worker, install)?;
        Ok(Self(Arc::new(owner)))
    }

    /// A worker on each of the context's transports, which a thread of its own drives. It suits any
    /// executor, or none.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the context was opened for [`Threading::Single`](ucrux_ucp::Threading::Single).
    pub fn spawn(context: &Context) -> Result<Self, SetupError> {
        Self::spawn_with(context, &WorkerOptions::default())
    }

    /// Like [`spawn`](Self::spawn), with queues of chosen sizes. An operation that finds its queue
    /// full completes with `NoResource` and its buffer.
    pub fn spawn_with(context: &Context, options: &WorkerOptions) -> Result<Self, SetupError> {
        let (access, events) = Owner::prepare(context)?;
        let (context, options) = (context.clone(), options.clone());
        let (owner, thread) = driver::on_thread(
            Arc::clone(&access),
            move || Worker::with_options(&context, &options),
            |worker| Owner::install(worker, access, events, Some(thread::current().id())),
        )?;
        *lock(&owner.thread) = Some(thread);
        Ok(Self(Arc::new(owner)))
    }

    /// The address to give to peers.
    pub fn address(&self) -> WorkerAddress {
        self.0.address.clone()
    }

    /// What runs the callbacks of this worker's events. With `EVENT_THREAD` off, call its
    /// [`process`](EventHandler::process).
    pub fn events(&self) -> &EventHandler {
        &self.0.events
    }

    /// Connects as [`WorkerRef::connect`] does. It waits while the worker is in use, but not for the peer.
    ///
    /// # Errors
    ///
    /// Also `Closed` after a shutdown, and `Busy` inside a worker's handler or closure.
    pub fn connect(&self, address: &WorkerAddress) -> Result<EndpointHandle, SetupError> {
        self.connect_with(address, &EndpointOptions::default())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(
        &self,
        address: &WorkerAddress,
        options: &EndpointOptions,
    ) -> Result<EndpointHandle, SetupError> {
        let (address, options) = (address.clone(), options.clone());
        self.open(move |worker| worker.connect_with(&address, &options))
    }

    /// Like [`connect`](Self::connect), to a listener, as [`Worker::connect_socket`] does.
    pub fn connect_socket(
        &self,
        address: SocketAddr,
        options: &EndpointOptions,
    ) -> Result<EndpointHandle, SetupError> {
        let options = options.clone();
        self.open(move |worker| worker.connect_socket(address, &options))
    }

    /// Connects to a listener, and waits until that has accepted. Dropping the future gives up.
    ///
    /// # Errors
    ///
    /// `Unreachable` if nobody listens, and `Rejected` if the server says no.
    pub async fn dial(&self, address: SocketAddr) -> Result<EndpointHandle, SetupError> {
        let worker = self.clone();
        let dialling = self.command(&self.home(), move |host, trigger| {
            let endpoint = (host.worker).connect_socket(address, &EndpointOptions::default());
            let handle = endpoint.map(|it| EndpointHandle::owning(worker, it, &mut host.endpoints));
            trigger.complete(Ok(()), handle);
        });
        dialling.await??.connected().await
    }

    fn open(
        &self,
        open: impl FnOnce(&Worker) -> Result<Endpoint, SetupError> + Send + 'static,
    ) -> Result<EndpointHandle, SetupError> {
        let worker = self.clone();
        self.ask(|host| {
            let endpoint = open(&host.worker)?;
            Ok(EndpointHandle::owning(
                worker,
                endpoint,
                &mut host.endpoints,
            ))
        })?
    }

    /// The connection with `peer`, such as the source of a message. This does not keep it open.
    pub fn endpoint(&self, peer: PeerId) -> EndpointHandle {
        EndpointHandle::new(self.clone(), peer)
    }

    /// Posts a receive now, as [`WorkerRef::recv`] does.
    ///
    /// Dropping the event loses only the buffer. A message that has matched goes to the next receive,
    /// ahead of those that came after it.
    pub fn recv(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
    ) -> Event<Completion> {
        let selector = selector.into();
        self.submit(
            Operation::Receive,
            buffer.into(),
            move |host, buffer, notify| {
                (host.worker.recv(selector, buffer, notify)).map(Started::Receive)
            },
        )
    }

    /// Completes `receive` as `Canceled`, unless a message has matched it by then. Wait for it to
    /// learn which.
    pub fn cancel(&self, receive: &Event<Completion>) {
        let id = receive.id();
        self.post(move |host| _ = host.worker.cancel_by_context(id));
    }

    /// Does [`WorkerRef::flush`]. Dropping the event loses only its result.
    pub fn flush(&self) -> Event<Completion> {
        self.submit(Operation::Flush, Buffer::default(), |host, _, notify| {
            Ok(host.worker.flush(notify).map(|()| Started::Other)?)
        })
    }

    /// Gives `handler` the source, header and bytes of each active message for `id`. It runs on the task
    /// or thread that drives the worker, and must not wait.
    pub fn set_am_handler(
        &self,
        id: u16,
        mut handler: impl FnMut(PeerId, u64, &[u8]) + Send + 'static,
    ) {
        // The one that it replaces may be bound to the progress thread.
        self.0.access.enqueue(move |host| {
            if let Ok(host) = host {
                (host.worker).set_am_handler(id, move |it| handler(it.source(), it.header(), &it));
            }
        });
    }

    /// Gives [`WorkerRef::counters`]. It fails as [`connect`](Self::connect) does.
    pub fn counters(&self) -> Result<Counters, SetupError> {
        self.ask(|host| host.worker.counters())
    }

    /// Runs `call` on the progress thread, in order with the operations: to set handlers or probe.
    /// There, waiting for an unfinished event of this worker gives `Busy`. If it panics, the event
    /// completes as `Canceled`. Dropping the event loses only the result.
    ///
    /// A worker that tokio drives has no such thread, and gives `Unsupported`.
    pub fn execute<T: Send + 'static>(
        &self,
        call: impl FnOnce(&WorkerRef) -> T + Send + 'static,
    ) -> Event<T> {
        if self.is_on_tokio() {
            tracing::error!("execute needs a progress thread; make the worker with `spawn`");
            let (event, trigger) = self.home().event();
            trigger.fail(Error::Unsupported);
            return event;
        }
        self.enqueue(|host| call(&host.worker))
    }

    /// Stops the worker. Unfinished operations complete as `Canceled` and later ones as `Closed`, with
    /// their buffers; to lose nothing, first wait for a [`flush`](Self::flush). It waits for a progress
    /// thread and the event handler to end, but not for a tokio task.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    pub(super) fn home<T: Send + 'static>(&self) -> Home<T> {
        home(&self.0.events, self.0.thread_id)
    }

    pub(super) fn is_on_tokio(&self) -> bool {
        self.0.thread_id.is_none()
    }

    pub(super) fn access(&self) -> &Arc<Access> {
        &self.0.access
    }

    pub(super) fn unawaited(&self) -> &Total {
        &self.0.unawaited
    }

    pub(super) fn post(&self, command: impl FnOnce(&mut Host) + Send + 'static) {
        self.0.access.post(command);
    }

    /// Gives `work` the trigger of an event of `home`, in order with the operations.
    pub(super) fn command<T: Send + 'static>(
        &self,
        home: &Home<T>,
        work: impl FnOnce(&mut Host, Trigger<T>) + Send + 'static,
    ) -> Event<T> {
        let (event, trigger) = home.event();
        let command = submitting(trigger, work);
        if let Err(command) = (self.0.access).try_call(command, |it, host| it(Ok(host))) {
            self.0.access.enqueue(command);
        }
        event
    }

    /// Has the driver run `call`.
    fn enqueue<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Host) -> T + Send + 'static,
    ) -> Event<T> {
        let (event, trigger) = self.home().event();
        let work = |host: &mut Host, trigger: Trigger<T>| trigger.complete(Ok(()), call(host));
        self.0.access.enqueue(submitting(trigger, work));
        event
    }

    /// Runs `call` before it returns, in order with the operations.
    pub(super) fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Host) -> T + Send + 'static,
    ) -> Result<T, SetupError> {
        let access = &self.0.access;
        // Two handlers that each waited for the other's worker would wait for ever.
        if access.is_held_by_this_thread() || (self.is_on_tokio() && access::is_in_any_worker()) {
            let message = "a worker's handler or closure cannot wait for a worker; make this \
                           call elsewhere";
            return Err(SetupError::new(Error::Busy, message));
        }
        if self.is_on_tokio() {
            return Ok(access.wait_and_call(call)?);
        }
        access.try_call(call, |it, host| it(host)).or_else(|call| {
            let event = self.enqueue(call);
            event.wait()?;
            Ok(event.take().expect("nobody else has the event"))
        })
    }

    pub(super) fn submit(
        &self,
        operation: Operation,
        buffer: Buffer,
        start: impl FnOnce(&mut Host, Buffer, Notify) -> Result<Started, Rejected> + Send + 'static,
    ) -> Event<Completion> {
        let access = &self.0.access;
        let direct = access.try_call((buffer, start), |(buffer, start), host| {
            let (event, trigger) = host.spares.next();
            host.start((operation, buffer), trigger, start);
            event
        });
        direct.unwrap_or_else(|(buffer, start)| {
            let (event, trigger) = operations_home(self.home(), access).event();
            access.enqueue(move |host| match host {
                // It would take a message only to put it back, and those copies could fall ever further
                // behind a task that keeps trying.
                Ok(_) if operation == Operation::Receive && trigger.is_abandoned() => {}
                Ok(host) => {
                    trigger.submit();
                    host.start((operation, buffer), trigger, start);
                }
                Err(error) => {
                    let mut refusal = Rejected::from(error);
                    refusal.buffer = buffer;
                    host::refuse(operation, refusal, trigger);
                }
            });
            event
        })
    }
}

/// A command that gives `work` the trigger once it is submitted, and fails it if the worker has stopped.
fn submitting<T: Send + 'static>(
    trigger: Trigger<T>,
    work: impl FnOnce(&mut Host, Trigger<T>) + Send + 'static,
) -> impl FnOnce(Result<&mut Host, Error>) + Send + 'static {
    |host| match host {
        Ok(host) => {
            trigger.submit();
            work(host, trigger);
        }
        Err(error) => trigger.fail(error),
    }
}

fn home<T: Send + 'static>(events: &EventHandler, thread: Option<ThreadId>) -> Home<T> {
    let mut home = events.home();
    home.thread = thread;
    home
}

fn operations_home(mut home: Home<Completion>, access: &Arc<Access>) -> Home<Completion> {
    home.on_abandon = Some(Arc::clone(access) as _);
    home
}

impl Abandon<Completion> for Access {
    fn abandon(&self, id: u64, value: Option<Completion>) {
        match value {
            None => self.post(move |host| host.abandon(id)),
            Some(it) if it.message.is_some() => self.post(|host| host.put_back(it)),
            Some(_) => {}
        }
    }
}

impl Owner {
    fn prepare(context: &Context) -> Result<(Arc<Access>, EventHandler), SetupError> {
        crate::allow_threads(context, "a WorkerHandle")?;
        let settings = context.transports().config().read()?;
        Ok((Arc::new(Access::new()), EventHandler::new(&settings)))
    }

    fn install(
        worker: Worker,
        access: Arc<Access>,
        events: EventHandler,
        thread_id: Option<ThreadId>,
    ) -> Self {
        let (address, unawaited) = (worker.address(), Total::default());
        let home = operations_home(home(&events, thread_id), &access);
        access.install(Host::new(
            worker,
            home,
            BackPressure::new(unawaited.clone()),
        ));
        Self {
            access,
            address,
            events,
            unawaited,
            thread_id,
            thread: Mutex::default(),
        }
    }

    fn shutdown(&self) {
        // A forked child has no copy of the driver, and must not wake the parent's.
        if self.access.is_inherited() {
            return;
        }
        self.access.close();
        // The progress thread needs the lock to end, and cannot wait for itself.
        if self.access.is_held_by_this_thread() || self.thread_id == Some(thread::current().id()) {
            return;
        }
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            let _ = thread.join();
            self.events.shutdown();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shutdown();
        if self.access.is_inherited() {
            mem::forget(mem::take(&mut self.thread));
        }
    }
}

impl fmt::Debug for WorkerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerHandle")
            .field(&self.address())
            .finish()
    }
}
