//! The drivers' internals, for tests. Nothing here is stable, and misuse can corrupt memory.
//!
//! Every function panics if the interface is of the wrong transport, closed or in use.

use std::time::{Duration, Instant};

use ucrux_rdma_core_sys::{IBV_QP_RETRY_CNT, IBV_QP_TIMEOUT};
use ucrux_uct::{
    EndpointRef, Iface,
    transport::{EndpointId, endpoint_id, with_driver},
};

use crate::{
    dc::{Dc, NO_DCI},
    driver::{Driver, Scheme},
    flow::Flow,
    local_peers::ProcessName,
    mlx5::{Mlx5, Mlx5Ring},
    plain::Plain,
    queue::{Ring, SendQueue},
    rc::Rc,
};

/// Evaluates `$body` with the interface's mlx5 driver, whichever it is.
macro_rules! with_either {
    ($iface:expr, $driver:ident => $body:expr) => {
        match $iface.md().transport() {
            "dc_mlx5" => with_driver($iface, |$driver: &mut Driver<Dc>| $body),
            _ => with_driver($iface, |$driver: &mut Driver<Rc<Mlx5>>| $body),
        }
        .expect("an idle interface of dc_mlx5 or rc_mlx5")
    };
}

/// The same for `rc_verbs` too.
macro_rules! with_any {
    ($iface:expr, $driver:ident => $body:expr) => {
        match $iface.md().transport() {
            "rc_verbs" => with_driver($iface, |$driver: &mut Driver<Rc<Plain>>| $body)
                .expect("an idle interface"),
            _ => with_either!($iface, $driver => $body),
        }
    };
}

/// What both schemes can show.
trait Exposed {
    fn window(&mut self, id: EndpointId) -> &mut i16;
    fn sq(&mut self, id: EndpointId) -> Option<&mut SendQueue<Mlx5Ring>>;
    fn set_blocked(&mut self, blocked: bool);
    fn queued_grants(&self) -> usize;
}

impl Exposed for Dc {
    fn window(&mut self, id: EndpointId) -> &mut i16 {
        &mut self.endpoints[id].window
    }

    fn sq(&mut self, id: EndpointId) -> Option<&mut SendQueue<Mlx5Ring>> {
        let dci = self
            .pool
            .dcis
            .get_mut(usize::from(self.endpoints[id].dci))?;
        Some(&mut dci.initiator.sq)
    }

    fn set_blocked(&mut self, blocked: bool) {
        for sq in self.pool.dcis.iter_mut().map(|dci| &mut dci.initiator.sq) {
            sq.available = if blocked { 0 } else { sq.capacity };
        }
        self.pool.stack.top = if blocked { self.pool.stack.len() } else { 0 };
        self.pool.limit = self.pool.stack.len() as u16;
    }

    fn queued_grants(&self) -> usize {
        self.grants.queue.len()
    }
}

impl Exposed for Rc<Mlx5> {
    fn window(&mut self, id: EndpointId) -> &mut i16 {
        &mut self.link_mut(id).window
    }

    fn sq(&mut self, id: EndpointId) -> Option<&mut SendQueue<Mlx5Ring>> {
        Some(&mut self.link_mut(id).sq)
    }

    fn set_blocked(&mut self, blocked: bool) {
        self.budget.available = if blocked { 0 } else { self.budget.capacity };
    }

    fn queued_grants(&self) -> usize {
        let owes = |(_, link): &(_, &crate::rc::Link<_>)| {
            link.control.contains(crate::rc::PendingControl::GRANT)
        };
        self.links.iter().filter(owes).count()
    }
}

/// The internals of one interface.
#[derive(Clone, Copy, Debug)]
pub struct Internals<'a>(pub &'a Iface);

/// A send queue's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue {
    /// Its number.
    pub qpn: u32,
    /// Its credits.
    pub available: i32,
    /// Its credits when idle.
    pub capacity: i32,
    /// Whether its fence beat differs from the interface's.
    pub fence_due: bool,
}

impl Queue {
    fn of(sq: &SendQueue<Mlx5Ring>, fence_beat: u64) -> Self {
        Self {
            qpn: sq.ring.qp().number(),
            available: sq.available,
            capacity: sq.capacity,
            fence_due: sq.fence_beat != fence_beat,
        }
    }
}

