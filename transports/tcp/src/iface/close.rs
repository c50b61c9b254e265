//! Closing an interface in good order.
//!
//! A closed socket answers anything that arrives with a reset, and drops what it had yet to send.
//! So closing waits, within the setting `TCP_LINGER`, until the peers' kernels have everything.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{Connection, Driver, handshake::Stage};
use crate::{
    session::{Shared, Stream},
    wire::frame::{Frame, MAX_CONTROL},
};

const PAUSE: Duration = Duration::from_micros(500);

/// How long closing waits for a peer to answer our hello. After that, queued messages are written
/// behind the unanswered hello.
const WELCOME_WAIT: Duration = Duration::from_millis(50);

impl Drop for Driver {
    fn drop(&mut self) {
        let (start, linger) = (Instant::now(), self.domain.settings.linger);
        // Peers that are still connecting should see an orderly close, not a failure.
        self.accept();
        loop {
            let elapsed = start.elapsed();
            if self.finish_dials(elapsed >= WELCOME_WAIT.min(linger)) || elapsed >= linger {
                break;
            }
            thread::sleep(PAUSE);
        }
        let bye = &mut [0; MAX_CONTROL];
        let len = Frame::Bye(0).encode(bye);
        for (_, handshake) in &self.handshakes {
            if handshake.peer.is_some() && !matches!(handshake.stage, Stage::Connecting(_)) {
                let _ = handshake.socket.write(&bye[..len]);
            }
        }

        let mut unreached = 0;
        self.connections.retain(|_, connection| {
            let Some(socket) = &connection.socket else {
                unreached += usize::from(connection.session.has_output());
                return false;
            };
            socket.prepare_to_close(connection.session.has_output());
            connection.session.send_bye(&mut self.shared);
            true
        });
        loop {
            (self.connections).retain(|_, connection| connection.lingers(&mut self.shared));
            if self.connections.is_empty() || start.elapsed() >= linger {
                break;
            }
            thread::sleep(PAUSE);
        }
        let unfinished = (self.connections.iter()).filter(|(_, it)| it.session.has_output());
        let cut_off = unreached + unfinished.count();
        if cut_off > 0 {
            tracing::warn!(
                "closed a tcp interface before {cut_off} peers had taken what was sent to them; \
                 flush first, or raise UCRUX_TCP_LINGER"
            );
        }
    }
}

impl Driver {
    /// Finds sockets for the connections that have messages but are still being made, and tells
    /// whether all have one. If `is_urgent`, any socket that has carried a hello will do.
    fn finish_dials(&mut self, is_urgent: bool) -> bool {
        for key in 0..self.handshakes.capacity() {
            self.continue_handshake(key);
        }
        self.sweep_if_due(Instant::now());
        let connections = self.connections.iter().map(|(_, connection)| connection);
        let dialing = connections.filter(|it| it.socket.is_none() && it.session.has_output());
        let mut waiting: Vec<_> = dialing.map(|connection| connection.peer).collect();
        waiting.retain(|&peer| {
            // Prefer a socket that this side dialled: the peer reads those to their end, but may
            // close the ones that it dialled.
            let usable = self.handshakes_with(peer).filter(|(_, it)| match it.stage {
                Stage::Proven if it.route.is_some() => true,
                Stage::Proven | Stage::Greeting => is_urgent,
                Stage::Connecting(_) => false,
            });
            let best = usable.min_by_key(|(_, it)| (it.route.is_none(), it.stage != Stage::Proven));
            let best = best.map(|(key, _)| key);
            best.map(|key| self.establish(key)).is_none()
        });
        waiting.is_empty()
    }
}

impl Connection {
    /// Writes what it can, and tells whether closing now could lose some of it.
    fn lingers(&mut self, shared: &mut Shared) -> bool {
        let (Some(socket), None) = (&self.socket, self.broken) else {
            return false;
        };
        if self.session.transmit(socket, shared).is_err() {
            return false;
        }
        // Input is dropped, so that a peer which is closing too gets rid of its output.
        let mut discard = shared.buffers.take();
        let last_read = (0..64).map(|_| socket.read(&mut discard));
        let is_open = last_read.take_while(|it| *it != Ok(0)).all(|it| it.is_ok());
        shared.buffers.give_back(discard);
        // Within one host nothing is lost on the way, and acknowledgements come late.
        let at_risk = match self.is_local {
            true => socket.unsent(),
            false => socket.unacknowledged(),
        };
        is_open && (self.session.has_output() || at_risk > 0)
    }
}
