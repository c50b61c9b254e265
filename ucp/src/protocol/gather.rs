//! Short sends on a lane that pays for each hand-over. A burst is handed over at once, and its sends
//! complete only then.

use super::eager::Channel;
use crate::{
    connection::Connection,
    engine::Shared,
    request::{List, Request, Slot},
};

/// The sends whose bytes may still be in this process, oldest first.
#[derive(Default)]
pub(crate) struct Gathered(List<Request>);

impl Gathered {
    /// Sends a short message, which may wait in this process if `may_wait`. Tells whether it does,
    /// or gives `None` if it was not sent.
    pub(crate) fn send(
        &mut self,
        channel: Channel,
        header: &[u8],
        bytes: &[u8],
        may_wait: bool,
        connection: &mut Connection,
        shared: &mut Shared,
    ) -> Option<bool> {
        // The send that would fill the queue empties it instead.
        let may_wait = may_wait && shared.requests.sends.has_room_for(2);
        let lane = connection.link.main().filter(|_| may_wait);
        let gathering = lane.map(|lane| lane.endpoint.gather());
        channel.send(header, bytes, connection).ok()?;
        let waits = gathering.is_some_and(|it| it.is_used());
        if !waits {
            self.complete(shared);
        }
        Some(waits)
    }

    /// Keeps the request of a send that waits, until the next progress call at the latest.
    pub(crate) fn keep(&mut self, request: Slot, connection: &mut Connection, shared: &mut Shared) {
        shared.requests.sends.take();
        self.0.push_back(request);
        connection.wake(shared);
    }

    /// Hands the messages over, and completes their sends.
    #[inline]
    pub(crate) fn push(&mut self, connection: &Connection, shared: &mut Shared) {
        if !self.0.is_empty() {
            connection.link.main().inspect(|lane| lane.endpoint.push());
            self.complete(shared);
        }
    }

    fn complete(&mut self, shared: &mut Shared) {
        while let Some(request) = self.0.pop_front() {
            shared.requests.sends.give_back();
            shared.requests.complete(request);
        }
    }
}