impl Internals<'_> {
    /// Sets whether flow control is on, the window's size, and the soft and hard thresholds.
    pub fn set_flow(self, enabled: bool, size: i16, soft: i16, hard: i16) {
        let flow = Flow {
            enabled,
            size,
            soft,
            hard,
        };
        with_either!(self.0, driver => driver.scheme.shared_mut().0.flow = flow);
    }

    /// What is left of the endpoint's window.
    pub fn window(self, endpoint: &EndpointRef) -> i16 {
        with_either!(self.0, driver => *driver.scheme.window(endpoint_id(endpoint)))
    }

    /// Sets that.
    pub fn set_window(self, endpoint: &EndpointRef, window: i16) {
        with_either!(self.0, driver => *driver.scheme.window(endpoint_id(endpoint)) = window);
    }

    /// The send queue that the endpoint has.
    pub fn queue(self, endpoint: &EndpointRef) -> Option<Queue> {
        with_either!(self.0, driver => {
            let beat = driver.scheme.shared().0.fence_beat;
            driver.scheme.sq(endpoint_id(endpoint)).map(|sq| Queue::of(sq, beat))
        })
    }

    /// Takes away, or gives back, all the send resources of an idle interface.
    pub fn set_blocked(self, blocked: bool) {
        with_either!(self.0, driver => driver.scheme.set_blocked(blocked));
    }

    /// Grants that wait to be sent.
    pub fn queued_grants(self) -> usize {
        with_either!(self.0, driver => driver.scheme.queued_grants())
    }

    /// Bytes of gets that may still be started.
    pub fn reads_left(self) -> isize {
        with_either!(self.0, driver => driver.scheme.shared().0.reads_left)
    }

    /// Stops the interface's clock, except for [`advance_to`](Self::advance_to). While it closes,
    /// it calls `step` instead of sleeping, and gives up when that returns false.
    pub fn set_stepper(self, step: impl FnMut() -> bool + 'static) {
        with_any!(self.0, driver => driver.stepper = Some(Box::new(step)));
    }

    /// The time on the interface's clock.
    pub fn now(self) -> Instant {
        with_any!(self.0, driver => driver.scheme.shared().0.now)
    }

    /// Does the work that is due at `now`.
    pub fn advance_to(self, now: Instant) {
        with_any!(self.0, driver => driver.advance_to(now));
    }

    /// Hands out free resources, without the rest of a poll.
    pub fn serve(self) {
        with_either!(self.0, driver => driver.scheme.serve());
    }

    /// Tells the peers that it meets from now on that it lives in the process `pid`.
    pub fn pose_as(self, pid: u32) {
        let process = ProcessName::of(pid);
        with_either!(self.0, driver => driver.scheme.shared_mut().0.process = process);
    }

    /// How long the device goes on sending the endpoint's work to a peer that does not answer. On
    /// DC the endpoint must hold a DCI.
    pub fn retry_time(self, endpoint: &EndpointRef) -> Duration {
        let attributes = with_either!(self.0, driver => {
            let sq = driver.scheme.sq(endpoint_id(endpoint)).expect("it has a queue");
            sq.ring.qp().query(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT)
        });
        crate::path::retry_time(&attributes)
    }

    /// Acts as if the device had reported its own death.
    pub fn fail_device(self) {
        with_either!(self.0, driver => driver.scheme.shared().0.path.port.mark_failed("a test says so"));
    }

    fn dc<R>(self, inspect: impl FnOnce(&mut Dc) -> R) -> R {
        let inspect = |driver: &mut Driver<Dc>| inspect(&mut driver.scheme);
        with_driver(self.0, inspect).expect("an idle interface of dc_mlx5")
    }

    /// DC: the endpoint's DCI.
    pub fn dci(self, endpoint: &EndpointRef) -> Option<u16> {
        Some(self.dc(|dc| dc.endpoints[endpoint_id(endpoint)].dci)).filter(|&dci| dci != NO_DCI)
    }

    /// DC: whether the DCI names the endpoint as its owner.
    pub fn is_owner(self, dci: u16, endpoint: &EndpointRef) -> bool {
        self.dc(|dc| dc.pool[dci].owner == Some(endpoint_id(endpoint)))
    }

    /// DC: the stack, whose free DCIs start at [`stack_top`](Self::stack_top).
    pub fn stack(self) -> Vec<u16> {
        self.dc(|dc| dc.pool.stack.places().to_vec())
    }

    /// DC: how many DCIs are held.
    pub fn stack_top(self) -> usize {
        self.dc(|dc| dc.pool.stack.top)
    }

    /// DC: a DCI's queue.
    pub fn dci_queue(self, dci: u16) -> Queue {
        self.dc(|dc| Queue::of(&dc.pool[dci].initiator.sq, dc.resources.fence_beat))
    }

    /// DC: sets a DCI's credits.
    pub fn set_available(self, dci: u16, available: i32) {
        self.dc(|dc| dc.pool[dci].initiator.sq.available = available);
    }

    /// DC: empties the endpoint's window, and records a request without sending it.
    pub fn starve(self, endpoint: &EndpointRef) {
        self.set_window(endpoint, 0);
        self.dc(|dc| dc.requests.open(endpoint_id(endpoint), &dc.resources));
    }

    /// DC: when the endpoint's open request was last sent.
    pub fn request_time(self, endpoint: &EndpointRef) -> Option<Instant> {
        self.dc(|dc| Some(dc.requests.open.get(&endpoint_id(endpoint))?.sent_at))
    }
}
