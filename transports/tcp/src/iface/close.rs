//! Closing an interface in good order.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{connection::Connection, connector::Connector, handshake::Stage, traffic::Traffic};
use crate::{
    net::Linger,
    session::{Shared, Stream},
    wire::frame::{Frame, MAX_CONTROL},
};

pub(super) fn close(connector: &mut Connector, traffic: &mut Traffic) {
    let (start, linger) = (Instant::now(), Linger::new(&connector.domain.settings));
    // Peers that are still connecting should see an orderly close, not a failure.
    connector.accept(traffic);
    for key in 0..connector.handshakes.all.capacity() {
        connector.continue_handshake(traffic, key);
    }
    let bye = &mut [0; MAX_CONTROL];
    let len = Frame::Bye(0).encode(bye);
    for (_, handshake) in &connector.handshakes.all {
        if handshake.peer.is_some() && !matches!(handshake.stage, Stage::Connecting(_)) {
            let _ = handshake.socket.write(&bye[..len]);
        }
    }
    for (_, connection) in &mut traffic.connections {
        if let Some(socket) = &connection.socket {
            socket.prepare_to_close(connection.session.has_output());
            connection.session.send_bye(&mut traffic.shared);
        }
    }
    let mut cut_off = 0;
    loop {
        let elapsed = start.elapsed();
        traffic.connections.retain(|_, connection| {
            let is_open = drain(connection, &mut traffic.shared);
            let lingers = is_open && lingers(connection, linger, len, elapsed);
            if let (false, Some(socket)) = (lingers, &connection.socket) {
                socket.leave_to_kernel();
            }
            cut_off += usize::from(is_open && !lingers && connection.session.has_output());
            lingers
        });
        if traffic.connections.is_empty() {
            break;
        }
        thread::sleep(Linger::PAUSE);
    }
    if cut_off > 0 {
        tracing::warn!(
            "closed a tcp interface with unfinished transfers to {cut_off} peers; flush first, \
                 or raise UCRUX_TCP_LINGER"
        );
    }
}

/// Writes what it can, and tells whether the connection is still open. Input is dropped, so that a
/// peer which is closing too gets rid of its output.
fn drain(connection: &mut Connection, shared: &mut Shared) -> bool {
    let (Some(socket), None) = (&connection.socket, connection.broken) else {
        return false;
    };
    connection.session.transmit(socket, shared).is_ok() && socket.discard_input().is_ok()
}

fn lingers(connection: &Connection, linger: Linger, bye_len: usize, elapsed: Duration) -> bool {
    let is_at_risk = |socket: &crate::net::Socket| linger.waits(socket.status(), bye_len, elapsed);
    connection.session.has_output() && linger.waits_for_room(elapsed)
        || connection.socket.as_ref().is_some_and(is_at_risk)
}
