//! An endpoint's state, which stays small since there may be millions, and its permit to post.

use std::rc::Rc;

use ucrux_uct::{AmId, Error, transport::EndpointId};

use super::{
    peers::Route,
    pool::{Dci, NO_DCI},
    stack::Stack,
};
use crate::{
    driver::{Permit, Resources},
    queue::{Record, Request},
    wire::Tag,
};

bitflags::bitflags! {
    /// Any of these takes the endpoint off the fast path.
    #[derive(Clone, Copy, Default)]
    pub(super) struct Flags: u8 {
        /// Its peer may not have our hello yet.
        const GREET = 1;
        /// It is among its DCI's parked endpoints.
        const PARKED = 2;
        /// Its request for a grant is to be sent again.
        const RESEND = 4;
    }
}

pub(crate) struct Endpoint {
    pub(super) route: Rc<Route>,
    /// Its index in its peer's list of endpoints.
    pub(super) position: u32,
    pub(crate) window: i16,
    pub(crate) dci: u16,
    /// Its newest work request on a shared DCI.
    pub(super) last: u16,
    pub(super) flags: Flags,
    /// The error with which its unfinished work requests complete.
    pub(super) ended: Option<Error>,
    pub(super) no_cred: u32,
    pub(super) tx_hard_req: u32,
    pub(super) rx_pure_grant: u32,
}

/// An endpoint without a DCI takes the free one only when it posts, so a refusal leaks none.
pub(crate) struct DciPermit<'a> {
    pub(super) id: EndpointId,
    pub(super) endpoint: &'a mut Endpoint,
    pub(super) index: u16,
    pub(super) dci: &'a mut Dci,
    pub(super) stack: &'a mut Stack,
    pub(super) resources: &'a mut Resources,
}

impl Permit for DciPermit<'_> {
    #[inline(always)]
    fn resources(&mut self) -> &mut Resources {
        self.resources
    }

    #[inline(always)]
    fn next_tag(&mut self, id: AmId) -> Tag {
        self.endpoint.window -= 1;
        Tag::message(id, 0)
    }

    #[inline(always)]
    fn post(self, request: Request<'_>, record: Option<Record>) {
        let Self {
            id, endpoint, dci, ..
        } = self;
        if dci.is_shared() {
            (endpoint.dci, endpoint.last) = (self.index, dci.initiator.sq.next());
        } else if endpoint.dci == NO_DCI {
            endpoint.dci = self.index;
            self.stack.pop();
            dci.begin_turn(Some(id));
        }
        let channel = dci.admit(Some(id), self.resources);
        (dci.initiator.sq).post_on(
            channel,
            self.resources,
            Some(&endpoint.route.destination),
            request,
            record,
            true,
        );
    }
}
