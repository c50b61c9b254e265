//! A driver's line to the core.

use std::{fmt, rc::Rc};

use super::{EndpointId, Operation, SendWindow};
use crate::{EndpointState, Error, Result, iface::IfaceCore};

/// Where a driver reports what happened.
///
/// Any method may be called from any driver method, `Drop` included. None runs user code:
/// callbacks follow in progress, in the order of the reports and after that call's messages.
/// Reports about an endpoint that has ended are ignored.
#[derive(Clone)]
pub struct Host(pub(crate) Rc<IfaceCore>);

impl Host {
    /// The operation is over, and its memory will not be touched again.
    #[inline]
    pub fn complete(&self, operation: Operation, result: Result<()>) {
        self.0.complete_operation(operation, result, None);
    }

    /// A short get succeeded, and read `bytes`.
    pub fn complete_with_bytes(&self, operation: Operation, bytes: &[u8]) {
        self.0.complete_operation(operation, Ok(()), Some(bytes));
    }

    /// A fetching atomic succeeded, and found `old`.
    pub fn complete_with_value(&self, operation: Operation, old: u64) {
        self.complete_with_bytes(operation, &old.to_ne_bytes());
    }

    /// The endpoint may be able to send again, so its pending requests get a turn.
    #[inline]
    pub fn writable(&self, endpoint: EndpointId) {
        self.0.wake(endpoint);
    }

    /// Whether the endpoint has pending requests, counting one that is running.
    #[inline]
    pub fn has_pending(&self, endpoint: EndpointId) -> bool {
        self.0.queued_on(endpoint) > 0
    }

    /// Spares the driver up to `polls` polls, so that it does not slow the worker's other
    /// interfaces. Call it only in a poll that found nothing. Any other call of the driver, such as
    /// a send or a tick, ends the rest.
    #[inline]
    #[doc(hidden)]
    pub fn rest(&self, polls: u32) {
        self.0.rest.set(polls);
    }

    /// A closed send window for the endpoint.
    #[doc(hidden)]
    pub fn send_window(&self, endpoint: EndpointId) -> SendWindow {
        let host = self.clone();
        SendWindow { host, endpoint }
    }

    /// A hint that a message is about to be answered on the endpoint. Where its send window is
    /// shared with another core, the cache line then travels while the handler runs.
    #[inline]
    #[doc(hidden)]
    pub fn expect_reply(&self, endpoint: EndpointId) {
        self.0.windows.expect_reply(endpoint);
    }

    /// The endpoint finished connecting.
    pub fn connected(&self, endpoint: EndpointId) {
        self.0.mark_connected(endpoint);
    }

    /// The endpoint is broken. Complete the operation that found this out first.
    pub fn failed(&self, endpoint: EndpointId, cause: Error) {
        self.0.end_endpoint(endpoint, EndpointState::Failed(cause));
    }

    /// The peer closed in good order.
    pub fn peer_closed(&self, endpoint: EndpointId) {
        self.0.end_endpoint(endpoint, EndpointState::PeerClosed);
    }

    /// The device could not be stopped, so the memory of the open operations is never released.
    pub fn leak_operations(&self) {
        self.0.leak_operations();
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Host")
    }
}
