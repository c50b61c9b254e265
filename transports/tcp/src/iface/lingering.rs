//! Whether a close or an exit waits out a silent link for a socket, which endpoints share.

use ucrux_uct::transport::EndpointId;

use crate::net::Socket;

/// It does unless the socket's only endpoint says that nothing on it matters.
#[derive(Default)]
pub(super) struct Lingering {
    waived_by: Option<EndpointId>,
    /// Whether an endpoint has left without saying so.
    is_owed: bool,
}

impl Lingering {
    pub(super) fn waive(&mut self, only_endpoint: EndpointId, socket: &Socket) {
        if !self.is_owed {
            self.waived_by = Some(only_endpoint);
            socket.set_lingering(false);
        }
    }

    pub(super) fn restore(&mut self, socket: &Socket) {
        if self.waived_by.take().is_some() {
            socket.set_lingering(true);
        }
    }

    pub(super) fn note_departure(&mut self, endpoint: EndpointId) {
        self.is_owed |= self.waived_by != Some(endpoint);
    }
}
