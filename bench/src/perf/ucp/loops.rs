//! The loops, each an operation repeated in a ping-pong or a stream.

use std::{
    cell::{Cell, OnceCell},
    ops::Range,
    rc::Rc,
};

use ucrux::ucp::{
    Access, AtomicOp, Buffer, Completion, EndpointState, Error, Level, Notify, Operation, Region,
    RemoteKey, Selector,
};

use super::{
    Kind, Link,
    outstanding::Outstanding,
    slots::{self, Slots},
};
use crate::{
    Failure, Result,
    perf::{
        recorder::Recorder,
        session::{Role, Workload},
    },
};

const TAG: u64 = 0x1337_a880;
/// The tag of the message with which a server says that it has received a whole stream.
const LAST_TAG: u64 = 1 << 63;
const AM_ID: u16 = 0;
/// The bytes of a put that is longer than this may land in any order.
const WORD: usize = size_of::<u64>();

pub(super) struct Side<'a> {
    kind: Kind,
    link: &'a Link<'a>,
    size: usize,
    verify: bool,
    probes: bool,
    /// How many operations may be unfinished in each direction.
    window: usize,
    /// How many sends may be unfinished when the next iteration begins.
    send_limit: usize,
    /// The bytes of a message, with `--inject`.
    injected: Option<Vec<u8>>,
    source: Slots,
    sink: Slots,
    sends: Outstanding<'a>,
    receives: Outstanding<'a>,
    selector: Selector,
    /// How many active messages have arrived, and what was wrong with the first bad one.
    arrivals: Rc<(Cell<u64>, OnceCell<Failure>)>,
    memory: Option<(Region, RemoteKey)>,
}

impl<'a> Side<'a> {
    pub(super) fn new(kind: Kind, link: &'a Link<'a>) -> Result<Self> {
        let (session, context) = (link.session, link.worker.context());
        let (params, window) = (session.params, session.max_outstanding());
        let (size, verify) = (params.size(), params.verify);
        let (mut memory, types) = (None, super::memory_types(params));
        if matches!(kind, Kind::Put | Kind::Get) || kind.is_atomic() {
            let ours = match types.receive {
                ucrux::ucp::MemoryType::Host => context.allocate(size, Access::READ_WRITE_ATOMIC),
                _ => context.register(
                    ucrux::Cuda::get()?.allocate(0, size)?,
                    Access::READ | Access::WRITE,
                ),
            }?;
            if kind == Kind::Get {
                let bytes: Vec<_> = slots::pattern(0, size).collect();
                ours.write(0, &bytes).map_err(|error| link.explain(error))?;
            }
            let theirs = link
                .endpoint
                .unpack_key(&session.exchange(&ours.pack_key())?)?;
            let operation = match kind {
                Kind::Put => Operation::Put,
                Kind::Get => Operation::Get,
                _ => Operation::Atomic,
            };
            let _ = link.accessed.set((theirs.clone(), operation));
            // An access to mapped memory does not wait for the connection, whose path is reported.
            link.wait(|| link.endpoint.state() != EndpointState::Connecting)?;
            memory = Some((ours, theirs));
        }
        let arrivals = Rc::new((Cell::new(0), OnceCell::new()));
        let seen = Rc::clone(&arrivals);
        let mut copy = params.copies_active.then(Vec::new);
        link.worker.set_am_handler(AM_ID, move |message| {
            if let Some(copy) = &mut copy {
                message[..].clone_into(copy);
            }
            seen.0.set(seen.0.get() + 1);
            if verify && let Err(failure) = slots::check(seen.0.get(), &message) {
                let _ = seen.1.set(failure);
            }
        });
        let source = Slots::new(&context, params, window, types.send)?;
        let max_inject = context.max_inject();
        if params.inject && !(source.is_plain() && size <= max_inject) {
            return Err(Failure::usage(format_args!(
                "--inject needs one size (-s) of at most {max_inject}, host memory, and no --verify"
            )));
        }
        Ok(Self {
            kind,
            link,
            size,
            verify,
            probes: params.probe,
            window,
            // In a ping-pong the answer paces the sender, which must go on to post its receive.
            send_limit: window - usize::from(!session.test.ping_pong),
            injected: params.inject.then(|| vec![1; size]),
            source,
            sink: Slots::new(
                &context,
                params,
                window,
                if kind == Kind::Get {
                    types.send
                } else {
                    types.receive
                },
            )?,
            sends: Outstanding::new(
                link,
                #[inline(always)]
                move |done| match verify {
                    true => check_fetched(kind, window, done.context, done.fetched, done.buffer),
                    false => Ok(()),
                },
            ),
            receives: Outstanding::new(
                link,
                #[inline(always)]
                move |done| check_received(size, verify, done),
            ),
            selector: Selector::masked(TAG, if params.wildcard { LAST_TAG } else { u64::MAX }),
            arrivals,
            memory,
        })
    }

