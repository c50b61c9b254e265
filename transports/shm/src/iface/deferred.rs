//! The slow work of an interface's sockets and timers.

use std::time::{Duration, Instant};

use ucrux_ucs::sys::Poller;
use ucrux_uct::Error;

use super::Driver;
use crate::{
    handshake::Token,
    outbound::{End, Outbound},
};

/// How often silent rings stop being polled. Each time may interrupt every processor that runs a
/// peer, so it is rare.
const POLL_SWEEP: Duration = Duration::from_millis(100);
/// How often empty rings give their pages back. Using one again costs a fault per page.
const RING_SWEEP: Duration = Duration::from_secs(1);
/// Batches of socket events per tick.
const MAX_EVENT_BATCHES: usize = 64;

impl Driver {
    /// Handles whatever the sockets have to say, and returns how many did.
    pub(super) fn serve_sockets(&mut self, now: Instant) -> usize {
        let refuse = |socket, reason: &_| self.listener.refuse(socket, reason);
        self.inbound.retry_welcomes(&self.domain, refuse);
        let mut served = 0;
        for _ in 0..MAX_EVENT_BATCHES {
            let batch = self.poller.ready();
            let exhausted = batch.len() < Poller::BATCH;
            served += batch.len();
            batch.for_each(|ready| self.serve_socket(Token::from_bits(ready.token), now));
            if exhausted {
                break;
            }
        }
        served
    }

    pub(super) fn serve_socket(&mut self, token: Token, now: Instant) {
        let admit = &mut |caller| self.inbound.admit(&self.domain, caller);
        let (index, action): (_, fn(&mut Outbound)) = match token {
            Token::Listener => return self.listener.accept(&self.poller, now, admit),
            Token::Stranger(serial) => return self.listener.hear(serial, &self.poller, now, admit),
            Token::Ring(key) => return self.inbound.socket_ready(key as usize),
            Token::Endpoint(index) => (index, Outbound::socket_ready),
            Token::PeerProcess(index) => (index, Outbound::peer_gone),
        };
        if let Some(id) = self.endpoints.id_at(index) {
            self.step(id, action);
        }
    }

    /// Repeats calls, and reports each end once the peer's last messages have been delivered.
    pub(super) fn settle(&mut self) {
        // One that has ended never gets room, and would keep every poll on its slow path.
        if !self.unsettled.is_empty() {
            self.waiting.retain(|&id| {
                let outbound = &mut self.endpoints[id];
                outbound.waiting = outbound.end.is_none();
                outbound.waiting
            });
        }
        for id in std::mem::take(&mut self.unsettled) {
            let Some(outbound) = self.endpoints.get_mut(id) else {
                continue;
            };
            if outbound.is_calling() {
                outbound.retry_call();
            }
            match outbound.end {
                None if outbound.is_calling() => self.unsettled.push(id),
                None => {}
                Some(End::Refused(cause)) => self.host.failed(id, cause),
                Some(_) if self.inbound.has_undelivered_from(outbound.peer_name) => {
                    self.unsettled.push(id)
                }
                Some(End::PeerClosed) => self.host.peer_closed(id),
                Some(End::PeerDied) => self.host.failed(id, Error::ConnectionReset),
            }
        }
    }

    pub(super) fn sweep(&mut self, now: Instant) {
        if now >= self.next_poll_sweep {
            self.next_poll_sweep = now + POLL_SWEEP;
            self.inbound.sweep();
        }
        if now >= self.next_ring_sweep {
            self.next_ring_sweep = now + RING_SWEEP;
            self.rings_need_sweep = false;
            for (_, outbound) in self.endpoints.iter_mut() {
                outbound.sweep();
                self.rings_need_sweep |= outbound.needs_sweep();
            }
        }
    }
}
