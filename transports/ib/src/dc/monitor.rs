//! Keepalive probes and connection notices, on a DCI that is kept for them.
//!
//! Each remote interface is probed, however many endpoints lead to it. A target knows nothing of
//! its initiators, so they introduce themselves with a hello; that lets it say goodbye when it
//! closes, which is all that tells a close from a death.

use std::collections::VecDeque;

use ucrux_rdma_core_sys::ibv_qp_attr;
use ucrux_uct::{Error, SetupError};
use zerocopy::IntoBytes;

use super::{
    Dc,
    notice::{Contact, Greeting},
    pool::Initiator,
};
use crate::{
    keepalive::Locality,
    mlx5::Mlx5,
    path::{OUTAGE, Path},
    queue::{Completed, Fault, Request},
    wire::Notice,
};

pub(super) struct Monitor {
    pub(super) initiator: Initiator,
    /// The work in flight, oldest first: for whom, and the notice unless it is a probe.
    in_flight: VecDeque<(u32, Option<Notice>)>,
    pub(super) closing: bool,
}

impl Monitor {
    pub(super) const QUEUE_LEN: u32 = 32;

    pub(super) fn new(adapter: &mut Mlx5, path: &Path) -> Result<Self, SetupError> {
        Ok(Self {
            initiator: Initiator::new(adapter, path, Self::QUEUE_LEN, Self::attributes(path))?,
            in_flight: VecDeque::with_capacity(Mlx5::completions_for(Self::QUEUE_LEN) as usize),
            closing: false,
        })
    }

    /// A peer that has stopped receiving must not hold up the probes of all others, nor a silent one
    /// for long. Unlike other work, a probe can be repeated.
    fn attributes(path: &Path) -> ibv_qp_attr {
        ibv_qp_attr {
            rnr_retry: 2,
            timeout: path.timeout_code(Locality::ThisHost),
            ..path.qp_attributes()
        }
    }
}

impl Dc {
    /// Finds or adds the entry of a peer that sent a notice.
    pub(super) fn add_peer(&mut self, contact: Contact) -> Option<u32> {
        let peer = self.peers.find_or_add(contact, &self.resources.path);
        peer.inspect_err(|error| tracing::debug!("cannot answer a peer: {error}"))
            .ok()
    }

    /// The notice that the peer should be sent next, if any.
    fn owed_notice(&self, key: u32) -> Option<Notice> {
        let peer = &self.peers[key];
        match (peer.endpoints.is_empty(), peer.greeted) {
            _ if self.monitor.closing => Some(Notice::Goodbye),
            (false, false) => Some(Notice::Hello),
            (true, true) => Some(Notice::Leave),
            _ => None,
        }
    }

    /// Follows any change to a peer: sets its probe interval, sends a notice that is due, or
    /// removes its entry.
    pub(super) fn review_peer(&mut self, key: u32) {
        let peer = &self.peers[key];
        if !peer.is_connected() {
            self.resources.keepalive.forget(key);
            if peer.is_unused() {
                self.peers.remove(key);
            }
            return;
        }
        // Without endpoints, the probe only finds out when the entry can go.
        let locality = if peer.endpoints.is_empty() {
            Locality::OtherHost
        } else {
            peer.locality
        };
        self.resources.keepalive.watch(key, locality);
        if !peer.has_control_in_flight && self.owed_notice(key).is_some() {
            self.resources.keepalive.probe_now(key);
            self.post_control();
        }
    }

    pub(super) fn post_control(&mut self) {
        while self.monitor.initiator.sq.has_room()
            && let Some(key) = self.resources.keepalive.next_due()
        {
            if std::mem::replace(&mut self.peers[key].has_control_in_flight, true) {
                continue;
            }
            let notice = self.owed_notice(key);
            let body = self.greeting();
            let request = notice.map_or(Request::probe(), |notice| {
                Request::notice(notice, body.as_bytes())
            });
            let to = Some(&self.peers[key].route.destination);
            self.monitor
                .initiator
                .sq
                .post(&self.resources, to, request, None, true);
            self.monitor.in_flight.push_back((key, notice));
        }
    }

