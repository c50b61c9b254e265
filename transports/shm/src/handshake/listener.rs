//! Taking calls, and turning away those that do not know the secret.

use std::{
    collections::VecDeque,
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
    net,
};
use ucrux_ucs::sys::{Interest, Poller};
use ucrux_uct::{Counters, Error, SetupError};

use super::{
    Answer, Hello, IfaceAddress, Incoming, Locale, Purpose, Socket, address::file_address,
    socket::FLAGS,
};
use crate::token::Token;

/// A real caller says hello right after connecting, so few are ever silent, and not for long.
const MAX_STRANGERS: usize = 64;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// Calls taken at a time, so that a flood of them cannot hold up progress.
const MAX_ACCEPTS: usize = 4096;
/// How long not to listen after an error that would otherwise repeat at once.
const PAUSE: Duration = Duration::from_millis(100);

/// A caller that knows the secret.
pub(crate) struct Caller {
    pub(crate) socket: Socket,
    pub(crate) hello: Hello,
    pub(crate) ring: OwnedFd,
}

struct Stranger {
    socket: Socket,
    serial: u32,
    deadline: Instant,
}

pub(crate) struct Listener {
    socket: Socket,
    file: Option<PathBuf>,
    secret: u64,
    /// Oldest first.
    strangers: VecDeque<Stranger>,
    next_serial: u32,
    /// Given up at the open-file limit, to take a call and say why it is refused.
    spare: Option<OwnedFd>,
    paused_until: Option<Instant>,
    /// The names of the interfaces that have called to hang up.
    pub(crate) hang_ups: Vec<u64>,
    strangers_dropped: u64,
    callers_refused: u64,
}

impl Listener {
    pub(crate) fn open(
        locale: &Locale,
        address: &IfaceAddress,
        poller: &Poller,
    ) -> Result<Self, SetupError> {
        if let (Some(directory), Some(prefix)) = (locale.socket_dir(), locale.own_file_prefix()) {
            remove_dead_sockets(directory, &prefix);
        }
        let file = locale.socket_file(address);
        let failed = |error: std::io::Error| match &file {
            Some(file) => {
                SetupError::os(format_args!("listen at {file:?}, in SHM_SOCKET_DIR"), error)
            }
            None => SetupError::os(
                "listen on an abstract socket (SHM_SOCKET_DIR avoids them)",
                error,
            ),
        };
        let (socket, spare) = (Socket::new()?, spare_descriptor().map_err(failed)?);
        net::bind(&socket, &locale.route_to(address)?).map_err(|error| failed(error.into()))?;
        let listener = Self {
            socket,
            file: file.clone(),
            secret: address.secret,
            strangers: VecDeque::new(),
            next_serial: 0,
            spare: Some(spare),
            paused_until: None,
            hang_ups: Vec::new(),
            strangers_dropped: 0,
            callers_refused: 0,
        };
        // The kernel lowers the backlog to its own limit.
        net::listen(&listener.socket, i32::MAX).map_err(|error| failed(error.into()))?;
        listener.watch(poller).map_err(failed)?;
        Ok(listener)
    }

    fn watch(&self, poller: &Poller) -> std::io::Result<()> {
        poller.add(&self.socket, Token::Listener.to_bits(), Interest::Read)
    }

    /// Takes the waiting calls. `admit` returns the socket with the reason if it cannot use one.
    pub(crate) fn accept(&mut self, poller: &Poller, now: Instant, admit: &mut impl Admit) {
        for _ in 0..MAX_ACCEPTS {
            match self.socket.accept() {
                Ok(socket) => {
                    if let Some(silent) = self.interview(socket, admit) {
                        self.wait_for_hello(silent, poller, now);
                    }
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error @ (Errno::MFILE | Errno::NFILE)) if self.spare.is_some() => {
                    self.spare = None;
                    let caller = self.socket.accept();
                    let more = caller.is_ok();
                    if let Ok(socket) = caller {
                        self.refuse(socket, &SetupError::os("accept an shm connection", error));
                    }
                    self.spare = spare_descriptor().ok();
                    if !more {
                        return;
                    }
                }
                Err(error) => {
                    tracing::warn!("{}", SetupError::os("accept an shm connection", error));
                    poller.remove(&self.socket);
                    self.paused_until = Some(now + PAUSE);
                    return;
                }
            }
        }
    }

    /// Reads a stranger's first packet.
    pub(crate) fn hear(
        &mut self,
        serial: u32,
        poller: &Poller,
        now: Instant,
        admit: &mut impl Admit,
    ) {
        let position = self.strangers.iter().position(|s| s.serial == serial);
        if let Some(stranger) = position.and_then(|position| self.strangers.remove(position)) {
            poller.remove(&stranger.socket);
            if let Some(silent) = self.interview(stranger.socket, admit) {
                self.wait_for_hello(silent, poller, now);
            }
        }
    }

