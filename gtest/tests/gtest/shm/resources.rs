//! Memory and descriptors. Each case has a process to itself, since it looks at all of it.

use std::{
    fs,
    os::{
        fd::AsFd,
        unix::{fs::MetadataExt, net::UnixStream},
    },
    thread,
    time::Duration,
};

use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use ucrux::{
    ucp::{self, EndpointOptions, Notify, Selector, WorkerAddress},
    uct::{Access, EndpointState, Error},
};
use ucrux_gtest::{
    EventLoop, Progress, Stream, Target, assert_stays_asleep, deadline, is_readable, payload,
};

use super::{assert_serves, send_files};
use crate::ucp::fixture::Node;

/// The bytes of this process's anonymous and shared pages. A page mapped twice counts twice.
fn resident() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse::<usize>()
            .unwrap()
    };
    1024 * (kibibytes("RssAnon:") + kibibytes("RssShmem:"))
}

/// The bytes that this process's memory files hold, if their names contain `name`.
fn held_in(name: &str) -> u64 {
    let is_wanted =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains(name));
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = descriptors.map(|entry| entry.path()).filter(is_wanted);
    files
        .map(|path| fs::metadata(path).unwrap().blocks() * 512)
        .sum()
}

fn in_segments() -> u64 {
    held_in("ucrux-shm")
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn limit_descriptors(current: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = current.or(maximum);
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

/// Takes every free descriptor.
fn hoard_descriptors() -> Vec<fs::File> {
    limit_descriptors(Some(128));
    std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect()
}

pub(super) fn silent_peers_are_small_and_not_polled(target: &Target) {
    target.isolated(|target, _| {
        const PEERS: usize = 256;
        let pair = target.pair();
        let stream = Stream::to(&pair.receiver, 0);
        let before = (resident(), descriptors());
        let peers: Vec<_> = (0..PEERS)
            .map(|_| pair.sender.connect(&pair.receiver))
            .collect();
        for endpoint in &peers {
            stream.send_many(&pair, endpoint, 40);
            pair.wait_until(|| stream.is_delivered());
        }
        assert!(pair.receiver.counter("rings_polled") > 1);
        pair.wait_until(|| pair.receiver.counter("rings_polled") <= 1);
        pair.wait_until(|| pair.receiver.counter("rings") == 0);
        let each = (resident() - before.0) / PEERS;
        assert!(
            each <= 4 << 10,
            "both ends of a silent peer hold {each} bytes"
        );
        assert_eq!(descriptors(), before.1);

        for endpoint in &peers {
            stream.send_many(&pair, endpoint, 1);
            pair.wait_until(|| stream.is_delivered());
        }
    });
}

pub(super) fn quiet_ring_is_given_back(target: &Target) {
    /// The cells that a few messages of every size touch stay.
    const FIFO_IN_USE: u64 = 96 << 10;
    target.isolated(|target, _| {
        let pair = target.pair();
        let stream = Stream::to(&pair.receiver, 0);
        let fill = || {
            stream.send_many(&pair, &pair.endpoint, 100);
            stream.fill(&pair.endpoint);
            assert!(in_segments() > 128 << 10);
        };
        for _ in 0..2 {
            fill();
            pair.wait_until(|| stream.is_delivered());
            pair.wait_until(|| in_segments() <= FIFO_IN_USE);
        }
        fill();
        let ucrux_gtest::Pair {
            endpoint, receiver, ..
        } = pair;
        drop(endpoint);
        receiver.wait_until(|| stream.is_delivered() && in_segments() <= FIFO_IN_USE);
    });
}

/// The sender wakes after a long sleep, sends, and goes straight back to sleep.
pub(super) fn sleeper_gives_its_ring_back(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let (stream, sender) = (Stream::to(&pair.receiver, 0), &pair.sender.worker);
        sender.wait_until(|| sender.arm().is_ok());
        thread::sleep(Duration::from_millis(1100));
        sender.progress();
        (0..100).for_each(|_| stream.send(&pair.endpoint).unwrap());
        assert_eq!(pair.sender.counter("rings_held"), 1);
        sender.arm().unwrap();
        pair.receiver.wait_until(|| {
            if is_readable(sender) {
                sender.progress();
                sender.wait_until(|| sender.arm().is_ok());
            }
            stream.is_delivered() && pair.receiver.counter("rings") == 0
        });
    });
}

