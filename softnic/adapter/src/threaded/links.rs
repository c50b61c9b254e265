//! The wire between processes: abstract Unix sockets, which vanish with their owner.
//!
//! Binding a node id's name claims that address. A requester dials each responder once, and
//! replies come back on the same connection, so its end tells exactly which work is lost.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use super::process::Private;
use crate::address::{LAST_NODE_ID, NodeId};
use crate::card::packet::{Body, Packet};
use crate::card::{Card, Injected, Shared};
use crate::os::{self, PollFd};
use crate::report;

/// Part of every socket's name, so that releases with different packets never meet.
const WIRE_VERSION: u32 = 4;
const READ_SIZE: usize = 256 << 10;
/// Datagrams have no window, so they are dropped when a peer is this far behind.
const DATAGRAM_BACKLOG: usize = 16 << 20;
const CLAIM_ATTEMPTS: u32 = 1000;
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

fn socket_address(node_id: NodeId) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ucrux-softnic/{WIRE_VERSION}/{node_id:04x}"))
}

#[derive(Debug)]
struct Link {
    stream: Private<UnixStream>,
    /// Known from the start if we dialled, and otherwise from the first packet.
    peer: Option<NodeId>,
    is_dialled: bool,
    is_broken: bool,
    /// The start of a frame: a 32-bit length, then a packet.
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Link {
    fn new(stream: Private<UnixStream>, dialled: Option<NodeId>) -> io::Result<Self> {
        if !os::is_same_user(&stream) {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nonblocking(true)?;
        let (input, output) = (Vec::new(), Vec::new());
        Ok(Self {
            stream,
            peer: dialled,
            is_dialled: dialled.is_some(),
            is_broken: false,
            input,
            output,
        })
    }

    /// `None` if the connection has ended, or carries something other than packets.
    fn receive(&mut self, scratch: &mut [u8], card: &mut Card) -> Option<()> {
        match (&*self.stream).read(scratch) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(()),
            Ok(0) | Err(_) => return None,
            Ok(len) => self.input.extend_from_slice(&scratch[..len]),
        }
        let mut unread = &self.input[..];
        while let Some((len, rest)) = unread.split_first_chunk() {
            let len =
                Some(u32::from_le_bytes(*len) as usize).filter(|&len| len <= Packet::MAX_LEN)?;
            let Some((frame, rest)) = rest.split_at_checked(len) else {
                break;
            };
            let packet = Packet::decode(frame)?;
            let node_id = card.shared.port.node_id;
            if packet.is_reply() != self.is_dialled
                || packet.from != *self.peer.get_or_insert(packet.from)
                || packet.from == node_id
                || packet.to != node_id
            {
                return None;
            }
            card.receive(packet, Injected::Nothing);
            unread = rest;
        }
        self.input.drain(..self.input.len() - unread.len());
        Some(())
    }

    fn flush(&mut self) {
        if self.output.is_empty() {
            return;
        }
        match (&*self.stream).write(&self.output) {
            Ok(len) => drop(self.output.drain(..len)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The peer is gone, but what it sent first is still to be read; the end follows that.
            Err(_) => self.output.clear(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Links {
    listener: Private<UnixListener>,
    /// Set when descriptors ran out, so that the waiting connection does not make us spin.
    accept_after: Option<Instant>,
    links: Vec<Link>,
    scratch: Vec<u8>,
}

impl Links {
    /// Gives the port a random free address, which an earlier process is unlikely to have had.
    pub(super) fn claim_node_id(shared: &mut Shared) -> io::Result<Self> {
        let mut attempts = 0..CLAIM_ATTEMPTS;
        let listener = loop {
            shared.port.node_id = 1 + shared.random.below(LAST_NODE_ID.into()) as NodeId;
            match Private::open(|| UnixListener::bind_addr(&socket_address(shared.port.node_id)?)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && attempts.next().is_some() => {
                }
                result => break result?,
            }
        };
        shared.port.salt = shared.random.next() as u8;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            accept_after: None,
            links: Vec::new(),
            scratch: vec![0; READ_SIZE],
        })
    }

    /// Appends what to wait for, in the order that [`Self::receive`] expects.
    pub(super) fn watch(&mut self, poll_fds: &mut Vec<PollFd>) {
        self.accept_after.take_if(|time| *time <= Instant::now());
        let listener = if self.accept_after.is_none() {
            self.listener.as_raw_fd()
        } else {
            -1
        };
        poll_fds.push(PollFd::new(listener, false));
        let watch = |link: &Link| PollFd::new(link.stream.as_raw_fd(), !link.output.is_empty());
        poll_fds.extend(self.links.iter().map(watch));
    }

    pub(super) fn receive(&mut self, poll_fds: &[PollFd], card: &mut Card) {
        for (link, watch) in self.links.iter_mut().zip(&poll_fds[1..]) {
            link.is_broken = watch.is_readable() && link.receive(&mut self.scratch, card).is_none();
        }
        for link in self.links.extract_if(.., |link| link.is_broken) {
            match link.peer {
                Some(peer) if link.is_dialled => card.lose_responder(peer),
                Some(peer) => card.lose_requester(peer),
                None => {}
            }
        }
        if poll_fds[0].is_readable() {
            self.accept();
        }
    }

    fn accept(&mut self) {
        match Private::open(|| Ok(self.listener.accept()?.0)) {
            Ok(stream) => self.links.extend(Link::new(stream, None).ok()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                report::print(format_args!(
                    "cannot accept a peer: {error}; check `ulimit -n`"
                ));
                self.accept_after = Some(Instant::now() + ACCEPT_PAUSE);
            }
        }
    }

    pub(super) fn send(&mut self, packet: &Packet, card: &mut Card) {
        let suits =
            |link: &Link| link.peer == Some(packet.to) && link.is_dialled != packet.is_reply();
        let found = self.links.iter().position(suits);
        let Some(index) = found.or_else(|| self.dial(packet, card)) else {
            return;
        };
        let output = &mut self.links[index].output;
        let start = output.len();
        if start > DATAGRAM_BACKLOG
            && matches!(packet.body, Body::Request(request) if request.is_datagram())
        {
            return;
        }
        output.extend([0; 4]);
        packet.encode(output);
        let len = (output.len() - start - 4) as u32;
        output[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    fn dial(&mut self, packet: &Packet, card: &mut Card) -> Option<usize> {
        if packet.is_reply() {
            return None;
        }
        let stream = Private::open(|| UnixStream::connect_addr(&socket_address(packet.to)?));
        match stream.and_then(|stream| Link::new(stream, Some(packet.to))) {
            Ok(link) => {
                self.links.push(link);
                return Some(self.links.len() - 1);
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            Err(error) => report::print(format_args!(
                "cannot reach a peer: {error}; check `ulimit -n`"
            )),
        }
        card.lose_responder(packet.to);
        None
    }

    pub(super) fn flush(&mut self) {
        self.links.iter_mut().for_each(Link::flush);
    }
}
