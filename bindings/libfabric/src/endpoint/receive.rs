//! Posting receives, and looking at messages that wait for one.

use ucrux::ucp::{self, Buffer, Claim, EndpointState, Selector};

use super::{Endpoint, report::Kind, send::Call};
use crate::{
    abi::*,
    cq::Failure,
    error::{Errno, INVALID, Result, ensure},
};

impl Endpoint {
    /// A call that takes no flags of its own.
    #[inline(always)]
    pub(super) fn rx_call(&self, address: u64, context: u64) -> Call {
        Call::new(address, context, self.rx_flags.get())
    }

    /// The peer that a receive is limited to, or why that peer cannot be reached.
    #[inline(always)]
    fn source(&self, address: u64) -> Result<ucp::Result<Option<ucp::PeerId>>> {
        if address == FI_ADDR_UNSPEC || self.caps & FI_DIRECTED_RECV == 0 {
            return Ok(Ok(None));
        }
        Ok(self.peers.get(address)?.map(|it| Some(it.source)))
    }

    #[inline(always)]
    fn post(&self, kind: Kind, call: Call, selector: Selector, buffer: Buffer) -> Result {
        let route = self.routes()?.of(kind);
        let is_loud = route.admit(call.flags)?;
        let selector = match self.source(call.address)? {
            Ok(source) => selector.source(source),
            Err(error) => return route.refuse(call.context, error),
        };
        let (notify, least) = (
            route.notify(call.context, is_loud),
            self.min_multi_recv.get(),
        );
        let posted = match kind {
            Kind::MultiReceive => self.worker.recv_multi(selector, buffer, least, notify),
            _ => self.worker.recv(selector, buffer, notify),
        };
        match posted {
            Ok(_) => Ok(()),
            Err(rejected) => route.refuse(call.context, rejected.error),
        }
    }

    pub(super) fn receive(&self, call: Call, buffer: Buffer) -> Result {
        ensure(
            call.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) == 0,
            Errno(FI_EBADFLAGS),
        )?;
        let kind = match call.flags & FI_MULTI_RECV {
            0 => Kind::Receive,
            _ => Kind::MultiReceive,
        };
        self.post(kind, call, Selector::untagged(), buffer)
    }

    #[inline(always)]
    pub(super) fn receive_tagged(
        &self,
        call: Call,
        tag: u64,
        ignore: u64,
        buffer: Buffer,
    ) -> Result {
        self.post(
            Kind::TaggedReceive,
            call,
            Selector::masked(tag, !ignore),
            buffer,
        )
    }

    /// `FI_PEEK`, which may also claim or discard the message that it finds.
    pub(super) fn peek(&self, call: Call, tag: u64, ignore: u64) -> Result {
        let route = self.routes()?.of(Kind::TaggedReceive);
        route.admit(FI_COMPLETION)?;
        let source = match self.source(call.address)? {
            Ok(source) => source,
            Err(error) => return route.refuse(call.context, error),
        };
        if call.flags & FI_CLAIM != 0 {
            self.claims.borrow_mut().try_reserve(1)?;
        }
        self.worker.progress();
        let selector = Selector::masked(tag, !ignore).source(source);
        let message = match call.flags & (FI_CLAIM | FI_DISCARD) {
            0 => self.worker.peek(selector),
            flags => self.worker.claim(selector).map(|claim| {
                let message = claim.message();
                if flags == FI_CLAIM {
                    self.claims.borrow_mut().insert(call.context, claim);
                }
                message
            }),
        };
        let mut entry = route.entry(call.context, message.as_ref());
        if message.is_none() {
            if let Some(EndpointState::Failed(cause)) =
                source.map(|it| self.worker.endpoint(it).state())
            {
                return route.refuse(call.context, cause);
            }
            entry.tagged.tag = tag;
            entry.failure = Some(Failure::NoMessage);
        }
        route.push(entry);
        Ok(())
    }

    /// `FI_CLAIM`: receives or discards the message that a peek with this context claimed.
    pub(super) fn receive_claimed(&self, call: Call, buffer: Buffer) -> Result {
        let route = self.routes()?.of(Kind::TaggedReceive);
        let is_loud = route.admit(call.flags)?;
        let claim: Claim = (self.claims.borrow_mut().remove(&call.context)).ok_or(INVALID)?;
        if call.flags & FI_DISCARD != 0 {
            route.push(route.entry(call.context, Some(&claim.message())));
            return Ok(());
        }
        Ok(claim.recv(buffer, route.notify(call.context, is_loud))?)
    }
}
