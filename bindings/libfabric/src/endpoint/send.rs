//! Sending messages, and what every operation towards a peer has in common.

use ucrux::ucp::{self, Buffer, EndpointRef, Envelope, Error, Level};

use super::{
    Endpoint,
    peers::Peer,
    report::{Kind, Route, level},
};
use crate::{
    abi::*,
    error::{Errno, Result, ensure},
};

/// Whom an operation is for, and how it is to complete.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) address: u64,
    pub(super) context: u64,
    pub(super) flags: u64,
}

impl Call {
    #[inline(always)]
    pub(super) fn new(address: u64, context: u64, flags: u64) -> Self {
        Self {
            address,
            context,
            flags,
        }
    }
}

impl Endpoint {
    /// A call that takes no flags of its own.
    #[inline(always)]
    pub(super) fn tx_call(&self, address: u64, context: u64) -> Call {
        Call::new(address, context, self.tx_flags.get())
    }

    /// Runs `start` with the peer, the route, and whether success is to be reported.
    #[inline(always)]
    pub(super) fn transmit(
        &self,
        kind: Kind,
        call: Call,
        start: impl FnOnce(&Peer, &Route, bool) -> ucp::Result<()>,
    ) -> Result {
        ensure(
            call.flags & (FI_TRIGGER | FI_COMMIT_COMPLETE) == 0,
            Errno(FI_EBADFLAGS),
        )?;
        let route = self.routes()?.of(kind);
        let is_loud = route.admit(call.flags)?;
        let started = self.peers.get(call.address)?.and_then(|peer| {
            if call.flags & FI_FENCE != 0 {
                peer.link.barrier()?;
            }
            start(&peer, route, is_loud)
        });
        started.or_else(|error| route.refuse(call.context, self.after_refusal(error)))
    }

    /// Runs `inject` for a call that has no completion. Returns its route.
    #[inline(always)]
    pub(super) fn inject_with(
        &self,
        kind: Kind,
        address: u64,
        inject: impl FnOnce(&EndpointRef, &Route) -> ucp::Result<()>,
    ) -> Result<&Route> {
        let (route, peer) = (self.routes()?.of(kind), self.peers.get(address)??);
        peer.learn_path();
        match inject(&peer.link, route) {
            Ok(()) => Ok(route),
            Err(error) => Err(self.after_refusal(error).into()),
        }
    }

    /// A caller that only retries, and reads no queue, must get through too.
    #[cold]
    fn after_refusal(&self, error: Error) -> Error {
        if error == Error::NoResource {
            self.worker.progress();
        }
        error
    }

    /// Under `FI_INJECT`, a copy of `buffer`, which the caller may then reuse.
    pub(super) fn detach_if_injected(&self, buffer: Buffer, flags: u64) -> ucp::Result<Buffer> {
        match flags & FI_INJECT {
            0 => Ok(buffer),
            _ if buffer.len() > self.max_inject => Err(Error::TooLong),
            _ => buffer.try_into_vec().map(Buffer::from),
        }
    }

    #[inline(always)]
    pub(super) fn inject(&self, address: u64, envelope: Envelope, bytes: &[u8]) -> Result {
        if let Some(peer) = self.peers.reachable(address)
            && peer.is_path_known()
            && peer.link.inject(envelope, bytes).is_ok()
        {
            self.routes()?.of(kind_of(envelope)).succeed(0, false);
            return Ok(());
        }
        self.inject_anyhow(address, envelope, bytes)
    }

    #[inline(never)]
    fn inject_anyhow(&self, address: u64, envelope: Envelope, bytes: &[u8]) -> Result {
        let inject = |link: &EndpointRef, _: &Route| match link.inject(envelope, bytes) {
            Err(Error::NoResource) => self.throttled.inject(link, envelope, bytes),
            sent => sent,
        };
        let route = self.inject_with(kind_of(envelope), address, inject)?;
        route.succeed(0, false);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn send(&self, call: Call, envelope: Envelope, buffer: Buffer) -> Result {
        self.transmit(kind_of(envelope), call, |peer, route, is_loud| {
            let level = level(call.flags);
            peer.learn_path();
            if let (Level::Local, Some(bytes)) = (level, buffer.as_slice())
                && bytes.len() <= self.max_inject
            {
                match peer.link.inject(envelope, bytes) {
                    Err(Error::NoResource) if is_loud || call.flags & FI_INJECT == 0 => {}
                    // Without a completion, the caller could not tell how long to keep calling in.
                    Err(Error::NoResource) => {
                        let sent = self.throttled.inject(&peer.link, envelope, bytes);
                        return sent.map(|()| route.succeed(call.context, false));
                    }
                    sent => return sent.map(|()| route.succeed(call.context, is_loud)),
                }
            }
            let buffer = self.detach_if_injected(buffer, call.flags)?;
            let notify = route.notify(call.context, is_loud).at(level);
            Ok(peer.link.send(envelope, buffer, notify)?)
        })
    }
}

#[inline(always)]
fn kind_of(envelope: Envelope) -> Kind {
    match envelope.is_tagged() {
        true => Kind::TaggedSend,
        false => Kind::Send,
    }
}
