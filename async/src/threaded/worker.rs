//! The handle to a worker that has its own thread.

use std::{
    cell::Cell,
    fmt, mem,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, Mutex},
    thread::JoinHandle,
};

use ucrux_ucp::{
    Buffer, Callback, Completion, Context, Endpoint, EndpointOptions, Error, Notify, Operation,
    PeerId, Rejected, Selector, SetupError, Worker, WorkerAddress, WorkerOptions, WorkerRef,
};
use ucrux_ucs::{lock, sys::Origin};

use super::{
    EndpointHandle,
    host::{self, Host, Inbox},
};
use crate::event::{Event, EventHandler, Trigger};

/// A worker that its own thread drives, and that sleeps when idle. Any thread can use the handle,
/// and clones are the same worker. Dropping the last of them and of their endpoints and listeners
/// [shuts it down](Self::shutdown).
///
/// Operations return an [`Event`], which is *queued* until the thread has given the operation to
/// the worker, then *submitted*, and at last *complete*. Its value is the [`Completion`], with the
/// buffer, and the event's id as its context. One thread's operations start in the order of its
/// calls, and dropping an event stops nothing. A call waits while 16,384 others are queued.
#[derive(Clone)]
pub struct WorkerHandle(Arc<Owner>);

struct Owner {
    inbox: Arc<Inbox>,
    thread: Mutex<Option<JoinHandle<()>>>,
    origin: Origin,
}

impl WorkerHandle {
    /// Starts a thread with a worker on each of the context's transports.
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
        crate::allow_thread(context, "a WorkerHandle")?;
        let (inbox, thread) = host::spawn(context, options.clone())?;
        Ok(Self(Arc::new(Owner {
            inbox,
            thread: Mutex::new(Some(thread)),
            origin: Origin::current(),
        })))
    }

    /// The address to give to peers.
    pub fn address(&self) -> WorkerAddress {
        self.0.inbox.address.clone()
    }

    /// What runs the callbacks of this worker's events. With `EVENT_THREAD` off, call its
    /// [`process`](EventHandler::process).
    pub fn events(&self) -> &EventHandler {
        &self.0.inbox.events
    }

    /// Connects as [`WorkerRef::connect`] does. It waits for the progress thread, but not the peer.
    ///
    /// # Errors
    ///
    /// Also `Closed` after a shutdown, and `Busy` on the progress thread itself.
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

    fn open(
        &self,
        open: impl FnOnce(&Worker) -> Result<Endpoint, SetupError> + Send + 'static,
    ) -> Result<EndpointHandle, SetupError> {
        let (peer, key) = self.ask(|host| {
            let endpoint = open(&host.worker)?;
            Ok((endpoint.peer(), host.endpoints.insert(endpoint)))
        })?;
        Ok(EndpointHandle::new(self.clone(), peer, Some(key)))
    }

    /// The connection with `peer`, such as the source of a message. This does not keep it open.
    pub fn endpoint(&self, peer: PeerId) -> EndpointHandle {
        EndpointHandle::new(self.clone(), peer, None)
    }

    /// Posts a receive, as [`WorkerRef::recv`] does.
    pub fn recv(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
    ) -> Event<Completion> {
        let selector = selector.into();
        self.submit(
            Operation::Receive,
            buffer.into(),
            move |host, buffer, notify| host.worker.recv(selector, buffer, notify).map(drop),
        )
    }

    /// Completes `receive` as `Canceled`, unless a message has matched it by then. Wait for it to
    /// learn which.
    pub fn cancel(&self, receive: &Event<Completion>) {
        let id = receive.id();
        self.post(move |host| {
            host.worker.cancel_by_context(id);
        });
    }

    /// Does [`WorkerRef::flush`].
    pub fn flush(&self) -> Event<Completion> {
        self.submit(Operation::Flush, Buffer::default(), |host, _, notify| {
            Ok(host.worker.flush(notify)?)
        })
    }

    /// Runs `call` on the progress thread, in order with the operations: to set handlers, probe or
    /// read counters. Neither it nor a handler may wait for an event of this worker. If it panics,
    /// the event completes as `Canceled`.
    pub fn execute<T: Send + 'static>(
        &self,
        call: impl FnOnce(&WorkerRef) -> T + Send + 'static,
    ) -> Event<T> {
        self.run(|host| call(&host.worker))
    }

    /// Stops the progress thread, and then the event handler. Unfinished operations complete as
    /// `Canceled` and later ones as `Closed`, with their buffers; to lose nothing, first wait for
    /// a [`flush`](Self::flush).
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    pub(super) fn post(&self, command: impl FnOnce(&mut Host) + Send + 'static) {
        self.0.inbox.post(|host| host.map(command).unwrap_or(()));
    }

    fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Host) -> T + Send + 'static,
    ) -> Event<T> {
        self.start(|host, trigger| trigger.complete(Ok(()), call(host)))
    }

    /// Gives `work` a submitted event's trigger, on the progress thread.
    pub(super) fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Host, Trigger<T>) + Send + 'static,
    ) -> Event<T> {
        let (event, trigger) = self.0.inbox.event();
        self.0.inbox.post(|host| match host {
            Ok(host) => {
                trigger.submit();
                work(host, trigger);
            }
            Err(error) => trigger.fail(error),
        });
        event
    }

    /// Waits for `call` to run on the progress thread.
    pub(super) fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Host) -> Result<T, SetupError> + Send + 'static,
    ) -> Result<T, SetupError> {
        if self.0.inbox.is_progress_thread() {
            let message =
                "the progress thread cannot wait for itself; use the worker that it lends";
            return Err(SetupError::new(Error::Busy, message));
        }
        let event = self.run(call);
        event.wait()?;
        event.take().expect("nobody else has the event")
    }

    pub(super) fn submit(
        &self,
        operation: Operation,
        buffer: Buffer,
        start: impl FnOnce(&mut Host, Buffer, Notify) -> Result<(), Rejected> + Send + 'static,
    ) -> Event<Completion> {
        let (event, trigger) = self.0.inbox.event();
        let id = event.id();
        self.0.inbox.post(move |host| {
            // The trigger is needed again at once, whether the worker accepts or refuses.
            let trigger = Rc::new(Cell::new(Some(trigger)));
            let shared = Rc::clone(&trigger);
            let finish = move |mut completion: Completion| {
                completion.context = id;
                if let Some(trigger) = shared.take() {
                    trigger.complete(completion.result, completion);
                }
            };
            let started = match host {
                Ok(host) => start(host, buffer, Callback::new(finish.clone()).notify(id)),
                Err(error) => {
                    let mut refusal = Rejected::from(error);
                    refusal.buffer = buffer;
                    Err(refusal)
                }
            };
            match started {
                Ok(()) => trigger.set(trigger.take().inspect(|it| it.submit())),
                Err(refusal) => finish(refusal.into_completion(operation)),
            }
        });
        event
    }
}

impl Owner {
    fn shutdown(&self) {
        // A forked child has no copy of the thread, and must not wake the parent's.
        if self.origin.is_inherited() {
            return;
        }
        self.inbox.close();
        // The thread cannot wait for itself. The handler then stops with the inbox's last owner.
        if self.inbox.is_progress_thread() {
            return;
        }
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            let _ = thread.join();
            self.inbox.events.shutdown();
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shutdown();
        if self.origin.is_inherited() {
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
