//! Keepalive probes and connection notices, on DCIs that are kept for them.
//!
//! Each remote interface is probed, however many endpoints lead to it. A target knows nothing of
//! its initiators, so they introduce themselves with a hello; that lets it say goodbye when it
//! closes, which is all that tells a close from a death.
//!
//! A DCI works in order, so a silent peer holds up all others for its retry time. Hence there are
//! two. The *quick* one gives up after one short timeout, and its peer becomes a *suspect*. Suspects
//! are tried again in turn, on the quick DCI whenever that is idle and on the *patient* one, which
//! has the usual retries. A suspect is dead once it has been silent on either for that retry time,
//! or on another host for as long as an outage may last.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use ucrux_rdma_core_sys::ibv_qp_attr;
use ucrux_ucs::arbiter::RoundRobin;
use ucrux_uct::{Error, SetupError};
use zerocopy::IntoBytes;

use super::{
    Dc,
    notice::{Contact, Greeting},
    pool::Initiator,
};
use crate::{
    driver::Resources,
    keepalive::Locality,
    mlx5::Mlx5,
    path::{OUTAGE, Path, encode_timeout, retry_time},
    queue::{Completed, Destination, Fault, Request},
    wire::Notice,
};

/// How long the quick DCI waits. A card may round it up.
const QUICK_TIMEOUT: Duration = Duration::from_millis(33);
/// How often a peer must be silent on the quick DCI before it is given up, or its goodbye is.
const MIN_ATTEMPTS: u32 = 3;

/// A peer's run of unanswered attempts.
#[derive(Clone, Copy)]
pub(super) struct Silence {
    /// When the first of them failed.
    since: Instant,
    attempts: u32,
}

/// A work request of the monitor's.
#[derive(Clone, Copy)]
struct Attempt {
    peer: u32,
    /// `None` for a probe.
    notice: Option<Notice>,
    posted_at: Instant,
}

/// One of the monitor's DCIs.
struct ControlQueue {
    initiator: Initiator,
    attributes: ibv_qp_attr,
    /// Oldest first.
    in_flight: VecDeque<Attempt>,
}

impl ControlQueue {
    fn new(
        adapter: &mut Mlx5,
        path: &Path,
        len: u32,
        attributes: ibv_qp_attr,
    ) -> Result<Self, SetupError> {
        Ok(Self {
            initiator: Initiator::new(adapter, path, len, None, attributes)?,
            attributes,
            in_flight: VecDeque::with_capacity(Mlx5::dci_completions(len) as usize),
        })
    }

    fn is_free(&self) -> bool {
        self.in_flight.is_empty() && self.initiator.sq.has_room()
    }

    fn post(&mut self, resources: &Resources, to: &Destination, attempt: Attempt, body: &Greeting) {
        let request =
            (attempt.notice).map_or(Request::probe(), |it| Request::notice(it, body.as_bytes()));
        (self.initiator.sq).post(resources, Some(to), request, None, true);
        self.in_flight.push_back(attempt);
    }

    fn retire(&mut self, done: Completed, resources: &mut Resources) -> Attempt {
        self.initiator.sq.retire(done, Ok(()), resources);
        if self.initiator.broken || done.fault.is_some() {
            self.initiator.recover(&resources.path, self.attributes);
        }
        (self.in_flight.pop_front()).expect("a control message is in flight")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Quick,
    Patient,
}

pub(super) struct Monitor {
    quick: ControlQueue,
    patient: ControlQueue,
    /// Those with no attempt in flight.
    suspects: RoundRobin,
    /// How many peers have become suspects.
    pub(super) suspected: u64,
    pub(super) closing: bool,
}

impl Monitor {
    const QUICK_LEN: u32 = 16;
    const PATIENT_LEN: u32 = 4;

    /// The most completions that its DCIs have outstanding.
    pub(super) fn completions() -> u32 {
        Mlx5::dci_completions(Self::QUICK_LEN) + Mlx5::dci_completions(Self::PATIENT_LEN)
    }

    pub(super) fn new(adapter: &mut Mlx5, path: &Path) -> Result<Self, SetupError> {
        // A peer that has stopped receiving must not hold up the others either. Unlike other work,
        // a probe or a notice can be repeated.
        let patient = ibv_qp_attr {
            rnr_retry: 2,
            timeout: path.timeout_code(Locality::ThisHost),
            ..path.qp_attributes()
        };
        let quick = ibv_qp_attr {
            retry_cnt: 0,
            timeout: patient.timeout.min(encode_timeout(QUICK_TIMEOUT)),
            ..patient
        };
        Ok(Self {
            quick: ControlQueue::new(adapter, path, Self::QUICK_LEN, quick)?,
            patient: ControlQueue::new(adapter, path, Self::PATIENT_LEN, patient)?,
            suspects: RoundRobin::default(),
            suspected: 0,
            closing: false,
        })
    }

    pub(super) fn initiators(&mut self) -> [&mut Initiator; 2] {
        [&mut self.quick.initiator, &mut self.patient.initiator]
    }

    pub(super) fn has_queue(&self, qpn: u32) -> bool {
        qpn == self.quick.initiator.qpn || qpn == self.patient.initiator.qpn
    }

    /// The patient DCI's retry time.
    fn patience(&self) -> Duration {
        retry_time(&self.patient.attributes)
    }

