//! Rounds of every kind of operation, each checked.

use ucrux::ucp::{
    Access, AtomicOp, Endpoint, EndpointRef, EndpointState, Memory, Page, Region, RemoteKey,
};
use ucrux_gtest::{Log, Progress, payload};

use crate::ucp::fixture::Node;

/// One packet, several, and a rendezvous.
const LENGTHS: [usize; 3] = [40, 50_000, 1 << 20];
const LONG: usize = LENGTHS[2];
const HANDLER: u16 = 1;
const NOTICE: u64 = 9;
/// The region has a long put, a list of pages, an injected put and a counter.
const PAGES_AT: usize = LONG;
const INJECTED_AT: usize = 2 * LONG;
const COUNTER_AT: usize = INJECTED_AT + 8;
const PAGE: usize = 32 << 10;

pub(super) struct Traffic<'a, P> {
    parties: &'a P,
    pub(super) sender: &'a Node,
    receiver: &'a Node,
    pub(super) endpoint: Endpoint,
    pub(super) back: EndpointRef,
    pub(super) region: Region,
    pub(super) key: RemoteKey,
    handled: Log<Vec<u8>>,
    rounds: u64,
}

impl<'a, P: Progress> Traffic<'a, P> {
    /// `parties` drives both workers.
    pub(super) fn new(parties: &'a P, sender: &'a Node, receiver: &'a Node) -> Self {
        let endpoint = sender.connect(&receiver.address()).unwrap();
        parties.wait_until(|| endpoint.state() != EndpointState::Connecting);
        endpoint.inject(0, &[]).unwrap();
        let back = receiver.endpoint(parties.wait_for(|| receiver.try_recv(0, &mut [])).source);
        let memory = Memory::new(COUNTER_AT + 8).unwrap();
        let region = receiver
            .context
            .register(memory, Access::READ_WRITE_ATOMIC)
            .unwrap();
        let handled = Log::new();
        let mut keep = handled.sink();
        receiver.set_am_handler(HANDLER, move |message| keep(message.to_vec()));
        Self {
            key: endpoint.unpack_key(&region.pack_key()).unwrap(),
            parties,
            sender,
            receiver,
            endpoint,
            back,
            region,
            handled,
            rounds: 0,
        }
    }

    pub(super) fn rounds_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let end = std::time::Instant::now() + ucrux_gtest::deadline();
        while !is_done(self) {
            assert!(std::time::Instant::now() < end, "{}", self.endpoint.paths());
            self.round(|| {});
        }
    }

    /// Starts one of each operation, has `disturb` run while they are under way, and checks them all.
    pub(super) fn round(&mut self, disturb: impl FnOnce()) {
        let (endpoint, sent, received) = (
            &self.endpoint,
            self.sender.notify(0),
            self.receiver.notify(0),
        );
        let bytes = payload(self.rounds, LONG);
        let at = |offset: usize| self.key.at(offset as u64);
        let word = self.rounds.to_ne_bytes();
        self.parties
            .retry(|| endpoint.put_inject(&word, at(INJECTED_AT)))
            .unwrap();
        for len in LENGTHS {
            // One tag for all, so that each must arrive in its place.
            self.receiver
                .recv(1, vec![0; len], received.clone())
                .unwrap();
            self.back
                .stream_recv_exact(vec![0; len], received.clone())
                .unwrap();
            endpoint
                .send(1, bytes[..len].to_vec(), sent.clone())
                .unwrap();
            endpoint
                .stream_send(bytes[..len].to_vec(), sent.clone())
                .unwrap();
            endpoint
                .am_send(HANDLER, 0, bytes[..len].to_vec(), sent.clone())
                .unwrap();
        }
        self.receiver.recv(NOTICE, Vec::new(), received).unwrap();
        let pages: Vec<_> = (0..LONG)
            .step_by(PAGE)
            .map(|it| Page::new(it, it as u64, PAGE))
            .rev()
            .collect();
        endpoint.put(bytes.clone(), at(0), sent.clone()).unwrap();
        endpoint
            .put_pages(
                bytes.clone(),
                at(PAGES_AT),
                pages,
                Some(NOTICE.into()),
                sent.clone(),
            )
            .unwrap();
        endpoint
            .atomic(AtomicOp::Add(1u64), at(COUNTER_AT), self.sender.notify(1))
            .unwrap();
        endpoint.fence().unwrap();
        endpoint
            .get(vec![0; LONG], at(0), self.sender.notify(2))
            .unwrap();
        endpoint.flush(sent).unwrap();
        (0..self.rounds % 4).for_each(|_| _ = self.parties.progress());
        disturb();

        for _ in 0..2 * LENGTHS.len() + 1 {
            let done = self.parties.wait_for(|| self.receiver.queue.pop());
            match done.into_vec().unwrap() {
                notice if notice.is_empty() => assert!(self.read(PAGES_AT, LONG) == bytes),
                message => assert!(bytes.starts_with(&message) && LENGTHS.contains(&message.len())),
            }
        }
        for _ in 0..3 * LENGTHS.len() + 5 {
            let done = self.parties.wait_for(|| self.sender.queue.pop());
            assert_eq!(done.result, Ok(()));
            match done.context {
                1 => assert_eq!(done.fetched, self.rounds),
                2 => assert!(done.into_vec().unwrap() == bytes),
                _ => {}
            }
        }
        self.parties
            .wait_until(|| self.handled.len() >= LENGTHS.len());
        assert!(self.handled.take() == LENGTHS.map(|len| bytes[..len].to_vec()));
        self.rounds += 1;
        assert_eq!(
            self.read(INJECTED_AT, 16),
            [word, self.rounds.to_ne_bytes()].concat()
        );
        assert!(self.sender.ended.is_empty() && self.receiver.ended.is_empty());
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(offset, &mut bytes).unwrap();
        bytes
    }
}
