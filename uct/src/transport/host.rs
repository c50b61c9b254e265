//! A driver's line to the core.
#![allow(unsafe_code)]

use std::{fmt, rc::Rc};

use super::{EndpointId, Operation, SendWindow, Watched};
use crate::{EndpointState, Error, Result, endpoint::Permission, iface::IfaceCore};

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

    /// Spares the driver its polls until a word of `watched` is not zero. Call it only at the end of a
    /// poll, and only without a [`finish_poll`](super::IfaceDriver::finish_poll).
    ///
    /// `reply_to` is where a message is likely answered. If its send window is shared with another
    /// core, the cache line then travels while the handler runs.
    ///
    /// # Safety
    ///
    /// The words must stay valid, and `take` sound, until the driver's next call or its drop. A
    /// message that `take` gives must stay valid as for [`Inbox::push`](super::Inbox::push).
    #[inline]
    #[doc(hidden)]
    pub unsafe fn watch(&self, watched: Watched, reply_to: Option<EndpointId>) {
        let iface = &*self.0;
        if !iface.has_deferred_work() {
            let reply = reply_to.map_or_else(|| iface.windows.closed(), |id| iface.windows.of(id));
            // SAFETY: the caller vouches for the rest. The interface keeps a window until it makes
            // another endpoint, which calls the driver.
            unsafe { iface.worker.watch.start(iface, watched, &reply) };
        }
    }

    /// Gives each endpoint that is made from now on a [`send_window`](Self::send_window).
    #[doc(hidden)]
    pub fn use_send_windows(&self) {
        self.0.windows.enable();
    }

    /// The endpoint's send window.
    #[doc(hidden)]
    pub fn send_window(&self, endpoint: EndpointId) -> SendWindow {
        SendWindow {
            host: self.clone(),
            endpoint,
            window: self.0.windows.of(endpoint),
        }
    }

    /// Whether the sender allows the operation that is being made to wait in this process.
    #[inline]
    #[doc(hidden)]
    pub fn may_gather(&self) -> bool {
        self.0.gathering.get() != Permission::None
    }

    /// The operation waits in this process, as [`may_gather`](Self::may_gather) allowed.
    #[inline]
    #[doc(hidden)]
    pub fn gathered(&self) {
        self.0.gathering.set(Permission::Used);
    }

    /// The endpoint finished connecting.
    pub fn connected(&self, endpoint: EndpointId) {
        self.0.mark_connected(endpoint);
    }

    /// The endpoint is broken. Complete the operation that found this out first.
    pub fn failed(&self, endpoint: EndpointId, cause: Error) {
        self.0.end_endpoint(endpoint, EndpointState::Failed(cause));
    }

    /// Tells the user, in words, why an endpoint is about to fail.
    pub fn explain(&self, endpoint: EndpointId, why: String) {
        const REMEMBERED: usize = 4096;
        let mut explanations = self.0.explanations.borrow_mut();
        explanations.push_front((endpoint, why));
        explanations.truncate(REMEMBERED);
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