    fn region(&self) -> &(Region, RemoteKey) {
        self.memory.as_ref().expect("set up for tests of memory")
    }

    /// Starts an operation, and then waits for room for the next.
    #[inline(always)]
    fn start<E: Into<Error>>(
        &self,
        number: u64,
        operation: impl FnOnce(Notify) -> Result<(), E>,
    ) -> Result<()> {
        self.sends.start(number, operation)?;
        self.sends.wait(self.send_limit)
    }

    #[inline(always)]
    fn send_message(&self, number: u64) -> Result<()> {
        let endpoint = &self.link.endpoint;
        if let Some(bytes) = &self.injected {
            return self.link.retry(
                #[inline(always)]
                || endpoint.inject(TAG, bytes),
            );
        }
        let buffer = self.source.filled(number);
        self.start(
            number,
            #[inline(always)]
            |notify| match self.kind {
                Kind::SyncTag => endpoint.send(TAG, buffer, notify.at(Level::Matched)),
                Kind::Stream => endpoint.stream_send(buffer, notify),
                _ => endpoint.send(TAG, buffer, notify),
            },
        )
    }

    #[inline(always)]
    fn send_active(&self, number: u64) -> Result<()> {
        let endpoint = &self.link.endpoint;
        match &self.injected {
            Some(bytes) => self.link.retry(|| endpoint.am_inject(AM_ID, 0, bytes)),
            None => self.start(number, |notify| {
                endpoint.am_send(AM_ID, 0, self.source.filled(number), notify)
            }),
        }
    }

    #[inline(always)]
    fn put(&self, number: u64) -> Result<()> {
        let (endpoint, target) = (&self.link.endpoint, &self.region().1);
        match &self.injected {
            Some(bytes) => self.link.retry(|| endpoint.put_inject(bytes, target.at(0))),
            None => self.start(number, |notify| {
                endpoint.put(self.source.filled(number), target.at(0), notify)
            }),
        }
    }

    fn fetch(&self, number: u64) -> Result<()> {
        let (endpoint, at) = (&self.link.endpoint, self.region().1.at(0));
        self.start(number, |notify| match (self.kind, self.size) {
            (Kind::Get, _) => Ok(endpoint.get(self.sink.buffer(number), at, notify)?),
            (_, 4) => endpoint.atomic(counting(self.kind, number, |it| it as u32), at, notify),
            _ => endpoint.atomic(counting(self.kind, number, |it| it), at, notify),
        })
    }

    fn add(&self) -> Result<()> {
        let (endpoint, at) = (&self.link.endpoint, self.region().1.at(0));
        self.link.retry(|| match self.size {
            4 => endpoint.atomic_inject(AtomicOp::Add(1u32), at),
            _ => endpoint.atomic_inject(AtomicOp::Add(1u64), at),
        })
    }

    /// Posts a receive, and then waits until at most `limit` are unfinished.
    #[inline(always)]
    fn receive(&self, number: u64, limit: usize) -> Result<()> {
        let (worker, buffer) = (&self.link.worker, self.sink.buffer(number));
        if self.probes {
            self.link.wait(|| worker.peek(self.selector).is_some())?;
        }
        self.receives.start(
            number,
            #[inline(always)]
            |notify| match self.kind {
                Kind::Stream => self.link.endpoint.stream_recv_exact(buffer, notify),
                _ => worker.recv(self.selector, buffer, notify).map(drop),
            },
        )?;
        self.receives.wait(limit)
    }

