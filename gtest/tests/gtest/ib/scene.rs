//! Two entities with an endpoint each way, and the steps that the cases are written in.

use std::{cell::Cell, ops::Deref, rc::Rc, task::Poll};

use ucrux::uct::{AmId, Endpoint, EndpointRef, Error, Pending, Result, Step};
use ucrux_gtest::{Entity, Progress, Target};
use ucrux_ib::testing::Internals;

const PLAIN: AmId = AmId::new(0);
const LAST: AmId = AmId::new(1);

/// An empty short message, without progress.
pub(super) fn send(endpoint: &EndpointRef) -> Result<()> {
    endpoint.am_short(PLAIN, 0, &[])
}

/// Sends until that is refused for lack of resources, and returns how many were accepted.
#[track_caller]
pub(super) fn exhaust(endpoint: &EndpointRef) -> usize {
    let mut outcomes = (0..100_000).map(|sent| (sent, send(endpoint)));
    let (sent, refusal) = outcomes.find(|(_, outcome)| outcome.is_err()).unwrap();
    assert_eq!(refusal, Err(Error::NoResource));
    sent
}

/// A request that must only ever be purged.
pub(super) fn uncallable() -> Pending {
    Pending::new(|_| panic!("the request was run"))
}

/// A request that does `step`, and the count of its turns.
pub(super) fn counted(
    mut step: impl FnMut(&EndpointRef) -> Step + 'static,
) -> (Pending, Rc<Cell<u32>>) {
    let turns = Rc::new(Cell::new(0));
    let count = Rc::clone(&turns);
    let request = Pending::new(move |endpoint| {
        count.set(count.get() + 1);
        step(endpoint)
    });
    (request, turns)
}

#[track_caller]
pub(super) fn counter(endpoint: &EndpointRef, name: &str) -> u64 {
    endpoint.counters().get(name).expect("a known counter")
}

/// An entity, to which it dereferences, and its first endpoint.
pub(super) struct Side {
    pub(super) ep: Endpoint,
    entity: Entity,
    /// How many plain messages, and how many last ones, it has handled.
    pub(super) handled: Rc<[Cell<u32>; 2]>,
}

impl Deref for Side {
    type Target = Entity;

    fn deref(&self) -> &Entity {
        &self.entity
    }
}

impl Side {
    fn new(entity: Entity, ep: Endpoint) -> Self {
        let handled = Rc::<[Cell<u32>; 2]>::default();
        for (index, id) in [PLAIN, LAST].into_iter().enumerate() {
            let counts = Rc::clone(&handled);
            (entity.iface).set_am_handler(id, move |_| counts[index].update(|count| count + 1));
        }
        Self {
            ep,
            entity,
            handled,
        }
    }

    pub(super) fn inside(&self) -> Internals<'_> {
        Internals(&self.iface)
    }

    pub(super) fn window(&self) -> i16 {
        self.inside().window(&self.ep)
    }

    /// Turns flow control on, with a full window of `size`.
    pub(super) fn fc(&self, size: i16, soft: i16, hard: i16) {
        self.inside().set_flow(true, size, soft, hard);
        self.inside().set_window(&self.ep, size);
    }

    pub(super) fn fc_off(&self) {
        self.inside().set_flow(false, i16::MAX, 0, 0);
        self.inside().set_window(&self.ep, i16::MAX);
    }

    #[track_caller]
    pub(super) fn send(&self, count: u32) {
        (0..count).for_each(|_| assert_eq!(send(&self.ep), Ok(())));
    }

    /// Destroys the interface first, so that its endpoint takes no leave.
    pub(super) fn vanish(self) {
        drop(self.entity);
    }
}

pub(super) struct Scene {
    pub(super) e1: Side,
    pub(super) e2: Side,
}

impl Progress for Scene {
    fn progress(&self) -> usize {
        self.e1.progress() + self.e2.progress()
    }
}

impl Scene {
    /// Keepalive is off, since an RC probe would take some of the credits that the cases count.
    pub(super) fn new(target: &Target) -> Self {
        let target = target.with("RC_LOCAL_KEEPALIVE_INTERVAL", "inf");
        let (first, second) = (target.entity(), target.entity());
        let there = first.connect(&second);
        let back = (there.partner).unwrap_or_else(|| second.connect(&first).endpoint);
        let (e1, e2) = (Side::new(first, there.endpoint), Side::new(second, back));
        Self { e1, e2 }
    }

    /// More endpoints from the first entity to the second.
    pub(super) fn endpoints(&self, count: usize) -> Vec<Endpoint> {
        (0..count)
            .map(|_| self.e1.connect(&self.e2).endpoint)
            .collect()
    }

    /// Sends `count` messages without progress, and waits until the last is handled, once.
    #[track_caller]
    pub(super) fn deliver(&self, from: &Side, count: u32) {
        let to = if std::ptr::eq(from, &self.e1) {
            &self.e2
        } else {
            &self.e1
        };
        from.send(count - 1);
        assert_eq!(from.ep.am_short(LAST, 0, &[]), Ok(()));
        self.wait_until(|| to.handled[1].get() > 0);
        assert_eq!(to.handled[1].replace(0), 1);
    }

    /// Waits until both interfaces are flushed.
    #[track_caller]
    pub(super) fn drain(&self) {
        let flushed = |side: &Side| side.iface.flush() == Ok(Poll::Ready(()));
        self.wait_until(|| flushed(&self.e1) & flushed(&self.e2));
        assert_eq!(
            (self.e1.failures.take(), self.e2.failures.take()),
            (vec![], vec![])
        );
    }

    /// Waits for the empty window of `side` to open.
    #[track_caller]
    pub(super) fn granted(&self, side: &Side) {
        self.wait_until(|| side.window() != 0);
        assert!(side.window() > 0);
    }
}
