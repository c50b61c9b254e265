//! Reading the stream, and acting on its frames.
#![allow(unsafe_code)]

use smallvec::SmallVec;
use ucrux_uct::{
    Access, AmId, Error, Result, Span,
    transport::{EndpointId, Inbox},
};

use super::{COPY_BELOW, Session, Shared, Stream, span_of};
use crate::{
    buffer::{Buffer, Buffers},
    wire::frame::{Frame, Place},
};

/// The rest of a payload is read straight into its destination if it is this long.
const DIRECT: usize = 8 << 10;
/// How much such a read takes beyond the payload: the next frames, but little of their payload.
const LOOK_AHEAD: usize = 512;
/// The most reads in one call, so that other peers get their turn.
const READS: usize = 8;

/// Takes the messages that arrive.
pub(crate) trait Mailbox {
    fn room(&self) -> usize;

    /// # Safety
    ///
    /// As for [`Inbox::push`].
    unsafe fn push(&mut self, id: AmId, bytes: &[u8]);
}

impl Mailbox for Inbox {
    #[inline]
    fn room(&self) -> usize {
        self.room()
    }

    #[inline]
    unsafe fn push(&mut self, id: AmId, bytes: &[u8]) {
        // SAFETY: the caller's.
        unsafe { self.push(id, bytes) }
    }
}

/// The payload that is being received, whose bytes come before the next frame.
#[derive(Clone, Copy)]
enum Payload {
    /// The part of the place that is not written yet.
    Put(Place),
    /// This many bytes of a refused put, which are discarded.
    Refused(usize),
    /// This many bytes of the answer to the oldest get.
    Answer(usize),
}

impl Payload {
    fn left(self) -> usize {
        match self {
            Self::Put(Place { size: left, .. }) | Self::Refused(left) | Self::Answer(left) => left,
        }
    }
}

#[derive(Default)]
pub(super) struct Input {
    buffer: Option<Buffer>,
    start: usize,
    end: usize,
    payload: Option<Payload>,
    /// Parsing stopped until the handlers have run.
    has_backlog: bool,
}

impl Input {
    pub(super) fn abandon(self, buffers: &mut Buffers) {
        self.buffer.into_iter().for_each(|it| buffers.retire(it));
    }
}

