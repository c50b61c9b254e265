//! Endpoints: their state, ordering and queues here, and their operations in the submodules.

mod am;
mod gather;
mod keys;
mod rma;

use std::{fmt, ops::Deref, rc::Rc, task::Poll};

pub use gather::Gathering;
pub(crate) use gather::Permission;

use crate::{
    Address, Capabilities, Completion, Counters, Error, Iov, Limits, Pending, Result, SetupError,
    Writer,
    iface::{Counter, IfaceCore},
    transport::{EndpointId, Holds, IfaceDriver, Packer, Ticket, Window, envelope::Kind},
};

/// Where an endpoint is in its life. After the first two states, operations return the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EndpointState {
    /// The peer has not answered yet.
    Connecting,
    /// The peer is there. It may still be slow, which shows as `NoResource`.
    Connected,
    /// The peer closed in good order.
    PeerClosed,
    /// The peer died, or the connection broke.
    Failed(Error),
    /// [`EndpointRef::cancel`] was called.
    Canceled,
    /// The endpoint, or a parent of it, was closed.
    Closed,
}

impl EndpointState {
    /// Whether it is connecting or connected.
    #[inline]
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Connecting | Self::Connected)
    }

    pub(crate) fn ensure_alive(self) -> Result<()> {
        match self {
            Self::Connecting | Self::Connected => Ok(()),
            Self::PeerClosed => Err(Error::PeerClosed),
            Self::Failed(cause) => Err(cause),
            Self::Canceled => Err(Error::Canceled),
            Self::Closed => Err(Error::Closed),
        }
    }
}

/// The owner of a connection to one peer; dropping it [closes](EndpointRef::close) it.
///
/// All operations are on the [`EndpointRef`] that it dereferences to.
#[derive(Debug)]
pub struct Endpoint(pub(crate) EndpointRef);

impl Endpoint {
    /// A handle for a callback to keep, which does not keep the endpoint open.
    pub fn handle(&self) -> EndpointRef {
        self.0.clone()
    }
}

impl Deref for Endpoint {
    type Target = EndpointRef;

    #[inline]
    fn deref(&self) -> &EndpointRef {
        &self.0
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.iface.worker.origin.is_inherited() {
            self.iface.close_endpoint(self.id);
        }
    }
}

/// A handle to an endpoint, as callbacks get it. Once the endpoint is closed, operations on any
/// handle return `Closed`.
///
/// Messages arrive in the order they were sent. Puts, gets and atomics may overtake each other and
/// messages, unless a [`fence`](Self::fence) or a finished [`flush`](Self::flush) lies between.
#[derive(Clone)]
pub struct EndpointRef {
    pub(crate) iface: Rc<IfaceCore>,
    pub(crate) id: EndpointId,
    pub(crate) window: Rc<Window>,
}

impl EndpointRef {
    /// Where it is in its life.
    pub fn state(&self) -> EndpointState {
        self.iface.state_of(self.id)
    }

    /// Stores a value by which callbacks can tell endpoints apart.
    pub fn set_user_data(&self, value: u64) {
        self.iface.update(self.id, |slot| slot.user_data = value);
    }

    /// The stored value. It is zero at first, and may be again after a close.
    pub fn user_data(&self) -> u64 {
        let value = self.iface.inspect(self.id, |slot| slot.user_data);
        value.unwrap_or(0)
    }

