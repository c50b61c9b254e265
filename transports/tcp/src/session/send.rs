//! This side's operations. Each is called only after [`Session::has_room`].
#![allow(unsafe_code)]

use std::task::Poll;

use ucrux_ucs::copy_short;
use ucrux_uct::{
    AmId, Iov, Result,
    transport::{EndpointId, Operation, Ticket},
};

use super::{
    COPY_BELOW, Destination, Session, Shared, output::Source, reads::Read, until_complete,
};
use crate::wire::frame::{Frame, HEADER, MAX_VALUE, PUT_LEN, Place, message_header};

impl Session {
    #[inline]
    pub(crate) fn message_short(
        &mut self,
        id: AmId,
        header: u64,
        payload: &[u8],
        shared: &mut Shared,
    ) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        let fill = |body: &mut [u8]| {
            let (first, rest) = body.split_at_mut(size_of::<u64>());
            first.copy_from_slice(&header.to_le_bytes());
            // SAFETY: `rest` is as long as the payload, and exclusively borrowed.
            unsafe { copy_short(payload, rest.as_mut_ptr()) };
            Ok(len)
        };
        self.message(id, len, 0, fill, shared).map(drop)
    }

    /// Sends what `fill` writes to `room` bytes, and announces `following` bytes more.
    #[inline]
    pub(crate) fn message(
        &mut self,
        id: AmId,
        room: usize,
        following: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
        shared: &mut Shared,
    ) -> Result<usize> {
        let mut len = 0;
        (self.output).append(&mut shared.buffers, HEADER + room, |frame| {
            len = fill(&mut frame[HEADER..])?;
            frame[..HEADER].copy_from_slice(&message_header(id, len + following));
            Ok(HEADER + len)
        })?;
        self.flushes.count_message();
        Ok(len)
    }

    /// Puts what `fill` writes to `room` bytes, and announces `place.size` bytes more.
    #[inline]
    pub(crate) fn put(
        &mut self,
        place: Place,
        room: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
        shared: &mut Shared,
    ) -> Result<usize> {
        let mut len = 0;
        (self.output).append(&mut shared.buffers, PUT_LEN + room, |frame| {
            len = fill(&mut frame[PUT_LEN..])?;
            let size = len + place.size;
            Ok(Frame::Put(Place { size, ..place }).encode(frame) + len)
        })?;
        self.flushes.count_access();
        Ok(len)
    }

    /// Appends `pieces`, as the frame before announced.
    pub(crate) fn payload(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
        shared: &mut Shared,
    ) -> Result<Poll<()>> {
        let mut left = total_len(pieces);
        let spans = pieces.iter().map(Iov::span).filter(|span| !span.is_empty());
        if left <= COPY_BELOW {
            for span in spans {
                let copy = |room: &mut [u8]| span.read(room).map(|()| span.len());
                self.output.append(&mut shared.buffers, span.len(), copy)?;
            }
            return Ok(Poll::Ready(()));
        }
        let mut operation = Some(ticket.accept());
        for span in spans {
            left -= span.len();
            let source = Source::User {
                // SAFETY: the output completes the operation only when it is done with its pieces.
                bytes: unsafe { until_complete(span) },
                endpoint,
                operation: operation.take_if(|_| left == 0),
                count: self.flushes.sent(),
            };
            self.output.insert(span.len(), source, shared);
        }
        Ok(Poll::Pending)
    }

    /// Sends a get or an atomic.
    #[inline]
    pub(crate) fn request(&mut self, frame: Frame<'_>, shared: &mut Shared) {
        self.output.push(&mut shared.buffers, frame);
        self.flushes.count_access();
    }

    /// Expects `size` bytes in answer to the request before.
    #[inline]
    pub(crate) fn expect(
        &mut self,
        endpoint: EndpointId,
        size: usize,
        into: Destination,
        operation: Option<Operation>,
    ) {
        (self.reads).push_back(Read::new(endpoint, size, into, operation));
        self.flushes.note_read();
    }

    /// Asks the peer to stop getting for a moment, if answers to it are waiting. Otherwise they
    /// could fill the stream for ever. Tells whether it did.
    pub(crate) fn ask_for_pause(&mut self, shared: &mut Shared) -> bool {
        let is_answering = self.output.has_regions();
        if is_answering {
            self.output.push(&mut shared.buffers, Frame::Pause);
        }
        is_answering
    }

    /// Holds later operations back until the long gets have finished. The target applies everything
    /// in order, but reads a long get's bytes only as it sends them.
    pub(crate) fn fence(&mut self) {
        self.fenced = self.reads.iter().any(|read| read.size > MAX_VALUE);
    }
}

pub(crate) fn total_len(pieces: &[Iov<'_>]) -> usize {
    pieces.iter().map(|piece| piece.span().len()).sum()
}