    #[inline(always)]
    fn await_active(&self, number: u64) -> Result<()> {
        match self.arrivals.0.get() < number {
            true => self.link.wait(|| self.arrivals.0.get() >= number),
            false => Ok(()),
        }
    }

    /// Each side waits for the other's operation, then answers it.
    #[inline(always)]
    fn ping_pong(
        &self,
        recorder: &mut Recorder<'_>,
        send: impl Fn(u64) -> Result<()>,
        receive: impl Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let sequence = recorder.sequence.clone();
        let lead = u64::from(self.link.session.role != Role::Server);
        if lead == 1 {
            send(sequence.start)?;
        }
        recorder.repeat(|number| {
            receive(number)?;
            match number + lead {
                next if next < sequence.end => send(next),
                _ => Ok(()),
            }
        })
    }

    /// A put is noticed by its last byte, which holds its sequence number.
    fn put_ping_pong(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        let ((ours, theirs), last, link) = (self.region(), self.size - 1, self.link);
        let endpoint = &link.endpoint;
        let put = |number: u64, range: Range<usize>| match &self.injected {
            Some(bytes) => {
                let word = (number << 56).to_le_bytes();
                let bytes = match range.end == self.size {
                    true => &word[WORD - range.len()..],
                    false => &bytes[range.clone()],
                };
                link.retry(|| endpoint.put_inject(bytes, theirs.at(range.start as u64)))
            }
            None => self.start(number, |notify| -> Result<(), Error> {
                let at = theirs.at(range.start as u64);
                Ok(endpoint.put(self.source.numbered(number).slice(range)?, at, notify)?)
            }),
        };
        let send = |number: u64| {
            if self.size <= WORD {
                return put(number, 0..self.size);
            }
            put(number, 0..last)?;
            link.retry(|| endpoint.fence())?;
            put(number, last..self.size)
        };
        self.ping_pong(recorder, send, |number| {
            let mut byte = [0];
            link.wait(|| ours.read(last, &mut byte).is_ok() && byte == [number as u8])
        })
    }

    /// The client sends, and its clock runs until the server has said that it got everything.
    #[inline(always)]
    fn stream(&self, recorder: &mut Recorder<'_>, send: impl Fn(u64) -> Result<()>) -> Result<()> {
        recorder.repeat(send)?;
        let (last, worker) = (Outstanding::new(self.link, |_| Ok(())), &self.link.worker);
        last.start(0, |notify| {
            worker.recv(LAST_TAG, Buffer::default(), notify).map(drop)
        })?;
        last.wait(0)
    }

    /// As with UCX, up to a window of receives are posted. With `--inject`, a message that is
    /// already waiting is taken without one.
    #[inline(never)]
    fn receive_stream(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        let (mut short, worker) = (self.injected.clone(), &self.link.worker);
        recorder.repeat(|number| {
            if let Some(bytes) = &mut short
                && worker.try_recv(self.selector, bytes).is_some()
            {
                return Ok(());
            }
            self.receive(number, self.window - 1)
        })?;
        self.receives.wait(0)
    }