    /// Connects an endpoint from [`Iface::create_endpoint`](crate::Iface::create_endpoint) to its
    /// partner. Until then its operations give `NoResource`.
    pub fn connect_to(&self, partner: &Address) -> Result<(), SetupError> {
        self.state().ensure_alive()?;
        if self.is_paired() {
            let message = "the endpoint is connected already; create another";
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        let format = self.iface.md.format();
        let partner = format.unseal(Kind::Endpoint, partner.as_bytes())?;
        self.iface.driver()?.pair(self.id, partner)?;
        self.iface.mark_paired(self.id, Poll::Ready(()));
        Ok(())
    }

    /// Finishes once all earlier operations have: their completions have run, puts and atomics
    /// have been applied, and messages will arrive even if this process exits.
    ///
    /// Like a send it gives `NoResource` while requests are queued, and can be made by one.
    /// Without `done`, progress and call again until it is ready.
    pub fn flush(&self, done: Option<&Completion>) -> Result<Poll<()>> {
        let (iface, id) = (&*self.iface, self.id);
        if self.state() == EndpointState::Canceled {
            return Ok(iface.after_operations(id, done));
        }
        let flushed = iface
            .admit(id)?
            .flush(id, self.ticket(done, Holds::Nothing))?;
        if flushed.is_pending() || iface.in_flight_on(id) == 0 {
            return Ok(flushed);
        }
        // The driver is done, but the earlier completions have yet to run: get in line behind them.
        if done.is_some() {
            let operation = self.ticket(done, Holds::Nothing).accept();
            iface.complete_operation(operation, Ok(()), None);
        }
        Ok(Poll::Pending)
    }

    /// A flush that gives up on the earlier operations instead of waiting for the peer. They
    /// complete, as `Canceled` unless they had finished, and this finishes once their memory can
    /// no longer be touched. The error handler is not called, and nothing more can be sent.
    pub fn cancel(&self, done: Option<&Completion>) -> Result<Poll<()>> {
        self.cancel_with(None, done)
    }

    /// The same, which also waits until no access that completed at once can still take effect.
    #[doc(hidden)]
    pub fn cancel_and_drain(&self, done: &Completion) -> Result<Poll<()>> {
        self.cancel_with(Some(done), Some(done))
    }

    fn cancel_with(
        &self,
        drained: Option<&Completion>,
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let (iface, id) = (&*self.iface, self.id);
        match self.state() {
            EndpointState::Closed => return Err(Error::Closed),
            state if state.is_alive() && self.is_paired() => {
                iface
                    .driver()?
                    .cancel(id, self.ticket(drained, Holds::Nothing))?;
            }
            _ => {}
        }
        iface.end_endpoint(id, EndpointState::Canceled);
        Ok(iface.after_operations(id, done))
    }

    /// Makes operations after this call take effect at the peer after those before it.
    pub fn fence(&self) -> Result<()> {
        self.control(|driver| driver.fence(Some(self.id)))
    }

    /// Gives the cause if the endpoint has ended, and otherwise probes the peer now. A dead one
    /// then reaches the error handler, as it would in time without this call.
    pub fn check(&self) -> Result<()> {
        self.control(|driver| driver.check(self.id))?;
        self.state().ensure_alive()
    }

    /// Closes the endpoint for every handle. Messages that were accepted are still delivered.
    /// Other unfinished operations complete, successfully or as `Canceled`, and then `done` does.
    pub fn close(&self, done: Option<&Completion>) -> Poll<()> {
        self.iface.close_endpoint(self.id);
        self.iface.after_operations(self.id, done)
    }

    /// Queues `request` to run, in progress, when the endpoint can send again. Requests run in
    /// order, endpoints take turns, and direct sends get `NoResource` until the queue is empty.
    ///
    /// # Errors
    ///
    /// `Busy` if the endpoint can send now, so do that. `InvalidArgument` if `request` is queued
    /// already. The cause, if the endpoint has ended.
    pub fn pending_add(&self, request: &Pending) -> Result<()> {
        self.iface.pending_add(self.id, request)
    }

    /// Removes the queued requests without running them, and gives them to `each` in order. A
    /// request that is running stays.
    pub fn pending_purge(&self, each: impl FnMut(Pending)) {
        self.iface.pending_purge(self.id, each);
    }

    /// Sets whether a close or an exit should wait out a silent link for what was sent to its peer.
    #[doc(hidden)]
    pub fn set_lingering(&self, lingers: bool) {
        let _ = self.control(|driver| {
            driver.set_lingering(self.id, lingers);
            Ok(())
        });
    }

    /// The device that its traffic takes, if that is not its interface's own.
    #[doc(hidden)]
    pub fn detour(&self) -> Option<String> {
        self.control(|driver| Ok(driver.detour(self.id))).ok()?
    }

    /// What it is waiting for, or why it has just failed, if the transport can say more than its state does.
    pub fn explain(&self) -> Option<String> {
        self.control(|driver| Ok(driver.explain(self.id)))
            .unwrap_or_else(|_| {
                let explanations = self.iface.explanations.borrow();
                (explanations.iter().find(|it| it.0 == self.id)).map(|it| it.1.clone())
            })
    }

    /// Whether the peer's host has answered yet, which its state does not tell on every transport.
    #[doc(hidden)]
    pub fn is_answered(&self) -> bool {
        self.control(|driver| Ok(driver.is_answered(self.id))) == Ok(true)
    }

    /// Whether the peer's host is known to have all that was sent, whatever its process has done with that.
    #[doc(hidden)]
    pub fn is_delivered(&self) -> bool {
        self.control(|driver| Ok(driver.is_delivered(self.id))) == Ok(true)
    }

    /// Whether what is unsent waits for the peer's process to make room, while its host answers.
    #[doc(hidden)]
    pub fn is_held_up_by_peer(&self) -> bool {
        self.control(|driver| Ok(driver.is_held_up_by_peer(self.id))) == Ok(true)
    }

    /// How many of its accepted operations have not completed.
    pub fn in_flight(&self) -> usize {
        self.iface.in_flight_on(self.id) as usize
    }

    /// The endpoint's counters: `pending` and `in_flight` as they stand, then the transport's own.
    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        counters.push("pending", self.iface.queued_on(self.id).into());
        counters.push("in_flight", self.iface.in_flight_on(self.id).into());
        if self.state() != EndpointState::Closed
            && let Ok(driver) = self.iface.driver()
        {
            driver.counters(Some(self.id), &mut counters);
        }
        counters
    }

