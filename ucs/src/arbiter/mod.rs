//! Fair scheduling: queues that take turns.

mod fifo;
mod round_robin;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

pub use fifo::{Element, Fifo, Link};
pub use round_robin::RoundRobin;

/// What a dispatch callback decides for the element it was given, and for that element's group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Drop the element. The group goes to the back.
    Remove,
    /// Keep the element. The group goes to the back.
    NextGroup,
    /// Keep the element. The group sits out until it is scheduled again.
    Deschedule,
    /// Keep the element. The group sits out the rest of this dispatch.
    Reschedule,
    /// Keep the element. The dispatch ends, and the next one starts with this group.
    Stop,
}

/// A round robin over groups, each a queue of elements. Groups are named by small integers.
///
/// No borrow is held while a callback runs or an element is dropped, so both may call back in.
#[derive(Debug)]
pub struct Arbiter<T: Element>(RefCell<State<T>>);

#[derive(Debug)]
struct State<T: Element> {
    groups: Vec<Fifo<T>>,
    turns: RoundRobin,
    sitting_out: Vec<u32>,
}

impl<T: Element> State<T> {
    fn schedule(&mut self, group: u32) {
        if !self.groups[group as usize].is_empty() {
            self.turns.push_back(group);
        }
    }
}

impl<T: Element> Default for Arbiter<T> {
    fn default() -> Self {
        Self(RefCell::new(State {
            groups: Vec::new(),
            turns: RoundRobin::default(),
            sitting_out: Vec::new(),
        }))
    }
}

impl<T: Element> Arbiter<T> {
    /// Creates the groups up to and including `group`. The other methods panic for a group that
    /// was not created, and in return do not allocate.
    pub fn reserve(&self, group: u32) {
        let state = &mut *self.0.borrow_mut();
        let count = state.groups.len().max(group as usize + 1);
        state.groups.resize_with(count, Fifo::default);
        state.turns.reserve(group);
        state.sitting_out.reserve(count);
    }

    /// Whether no group is scheduled.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.borrow().turns.is_empty()
    }

    /// The group that the next dispatch starts with.
    pub fn first_group(&self) -> Option<u32> {
        self.0.borrow().turns.front()
    }

    /// Appends `element` to `group`, without scheduling it.
    pub fn push(&self, group: u32, element: T) {
        self.0.borrow_mut().groups[group as usize].push_back(element);
    }

    /// Gives `group` the last turn, unless it is empty or scheduled already.
    pub fn schedule(&self, group: u32) {
        self.0.borrow_mut().schedule(group);
    }

    /// Takes the first element of `group`, out of turn.
    pub fn pop(&self, group: u32) -> Option<T> {
        let state = &mut *self.0.borrow_mut();
        let element = state.groups[group as usize].next();
        if state.groups[group as usize].is_empty() {
            state.turns.remove(group);
        }
        element
    }

    /// Deschedules `group` and detaches its elements, except one that is being dispatched.
    pub fn purge(&self, group: u32) -> Fifo<T> {
        let state = &mut *self.0.borrow_mut();
        state.turns.remove(group);
        std::mem::take(&mut state.groups[group as usize])
    }

    /// Offers the first element of each scheduled group in turn, until no group is scheduled,
    /// `callback` stops it, or `budget` elements were offered.
    ///
    /// An element whose callback panics is removed.
    pub fn dispatch(&self, budget: usize, mut callback: impl FnMut(u32, &T) -> Verdict) {
        let _rejoin = scopeguard::guard((), |()| self.rejoin());
        for _ in 0..budget {
            let Some((group, element)) = self.take_turn() else {
                return;
            };
            let on_panic = scopeguard::guard((), |()| self.schedule(group));
            let verdict = callback(group, &element);
            scopeguard::ScopeGuard::into_inner(on_panic);
            if verdict == Verdict::Remove {
                self.schedule(group);
                continue;
            }
            let state = &mut *self.0.borrow_mut();
            state.groups[group as usize].push_front(element);
            match verdict {
                Verdict::Remove | Verdict::Deschedule => {}
                Verdict::NextGroup => state.turns.push_back(group),
                Verdict::Reschedule => {
                    state.turns.remove(group);
                    state.sitting_out.push(group);
                }
                Verdict::Stop => return state.turns.push_front(group),
            }
        }
    }

    fn take_turn(&self) -> Option<(u32, T)> {
        let state = &mut *self.0.borrow_mut();
        let group = state.turns.pop_front()?;
        let element = state.groups[group as usize].next();
        Some((group, element.expect("scheduled groups are not empty")))
    }

    fn rejoin(&self) {
        let state = &mut *self.0.borrow_mut();
        for position in 0..state.sitting_out.len() {
            state.schedule(state.sitting_out[position]);
        }
        state.sitting_out.clear();
    }
}
