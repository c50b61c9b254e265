//! The life of an interface's endpoints.

use std::{cell::RefMut, num::NonZeroU32, rc::Rc, task::Poll};

use super::{IfaceCore, state::Event};
use crate::{
    Endpoint, EndpointRef, EndpointState, Error, Result, SetupError,
    transport::{EndpointId, IfaceDriver},
};

/// The core's part of one endpoint. It stays small, since there may be millions.
pub(crate) struct Slot {
    /// The generation while a direct send needs no further checks, and zero otherwise.
    gate: u32,
    generation: NonZeroU32,
    pub(crate) state: EndpointState,
    /// False from `create_endpoint` until `connect_to`.
    pub(crate) paired: bool,
    /// Whether the driver still knows it.
    in_driver: bool,
    /// Pending requests, counting one that is running.
    pub(crate) queued: u32,
    /// Accepted operations whose completions have not run.
    pub(crate) in_flight: u32,
    pub(crate) user_data: u64,
}

#[derive(Default)]
pub(super) struct Endpoints {
    slots: Vec<Slot>,
    free: Vec<u32>,
}

impl IfaceCore {
    /// The driver, for an operation that must not overtake pending requests.
    #[inline]
    pub(crate) fn admit(&self, id: EndpointId) -> Result<RefMut<'_, dyn IfaceDriver>> {
        if !self.is_gate_open(id) || self.is_stalled() {
            self.admit_running_request(id)?;
        }
        self.driver()
    }

    #[cold]
    fn admit_running_request(&self, id: EndpointId) -> Result<()> {
        self.state_of(id).ensure_alive()?;
        if self.running.get() == Some(id) {
            Ok(())
        } else {
            Err(Error::NoResource)
        }
    }

    /// Whether the endpoint is alive and has no pending requests.
    #[inline]
    pub(crate) fn is_gate_open(&self, id: EndpointId) -> bool {
        #[allow(unsafe_code)]
        // SAFETY: nothing can borrow it again before this returns.
        let endpoints = unsafe { self.endpoints.try_borrow_unguarded() };
        let endpoints = endpoints.expect("no slot is being changed");
        let slot = endpoints.slots.get(id.index as usize);
        slot.is_some_and(|slot| slot.gate == id.generation.get())
    }

    /// Reads an endpoint's slot, unless it was freed.
    #[inline]
    pub(crate) fn inspect<R>(&self, id: EndpointId, read: impl FnOnce(&Slot) -> R) -> Option<R> {
        let endpoints = self.endpoints.borrow();
        let slot = endpoints.slots.get(id.index as usize)?;
        (slot.generation == id.generation).then(|| read(slot))
    }

    /// Changes an endpoint's slot, unless it was freed. Then sets its gate to match, and frees it
    /// if it is closed and nothing refers to it any more.
    pub(crate) fn update<R>(
        &self,
        id: EndpointId,
        change: impl FnOnce(&mut Slot) -> R,
    ) -> Option<R> {
        let endpoints = &mut *self.endpoints.borrow_mut();
        let slot = endpoints.slots.get_mut(id.index as usize)?;
        if slot.generation != id.generation {
            return None;
        }
        let changed = change(slot);
        let open = slot.paired && slot.queued == 0 && slot.state.is_alive();
        slot.gate = if open { id.generation.get() } else { 0 };
        if !open {
            self.windows.of(id).bar();
        }
        let unused = !slot.in_driver && slot.queued == 0 && slot.in_flight == 0;
        // A slot whose generations are used up is retired, so that no old handle ever matches.
        if let (true, Some(next)) = (unused, slot.generation.checked_add(1)) {
            slot.generation = next;
            endpoints.free.push(id.index);
        }
        Some(changed)
    }

    pub(crate) fn state_of(&self, id: EndpointId) -> EndpointState {
        let state = self.inspect(id, |slot| slot.state);
        state.unwrap_or(EndpointState::Closed)
    }

    pub(super) fn id_at(&self, index: u32) -> EndpointId {
        let generation = self.endpoints.borrow().slots[index as usize].generation;
        EndpointId { index, generation }
    }

    pub(super) fn view(self: &Rc<Self>, id: EndpointId) -> EndpointRef {
        let (iface, window) = (Rc::clone(self), self.windows.of(id));
        EndpointRef { iface, id, window }
    }

    /// Makes an endpoint that the driver learns of through `introduce`.
    pub(super) fn add_endpoint<R>(
        self: &Rc<Self>,
        introduce: impl FnOnce(&mut dyn IfaceDriver, EndpointId) -> Result<R, SetupError>,
    ) -> Result<(Endpoint, R), SetupError> {
        if self.is_closed() {
            return Err(Error::Closed.into());
        }
        let mut driver = self.driver()?;
        let id = self.claim_slot();
        self.windows.add(id);
        match introduce(&mut *driver, id) {
            Ok(outcome) => Ok((Endpoint(self.view(id)), outcome)),
            Err(error) => {
                self.update(id, |slot| {
                    (slot.state, slot.in_driver) = (EndpointState::Closed, false);
                });
                Err(error)
            }
        }
    }

    fn claim_slot(&self) -> EndpointId {
        let Endpoints { slots, free } = &mut *self.endpoints.borrow_mut();
        let fresh = |generation| Slot {
            gate: 0,
            generation,
            state: EndpointState::Connecting,
            paired: false,
            in_driver: true,
            queued: 0,
            in_flight: 0,
            user_data: 0,
        };
        let index = free.pop().unwrap_or_else(|| {
            slots.push(fresh(NonZeroU32::MIN));
            (slots.len() - 1) as u32
        });
        let generation = slots[index as usize].generation;
        slots[index as usize] = fresh(generation);
        self.arbiter.reserve(index);
        EndpointId { index, generation }
    }

    /// From now on the driver takes the endpoint's operations.
    pub(crate) fn mark_paired(&self, id: EndpointId, connected: Poll<()>) {
        self.update(id, |slot| slot.paired = true);
        if connected.is_ready() {
            self.mark_connected(id);
        }
    }

    pub(crate) fn mark_connected(&self, id: EndpointId) {
        if self.state_of(id) == EndpointState::Connecting {
            self.update(id, |slot| slot.state = EndpointState::Connected);
            self.wake(id);
        }
    }

    /// Ends an endpoint that is alive. Its pending requests get their last turn.
    pub(crate) fn end_endpoint(&self, id: EndpointId, end: EndpointState) {
        if !self.state_of(id).is_alive() {
            return;
        }
        self.update(id, |slot| slot.state = end);
        self.wake(id);
        if matches!(end, EndpointState::Failed(_) | EndpointState::PeerClosed) {
            self.post(Event::Ended(id));
        }
        self.grant_last_turns(id);
    }

    pub(crate) fn close_endpoint(&self, id: EndpointId) {
        if self.state_of(id) == EndpointState::Closed {
            return;
        }
        self.update(id, |slot| slot.state = EndpointState::Closed);
        self.grant_last_turns(id);
        self.disconnect(id);
    }

    pub(super) fn disconnect(&self, id: EndpointId) {
        match self.driver() {
            Ok(mut driver) => driver.disconnect(id),
            Err(Error::NoResource) => return self.post(Event::Disconnect(id)),
            Err(_) => {}
        }
        self.update(id, |slot| slot.in_driver = false);
    }

    /// Closes every endpoint without telling the driver, which is about to be dropped.
    pub(super) fn close_endpoints(&self) {
        let count = self.endpoints.borrow().slots.len() as u32;
        for id in (0..count).map(|index| self.id_at(index)) {
            if self.state_of(id) != EndpointState::Closed {
                self.update(id, |slot| slot.state = EndpointState::Closed);
                self.schedule(id);
            }
        }
    }
}