    /// Admits or refuses a caller, or returns its socket if it has said nothing yet.
    fn interview(&mut self, socket: Socket, admit: &mut impl Admit) -> Option<Socket> {
        let mut packet = match socket.receive() {
            Incoming::Packet(packet) => packet,
            Incoming::Nothing => return Some(socket),
            Incoming::HungUp => {
                self.strangers_dropped += 1;
                return None;
            }
        };
        let hello = Hello::decode(packet.bytes(), self.secret);
        if let Ok(Hello {
            sender,
            purpose: Purpose::HangUp,
            ..
        }) = hello
        {
            self.hang_ups.push(sender);
            return None;
        }
        let refused = match hello.and_then(|hello| Ok((hello, packet.take_file()?))) {
            Ok((hello, ring)) => admit(Caller {
                socket,
                hello,
                ring,
            })
            .err(),
            Err(reason) => Some((socket, reason)),
        };
        if let Some((socket, reason)) = refused {
            self.refuse(socket, &reason);
        }
        None
    }

    pub(crate) fn refuse(&mut self, socket: Socket, reason: &SetupError) {
        let _ = socket.send(&Answer::refusal(reason.kind()), &[]);
        if matches!(reason.kind(), Error::Protocol | Error::InvalidAddress) {
            self.strangers_dropped += 1;
            return tracing::debug!("dropped a stranger: {reason}");
        }
        // Logging at powers of two keeps a flood of calls from flooding the log.
        self.callers_refused += 1;
        if self.callers_refused.is_power_of_two() {
            tracing::warn!(
                count = self.callers_refused,
                "refused a connection: {reason}"
            );
        }
    }

    fn wait_for_hello(&mut self, socket: Socket, poller: &Poller, now: Instant) {
        if self.strangers.len() == MAX_STRANGERS {
            self.drop_oldest_stranger(poller);
        }
        let serial = self.next_serial;
        self.next_serial = serial.wrapping_add(1);
        match poller.add(&socket, Token::Stranger(serial).to_bits(), Interest::Read) {
            Ok(()) => self.strangers.push_back(Stranger {
                socket,
                serial,
                deadline: now + STRANGER_PATIENCE,
            }),
            Err(error) => self.refuse(socket, &SetupError::os("watch a socket", error)),
        }
    }

    fn drop_oldest_stranger(&mut self, poller: &Poller) {
        if let Some(stranger) = self.strangers.pop_front() {
            poller.remove(stranger.socket.as_fd());
            self.strangers_dropped += 1;
        }
    }

    pub(crate) fn run_timers(&mut self, poller: &Poller, now: Instant) {
        while self.strangers.front().is_some_and(|s| s.deadline <= now) {
            self.drop_oldest_stranger(poller);
        }
        if self.paused_until.is_some_and(|until| until <= now) {
            self.spare = self.spare.take().or_else(|| spare_descriptor().ok());
            self.paused_until = self.watch(poller).is_err().then(|| now + PAUSE);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let stranger = self.strangers.front().map(|stranger| stranger.deadline);
        stranger.into_iter().chain(self.paused_until).min()
    }

    /// Runs `action` with one more descriptor to spare, also at the open-file limit.
    pub(crate) fn with_spare(&mut self, action: impl FnOnce()) {
        self.spare = None;
        action();
        self.spare = spare_descriptor().ok();
    }

    /// Refuses new calls. Those that wait already can still be accepted.
    pub(crate) fn stop(&self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Read);
    }

    pub(crate) fn counters(&self, counters: &mut Counters) {
        counters.push("strangers_dropped", self.strangers_dropped);
        counters.push("connections_refused", self.callers_refused);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = fs::remove_file(file);
        }
    }
}

/// A caller was taken in, or its socket is handed back with the reason.
pub(crate) type Admission = Result<(), (Socket, SetupError)>;

pub(crate) trait Admit: FnMut(Caller) -> Admission {}

impl<F: FnMut(Caller) -> Admission> Admit for F {}

fn spare_descriptor() -> std::io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

/// Removes the socket files of killed processes, among those whose names start with `prefix`.
fn remove_dead_sockets(directory: &Path, prefix: &str) {
    // Connecting a datagram socket disturbs nobody. It gives a type error if the file is bound, even
    // before its owner listens, and is refused only if the owner is gone.
    let probe = net::socket_with(
        net::AddressFamily::UNIX,
        net::SocketType::DGRAM,
        FLAGS,
        None,
    );
    let (Ok(probe), Ok(entries)) = (probe, fs::read_dir(directory)) else {
        return;
    };
    for entry in entries.flatten() {
        let is_ours = entry.file_name().to_string_lossy().starts_with(prefix)
            && entry.file_type().is_ok_and(|kind| kind.is_socket());
        let is_dead = |path: &Path| {
            file_address(path).is_ok_and(|at| net::connect(&probe, &at) == Err(Errno::CONNREFUSED))
        };
        if is_ours && is_dead(&entry.path()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
