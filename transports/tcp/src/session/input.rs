//! Reading the stream.
#![allow(unsafe_code)]

use smallvec::SmallVec;
use ucrux_uct::{Access, AmId, Error, Result, Span, transport::Inbox};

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

/// Cuts the stream into frames for a session, and lands their payloads.
#[derive(Default)]
pub(crate) struct Input {
    buffer: Option<Buffer>,
    start: usize,
    end: usize,
    payload: Option<Payload>,
    /// Parsing stopped until the handlers have run.
    has_backlog: bool,
}

impl Input {
    pub(crate) fn abandon(self, buffers: &mut Buffers) {
        self.buffer.into_iter().for_each(|it| buffers.retire(it));
    }

    /// Whether there is input to act on even if the stream has no more.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.has_backlog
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
        session: &mut Session,
        shared: &mut Shared,
    ) -> Result<bool> {
        let mut buffer = self
            .buffer
            .take()
            .map_or_else(|| shared.buffers.take(), Ok)?;
        let room = mailbox.room();
        let outcome = self.take_in(&mut buffer, stream, mailbox, session, shared);
        if self.start < self.end {
            self.buffer = Some(buffer);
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
        session: &mut Session,
        shared: &mut Shared,
    ) -> Result<bool> {
        let room = mailbox.room();
        for round in 0..READS {
            if !self.has_backlog && self.read(buffer, stream, session, shared)? == 0 {
                return Ok(round > 0);
            }
            self.parse(&buffer[..self.end], mailbox, session, shared)?;
            // Another read would overwrite the messages that were lent.
            if self.payload.is_none() || mailbox.room() < room {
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
        session: &mut Session,
        shared: &mut Shared,
    ) -> Result<usize> {
        let Self { start, end, .. } = *self;
        if 0 < start && start < end {
            buffer.copy_within(start..end, 0);
        }
        (self.start, self.end) = (0, end - start);
        if let Some(payload) = self.payload.filter(|it| it.left() >= DIRECT)
            && let Some(len) = Self::read_direct(payload, buffer, stream, session, shared)
        {
            let len = len?;
            let landed = len.min(payload.left());
            if let (Payload::Answer(_), Some(read)) = (payload, session.reads.oldest()) {
                read.advance(landed);
            }
            self.advance(payload, landed, session);
            self.end = len - landed;
            return Ok(len);
        }
        let len = stream.read(&mut buffer[self.end..])?;
        self.end += len;
        Ok(len)
    }

    /// Reads into the payload's destination and then the empty `buffer`, if it has a destination.
    fn read_direct(
        payload: Payload,
        buffer: &mut [u8],
        stream: &impl Stream,
        session: &mut Session,
        shared: &Shared,
    ) -> Option<Result<usize>> {
        // SAFETY: the buffer is exclusively borrowed, and not otherwise used in this call.
        let ahead = unsafe { span_of(&raw mut buffer[..LOOK_AHEAD]) };
        match payload {
            Payload::Put(place) => {
                let read = |bytes: Span<'_>| Ok(stream.read_spans(&[bytes, ahead]));
                (session
                    .target
                    .access(place, Access::WRITE, &shared.keys, read))
                .ok()
            }
            Payload::Answer(_) => {
                let pieces = session.reads.oldest()?.unfilled();
                let parts: SmallVec<[_; 8]> = pieces.iter().copied().chain([ahead]).collect();
                (!pieces.is_empty()).then(|| stream.read_spans(&parts))
            }
            Payload::Refused(_) => None,
        }
    }

    /// Notes that `len` bytes of `payload` have been dealt with.
    fn advance(&mut self, payload: Payload, len: usize, session: &mut Session) {
        let left = payload.left() - len;
        self.payload = (left > 0).then(|| match payload {
            Payload::Put(place) => Payload::Put(Place {
                offset: place.offset + len,
                size: left,
                ..place
            }),
            Payload::Refused(_) => Payload::Refused(left),
            Payload::Answer(_) => Payload::Answer(left),
        });
        session.target.taken += u64::from(left == 0 && !matches!(payload, Payload::Answer(_)));
    }

    /// Copies the start of `bytes` to the payload's destination, and returns how many it used.
    fn land(
        &mut self,
        mut payload: Payload,
        bytes: &[u8],
        session: &mut Session,
        shared: &mut Shared,
    ) -> Result<usize> {
        let bytes = &bytes[..bytes.len().min(payload.left())];
        match payload {
            Payload::Put(place) => {
                let write = |target: Span<'_>| target.write(bytes);
                if let Err(cause) = session
                    .target
                    .access(place, Access::WRITE, &shared.keys, write)
                {
                    session
                        .target
                        .refuse(place, cause, &mut session.output, shared)?;
                    payload = Payload::Refused(place.size);
                }
            }
            Payload::Answer(_) => session.reads.oldest().ok_or(Error::Protocol)?.fill(bytes)?,
            Payload::Refused(_) => {}
        }
        self.advance(payload, bytes.len(), session);
        Ok(bytes.len())
    }

    #[inline]
    fn parse(
        &mut self,
        filled: &[u8],
        mailbox: &mut impl Mailbox,
        session: &mut Session,
        shared: &mut Shared,
    ) -> Result<()> {
        let mut rest = &filled[self.start..];
        if let Some(payload) = self.payload {
            rest = &rest[self.land(payload, rest, session, shared)?..];
        }
        self.has_backlog = false;
        let room = mailbox.room();
        while let Some((frame, len)) = Frame::decode(rest)? {
            let after = &rest[len..];
            rest = match frame {
                Frame::Message(..) if mailbox.room() == 0 => {
                    self.has_backlog = true;
                    break;
                }
                Frame::Message(id, bytes) => {
                    // SAFETY: `receive` keeps or retires the buffer, and its caller does the rest.
                    unsafe { mailbox.push(id, bytes) };
                    session.target.taken += 1;
                    after
                }
                // A handler must not see an access that was sent after its message.
                Frame::Put(_) | Frame::Get(_) | Frame::Atomic { .. } if mailbox.room() < room => {
                    self.has_backlog = true;
                    break;
                }
                // A short put lands at once, so that nobody sees half of a flag or a counter.
                Frame::Put(place) if place.size <= COPY_BELOW && place.size > after.len() => break,
                Frame::Put(place) => {
                    &after[self.land(Payload::Put(place), after, session, shared)?..]
                }
                Frame::Data(size) => {
                    session.reads.on_data(size)?;
                    &after[self.land(Payload::Answer(size), after, session, shared)?..]
                }
                _ => {
                    session.on_control(frame, shared)?;
                    after
                }
            };
        }
        self.start = filled.len() - rest.len();
        Ok(())
    }
}