    #[inline(never)]
    fn run_messages(&self, recorder: &mut Recorder<'_>) -> Result<()> {
        let (session, sequence) = (self.link.session, recorder.sequence.clone());
        match (self.kind, session.role) {
            (Kind::Message, _) if session.test.ping_pong => self.ping_pong(
                recorder,
                |it| self.send_active(it),
                |it| self.await_active(it),
            ),
            _ if session.test.ping_pong => self.ping_pong(
                recorder,
                #[inline(always)]
                |it| self.send_message(it),
                |it| self.receive(it, 0),
            ),
            (Kind::Message, Role::Client) => self.stream(recorder, |it| self.send_active(it)),
            (_, Role::Client) => self.stream(
                recorder,
                #[inline(always)]
                |it| self.send_message(it),
            ),
            (Kind::Message, Role::Loopback) => {
                recorder.repeat(|it| self.send_active(it))?;
                self.await_active(sequence.end - 1)
            }
            (_, Role::Loopback) => recorder.repeat(|number| {
                if self.probes {
                    self.send_message(number)?;
                    return self.receive(number, 0);
                }
                self.receive(number, 1)?;
                self.send_message(number)?;
                self.receives.wait(0)
            }),
            (kind, Role::Server) => {
                match kind {
                    Kind::Message => recorder.repeat(|it| self.await_active(it)),
                    _ => self.receive_stream(recorder),
                }?;
                self.start(0, |notify| {
                    self.link.endpoint.send(LAST_TAG, Buffer::default(), notify)
                })
            }
        }
    }
}

/// An atomic of this `kind` that takes a word from the last sequence number to `number`.
fn counting<T>(kind: Kind, number: u64, word: fn(u64) -> T) -> AtomicOp<T> {
    match kind {
        Kind::Swap => AtomicOp::Swap(word(number)),
        Kind::CompareSwap => AtomicOp::CompareSwap {
            expected: word(number - 1),
            new: word(number),
        },
        _ => AtomicOp::Add(word(1)),
    }
}

#[inline(always)]
fn check_received(size: usize, verify: bool, done: Completion) -> Result<()> {
    match done.len == size && !verify {
        true => Ok(()),
        false => inspect(done.context, done.len, size, done.buffer),
    }
}

#[cold]
fn inspect(number: u64, len: usize, size: usize, buffer: Buffer) -> Result<()> {
    match len == size {
        true => slots::check(number, &buffer.into_vec()),
        false => Err(Failure::new(format_args!(
            "message {number} has {len} bytes"
        ))),
    }
}

#[cold]
fn check_fetched(
    kind: Kind,
    window: usize,
    number: u64,
    fetched: u64,
    buffer: Buffer,
) -> Result<()> {
    match kind {
        Kind::Get => slots::check(0, &buffer.into_vec()),
        _ if kind.is_atomic() && window == 1 && fetched as u32 != (number - 1) as u32 => Err(
            Failure::new(format_args!("atomic {number} fetched {fetched}")),
        ),
        _ => Ok(()),
    }
}

impl Workload for Side<'_> {
    fn run(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        let session = self.link.session;
        match self.kind {
            Kind::Tag | Kind::SyncTag | Kind::Message | Kind::Stream => {
                self.run_messages(recorder)?
            }
            Kind::Put if session.test.ping_pong => self.put_ping_pong(recorder)?,
            _ if session.role == Role::Server => {}
            // The last put must be the one that stays.
            Kind::Put if self.verify => {
                recorder.repeat(|it| self.put(it).and_then(|()| self.link.flush()))?
            }
            Kind::Put => recorder.repeat(|it| self.put(it))?,
            Kind::Add => recorder.repeat(|_| self.add())?,
            Kind::Get | Kind::FetchAdd | Kind::Swap | Kind::CompareSwap => {
                recorder.repeat(|it| self.fetch(it))?
            }
        }
        self.sends.wait(0)?;
        self.link.flush()
    }

    fn confirm(&mut self, last: u64) -> Result<()> {
        self.arrivals.1.get().cloned().map_or(Ok(()), Err)?;
        if !self.verify
            || !matches!(self.kind, Kind::Put | Kind::Add)
            || self.link.session.role == Role::Client
        {
            return Ok(());
        }
        let written = self
            .region()
            .0
            .buffer(..)
            .map_err(|error| self.link.explain(error))?;
        match (self.kind, written.into_vec()) {
            (Kind::Add, word) if word == last.to_le_bytes()[..self.size] => Ok(()),
            (Kind::Add, _) => Err(Failure::new(format_args!(
                "{last} atomic adds have left another sum"
            ))),
            (_, bytes) => slots::check(last, &bytes),
        }
    }
}
