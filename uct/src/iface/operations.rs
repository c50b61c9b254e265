//! The ledger of accepted operations, which sees that each completes exactly once.

use std::{collections::HashMap, rc::Rc, sync::Arc, task::Poll};

use slab::Slab;
use smallvec::SmallVec;

use super::{IfaceCore, state::Event};
use crate::{
    Completion, Error, Memory, Result,
    memory::Registered,
    transport::{EndpointId, Holds, Operation, Ticket},
};

/// Keeps an operation's memory alive.
#[derive(Default)]
struct Held {
    regions: SmallVec<[Arc<Registered>; 2]>,
    memory: Option<Memory>,
}

struct Entry {
    endpoint: EndpointId,
    completion: Option<Completion>,
    held: Held,
    /// Whether its completion is already among the events.
    reported: bool,
}

#[derive(Default)]
pub(super) struct Operations {
    entries: Slab<Entry>,
    /// Who waits for an endpoint's last operation.
    drains: HashMap<EndpointId, Vec<Completion>>,
}

impl IfaceCore {
    #[inline]
    pub(crate) fn ticket<'a>(
        &'a self,
        endpoint: EndpointId,
        completion: Option<&'a Completion>,
        holds: Holds<'a>,
    ) -> Ticket<'a> {
        Ticket {
            iface: self,
            endpoint,
            completion,
            holds,
        }
    }

    pub(crate) fn open_operation(&self, ticket: &Ticket<'_>) -> Operation {
        let mut held = Held::default();
        match ticket.holds {
            Holds::Nothing => {}
            Holds::Memory(memory) => held.memory = Some(memory.clone()),
            Holds::Regions(pieces) => {
                for region in pieces.iter().map(|piece| &piece.region.0) {
                    if !held
                        .regions
                        .last()
                        .is_some_and(|last| Arc::ptr_eq(last, region))
                    {
                        held.regions.push(Arc::clone(region));
                    }
                }
            }
        }
        self.update(ticket.endpoint, |slot| slot.in_flight += 1);
        let completion = ticket.completion.cloned().inspect(Completion::start);
        let key = self.operations.borrow_mut().entries.insert(Entry {
            endpoint: ticket.endpoint,
            completion,
            held,
            reported: false,
        });
        Operation(key as u32)
    }

    pub(crate) fn complete_operation(
        &self,
        Operation(key): Operation,
        result: Result<()>,
        reply: Option<&[u8]>,
    ) {
        let entry = &mut self.operations.borrow_mut().entries[key as usize];
        entry.reported = true;
        if let (Some(completion), Some(reply)) = (&entry.completion, reply) {
            completion.store_reply(reply);
        }
        self.post(Event::Completed(key, result));
    }

    /// Releases the memory first, so that the callback finds it free.
    pub(super) fn finish_operation(self: &Rc<Self>, key: u32, result: Result<()>) {
        let entry = self.operations.borrow_mut().entries.remove(key as usize);
        let id = entry.endpoint;
        let left = self.update(id, |slot| {
            slot.in_flight -= 1;
            slot.in_flight
        });
        if left == Some(0) {
            self.release_drains(id);
        }
        drop(entry.held);
        if let Some(completion) = entry.completion {
            completion.finish(&self.view(id), result);
        }
    }

    fn release_drains(&self, id: EndpointId) {
        let drains = &mut self.operations.borrow_mut().drains;
        if !drains.is_empty() {
            for done in drains.remove(&id).into_iter().flatten() {
                self.post(Event::Drained(id, done));
            }
        }
    }

    /// `Ready` if the endpoint has no operation in flight. Otherwise `done` follows the last one.
    pub(crate) fn after_operations(&self, id: EndpointId, done: Option<&Completion>) -> Poll<()> {
        if self.in_flight_on(id) == 0 {
            return Poll::Ready(());
        }
        if let Some(done) = done {
            done.start();
            let drains = &mut self.operations.borrow_mut().drains;
            drains.entry(id).or_default().push(done.clone());
        }
        Poll::Pending
    }

    #[inline]
    pub(crate) fn in_flight_on(&self, id: EndpointId) -> u32 {
        self.inspect(id, |slot| slot.in_flight).unwrap_or(0)
    }

    pub(super) fn has_operations(&self) -> bool {
        !self.operations.borrow().entries.is_empty()
    }

    /// Completes whatever a dropped driver left open.
    pub(super) fn cancel_operations(&self) {
        for (key, entry) in &mut self.operations.borrow_mut().entries {
            if !std::mem::replace(&mut entry.reported, true) {
                self.post(Event::Completed(key as u32, Err(Error::Canceled)));
            }
        }
    }

    pub(crate) fn leak_operations(&self) {
        for (_, entry) in &mut self.operations.borrow_mut().entries {
            std::mem::forget(std::mem::take(&mut entry.held));
        }
    }
}