    #[inline(never)]
    pub(super) fn on_control_done(&mut self, done: Completed) {
        let Monitor {
            initiator,
            in_flight,
            closing,
        } = &mut self.monitor;
        let (key, notice) = in_flight
            .pop_front()
            .expect("a control message is in flight");
        initiator.sq.retire(done, Ok(()), &mut self.resources);
        if initiator.broken || done.fault.is_some() {
            let path = &self.resources.path;
            initiator.recover(path, Monitor::attributes(path));
        }
        let peer = &mut self.peers[key];
        peer.has_control_in_flight = false;
        if matches!(done.fault, None | Some(Fault::NotReady)) {
            peer.silent_since = None;
        }
        let may_be_cut_off = peer.locality == Locality::OtherHost
            && !peer.endpoints.is_empty()
            && !*closing
            && self.resources.path.reliable.timeout.value().is_none();
        let now = self.resources.now;
        match (done.fault, notice) {
            (None, Some(Notice::Hello)) => peer.greeted = true,
            (None | Some(Fault::NotReady), Some(Notice::Leave)) => peer.greeted = false,
            (None, Some(Notice::Goodbye)) => return self.finish_control(key, Some(Error::Closed)),
            (None, _) => {}
            // The peer is alive but has no receive buffer. The hello is tried again with its next
            // probe.
            (Some(Fault::NotReady), _) if !*closing && peer.is_connected() => {
                return self.post_control();
            }
            (Some(Fault::Flushed | Fault::NotReady), _) => self.resources.keepalive.probe_now(key),
            (Some(_), _) if !peer.greeted => {
                return self.finish_control(key, Some(Error::Unreachable));
            }
            (Some(Fault::Silence), _)
                if may_be_cut_off && now - *peer.silent_since.get_or_insert(now) < OUTAGE => {}
            (Some(fault), _) => return self.finish_control(key, Some(fault.into())),
        }
        self.finish_control(key, None);
    }

    fn finish_control(&mut self, key: u32, end: Option<Error>) {
        match end {
            Some(cause) => self.end_peer(key, cause),
            None => self.review_peer(key),
        }
        self.post_control();
    }

    /// Ends a peer and the endpoints to it. After a goodbye, their work in flight may still arrive.
    pub(super) fn end_peer(&mut self, key: u32, cause: Error) {
        if self.peers.end(key, cause) {
            self.deliveries.give_up(self.peers[key].contact);
            for position in 0..self.peers[key].endpoints.len() {
                let id = self.endpoints.id_at(self.peers[key].endpoints[position]);
                let id = id.expect("a peer lists open endpoints");
                self.end_endpoint(id, cause);
                if matches!(
                    cause,
                    Error::ConnectionReset | Error::TimedOut | Error::Unreachable
                ) {
                    self.cancel_work(id);
                }
            }
            // A card would wait seconds for the dead peer's answer, delaying the other probes.
            if self.peers[key].has_control_in_flight {
                self.monitor.initiator.flush_work();
            }
            self.flush_grants_to(key);
        }
        self.review_peer(key);
    }

    pub(super) fn on_greeting(
        &mut self,
        notice: Notice,
        Greeting { from, process }: Greeting,
    ) -> Option<()> {
        if notice == Notice::Goodbye {
            self.deliveries.give_up(from);
        }
        let key = match (notice, self.peers.find(&from)) {
            (_, Some(key)) => key,
            (Notice::Hello, None) => self.add_peer(from)?,
            (_, None) => return Some(()),
        };
        if notice == Notice::Goodbye {
            self.end_peer(key, Error::PeerClosed);
        } else {
            self.peers[key].watching = notice == Notice::Hello;
            if notice == Notice::Hello {
                self.resources.keepalive.local_peers.watch(key, process);
            }
            self.review_peer(key);
        }
        Some(())
    }

    /// Starts to send a goodbye to every peer, and returns whether all have it.
    pub(super) fn send_goodbyes(&mut self) -> bool {
        if !std::mem::replace(&mut self.monitor.closing, true) {
            self.peers
                .keys()
                .into_iter()
                .for_each(|key| self.review_peer(key));
        }
        !self.peers.any(|peer| peer.is_connected())
    }
}