pub(super) fn dropped_region_is_given_back(target: &Target) {
    target.isolated(|target, _| {
        let entity = target.entity();
        let held = || held_in("ucrux-regions");
        let region = entity.md.allocate(1 << 20, Access::WRITE).unwrap();
        region.write(0, &vec![1; 1 << 20]).unwrap();
        assert!(held() >= 1 << 20);
        drop(region);
        assert_eq!(held(), 0);
    });
}

pub(super) fn receiver_at_descriptor_limit(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let late = target.entity();
        // With no descriptor it cannot accept; with one it cannot receive the ring.
        for spared in 0..2 {
            let _refused = late.connect(&pair.receiver);
            let mut hoard = hoard_descriptors();
            hoard.truncate(hoard.len() - spared);
            (&pair, &late).wait_until(|| late.failures.len() == 1);
            assert_eq!(late.failures.take(), [(0, Error::LimitReached)]);
            assert_stays_asleep(&pair.receiver.worker);
            let stream = Stream::to(&pair.receiver, 0);
            stream.send_many(&pair, &pair.endpoint, 100);
            pair.wait_until(|| stream.is_delivered());
        }
        pair.assert_healthy();
        assert_serves(target, &pair.receiver);
    });
}

pub(super) fn sender_at_descriptor_limit(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let (other, hoard) = (target.entity(), hoard_descriptors());
        let error = pair
            .sender
            .iface
            .connect(other.iface.address())
            .unwrap_err();
        assert_eq!(error.kind(), Error::LimitReached);
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        // A peer that it has already costs no more.
        pair.another().assert_healthy();
        drop(hoard);
        assert_serves(target, &other);
    });
}

/// Puts more files in flight than this process may, until the sockets are dropped.
fn fill_files_in_flight() -> (UnixStream, UnixStream) {
    let (backlog, file) = (
        UnixStream::pair().unwrap(),
        fs::File::open("/dev/null").unwrap(),
    );
    send_files(&backlog.0, b"x", &[file.as_fd(); 129]);
    let mut privileges = capabilities(None).unwrap();
    privileges.effective = CapabilitySet::empty();
    set_capabilities(None, privileges).unwrap();
    limit_descriptors(Some(128));
    backlog
}

/// The kernel counts the files in all of a user's sockets against the sender's open-file limit, so
/// a job whose processes all connect at once reaches it while each has few files open.
pub(super) fn files_in_flight_only_delay_connecting(target: &Target) {
    target.isolated(|target, _| {
        let (sender, receiver, leaver) = (target.entity(), target.entity(), target.entity());
        // The answers to these calls have to wait, and the later call itself.
        let (early, abandoned) = (sender.connect(&receiver), sender.connect(&leaver));
        let backlog = fill_files_in_flight();
        let late = sender.connect(&receiver);
        let streams = [Stream::to(&receiver, 0), Stream::to(&receiver, 1)];
        streams[0].send(&early).unwrap();

        let sleepers = (
            EventLoop::new(&sender.worker),
            EventLoop::new(&receiver.worker),
        );
        (&sleepers, &leaver).settle();
        assert_eq!(
            [early.state(), late.state()],
            [EndpointState::Connecting; 2]
        );
        drop(leaver);
        sleepers.wait_until(|| !abandoned.state().is_alive());
        assert_eq!(abandoned.state(), EndpointState::PeerClosed);

        drop(backlog);
        sleepers.wait_connected(&early);
        sleepers.wait_connected(&late);
        streams[1].send(&late).unwrap();
        sleepers.wait_until(|| streams.iter().all(Stream::is_delivered));
    });
}

pub(super) fn files_in_flight_for_too_long_are_an_error(target: &Target) {
    target.isolated(|target, _| {
        let target = target.with("SHM_FILES_TIMEOUT", "50ms");
        let (sender, receiver) = (target.entity(), target.entity());
        let unanswered = sender.connect(&receiver);
        let _backlog = fill_files_in_flight();
        let unsent = sender.connect(&receiver);
        let sleepers = (
            EventLoop::new(&sender.worker),
            EventLoop::new(&receiver.worker),
        );
        let failed = EndpointState::Failed(Error::LimitReached);
        sleepers.wait_until(|| [unanswered.state(), unsent.state()] == [failed; 2]);
    });
}

