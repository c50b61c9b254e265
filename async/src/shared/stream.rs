//! A connection's byte stream, with tokio's traits.

use std::{
    collections::VecDeque,
    fmt,
    io::{self, IoSlice},
    mem,
    ops::Range,
    pin::Pin,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use ucrux_ucp::{Buffer, Completion, Error, Operation};
use ucrux_ucs::lock;

use super::{EndpointHandle, host::Started};
use crate::event::Event;

/// The most bytes in one send or receive. No transport needs a rendezvous for as many.
const CHUNK: usize = 64 << 10;
/// A write waits while the unfinished ones hold this many bytes.
const MAX_UNFINISHED: usize = 4 * CHUNK;
/// The least that a write counts as, for what it takes beside its bytes.
const LEAST_COST: usize = 512;

/// An endpoint's byte stream, for whatever takes a `TcpStream`. It keeps the endpoint open.
///
/// A read or a write that is dropped unfinished has moved nothing. Bytes that were written are sent even
/// if the stream is dropped, for as long as the worker runs; and bytes that were not read stay for the endpoint's next stream. Shutting
/// it down ends this side's direction only; so does closing the endpoint, for the peer's reads.
pub struct Stream {
    endpoint: EndpointHandle,
    /// The unfinished writes, oldest first, each with what it counts as.
    writes: VecDeque<(Event<Completion>, usize)>,
    unfinished: usize,
    /// The vector of a finished write.
    spare: Vec<u8>,
}

/// What all of an endpoint's streams share. A receive cannot be taken back, so it outlasts its stream.
#[derive(Default)]
pub(super) struct Ends {
    reader: Mutex<Reader>,
    is_shut_down: AtomicBool,
}

#[derive(Default)]
struct Reader {
    /// While there is one, it has the vector.
    receive: Option<Event<Completion>>,
    bytes: Vec<u8>,
    unread: Range<usize>,
}

impl Reader {
    /// Waits until some bytes are unread, or the stream has ended.
    fn poll_fill(
        &mut self,
        from: &EndpointHandle,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let receive = self.receive.get_or_insert_with(|| {
            self.bytes.resize(CHUNK, 0);
            let (buffer, peer) = (mem::take(&mut self.bytes).into(), from.peer());
            let receive =
                (from.worker()).submit(Operation::Receive, buffer, move |host, buffer, notify| {
                    host.worker.endpoint(peer).stream_recv(buffer, notify)?;
                    Ok(Started::StreamReceive(peer))
                });
            receive.discard_on_drop();
            receive
        });
        let result = ready!(receive.poll_completed(context));
        if let Some(completion) = self.receive.take().and_then(|it| it.take()) {
            (self.unread, self.bytes) = (0..completion.len, completion.buffer.into_vec());
        }
        // After some bytes, the next receive gives the error again.
        Poll::Ready(match result {
            Err(error) if error != Error::PeerClosed && self.unread.is_empty() => Err(error.into()),
            _ => Ok(()),
        })
    }
}

impl Stream {
    pub(super) fn new(endpoint: EndpointHandle) -> Self {
        Self {
            endpoint,
            writes: VecDeque::new(),
            unfinished: 0,
            spare: Vec::new(),
        }
    }

    /// The endpoint that it belongs to.
    pub fn endpoint(&self) -> &EndpointHandle {
        &self.endpoint
    }

    /// Takes the results of finished writes, and waits while the others hold more than `most` bytes.
    fn poll_writes(&mut self, most: usize, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some((write, cost)) = self.writes.front() {
            let result = match write.result() {
                Some(result) => result,
                None if self.unfinished <= most => break,
                None => ready!(write.poll_completed(context)),
            };
            self.spare = (write.take()).map_or_else(Vec::new, |it| it.buffer.into_vec());
            self.unfinished -= cost;
            self.writes.pop_front();
            result?;
        }
        Poll::Ready(Ok(()))
    }

    fn add_write(&mut self, write: Event<Completion>, len: usize) {
        self.unfinished += len.max(LEAST_COST);
        self.writes.push_back((write, len.max(LEAST_COST)));
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let reader = &mut *lock(&self.endpoint.stream_ends().reader);
        if reader.unread.is_empty() && into.remaining() > 0 {
            ready!(reader.poll_fill(&self.endpoint, context))?;
        }
        let len = reader.unread.len().min(into.remaining());
        if len > 0 {
            into.put_slice(&reader.bytes[reader.unread.start..][..len]);
            reader.unread.start += len;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.endpoint.stream_ends().is_shut_down.load(Relaxed) {
            let error = io::Error::new(io::ErrorKind::BrokenPipe, "the stream was shut down");
            return Poll::Ready(Err(error));
        }
        ready!(self.poll_writes(MAX_UNFINISHED - CHUNK, context))?;
        let mut bytes = mem::take(&mut self.spare);
        bytes.clear();
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(CHUNK - bytes.len())]);
        }
        let len = bytes.len();
        if len > 0 {
            let write =
                (self.endpoint).start(Operation::Send, bytes.into(), |it, bytes, notify| {
                    it.stream_send(bytes, notify)
                });
            self.add_write(write, len);
        }
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writes(0, context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_shut_down = &self.endpoint.stream_ends().is_shut_down;
        if !is_shut_down.load(Relaxed) {
            ready!(self.poll_writes(0, context))?;
            let end = (self.endpoint).start(Operation::Send, Buffer::default(), |it, _, notify| {
                Ok(it.stream_shutdown(notify)?)
            });
            self.endpoint
                .stream_ends()
                .is_shut_down
                .store(true, Relaxed);
            self.add_write(end, 0);
        }
        match ready!(self.poll_writes(0, context)) {
            // A peer that has closed needs no word of the end.
            Err(error) if error.kind() == Error::PeerClosed.into() => Poll::Ready(Ok(())),
            result => Poll::Ready(result),
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}