impl Session {
    /// Whether there is input to act on even if the stream has no more.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.input.has_backlog
    }

    /// Takes in what has arrived, and tells whether anything had. An error ends the session; it is
    /// `PeerClosed` after the peer's goodbye.
    ///
    /// # Safety
    ///
    /// The messages stay valid only until the next call of this or of [`Buffers::recycle`].
    #[inline]
    pub(crate) unsafe fn receive(
        &mut self,
        stream: &impl Stream,
        mailbox: &mut impl Mailbox,
        shared: &mut Shared,
    ) -> Result<bool> {
        let mut buffer = (self.input.buffer.take()).map_or_else(|| shared.buffers.take(), Ok)?;
        let room = mailbox.room();
        let outcome = self.take_in(&mut buffer, stream, mailbox, shared);
        if self.input.start < self.input.end {
            self.input.buffer = Some(buffer);
        } else if mailbox.room() < room {
            shared.buffers.retire(buffer);
        } else {
            shared.buffers.give_back(buffer);
        }
        outcome
    }

    #[inline]
    fn take_in(
        &mut self,
        buffer: &mut [u8],
        stream: &impl Stream,
        mailbox: &mut impl Mailbox,
        shared: &mut Shared,
    ) -> Result<bool> {
        let room = mailbox.room();
        for round in 0..READS {
            if !self.input.has_backlog && self.read(buffer, stream, shared)? == 0 {
                return Ok(round > 0);
            }
            self.parse(&buffer[..self.input.end], mailbox, shared)?;
            // Another read would overwrite the messages that were lent.
            if self.input.payload.is_none() || mailbox.room() < room {
                break;
            }
        }
        Ok(true)
    }

    #[inline]
    fn read(
        &mut self,
        buffer: &mut [u8],
        stream: &impl Stream,
        shared: &mut Shared,
    ) -> Result<usize> {
        let Input { start, end, .. } = self.input;
        if 0 < start && start < end {
            buffer.copy_within(start..end, 0);
        }
        (self.input.start, self.input.end) = (0, end - start);
        if let Some(payload) = self.input.payload.filter(|it| it.left() >= DIRECT)
            && let Some(len) = self.read_direct(payload, buffer, stream, shared)
        {
            let len = len?;
            let landed = len.min(payload.left());
            if let (Payload::Answer(_), Some(read)) = (payload, self.reads.front_mut()) {
                read.advance(landed);
            }
            self.advance(payload, landed);
            self.input.end = len - landed;
            return Ok(len);
        }
        let len = stream.read(&mut buffer[self.input.end..])?;
        self.input.end += len;
        Ok(len)
    }

    /// Reads into the payload's destination and then the empty `buffer`, if it has a destination.
    fn read_direct(
        &mut self,
        payload: Payload,
        buffer: &mut [u8],
        stream: &impl Stream,
        shared: &Shared,
    ) -> Option<Result<usize>> {
        // SAFETY: the buffer is exclusively borrowed, and not otherwise used in this call.
        let ahead = unsafe { span_of(&raw mut buffer[..LOOK_AHEAD]) };
        match payload {
            Payload::Put(place) => {
                let read = |bytes: Span<'_>| Ok(stream.read_spans(&[bytes, ahead]));
                (self.target.access(place, Access::WRITE, &shared.keys, read)).ok()
            }
            Payload::Answer(_) => {
                let pieces = self.reads.front()?.unfilled();
                let parts: SmallVec<[_; 8]> = pieces.iter().copied().chain([ahead]).collect();
                (!pieces.is_empty()).then(|| stream.read_spans(&parts))
            }
            Payload::Refused(_) => None,
        }
    }

    /// Notes that `len` bytes of `payload` have been dealt with.
    fn advance(&mut self, payload: Payload, len: usize) {
        let left = payload.left() - len;
        self.input.payload = (left > 0).then(|| match payload {
            Payload::Put(place) => Payload::Put(Place {
                offset: place.offset + len,
                size: left,
                ..place
            }),
            Payload::Refused(_) => Payload::Refused(left),
            Payload::Answer(_) => Payload::Answer(left),
        });
        self.target.taken += u64::from(left == 0 && !matches!(payload, Payload::Answer(_)));
    }

    /// Copies the start of `bytes` to the payload's destination, and returns how many it used.
    fn land(&mut self, mut payload: Payload, bytes: &[u8], shared: &mut Shared) -> Result<usize> {
        let bytes = &bytes[..bytes.len().min(payload.left())];
        match payload {
            Payload::Put(place) => {
                let write = |target: Span<'_>| target.write(bytes);
                if let Err(cause) = (self.target).access(place, Access::WRITE, &shared.keys, write)
                {
                    self.refuse(place, cause, shared)?;
                    payload = Payload::Refused(place.size);
                }
            }
            Payload::Answer(_) => self.reads.front_mut().ok_or(Error::Protocol)?.fill(bytes)?,
            Payload::Refused(_) => {}
        }
        self.advance(payload, bytes.len());
        Ok(bytes.len())
    }

    #[inline]
    fn parse(
        &mut self,
        filled: &[u8],
        mailbox: &mut impl Mailbox,
        shared: &mut Shared,
    ) -> Result<()> {
        let mut rest = &filled[self.input.start..];
        if let Some(payload) = self.input.payload {
            rest = &rest[self.land(payload, rest, shared)?..];
        }
        self.input.has_backlog = false;
        let room = mailbox.room();
        while let Some((frame, len)) = Frame::decode(rest)? {
            let after = &rest[len..];
            rest = match frame {
                Frame::Message(..) if mailbox.room() == 0 => {
                    self.input.has_backlog = true;
                    break;
                }
                Frame::Message(id, bytes) => {
                    // SAFETY: `receive` keeps or retires the buffer, and its caller does the rest.
                    unsafe { mailbox.push(id, bytes) };
                    self.target.taken += 1;
                    after
                }
                // A handler must not see an access that was sent after its message.
                Frame::Put(_) | Frame::Get(_) | Frame::Atomic { .. } if mailbox.room() < room => {
                    self.input.has_backlog = true;
                    break;
                }
                // A short put lands at once, so that nobody sees half of a flag or a counter.
                Frame::Put(place) if place.size <= COPY_BELOW && place.size > after.len() => break,
                _ => &after[self.on_control(frame, after, shared)?..],
            };
        }
        self.input.start = filled.len() - rest.len();
        Ok(())
    }

    /// Returns how much of the bytes `after` the frame was its payload.
    fn on_control(&mut self, frame: Frame<'_>, after: &[u8], shared: &mut Shared) -> Result<usize> {
        match frame {
            Frame::Put(place) => return self.land(Payload::Put(place), after, shared),
            Frame::Data(size) => {
                self.on_data(size)?;
                return self.land(Payload::Answer(size), after, shared);
            }
            Frame::Get(place) => {
                self.target.taken += 1;
                self.on_get(place, shared)?;
            }
            Frame::Atomic {
                place,
                atomic,
                fetch,
            } => {
                self.target.taken += 1;
                self.on_atomic(place, atomic, fetch, shared)?;
            }
            Frame::Value(bytes) => self.on_value(bytes, shared)?,
            Frame::Done(result) => self.on_done(result, shared)?,
            Frame::Refused { endpoint, cause } => {
                let endpoint = EndpointId::from_bits(endpoint).ok_or(Error::Protocol)?;
                self.fail_endpoint(endpoint, cause, shared);
            }
            Frame::Flush => self.reply(Frame::Ack(self.target.taken), shared)?,
            Frame::Ack(count) => self.on_ack(count, shared)?,
            Frame::Bye(count) => {
                self.settle(count, shared)?;
                return Err(Error::PeerClosed);
            }
            Frame::Pause => self.fence(),
            Frame::Ping | Frame::Message(..) => {}
        }
        Ok(0)
    }
}
