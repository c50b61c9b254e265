//! Asking a peer for its segment over a socket, where `/proc` does not lead to it.
//!
//! The caller brings a ring of its own, so that it can send before the answer comes.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use rustix::io::Errno;
use ucrux_ucs::sys::Interest;
use ucrux_uct::{Error, SetupError, transport::EndpointId};

use super::{Local, writer::RingWriter};
use crate::{
    handshake::{Hello, IfaceAddress, Patience, Purpose, Socket},
    memory::RingMemory,
    token::Token,
};

pub(super) struct Call {
    pub(super) callee: IfaceAddress,
    /// The ring and its file, while there is no room for the hello: in the peer's backlog, or among
    /// the files in flight.
    unsent: Option<(RingWriter, OwnedFd)>,
    patience: Patience,
    endpoint: EndpointId,
    pub(super) socket: Socket,
    local: Rc<Local>,
}

fn failed(error: impl Into<io::Error>) -> SetupError {
    let error = error.into();
    match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED | Errno::NOENT | Errno::PIPE | Errno::CONNRESET) => {
            let message = "nothing listens at this shm address; the peer has closed or exited, \
                           or does not share this SHM_SOCKET_DIR; get its current address";
            SetupError::new(Error::Unreachable, message)
        }
        _ => SetupError::os("connect over shm", error),
    }
}

/// Connects `socket` to the user of `callee`. False if its backlog is full.
fn dial(socket: &Socket, callee: &IfaceAddress, local: &Local) -> Result<bool, SetupError> {
    let locale = &local.domain.locale;
    match rustix::net::connect(socket, &locale.route_to(callee)?) {
        Ok(()) => {}
        Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
        Err(error) => return Err(failed(error)),
    }
    let (_, user) = socket.listener().map_err(failed)?;
    if !locale.listener_of(callee).is(user) {
        let message = "another user listens at this shm address, so the peer has closed or \
                       exited; get its current address";
        return Err(SetupError::new(Error::Unreachable, message));
    }
    Ok(true)
}

fn hello(callee: &IfaceAddress, purpose: Purpose, local: &Local) -> Hello {
    Hello {
        secret: callee.secret,
        sender: local.name,
        geometry: local.domain.geometry,
        obeys_barrier: local.domain.barrier.is_some(),
        purpose,
    }
}

/// Has `callee` fail its endpoints to this interface. It takes one descriptor, briefly.
pub(super) fn hang_up(callee: &IfaceAddress, local: &Local) -> Result<(), SetupError> {
    let socket = Socket::new()?;
    dial(&socket, callee, local)?;
    let hello = hello(callee, Purpose::HangUp, local);
    socket.send(&hello.encode(), &[]).map_err(failed)
}

impl Call {
    pub(super) fn new(
        endpoint: EndpointId,
        callee: IfaceAddress,
        local: &Rc<Local>,
    ) -> Result<Self, SetupError> {
        let (memory, file) = RingMemory::create(local.domain.geometry)?;
        // The welcome tells the ring's key.
        let ring = RingWriter::new(0, memory, local.host.send_window(endpoint));
        Ok(Self {
            callee,
            unsent: Some((ring, file)),
            patience: local.domain.patience,
            endpoint,
            socket: Socket::new()?,
            local: Rc::clone(local),
        })
    }

    pub(super) fn is_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Hands the ring to the peer's socket if there is room, and then gives its sending end. The ring
    /// waits there with its messages even if this process exits before the peer has looked.
    pub(super) fn try_send(&mut self) -> Result<Option<RingWriter>, SetupError> {
        let Some((_, file)) = &self.unsent else {
            return Ok(None);
        };
        if !dial(&self.socket, &self.callee, &self.local)? {
            return Ok(None);
        }
        let token = Token::Call(self.endpoint.index()).to_bits();
        (self.local.poller.add(&self.socket, token, Interest::Read)).map_err(failed)?;
        let hello = hello(&self.callee, Purpose::Connect, &self.local);
        match self.socket.send(&hello.encode(), &[file.as_fd()]) {
            // A peer that has hung up already may have said why, which the next read finds.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(self.unsent.take().map(|it| it.0)),
            // A silent caller would be taken for a stranger, so hang up and call again later.
            Err(Errno::TOOMANYREFS) => {
                self.local.poller.remove(&self.socket);
                self.socket = Socket::new()?;
                self.patience.wait().map(|()| None)
            }
            Err(error) => Err(failed(error)),
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.local.poller.remove(&self.socket);
    }
}
