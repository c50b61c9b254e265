//! The check of one transport on one device.

use std::time::{Duration, Instant};

use ucrux::{
    config::Config,
    ucp::{
        AtomicOp, Buffer, Completion, CompletionQueue, Endpoint, EndpointOptions, EndpointState,
        Error, Method, Notify, Operation, RemoteKey, Selector, SetupError, Worker, WorkerAddress,
    },
};

use super::{
    control::{Control, Device, Line, Offer},
    open_worker,
};

pub(super) const TAG: u64 = 1;
pub(super) const LONGEST: usize = 2 << 20;
/// These take each protocol: a short packet, several, and a rendezvous.
const LENGTHS: [usize; 5] = [1, 200, 8000, 100_000, LONGEST];

type Result<T> = std::result::Result<T, SetupError>;

pub(super) struct Trial {
    worker: Worker,
    address: WorkerAddress,
    endpoint: Endpoint,
    deadline: Instant,
}

fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| SetupError::new(Error::Protocol, otherwise))
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + len) % 251) as u8).collect()
}

impl Trial {
    /// Gives what has passed, or else the step that has failed and why.
    pub(super) fn run(
        config: &Config,
        device: &Device,
        control: &Control,
        time: Duration,
    ) -> std::result::Result<String, (&'static str, SetupError)> {
        let (during, deadline) = (|step| move |error| (step, error), Instant::now() + time);
        let worker = open_worker(config, device).map_err(during("opening"))?;
        let offer = ask(control, device, deadline).map_err(during("opening on the other side"))?;
        let mut trial = Self::connect(worker, &offer, deadline).map_err(during("connecting"))?;
        (LENGTHS.into_iter().try_for_each(|len| trial.echo(len))).map_err(during("messages"))?;
        let key = trial
            .access_memory(&offer.key)
            .map_err(during("remote memory"))?;
        trial.apply_atomics(&key).map_err(during("atomics"))?;
        let [memory, atomics] =
            [Operation::Put, Operation::Atomic].map(|it| match trial.endpoint.path_to(&key, it) {
                Some(path) if path.method == Method::Direct => "",
                _ => " (in packets)",
            });
        trial
            .recover(&offer.revoked_key, control)
            .map_err(during("recovery"))?;
        Ok(format!(
            "messages, remote memory{memory}, atomics{atomics}, recovery"
        ))
    }

    fn connect(worker: Worker, offer: &Offer, deadline: Instant) -> Result<Self> {
        // Each failure is told by the step that meets it.
        worker.set_error_handler(|_, _| {});
        let address = WorkerAddress::from_bytes(&offer.address)?;
        let endpoint = worker.connect(&address)?;
        let trial = Self {
            worker,
            address,
            endpoint,
            deadline,
        };
        trial.wait_until(|| trial.endpoint.state() != EndpointState::Connecting)?;
        trial.endpoint.failure().map_or(Ok(trial), Err)
    }

    fn wait_until(&self, is_done: impl Fn() -> bool) -> Result<()> {
        while !is_done() {
            if Instant::now() > self.deadline {
                let waits = self
                    .worker
                    .report()
                    .peers
                    .into_iter()
                    .flat_map(|it| it.waits);
                let waits: String = waits.map(|it| format!("; {it}")).collect();
                return Err(SetupError::new(
                    Error::TimedOut,
                    format_args!("it has not finished in time{waits}"),
                ));
            }
            if self.worker.progress() == 0 && !is_done() {
                self.worker.wait(Some(Duration::from_millis(10)))?;
            }
        }
        Ok(())
    }

    /// Starts an operation, and gives its successful completion.
    fn complete<T, E: Into<Error>>(
        &self,
        start: impl FnOnce(Notify) -> std::result::Result<T, E>,
    ) -> Result<Completion> {
        let queue = CompletionQueue::new(1);
        let explain = |error: Error| self.endpoint.failure().unwrap_or(error.into());
        start(queue.notify(0)).map_err(|it| explain(it.into()))?;
        self.wait_until(|| !queue.is_empty())?;
        let completion = queue.pop().expect("it has come");
        completion.result.map_err(explain).map(|()| completion)
    }

    fn echo(&self, len: usize) -> Result<()> {
        self.complete(|it| self.endpoint.send(TAG, pattern(len), it))?;
        let selector = Selector::tag(TAG).source(self.endpoint.peer());
        let echo = self.complete(|it| self.worker.recv(selector, Buffer::up_to(LONGEST), it))?;
        ensure(
            echo.into_vec()? == pattern(len),
            "a message has come back with other bytes",
        )
    }

    fn access_memory(&self, key: &[u8]) -> Result<RemoteKey> {
        let key = self.endpoint.unpack_key(key)?;
        for len in LENGTHS {
            self.complete(|it| self.endpoint.put(pattern(len), key.at(0), it))?;
            self.complete(|it| self.endpoint.flush(it))?;
            let got = self.complete(|it| self.endpoint.get(vec![0; len], key.at(0), it))?;
            ensure(
                got.into_vec()? == pattern(len),
                "a get has read other bytes than were put",
            )?;
        }
        Ok(key)
    }

    fn apply_atomics(&self, key: &RemoteKey) -> Result<()> {
        self.complete(|it| self.endpoint.put(vec![0; 8], key.at(0), it))?;
        self.complete(|it| self.endpoint.flush(it))?;
        let swap = |expected, new| AtomicOp::CompareSwap { expected, new };
        // Adding to a word in the wrong byte order would carry differently.
        let steps = [
            (AtomicOp::Add(0xffu64), 0),
            (AtomicOp::Add(1), 0xff),
            (swap(1, 7), 0x100),
            (swap(0x100, 9), 0x100),
            (AtomicOp::Add(0), 9),
        ];
        for (atomic, old) in steps {
            let done = self.complete(|it| self.endpoint.atomic(atomic, key.at(0), it))?;
            ensure(done.fetched == old, "an atomic has fetched a wrong value")?;
        }
        Ok(())
    }

    /// Has an access refused and the peer break a connection off, and goes on after each.
    fn recover(&mut self, revoked_key: &[u8], control: &Control) -> Result<()> {
        let refused = (self.endpoint.unpack_key(revoked_key))
            .and_then(|key| self.complete(|it| self.endpoint.get(vec![0; 8], key.at(0), it)));
        match refused {
            Err(error) if error.kind() == Error::TimedOut => return Err(error),
            refused => ensure(refused.is_err(), "a get with a revoked key has succeeded")?,
        }
        self.reconnect()?;
        control.send(&Line::Abort)?;
        self.wait_until(|| !self.endpoint.state().is_alive())?;
        self.reconnect()
    }

    fn reconnect(&mut self) -> Result<()> {
        let mut options = EndpointOptions::default();
        options.separate = true;
        self.endpoint = self.worker.connect_with(&self.address, &options)?;
        self.echo(LENGTHS[0])
    }
}

/// Has the other process open `device`.
fn ask(control: &Control, device: &Device, deadline: Instant) -> Result<Offer> {
    control.send(&Line::Open(device.clone()))?;
    loop {
        match control.receive(deadline.saturating_duration_since(Instant::now()))? {
            Some(Line::Opened(opened, offer)) if opened == *device => {
                return offer.map_err(|why| {
                    SetupError::new(Error::NoDevice, why.replace(char::is_control, " "))
                });
            }
            Some(_) => {}
            None => return Err(Error::TimedOut.into()),
        }
    }
}