    fn is_paired(&self) -> bool {
        self.iface.inspect(self.id, |slot| slot.paired) == Some(true)
    }

    /// A driver call that sends no user data, and so need not wait behind pending requests.
    fn control<T: Default>(
        &self,
        call: impl FnOnce(&mut dyn IfaceDriver) -> Result<T>,
    ) -> Result<T> {
        self.state().ensure_alive()?;
        if !self.is_paired() {
            return Ok(T::default());
        }
        call(&mut *self.iface.driver()?)
    }

    /// Passes an operation to the driver, and counts the outcome.
    #[inline(always)]
    fn submit<T>(
        &self,
        accepted: &Counter,
        operation: impl FnOnce(&mut dyn IfaceDriver) -> Result<T>,
    ) -> Result<T> {
        let outcome = match self.iface.admit(self.id) {
            Ok(mut driver) => operation(&mut *driver),
            Err(error) => Err(error),
        };
        match outcome {
            Ok(_) => accepted.add(1),
            Err(Error::NoResource) => self.iface.counters.no_resource.add(1),
            Err(_) => {}
        }
        outcome
    }

    /// Like [`submit`](Self::submit), for an operation that runs the user's `pack`.
    #[inline]
    fn submit_packed(
        &self,
        accepted: &Counter,
        limit: usize,
        pack: impl FnOnce(&mut Writer<'_>),
        operation: impl FnOnce(&mut dyn IfaceDriver, Packer<'_>) -> Result<usize>,
    ) -> Result<usize> {
        let _section = self.iface.worker.enter();
        let _block = self.iface.windows.block();
        let mut once = Some(pack);
        let pack = &mut |writer: &mut Writer<'_>| {
            if let Some(pack) = once.take() {
                pack(writer);
            }
        };
        self.submit(accepted, |driver| operation(driver, Packer { pack, limit }))
    }

    #[inline]
    fn ticket<'a>(&'a self, done: Option<&'a Completion>, holds: Holds<'a>) -> Ticket<'a> {
        self.iface.ticket(self.id, done, holds)
    }

    /// The length of a zero-copy operation of `extra` bytes and `pieces`, if it is allowed.
    #[inline]
    fn measure(
        &self,
        operation: Capabilities,
        limits: &Limits,
        extra: usize,
        pieces: &[Iov<'_>],
    ) -> Result<usize> {
        let md = &self.iface.md;
        if !pieces.iter().all(|piece| piece.belongs_to(md)) {
            return Err(Error::InvalidArgument);
        }
        let lengths = pieces.iter().map(Iov::len);
        let len = lengths.fold(extra, usize::saturating_add);
        if len > limits.max_zcopy || pieces.len() > limits.max_iov {
            return Err(self.iface.beyond_limits(operation));
        }
        Ok(len)
    }
}

/// Handles are equal if they refer to the same endpoint.
impl PartialEq for EndpointRef {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.iface, &other.iface) && self.id == other.id
    }
}

impl Eq for EndpointRef {}

impl fmt::Debug for EndpointRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointRef")
            .field("transport", &self.iface.md.transport())
            .field("index", &self.id.index)
            .field("state", &self.state())
            .finish()
    }
}
