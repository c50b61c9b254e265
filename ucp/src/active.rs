//! Active messages, which run a handler at the peer instead of matching a receive.

use std::{borrow::Cow, cell::RefCell, fmt, ops::Deref, rc::Rc};

use ucrux_uct::Result;

use crate::{Buffer, EndpointRef, Notify, PeerId, Rejected, WorkerRef, dispatch::Core};

/// An active message, lent to its handler. It dereferences to its bytes.
pub struct ActiveMessage<'a> {
    pub(crate) core: &'a Rc<Core>,
    pub(crate) source: PeerId,
    pub(crate) header: u64,
    pub(crate) bytes: &'a mut dyn Payload,
}

/// Hides the lifetime of a borrowed packet, which a mutable reference would pin down.
pub(crate) trait Payload {
    fn get(&self) -> &[u8];
    fn take(&mut self) -> Vec<u8>;
}

impl Payload for Cow<'_, [u8]> {
    #[inline]
    fn get(&self) -> &[u8] {
        self
    }

    fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).into_owned()
    }
}

impl ActiveMessage<'_> {
    /// The word that was sent with it.
    #[inline]
    pub fn header(&self) -> u64 {
        self.header
    }

    /// Who sent it.
    #[inline]
    pub fn source(&self) -> PeerId {
        self.source
    }

    /// The connection that it came on, to reply with.
    #[inline]
    pub fn endpoint(&self) -> EndpointRef {
        let (core, peer) = (Rc::clone(self.core), self.source);
        EndpointRef { core, peer }
    }

    /// Keeps the bytes. Only those of a short message are copied.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes.take()
    }
}

impl Deref for ActiveMessage<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes.get()
    }
}

impl fmt::Debug for ActiveMessage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("source", &self.source)
            .field("header", &self.header)
            .field("len", &self.len())
            .finish()
    }
}

impl WorkerRef {
    /// Calls `handler` with each active message for `id`. One peer's messages arrive in order,
    /// whatever their sizes. A message without a handler is dropped, logged and counted.
    pub fn set_am_handler(&self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + 'static) {
        self.replace_am_handler(id, Some(Rc::new(RefCell::new(handler))));
    }

    /// Removes the handler for `id`.
    pub fn clear_am_handler(&self, id: u16) {
        self.replace_am_handler(id, None);
    }

    fn replace_am_handler(
        &self,
        id: u16,
        handler: crate::dispatch::Handler<crate::dispatch::OnMessage>,
    ) {
        let id = usize::from(id);
        self.set_handler(
            |handlers| {
                let len = handlers.messages.len().max(id + 1);
                handlers.messages.resize(len, None);
                &mut handlers.messages[id]
            },
            handler,
        );
    }
}

impl EndpointRef {
    /// Sends `header` and a copy of `bytes` to the peer's handler `id` now, or not at all, as
    /// [`inject`](Self::inject) does. It is fastest with a header under 65,536.
    #[inline(always)]
    pub fn am_inject(&self, id: u16, header: u64, bytes: &[u8]) -> Result<()> {
        (self.core.engine.borrow_mut()).am_inject(self.peer, id, header, bytes)
    }

    /// Sends `header` and a buffer of any size to the peer's handler `id`. One above the peer's
    /// `AM_MAX_SIZE` completes as `TooLong`.
    #[inline]
    pub fn am_send(
        &self,
        id: u16,
        header: u64,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.submit(
            buffer.into(),
            notify,
            |_, _| Ok(()),
            |engine, peer, buffer, notify| {
                engine.am_send(peer, (id, header), buffer, notify);
            },
        )
    }
}