    fn queue(&mut self, pace: Pace) -> &mut ControlQueue {
        match pace {
            Pace::Quick => &mut self.quick,
            Pace::Patient => &mut self.patient,
        }
    }
}

impl Dc {
    /// Finds or adds the entry of a peer that sent a notice.
    pub(super) fn add_peer(&mut self, contact: Contact) -> Option<u32> {
        let peer = self.peers.find_or_add(contact, &self.resources);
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
        let peer = &mut self.peers[key];
        if !peer.is_connected() {
            peer.silence = None;
            self.resources.keepalive.forget(key);
            self.monitor.suspects.remove(key);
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
        while self.monitor.quick.initiator.sq.has_room()
            && let Some(key) = self.resources.keepalive.next_due()
        {
            let peer = &self.peers[key];
            if !peer.has_control_in_flight && peer.silence.is_none() {
                self.post_attempt(key, Pace::Quick);
            }
        }
        if !self.monitor.suspects.is_empty() {
            self.try_suspects();
        }
    }

    #[cold]
    fn try_suspects(&mut self) {
        if self.monitor.patient.is_free()
            && let Some(key) = self.monitor.suspects.front()
            && self.has_time_for_patience(key)
        {
            self.monitor.suspects.remove(key);
            self.post_attempt(key, Pace::Patient);
        }
        if self.monitor.quick.is_free()
            && let Some(key) = self.monitor.suspects.pop_front()
        {
            self.post_attempt(key, Pace::Quick);
        }
    }

    /// How long a peer may be silent.
    fn silence_limit(&self, key: u32) -> Duration {
        let peer = &self.peers[key];
        let may_be_cut_off = peer.locality == Locality::OtherHost
            && peer.greeted
            && !peer.endpoints.is_empty()
            && self.resources.path.reliable.timeout.value().is_none();
        match (self.monitor.closing, may_be_cut_off) {
            (true, _) => Duration::ZERO,
            (false, true) => OUTAGE,
            (false, false) => self.monitor.patience(),
        }
    }

    /// Whether an attempt on the patient DCI would end within a suspect's limit.
    fn has_time_for_patience(&self, key: u32) -> bool {
        let silence = self.peers[key].silence.expect("a suspect has been silent");
        let lasted = match silence.attempts {
            1 => Duration::ZERO,
            _ => self.resources.now - silence.since,
        };
        lasted + self.monitor.patience() <= self.silence_limit(key)
    }

    fn post_attempt(&mut self, key: u32, pace: Pace) {
        let attempt = Attempt {
            peer: key,
            notice: self.owed_notice(key),
            posted_at: self.resources.now,
        };
        let (body, peer) = (self.greeting(), &mut self.peers[key]);
        peer.has_control_in_flight = true;
        let queue = self.monitor.queue(pace);
        queue.post(&self.resources, &peer.route.destination, attempt, &body);
    }

    #[inline(never)]
    pub(super) fn on_control_done(&mut self, done: Completed) {
        let is_quick = done.qpn == self.monitor.quick.initiator.qpn;
        let pace = if is_quick { Pace::Quick } else { Pace::Patient };
        let attempt = self.monitor.queue(pace).retire(done, &mut self.resources);
        let (key, peer) = (attempt.peer, &mut self.peers[attempt.peer]);
        peer.has_control_in_flight = false;
        if matches!(done.fault, None | Some(Fault::NotReady)) {
            peer.silence = None;
        }
        let is_greeted = peer.greeted;
        // An answered probe changes nothing, unless the peer's state did meanwhile.
        if (done.fault, attempt.notice) == (None, None)
            && peer.is_connected()
            && self.owed_notice(key).is_none()
        {
            return self.post_control();
        }
        let peer = &mut self.peers[key];
        let failure = |fault: Fault| {
            if is_greeted {
                fault.into()
            } else {
                Error::Unreachable
            }
        };
        let mut end = None;
        match (done.fault, attempt.notice) {
            (None, Some(Notice::Hello)) => peer.greeted = true,
            (None | Some(Fault::NotReady), Some(Notice::Leave)) => peer.greeted = false,
            (None, Some(Notice::Goodbye)) => end = Some(Error::Closed),
            (None, _) => {}
            // The peer is alive but has no receive buffer. The hello is tried again with its next
            // probe.
            (Some(Fault::NotReady), _) if !self.monitor.closing && peer.is_connected() => {
                return self.post_control();
            }
            (Some(Fault::Flushed | Fault::NotReady), _) => self.resources.keepalive.probe_now(key),
            (Some(Fault::Silence), _) if !self.note_silence(attempt, pace) => {}
            (Some(fault), _) => end = Some(failure(fault)),
        }
        if self.peers[key].silence.is_some() {
            self.monitor.suspects.push_back(key);
        }
        self.finish_control(key, end);
    }

    /// Counts an attempt that got no answer, and tells whether the peer is to be given up.
    fn note_silence(&mut self, attempt: Attempt, pace: Pace) -> bool {
        let (limit, since) = (self.silence_limit(attempt.peer), self.resources.now);
        let silence = &mut self.peers[attempt.peer].silence;
        let silence = silence.get_or_insert(Silence { since, attempts: 0 });
        silence.attempts = silence.attempts.saturating_add(1);
        self.monitor.suspected += u64::from(silence.attempts == 1);
        // A worker may have computed for long before it read this, so the time of posting counts.
        let lasted = attempt.posted_at.saturating_duration_since(silence.since);
        match pace {
            Pace::Quick => silence.attempts >= MIN_ATTEMPTS && lasted >= limit,
            Pace::Patient => lasted + self.monitor.patience() >= limit,
        }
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
            // The quick DCI is left to time out, which takes one reset for any number of peers.
            if self
                .monitor
                .patient
                .in_flight
                .iter()
                .any(|it| it.peer == key)
            {
                self.monitor.patient.initiator.flush_work();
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
            self.monitor.patient.initiator.flush_work();
            self.peers
                .keys()
                .into_iter()
                .for_each(|key| self.review_peer(key));
        }
        !self.peers.any(|peer| peer.is_connected())
    }
}
