//! Knowing whether peers are there, over a DCI kept for that.
//!
//! Each remote interface is probed, however many endpoints lead to it. A target knows nothing of
//! its initiators, so they introduce themselves with a hello; that lets it say goodbye when it
//! closes, which is all that tells a close from a death.

use std::collections::VecDeque;

use ucrux_rdma_core_sys::ibv_qp_attr;
use ucrux_uct::{Error, SetupError};

use super::{Dc, notice::greeting_body, peers::Contact, pool::Initiator};
use crate::{
    keepalive::Pace,
    mlx5::Mlx5,
    neighbours::ProcessName,
    path::Path,
    queue::{Completed, Fault, Request},
    wire::Notice,
};

pub(super) struct Monitor {
    pub(super) queue: Initiator,
    /// The work in flight, oldest first: for whom, and the notice unless it is a probe.
    errands: VecDeque<(u32, Option<Notice>)>,
    pub(super) closing: bool,
}

impl Monitor {
    pub(super) const QUEUE_LEN: u32 = 32;

    pub(super) fn new(adapter: &mut Mlx5, path: &Path) -> Result<Self, SetupError> {
        Ok(Self {
            queue: Initiator::new(adapter, path, Self::QUEUE_LEN, Self::attributes(path))?,
            errands: VecDeque::with_capacity(Mlx5::completions_for(Self::QUEUE_LEN) as usize),
            closing: false,
        })
    }

    /// A peer that has stopped receiving must not hold up the probes of all others.
    fn attributes(path: &Path) -> ibv_qp_attr {
        ibv_qp_attr {
            rnr_retry: 2,
            ..path.qp_attributes()
        }
    }
}

impl Dc {
    /// The entry of a peer that sent a notice.
    pub(super) fn meet(&mut self, contact: Contact) -> Option<u32> {
        let peer = self.peers.find_or_add(contact, &self.resources.path);
        peer.inspect_err(|error| tracing::debug!("cannot answer a peer: {error}"))
            .ok()
    }

    /// What the peer has yet to be told.
    fn owed_notice(&self, key: u32) -> Option<Notice> {
        let peer = &self.peers[key];
        match (peer.endpoints.is_empty(), peer.greeted) {
            _ if self.monitor.closing => Some(Notice::Goodbye),
            (false, false) => Some(Notice::Hello),
            (true, true) => Some(Notice::Leave),
            _ => None,
        }
    }

    /// After any change to a peer: sets how it is probed, queues what it is owed, or removes it.
    pub(super) fn review_peer(&mut self, key: u32) {
        let peer = &self.peers[key];
        if !peer.is_acquainted() {
            self.resources.keepalive.forget(key);
            if peer.is_unused() {
                self.peers.remove(key);
            }
            return;
        }
        // Without endpoints, the probe only finds out when the entry can go.
        let pace = if peer.endpoints.is_empty() {
            Pace::OtherHost
        } else {
            peer.pace
        };
        self.resources.keepalive.watch(key, pace);
        if !peer.on_errand && self.owed_notice(key).is_some() {
            self.resources.keepalive.hurry(key);
            self.run_errands();
        }
    }

    pub(super) fn run_errands(&mut self) {
        while self.monitor.queue.lane.has_room()
            && let Some(key) = self.resources.keepalive.next_due()
        {
            if std::mem::replace(&mut self.peers[key].on_errand, true) {
                continue;
            }
            let notice = self.owed_notice(key);
            let body = greeting_body(self.contact, self.resources.process);
            let request = notice.map_or(Request::probe(), |notice| Request::notice(notice, &body));
            let to = Some(&self.peers[key].route.destination);
            self.monitor
                .queue
                .lane
                .post(&self.resources, to, request, None, true);
            self.monitor.errands.push_back((key, notice));
        }
    }

    #[inline(never)]
    pub(super) fn on_errand_done(&mut self, done: Completed) {
        let Monitor {
            queue,
            errands,
            closing,
        } = &mut self.monitor;
        let (key, notice) = errands.pop_front().expect("an errand is in flight");
        queue.lane.retire(done, Ok(()), &mut self.resources);
        if queue.broken || done.fault.is_some() {
            let path = &self.resources.path;
            queue.recover(path, Monitor::attributes(path));
        }
        let peer = &mut self.peers[key];
        peer.on_errand = false;
        match (done.fault, notice) {
            (None, Some(Notice::Hello)) => peer.greeted = true,
            (None | Some(Fault::NotReady), Some(Notice::Leave)) => peer.greeted = false,
            (None, Some(Notice::Goodbye)) => return self.finish_errand(key, Some(Error::Closed)),
            (None, _) => {}
            // It is alive, and gets its hello when its next probe is due.
            (Some(Fault::NotReady), _) if !*closing && peer.is_acquainted() => {
                return self.run_errands();
            }
            (Some(Fault::Flushed | Fault::NotReady), _) => self.resources.keepalive.hurry(key),
            (Some(_), _) if !peer.greeted => {
                return self.finish_errand(key, Some(Error::Unreachable));
            }
            (Some(fault), _) => return self.finish_errand(key, Some(fault.into())),
        }
        self.finish_errand(key, None);
    }

    fn finish_errand(&mut self, key: u32, end: Option<Error>) {
        match end {
            Some(cause) => self.end_peer(key, cause),
            None => self.review_peer(key),
        }
        self.run_errands();
    }

    /// Ends a peer and the endpoints to it. Their work in flight ends by itself.
    pub(super) fn end_peer(&mut self, key: u32, cause: Error) {
        if self.peers.end(key, cause) {
            for position in 0..self.peers[key].endpoints.len() {
                let id = self.endpoints.id_at(self.peers[key].endpoints[position]);
                self.end_endpoint(id.expect("a peer lists open endpoints"), cause);
            }
            // A card would wait seconds for its answer, with the other errands behind.
            if self.peers[key].on_errand {
                self.monitor.queue.give_up();
            }
            self.recall_grants(key);
        }
        self.review_peer(key);
    }

    pub(super) fn on_greeting(
        &mut self,
        notice: Notice,
        from: Contact,
        process: ProcessName,
    ) -> Option<()> {
        let key = match (notice, self.peers.find(&from)) {
            (_, Some(key)) => key,
            (Notice::Hello, None) => self.meet(from)?,
            (_, None) => return Some(()),
        };
        if notice == Notice::Goodbye {
            self.end_peer(key, Error::PeerClosed);
        } else {
            self.peers[key].watching = notice == Notice::Hello;
            if notice == Notice::Hello {
                self.resources.keepalive.neighbours.watch(key, process);
            }
            self.review_peer(key);
        }
        Some(())
    }

    /// Says goodbye to every peer, and tells whether all have it.
    pub(super) fn take_leave(&mut self) -> bool {
        if !std::mem::replace(&mut self.monitor.closing, true) {
            self.peers
                .keys()
                .into_iter()
                .for_each(|key| self.review_peer(key));
        }
        !self.peers.any(|peer| peer.is_acquainted())
    }
}
