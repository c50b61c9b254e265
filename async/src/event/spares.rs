//! Using events again, so that an operation needs no allocation.

use std::{collections::VecDeque, sync::Arc};

use super::{Event, Home, Trigger, state::Shared};

const MAX_SPARES: usize = 256;

/// Complete events of one home, oldest first. Each is free once its user has let go of it.
pub(crate) struct Spares<T> {
    home: Home<T>,
    events: VecDeque<Arc<Shared<T>>>,
}

impl<T: Send + 'static> Spares<T> {
    pub(crate) fn new(home: Home<T>) -> Self {
        let events = VecDeque::new();
        Self { home, events }
    }

    /// An event that is submitted.
    pub(crate) fn next(&mut self) -> (Event<T>, Trigger<T>) {
        let is_free = |event: &mut Arc<Shared<T>>| Arc::get_mut(event).map(Shared::reset).is_some();
        let (event, trigger) = match self.events.pop_front_if(is_free) {
            Some(spare) => spare.into_pair(),
            None => {
                // It may be kept for long, and must not hide those behind it.
                self.events.rotate_left(self.events.len().min(1));
                self.home.event()
            }
        };
        trigger.submit();
        (event, trigger)
    }

    /// Does [`Trigger::offer`], and keeps the event.
    pub(crate) fn finish(
        &mut self,
        mut trigger: Trigger<T>,
        result: ucrux_ucs::Result<()>,
        value: T,
    ) -> Option<T> {
        let event = trigger.0.take()?;
        let unwanted = event.finish(result, Some(value));
        if self.events.len() == MAX_SPARES {
            self.events.pop_front();
        }
        self.events.push_back(event);
        unwanted
    }
}