/// With each number of free descriptors the server fails at another step of its answer, and at the
/// last at none. A connection that the client has already is not harmed.
pub(super) fn every_client_hears_of_a_server_at_its_descriptor_limit(target: &Target) {
    hear_of_a_server_at_its_limit(target);
    hear_of_a_server_at_its_limit(&target.with("SHM_USE_PROC_LINK", "n"));
}

fn hear_of_a_server_at_its_limit(target: &Target) {
    const MOST_FREE: u8 = 7;
    let client = Node::new(target);
    let server = target.process(|target, link| {
        for free in (0..=MOST_FREE).flat_map(|free| [free; 2]) {
            let server = Node::new(target);
            link.send(server.address().as_bytes());
            link.meet(&server);
            let mut hoard = hoard_descriptors();
            hoard.truncate(hoard.len() - usize::from(free));
            link.meet(&server);
            link.meet(&server);
        }
    });
    let mut separate = EndpointOptions::default();
    separate.separate = true;
    for (free, is_first) in (0..=MOST_FREE).flat_map(|free| [(free, true), (free, false)]) {
        let address = WorkerAddress::from_bytes(&server.receive(&client)).unwrap();
        let outcome = |endpoint: &ucp::Endpoint| {
            endpoint.send(1, vec![], client.notify(0).at(ucp::Level::Delivered))?;
            client.wait_for(|| client.queue.pop()).result
        };
        let earlier = (!is_first).then(|| client.connect(&address).unwrap());
        earlier.iter().for_each(|it| outcome(it).unwrap());
        server.meet(&client);
        server.meet(&client);
        let result = outcome(&client.connect_with(&address, &separate).unwrap());
        assert!(free > 0 || !is_first || result.is_err());
        assert!(free < MOST_FREE || result.is_ok(), "{result:?}");
        earlier.iter().for_each(|it| outcome(it).unwrap());
        server.meet(&client);
    }
    server.join(&client);
}

pub(super) fn a_first_send_reaches_a_receiver_that_cannot_answer(target: &Target) {
    target.isolated(|target, _| {
        let (sender, receiver) = (Node::new(target), Node::new(target));
        let endpoint = sender.connect(&receiver.address()).unwrap();
        let _hoard = hoard_descriptors();
        receiver.settle();
        endpoint.send(1, vec![7], sender.notify(0)).unwrap();
        assert_eq!(sender.wait_for(|| sender.queue.pop()).result, Ok(()));
        receiver.wait_until(|| receiver.peek(1).is_some());
    });
}

/// An eighth of 512 processes, under an eighth of the usual limit.
pub(super) fn many_processes_connect_all_to_all(target: &Target) {
    const RANKS: u64 = 64;
    let start = |_| {
        target.process(|target, link| {
            limit_descriptors(Some(128));
            let node = Node::new(target);
            link.send(node.address().as_bytes());
            let (rank, before) = (link.receive_number(&node), descriptors());
            let peers: Vec<_> = (0..RANKS)
                .map(|_| WorkerAddress::from_bytes(&link.receive(&node)).unwrap())
                .map(|address| node.connect(&address).unwrap())
                .collect();
            for (to, peer) in (0..).zip(&peers) {
                peer.send(1, payload(rank * RANKS + to, 100), Notify::none())
                    .unwrap();
            }
            for (from, peer) in (0..).zip(&peers) {
                let selector = Selector::from(1).source(peer.peer());
                node.recv(selector, vec![0; 100], node.notify(0)).unwrap();
                let received = node.wait_for_completion(&node.queue, Some(deadline()));
                assert_eq!(
                    received.unwrap().into_vec(),
                    Ok(payload(from * RANKS + rank, 100))
                );
            }
            assert!(descriptors() <= before + RANKS as usize);
            link.meet(&node);
            link.meet(&node);
        })
    };
    let ranks: Vec<_> = (0..RANKS).map(start).collect();
    let addresses: Vec<_> = ranks.iter().map(|rank| rank.receive(&())).collect();
    for (number, rank) in (0..).zip(&ranks) {
        rank.send_number(number);
        addresses.iter().for_each(|address| rank.send(address));
    }
    (0..2).for_each(|_| ranks.iter().for_each(|rank| rank.meet(&())));
    ranks.into_iter().for_each(|rank| rank.join(&()));
}
