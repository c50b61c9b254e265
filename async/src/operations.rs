//! The operations of an endpoint, for both front ends.

/// Gives `$endpoint` the methods, each of which returns a `$request`. It must have a method `start`,
/// which takes the operation, its buffer, and a closure that gives it to an `EndpointRef`. That closure
/// borrows nothing, since a shared worker may run it later.
macro_rules! endpoint_operations {
    ($endpoint:ty => $request:ty) => {
        const _: () = {
            use ucrux_ucp::{
                AtomicOp, AtomicWord, Buffer, Envelope, Level, Operation, Page, Remote,
            };

            /// Each method starts its operation at once, as its namesake on
            /// [`EndpointRef`](ucrux_ucp::EndpointRef) does. So operations start in the order of the calls,
            /// whenever they are awaited.
            impl $endpoint {
                /// Sends a message of any size. Dropping the future loses the result and the buffer; the
                /// whole message is still sent.
                pub fn send(
                    &self,
                    envelope: impl Into<Envelope>,
                    buffer: impl Into<Buffer>,
                ) -> $request {
                    let envelope = envelope.into();
                    self.start(
                        Operation::Send,
                        buffer.into(),
                        move |peer, bytes, notify| peer.send(envelope, bytes, notify),
                    )
                }

                /// Like [`send`](Self::send), also when dropped, and completes at `level`.
                pub fn send_at(
                    &self,
                    level: Level,
                    envelope: impl Into<Envelope>,
                    buffer: impl Into<Buffer>,
                ) -> $request {
                    let envelope = envelope.into();
                    self.start(
                        Operation::Send,
                        buffer.into(),
                        move |peer, bytes, notify| peer.send(envelope, bytes, notify.at(level)),
                    )
                }

                /// Like [`send`](Self::send), also when dropped, to the peer's handler `id`.
                pub fn am_send(&self, id: u16, header: u64, buffer: impl Into<Buffer>) -> $request {
                    self.start(
                        Operation::ActiveMessage,
                        buffer.into(),
                        move |peer, bytes, notify| peer.am_send(id, header, bytes, notify),
                    )
                }

                /// Writes `buffer` to the peer. Dropping the future loses the result and the buffer; the
                /// bytes are still written.
                pub fn put(&self, buffer: impl Into<Buffer>, to: Remote<'_>) -> $request {
                    let to = to.to_place();
                    self.start(Operation::Put, buffer.into(), move |peer, bytes, notify| {
                        peer.put(bytes, to.remote(), notify)
                    })
                }

                /// Fills `buffer` from the peer. Dropping the future loses the result and the buffer, which
                /// is still filled: a region's bytes can change until the next flush completes.
                pub fn get(&self, buffer: impl Into<Buffer>, from: Remote<'_>) -> $request {
                    let from = from.to_place();
                    self.start(Operation::Get, buffer.into(), move |peer, bytes, notify| {
                        peer.get(bytes, from.remote(), notify)
                    })
                }

                /// Writes each of `pages` and then sends `notice`. Dropping the future loses the result and
                /// the buffer; both steps still happen.
                pub fn put_pages(
                    &self,
                    buffer: impl Into<Buffer>,
                    to: Remote<'_>,
                    pages: impl Into<Vec<Page>>,
                    notice: Option<Envelope>,
                ) -> $request {
                    let (to, pages) = (to.to_place(), pages.into());
                    self.start(Operation::Put, buffer.into(), move |peer, bytes, notify| {
                        peer.put_pages(bytes, to.remote(), pages, notice, notify)
                    })
                }

                /// Like [`put_pages`](Self::put_pages), also when dropped, and reads them.
                pub fn get_pages(
                    &self,
                    buffer: impl Into<Buffer>,
                    from: Remote<'_>,
                    pages: impl Into<Vec<Page>>,
                    notice: Option<Envelope>,
                ) -> $request {
                    let (from, pages) = (from.to_place(), pages.into());
                    self.start(Operation::Get, buffer.into(), move |peer, bytes, notify| {
                        peer.get_pages(bytes, from.remote(), pages, notice, notify)
                    })
                }

                /// Applies `op` to a word of the peer. The completion's `fetched` is the old value. Dropping
                /// the future loses that and the result; `op` is still applied.
                pub fn atomic<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> $request {
                    let at = at.to_place();
                    self.start(
                        Operation::Atomic,
                        Buffer::default(),
                        move |peer, _, notify| Ok(peer.atomic(op, at.remote(), notify)?),
                    )
                }

                /// Completes once the earlier operations have taken effect. Dropping the future loses only
                /// its result, which may be the one report of a refused put.
                pub fn flush(&self) -> $request {
                    self.start(Operation::Flush, Buffer::default(), |peer, _, notify| {
                        Ok(peer.flush(notify)?)
                    })
                }

                /// Like [`flush`](Self::flush), also when dropped, for the puts, gets and atomics alone. It
                /// waits for no receive.
                pub fn flush_memory(&self) -> $request {
                    self.start(Operation::Flush, Buffer::default(), |peer, _, notify| {
                        Ok(peer.flush_memory(notify)?)
                    })
                }
            }
        };
    };
}
pub(crate) use endpoint_operations;
