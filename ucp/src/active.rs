//! Active messages, which run a handler at the peer instead of matching a receive.

use std::{cell::RefCell, fmt, ops::Deref, rc::Rc};

use ucrux_uct::Error;

use crate::{
    Claim, EndpointRef, PeerId, WorkerRef,
    dispatch::{AmHandler, Core},
    engine::Engine,
    protocol::{active::describe, tag::Unexpected},
};

/// How the body of an active message travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AmProtocol {
    /// By rendezvous if a tagged message of its length would, and otherwise eagerly.
    #[default]
    Auto,
    /// With the header, so that the handler gets it whole.
    Eager,
    /// Only once the handler has chosen a buffer for it.
    Rendezvous,
}

/// An active message, lent to its handler. It dereferences to its body, which is empty while that
/// is [still at the sender](Self::is_rendezvous).
pub struct ActiveMessage<'a> {
    pub(crate) core: &'a Rc<Core>,
    pub(crate) source: PeerId,
    pub(crate) word: u64,
    pub(crate) header: &'a [u8],
    pub(crate) body: Body<'a>,
    pub(crate) claim: Option<Claim>,
}

pub(crate) enum Body<'a> {
    InPacket(&'a [u8]),
    /// Put together from fragments. The worker uses the vector again, unless the handler takes it.
    Assembled(&'a mut Vec<u8>),
}

impl Body<'_> {
    #[inline(always)]
    fn get(&self) -> &[u8] {
        match self {
            Self::InPacket(bytes) => bytes,
            Self::Assembled(bytes) => bytes,
        }
    }

    fn take(self) -> Vec<u8> {
        match self {
            Self::InPacket(bytes) => bytes.to_vec(),
            Self::Assembled(bytes) => std::mem::take(bytes),
        }
    }
}

impl<'a> ActiveMessage<'a> {
    /// The word that [`am_send`](EndpointRef::am_send) sent with it.
    #[inline]
    pub fn header(&self) -> u64 {
        self.word
    }

    /// The bytes that [`am_send_with`](EndpointRef::am_send_with) sent with it.
    #[inline]
    pub fn header_bytes(&self) -> &'a [u8] {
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

    /// Whether this worker refused the emulated [`put_inject`](EndpointRef::put_inject) that was sent
    /// just before it.
    #[doc(hidden)]
    pub fn follows_refused_put(&self) -> bool {
        let Engine { peers, shared, .. } = &mut *self.core.engine.borrow_mut();
        (peers.get_mut(self.source)).is_none_or(|it| it.target.has_refused_last(shared))
    }

    /// Whether its body is still at the sender. Unless it is [claimed](Self::into_claim), it is
    /// dropped there, and the send succeeds.
    #[inline]
    pub fn is_rendezvous(&self) -> bool {
        self.claim.is_some()
    }

    /// The length of its body, wherever that is.
    #[inline]
    pub fn body_len(&self) -> usize {
        (self.claim.as_ref()).map_or(self.len(), |claim| claim.message().len)
    }

    /// Keeps its body. Only that of a short message is copied.
    ///
    /// # Panics
    ///
    /// If it [is a rendezvous](Self::is_rendezvous), whose send then fails.
    pub fn into_vec(self) -> Vec<u8> {
        if let Some(claim) = self.claim {
            claim.refuse(Error::Unsupported);
            panic!("the body of this active message is at its sender; use `into_claim`");
        }
        self.body.take()
    }

    /// Keeps the body, wherever it is, to [receive](Claim::recv) it into any buffer now or later.
    pub fn into_claim(self) -> Claim {
        self.claim.unwrap_or_else(|| {
            let bytes = self.body.take();
            let message = describe(self.word, bytes.len(), self.source);
            let kept = Unexpected::of_bytes(bytes, &mut self.core.engine.borrow_mut().shared);
            Claim::new(WorkerRef(Rc::clone(self.core)), message, kept)
        })
    }
}

impl Deref for ActiveMessage<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.body.get()
    }
}

impl fmt::Debug for ActiveMessage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("source", &self.source)
            .field("header", &self.word)
            .field("len", &self.body_len())
            .finish()
    }
}

impl WorkerRef {
    /// Calls `handler` with each whole active message for `id`. One peer's messages arrive in order,
    /// whatever their sizes. A message without a handler is dropped, logged and counted; if it is a
    /// rendezvous, its send fails as `InvalidArgument`. This handler takes no rendezvous, whose send
    /// fails as `Unsupported`.
    pub fn set_am_handler(&self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + 'static) {
        self.replace_am_handler(id, Some((false, Box::new(handler))));
    }

    /// Like [`set_am_handler`](Self::set_am_handler), for a handler that also takes
    /// [rendezvous](ActiveMessage::is_rendezvous).
    pub fn set_am_recv_handler(&self, id: u16, handler: impl FnMut(ActiveMessage<'_>) + 'static) {
        self.replace_am_handler(id, Some((true, Box::new(handler))));
    }

    /// Removes the handler for `id`.
    pub fn clear_am_handler(&self, id: u16) {
        self.replace_am_handler(id, None);
    }

    fn replace_am_handler(&self, id: u16, handler: Option<(bool, Box<OnMessage>)>) {
        let handler = handler.map(|(takes_rendezvous, run)| {
            let run = RefCell::new(run);
            Rc::new(AmHandler {
                takes_rendezvous,
                run,
            })
        });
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

pub(crate) type OnMessage = dyn FnMut(ActiveMessage<'_>);
