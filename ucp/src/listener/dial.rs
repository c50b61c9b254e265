//! A client's call to a listener, until it is answered.

use std::{io, net::SocketAddr, time::Instant};

use rustix::{io::Errno, net};
use ucrux_ucs::sys::Descriptor;
use ucrux_uct::{Error, Result, SetupError};

use super::{
    greeting::{self, GREETING_TIME, Greeting},
    socket,
};
use crate::PeerId;

/// How often a listener is called again after it hung up without a word, as it does on a client that
/// is slow to greet.
const REDIALS: u8 = 8;

pub(super) struct Dial {
    pub(super) socket: Descriptor,
    pub(super) peer: PeerId,
    address: SocketAddr,
    greeting: Vec<u8>,
    /// The listener's frame so far, once the greeting is sent.
    answer: Option<Vec<u8>>,
    started: Instant,
    redials: u8,
}

fn explain(listener: SocketAddr, error: SetupError) -> SetupError {
    SetupError::new(
        error.kind(),
        format_args!("cannot connect to the listener at {listener}: {error}"),
    )
}

fn connect(address: SocketAddr) -> Result<Descriptor, SetupError> {
    let failed = |error: Errno| {
        let error = io::Error::from(error);
        SetupError::os(format_args!("connect to {address}"), error)
    };
    let socket = socket::new(address).map_err(failed)?;
    socket::limit_silence(&socket);
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(explain(address, greeting::cause_of(error))),
    }
}

impl Dial {
    pub(super) fn start(
        address: SocketAddr,
        peer: PeerId,
        greeting: Vec<u8>,
    ) -> Result<Self, SetupError> {
        Ok(Self {
            socket: connect(address)?,
            peer,
            address,
            greeting,
            answer: None,
            started: Instant::now(),
            redials: REDIALS,
        })
    }

    /// Greets or reads, once the socket is ready for that. Gives the answer when it is whole.
    pub(super) fn advance(&mut self, now: Instant) -> Result<Option<Greeting>, SetupError> {
        let Some(answer) = &mut self.answer else {
            // This side was away, so a hang-up says nothing about the listener.
            if now >= self.started + GREETING_TIME {
                self.redials = REDIALS;
            }
            self.answer = Some(Vec::new());
            return greeting::send_frame(&self.socket, &self.greeting).map(|()| None);
        };
        let is_whole = greeting::read_frame(&self.socket, answer)?;
        is_whole.then(|| Greeting::decode(answer, &[])).transpose()
    }

    /// The next attempt after this one has failed with `error`, or else the error to report.
    pub(super) fn again(self, error: SetupError, now: Instant) -> Result<Self, SetupError> {
        let is_unanswered = self.answer.as_ref().is_none_or(Vec::is_empty);
        if error.kind() != Error::ConnectionReset || !is_unanswered || self.redials == 0 {
            return Err(explain(self.address, error));
        }
        drop(self.socket);
        Ok(Self {
            socket: connect(self.address)?,
            answer: None,
            started: now,
            redials: self.redials - 1,
            ..self
        })
    }
}
