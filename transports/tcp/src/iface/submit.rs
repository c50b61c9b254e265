//! Taking operations, and deciding when their bytes leave.
//!
//! One that is over when its call returns is written in that call. Only those whose completions are
//! open, here or in the caller, are gathered.

use std::time::{Duration, Instant};

use ucrux_uct::{Error, Result, transport::EndpointId};

use super::Driver;
use crate::session::{Session, Shared};

/// This many operations between two progress calls make a burst. An operation within `BURST_GAP`
/// after it is gathered too, so a streaming sender pays one write for each progress call instead of
/// two.
const BURST: u64 = 4;
const BURST_GAP: Duration = Duration::from_micros(20);

impl Driver {
    /// Gives the endpoint's session an operation that completes later.
    #[inline(always)]
    pub(super) fn submit<T>(
        &mut self,
        endpoint: EndpointId,
        operation: impl FnOnce(&mut Session, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let key = self.endpoints[endpoint];
        let connection = &mut self.connections[key];
        if !connection.admits() {
            self.refuse(key);
            return Err(Error::NoResource);
        }
        let outcome = operation(&mut connection.session, &mut self.shared);
        self.gather(key);
        outcome
    }

    /// Gives the endpoint's session an operation of up to `len` bytes that has no completion.
    #[inline(always)]
    pub(super) fn submit_copy<T>(
        &mut self,
        endpoint: EndpointId,
        len: usize,
        operation: impl FnOnce(&mut Session, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let key = self.endpoints[endpoint];
        if !self.admits_copy(key, len) {
            return Err(Error::NoResource);
        }
        let connection = &mut self.connections[key];
        let outcome = operation(&mut connection.session, &mut self.shared);
        connection.promise();
        if !self.shared.host.may_gather() {
            self.write_through(key);
        } else if self.gather(key) {
            self.shared.host.gathered();
        }
        outcome
    }

    /// After a no, the endpoints hear when that changes.
    #[inline]
    pub(super) fn admits_copy(&mut self, key: usize, len: usize) -> bool {
        self.connections[key].admits_copy(len) || self.find_room(key)
    }

    #[cold]
    fn find_room(&mut self, key: usize) -> bool {
        if self.connections[key].is_starved() {
            return false;
        }
        self.transmit(key);
        let has_room = self.connections[key].has_room();
        if !has_room {
            self.refuse(key);
        }
        has_room
    }

    #[cold]
    fn refuse(&mut self, key: usize) {
        self.connections[key].starve();
        self.agenda.due.insert(key);
    }

    #[inline]
    fn write_through(&mut self, key: usize) {
        self.write(key);
        let connection = &mut self.connections[key];
        if let (Some(socket), true) = (&connection.socket, self.domain.settings.nodelay)
            && connection.nagle.note_write(self.polls, socket)
        {
            self.agenda.streaming.insert(key);
        }
        if connection.needs_review() {
            self.review(key);
        }
    }

    /// Writes a lone operation at once, and leaves others for a full write or for progress. Tells
    /// whether it left this one.
    #[inline]
    fn gather(&mut self, key: usize) -> bool {
        let is_lone =
            self.agenda.due.insert(key) && !self.is_deferring && !self.continues_burst(key);
        let connection = &mut self.connections[key];
        connection.operations += 1;
        let writes = is_lone || connection.session.has_full_write();
        if writes {
            self.transmit(key);
        }
        !writes
    }

    fn continues_burst(&mut self, key: usize) -> bool {
        let burst = self.burst.take_if(|(bursting, _)| *bursting == key);
        burst.is_some_and(|(_, written)| written.elapsed() < BURST_GAP)
    }

    #[inline]
    pub(super) fn transmit_due(&mut self) {
        while let Some(key) = self.agenda.due.pop() {
            self.transmit(key);
            if std::mem::take(&mut self.connections[key].operations) >= BURST {
                self.burst = Some((key, Instant::now()));
            }
        }
    }

    /// Sends what the kernel holds of the streams that are over, or of `all`.
    pub(super) fn end_streams(&mut self, all: bool) {
        for _ in 0..self.agenda.streaming.len() {
            let Some(key) = self.agenda.streaming.pop() else {
                return;
            };
            let connection = &mut self.connections[key];
            if !all && connection.nagle.is_on() && connection.nagle.continues_after(self.polls) {
                self.agenda.streaming.insert(key);
            } else if let Some(socket) = &connection.socket {
                connection.nagle.turn_off(socket);
            }
        }
    }
}
