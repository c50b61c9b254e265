//! The operation that each test repeats.

use std::{rc::Rc, task::Poll};

use ucrux::uct::{AmId, AtomicOp, AtomicWord, Iov, Memory, Region};

use super::{
    Exposed, Kind, SEQUENCE_LEN, Side, header_len,
    patterns::{Arrivals, OneSided, Operation, Pattern, PingPong, Sender, Windowed},
    verify::{self, Verifier},
};
use crate::{
    Failure, Result,
    perf::{Layout, Observer, Params, recorder::Recorder, session::Workload},
};

const TEST_MESSAGE: AmId = AmId::new(5);

impl Side<'_> {
    pub(super) fn messages(&self, observer: Observer<'_>) -> Result<()> {
        let (endpoint, done) = (self.link.endpoint.handle(), Some(&self.link.done));
        match self.params().layout {
            Layout::Short => self.repeat_message(
                observer,
                #[inline(always)]
                move |bytes, number| {
                    let payload = &bytes[SEQUENCE_LEN..];
                    endpoint
                        .am_short(TEST_MESSAGE, number, payload)
                        .map(Poll::Ready)
                },
            ),
            Layout::Bcopy => self.repeat_message(
                observer,
                #[inline(always)]
                move |bytes, number| {
                    bytes[..SEQUENCE_LEN].copy_from_slice(&number.to_le_bytes());
                    endpoint
                        .am_bcopy(TEST_MESSAGE, |to| to.put(bytes))
                        .map(ready)
                },
            ),
            Layout::Zcopy => {
                let header = header_len(self.params());
                let pieces = self.pieces(header)?;
                self.repeat_message(
                    observer,
                    #[inline(always)]
                    move |bytes, number| {
                        bytes[..SEQUENCE_LEN].copy_from_slice(&number.to_le_bytes());
                        if header < SEQUENCE_LEN {
                            self.local.write(0, &number.to_le_bytes())?;
                        }
                        endpoint.am_zcopy(TEST_MESSAGE, &bytes[..header], &pieces, done)
                    },
                )
            }
        }
    }

    fn repeat_message(&self, observer: Observer<'_>, operation: impl Operation) -> Result<()> {
        let arrivals = self.receive_messages();
        let arrivals = &*arrivals;
        if self.link.session.test.ping_pong {
            let pattern = PingPong(|number| arrivals.count.get() >= number);
            self.measure(pattern, operation, None, observer)
        } else {
            self.measure(Windowed(arrivals), operation, None, observer)
        }
    }

    fn receive_messages(&self) -> Rc<Arrivals> {
        let arrivals = Rc::new(Arrivals::default());
        let seen = Rc::clone(&arrivals);
        let note = move |message: &[u8]| {
            if let Some(number) = message.first_chunk() {
                seen.latest.set(u64::from_le_bytes(*number));
                seen.count.set(seen.count.get() + 1);
            }
        };
        let iface = &self.link.iface;
        if self.params().verify {
            let mut check = verify::message_checker(&self.link);
            iface.set_am_handler(TEST_MESSAGE, move |message| {
                check(&message);
                note(&message);
            });
        } else {
            iface.set_am_handler(TEST_MESSAGE, move |message| note(&message));
        }
        arrivals
    }

    /// In a ping-pong, the target watches the last byte for the sequence number.
    pub(super) fn puts(&self, memory: &Exposed, observer: Observer<'_>) -> Result<()> {
        let (endpoint, done) = (&*self.link.endpoint, Some(&self.link.done));
        let (to, ping_pong) = (memory.theirs.at(0), self.link.session.test.ping_pong);
        let last = self.params().size() - 1;
        match self.params().layout {
            Layout::Short => self.repeat_write(
                memory,
                last,
                observer,
                #[inline(always)]
                move |bytes, number| {
                    if ping_pong {
                        bytes[last] = number as u8;
                    }
                    endpoint.put_short(bytes, to).map(Poll::Ready)
                },
            ),
            Layout::Bcopy => self.repeat_write(
                memory,
                last,
                observer,
                #[inline(always)]
                move |bytes, number| {
                    if ping_pong {
                        bytes[last] = number as u8;
                    }
                    endpoint
                        .put_bcopy(|packed| packed.put(bytes), to)
                        .map(ready)
                },
            ),
            Layout::Zcopy => {
                let pieces = self.pieces(0)?;
                self.repeat_write(
                    memory,
                    last,
                    observer,
                    #[inline(always)]
                    move |_, number| {
                        if ping_pong {
                            self.local.write(last, &[number as u8])?;
                        }
                        endpoint.put_zcopy(&pieces, to, done)
                    },
                )
            }
        }
    }

    /// Repeats an operation that leaves its sequence number's low byte at the offset `flag`.
    fn repeat_write(
        &self,
        memory: &Exposed,
        flag: usize,
        observer: Observer<'_>,
        operation: impl Operation,
    ) -> Result<()> {
        let target = Some(&memory.ours);
        if !self.link.session.test.ping_pong {
            return self.measure(OneSided, operation, target, observer);
        }
        // Device memory has no span, and is watched through its driver.
        let span = memory.ours.span(flag..).ok();
        let verifier = Verifier::new(self, target);
        let has_arrived = |number| {
            let mut byte = [0];
            let read = match span {
                Some(span) => span.read(&mut byte),
                None => memory.ours.read(flag, &mut byte),
            };
            read.is_ok()
                && byte == [number as u8]
                && verifier.as_ref().is_none_or(|v| v.has_landed(number))
        };
        self.measure(PingPong(has_arrived), operation, target, observer)
    }

    pub(super) fn gets(&self, memory: &Exposed, observer: Observer<'_>) -> Result<()> {
        let (endpoint, done) = (&*self.link.endpoint, &self.link.done);
        let from = memory.theirs.at(0);
        memory
            .ours
            .write(0, &verify::payload(0, memory.ours.len()))?;
        match self.params().layout {
            Layout::Short => self.repeat_read(
                observer,
                #[inline(always)]
                move |bytes, _| endpoint.get_short(bytes, from, done),
            ),
            Layout::Bcopy => self.repeat_read(
                observer,
                #[inline(always)]
                move |_, _| endpoint.get_bcopy(&self.local, .., from, Some(done)),
            ),
            Layout::Zcopy => {
                let pieces = self.pieces(0)?;
                self.repeat_read(
                    observer,
                    #[inline(always)]
                    move |_, _| endpoint.get_zcopy(&pieces, from, Some(done)),
                )
            }
        }
    }

    fn repeat_read(&self, observer: Observer<'_>, operation: impl Operation) -> Result<()> {
        self.measure(OneSided, operation, None, observer)
    }

    /// Each operation takes the word from the previous sequence number to its own.
    pub(super) fn atomics<T: AtomicWord>(
        &self,
        memory: &Exposed,
        word: impl Fn(u64) -> T,
        observer: Observer<'_>,
    ) -> Result<()> {
        let (endpoint, done) = (&*self.link.endpoint, &self.link.done);
        let (at, kind) = (memory.theirs.at(0), self.kind);
        if kind == Kind::Add {
            return self.repeat_write(
                memory,
                0,
                observer,
                #[inline(always)]
                move |_, _| endpoint.atomic(AtomicOp::Add(word(1)), at).map(Poll::Ready),
            );
        }
        self.measure(
            OneSided,
            #[inline(always)]
            move |bytes: &mut [u8], number| {
                let (expected, new) = (word(number - 1), word(number));
                let old = match kind {
                    Kind::Swap => endpoint.atomic_fetch(AtomicOp::Swap(new), at, done),
                    Kind::CompareSwap => {
                        endpoint.atomic_fetch(AtomicOp::CompareSwap { expected, new }, at, done)
                    }
                    _ => endpoint.atomic_fetch(AtomicOp::Add(word(1)), at, done),
                };
                let width = size_of::<T>();
                Ok(old?
                    .map(|old| bytes[..width].copy_from_slice(&old.into().to_le_bytes()[..width])))
            },
            Some(&memory.ours),
            observer,
        )
    }

    fn params(&self) -> &Params {
        self.link.session.params
    }

    /// The local region, cut as `-s` says, without its first `skipped` bytes.
    fn pieces(&self, skipped: usize) -> Result<Vec<Iov<'_>>> {
        let (mut pieces, mut start, mut end) = (Vec::new(), skipped, 0);
        for size in &self.params().sizes {
            end += size;
            pieces.push(self.local.iov(start..end)?);
            start = end;
        }
        Ok(pieces)
    }

    /// `target` is the memory that the peer's operations change.
    fn measure(
        &self,
        pattern: impl Pattern,
        mut operation: impl Operation,
        target: Option<&Region>,
        observer: Observer<'_>,
    ) -> Result<()> {
        // Unwritten pages would all be the kernel's one page of zeros, and too quick to read.
        let mut memory = Memory::new(self.params().size())?;
        let bytes = memory.as_mut_slice();
        let bytes = bytes.ok_or_else(|| Failure::new("new memory is shared"))?;
        verify::fill(0, bytes);
        self.local.write(0, bytes)?;
        let verifier = Verifier::new(self, target);
        let Some(verifier) = &verifier else {
            return Loop {
                side: self,
                pattern,
                operation,
                bytes,
                verifier: None,
            }
            .measure(observer);
        };
        let operation: &mut dyn Operation =
            &mut |bytes: &mut [u8], number| verifier.start(bytes, number, &mut operation);
        Loop {
            side: self,
            pattern,
            operation,
            bytes,
            verifier: Some(verifier),
        }
        .measure(observer)
    }
}

fn ready(_packed_len: usize) -> Poll<()> {
    Poll::Ready(())
}

/// An operation in a pattern.
struct Loop<'a, P, O> {
    side: &'a Side<'a>,
    pattern: P,
    operation: O,
    bytes: &'a mut [u8],
    verifier: Option<&'a Verifier<'a>>,
}

impl<P: Pattern, O: Operation> Loop<'_, P, O> {
    fn measure(&mut self, observer: Observer<'_>) -> Result<()> {
        let link = &self.side.link;
        link.session.measure(link, self, observer)
    }
}

impl<P: Pattern, O: Operation> Workload for Loop<'_, P, O> {
    fn run(&mut self, recorder: &mut Recorder<'_>) -> Result<()> {
        let link = &self.side.link;
        let sender = Sender {
            link,
            bytes: self.bytes,
            operation: &mut self.operation,
            max_outstanding: link.session.max_outstanding(),
        };
        self.pattern.run(sender, recorder)?;
        link.flush()
    }

    fn confirm(&mut self, last: u64) -> Result<()> {
        if let Some(verifier) = self.verifier {
            verifier.confirm(self.bytes, last);
        }
        self.side.link.alarm.check()
    }
}
