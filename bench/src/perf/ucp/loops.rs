//! The loops, each an operation repeated in a ping-pong or a stream.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use ucrux::ucp::{
    Access, AtomicOp, Buffer, Completion, CompletionQueue, Error, Level, Notify, Region, RemoteKey,
    Selector,
};

use super::{
    Kind, Link,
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

pub(super) struct Side<'a> {
    kind: Kind,
    link: &'a Link<'a>,
    size: usize,
    verify: bool,
    /// How many operations may be unfinished in each direction.
    window: u64,
    /// The bytes of a message, if they are few enough to be injected.
    short: Option<Vec<u8>>,
    source: Slots,
    sink: Slots,
    sent: CompletionQueue,
    sending: Cell<u64>,
    received: CompletionQueue,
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
        if matches!(kind, Kind::Put | Kind::Get | Kind::FetchAdd) {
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
            memory = Some((ours, theirs));
        }
        let arrivals = Rc::new((Cell::new(0), OnceCell::new()));
        let seen = Rc::clone(&arrivals);
        link.worker.set_am_handler(AM_ID, move |message| {
            seen.0.set(seen.0.get() + 1);
            if verify && let Err(failure) = slots::check(seen.0.get(), &message) {
                let _ = seen.1.set(failure);
            }
        });
        let source = Slots::new(params, window, types.send)?;
        let is_short = source.is_plain() && size <= context.max_inject() && kind != Kind::SyncTag;
        Ok(Self {
            kind,
            link,
            size,
            verify,
            window: window as u64,
            short: is_short.then(|| vec![1; size]),
            source,
            sink: Slots::new(
                params,
                window,
                if kind == Kind::Get {
                    types.send
                } else {
                    types.receive
                },
            )?,
            sent: CompletionQueue::new(usize::MAX),
            sending: Cell::new(0),
            received: CompletionQueue::new(usize::MAX),
            selector: Selector::masked(TAG, if params.wildcard { LAST_TAG } else { u64::MAX }),
            arrivals,
            memory,
        })
    }

    fn region(&self) -> &(Region, RemoteKey) {
        self.memory.as_ref().expect("set up for tests of memory")
    }

    /// Starts an operation that has a completion, and then waits for room for the next.
    #[inline(always)]
    fn start(
        &self,
        number: u64,
        operation: impl FnOnce(Notify) -> Result<(), Error>,
    ) -> Result<()> {
        operation(self.sent.notify(number)).map_err(|error| self.link.explain(error))?;
        self.sending.set(self.sending.get() + 1);
        // In a ping-pong the answer paces the sender, which must go on to post its receive.
        self.finish_sends(self.window - u64::from(!self.link.session.test.ping_pong))
    }

    #[inline(always)]
    fn finish_sends(&self, leaving: u64) -> Result<()> {
        while self.sending.get() > leaving {
            let done = self.link.next(&self.sent)?;
            self.sending.set(self.sending.get() - 1);
            match self.kind {
                Kind::Get if self.verify => slots::check(0, &done.buffer.into_vec())?,
                Kind::FetchAdd
                    if self.verify
                        && self.window == 1
                        && done.fetched as u32 != (done.context - 1) as u32 =>
                {
                    return Err(Failure::new(format_args!(
                        "atomic {} fetched {}",
                        done.context, done.fetched
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn send_tagged(&self, number: u64) -> Result<()> {
        match &self.short {
            Some(bytes) => self.link.retry(
                #[inline(always)]
                || self.link.endpoint.inject(TAG, bytes),
            ),
            None => self.send_buffer(number),
        }
    }

    #[inline(always)]
    fn send_active(&self, number: u64) -> Result<()> {
        match &self.short {
            Some(bytes) => self
                .link
                .retry(|| self.link.endpoint.am_inject(AM_ID, 0, bytes)),
            None => self.send_buffer(number),
        }
    }

    #[inline(always)]
    fn put(&self, number: u64) -> Result<()> {
        match &self.short {
            Some(bytes) => {
                (self.link).retry(|| self.link.endpoint.put_inject(bytes, self.region().1.at(0)))
            }
            None => self.send_buffer(number),
        }
    }

    #[inline(never)]
    fn send_buffer(&self, number: u64) -> Result<()> {
        let (endpoint, buffer) = (&self.link.endpoint, self.source.filled(number));
        self.start(number, |notify| {
            Ok(match self.kind {
                Kind::Message => endpoint.am_send(AM_ID, 0, buffer, notify),
                Kind::Put => endpoint.put(buffer, self.region().1.at(0), notify),
                Kind::SyncTag => endpoint.send(TAG, buffer, notify.at(Level::Matched)),
                _ => endpoint.send(TAG, buffer, notify),
            }?)
        })
    }

    fn fetch(&self, number: u64) -> Result<()> {
        let (endpoint, at) = (&self.link.endpoint, self.region().1.at(0));
        self.start(number, |notify| match (self.kind, self.size) {
            (Kind::Get, _) => Ok(endpoint.get(self.sink.buffer(number), at, notify)?),
            (_, 4) => endpoint.atomic(AtomicOp::Add(1u32), at, notify),
            _ => endpoint.atomic(AtomicOp::Add(1u64), at, notify),
        })
    }

    #[inline(always)]
    fn post(&self, number: u64) -> Result<()> {
        match self.sink.is_plain() {
            true => self.post_into(self.sink.plain(), number),
            false => self.post_into_slot(number),
        }
    }

    #[inline(never)]
    fn post_into_slot(&self, number: u64) -> Result<()> {
        self.post_into(self.sink.buffer(number), number)
    }

    #[inline(always)]
    fn post_into(&self, buffer: Buffer, number: u64) -> Result<()> {
        let posted = self
            .link
            .worker
            .recv(self.selector, buffer, self.received.notify(number));
        posted
            .map(drop)
            .map_err(|rejected| self.link.explain(rejected))
    }

    #[inline(always)]
    fn finish_receive(&self) -> Result<()> {
        if self.received.is_empty() {
            self.link.wait(|| !self.received.is_empty())?;
        }
        let Some(Completion {
            context,
            result,
            len,
            buffer,
            ..
        }) = self.received.pop()
        else {
            return Ok(());
        };
        match len == self.size && result.is_ok() && !self.verify {
            true => Ok(()),
            false => self.inspect(context, result.map(|()| len), buffer),
        }
    }

    #[cold]
    fn inspect(&self, number: u64, len: Result<usize, Error>, buffer: Buffer) -> Result<()> {
        let len = len.map_err(|error| self.link.explain(error))?;
        match len == self.size {
            true => slots::check(number, &buffer.into_vec()),
            false => Err(Failure::new(format_args!(
                "message {number} has {len} bytes"
            ))),
        }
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
        let send = |number: u64| match &self.short {
            Some(_) if last < 8 => link.retry(|| {
                endpoint.put_inject(&(number << 56).to_le_bytes()[7 - last..], theirs.at(0))
            }),
            // The bytes of a longer put may land in any order.
            _ => {
                let rest = self.source.filled(number);
                self.start(number, |notify| {
                    Ok(endpoint.put(rest.slice(..last)?, theirs.at(0), notify)?)
                })?;
                link.retry(|| endpoint.fence())?;
                link.retry(|| endpoint.put_inject(&[number as u8], theirs.at(last as u64)))
            }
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
        let posted = (self.link.worker).recv(LAST_TAG, Buffer::default(), self.received.notify(0));
        posted.map_err(|rejected| self.link.explain(rejected))?;
        self.link.next(&self.received).map(drop)
    }

    /// As with UCX, a receive that finds its message waiting is over at once, and the others are
    /// posted, up to a window of them.
    #[inline(never)]
    fn receive_stream(&self, first: u64, end: u64) -> Result<()> {
        let (mut short, mut posted) = (self.short.clone(), 0);
        for number in first..end {
            if let Some(bytes) = &mut short
                && self.link.worker.try_recv(self.selector, bytes).is_some()
            {
                continue;
            }
            self.post(number)?;
            posted += 1;
            if posted == self.window {
                self.finish_receive()?;
                posted -= 1;
            }
        }
        (0..posted).try_for_each(|_| self.finish_receive())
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
                |it| self.send_tagged(it),
                |number| self.post(number).and_then(|()| self.finish_receive()),
            ),
            (Kind::Message, Role::Client) => self.stream(recorder, |it| self.send_active(it)),
            (_, Role::Client) => self.stream(
                recorder,
                #[inline(always)]
                |it| self.send_tagged(it),
            ),
            (Kind::Message, Role::Loopback) => {
                recorder.repeat(|it| self.send_active(it))?;
                self.await_active(sequence.end - 1)
            }
            (_, Role::Loopback) => recorder.repeat(|number| {
                self.post(number)?;
                self.send_tagged(number)?;
                self.finish_receive()
            }),
            (kind, Role::Server) => {
                match kind {
                    Kind::Message => self.await_active(sequence.end - 1),
                    _ => self.receive_stream(sequence.start, sequence.end),
                }?;
                self.link.retry(|| self.link.endpoint.inject(LAST_TAG, &[]))
            }
        }
    }
}

impl Workload for Side<'_> {
    fn run(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        let session = self.link.session;
        match self.kind {
            Kind::Tag | Kind::SyncTag | Kind::Message => self.run_messages(recorder)?,
            Kind::Put if session.test.ping_pong => self.put_ping_pong(recorder)?,
            _ if session.role == Role::Server => {}
            // The last put must be the one that stays.
            Kind::Put if self.verify => {
                recorder.repeat(|it| self.put(it).and_then(|()| self.link.flush()))?
            }
            Kind::Put => recorder.repeat(|it| self.put(it))?,
            Kind::Get | Kind::FetchAdd => recorder.repeat(|it| self.fetch(it))?,
        }
        self.finish_sends(0)?;
        self.link.flush()
    }

    fn confirm(&mut self, last: u64) -> Result<()> {
        self.arrivals.1.get().cloned().map_or(Ok(()), Err)?;
        if !self.verify || self.kind != Kind::Put || self.link.session.role == Role::Client {
            return Ok(());
        }
        let written = self
            .region()
            .0
            .buffer(..)
            .map_err(|error| self.link.explain(error))?;
        slots::check(last, &written.into_vec())
    }
}
