//! The threaded device, between processes.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ucrux_rdma_core_sys::*;
use ucrux_softnic::VERBS;
use ucrux_softnic::drop_in::{Options, select};

use crate::host::{Host, MEMORY, pattern};

const ROLE: &str = "SOFTNIC_TEST_PEER";

fn wait(host: &Host) -> ibv_wc {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(&completion) = host.poll().first() {
            return completion;
        }
        assert!(Instant::now() < deadline, "no completion");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn numbers(text: &str) -> Vec<u64> {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect()
}

fn connect(host: &mut Host, lid: u64, number: u64) {
    host.connect(
        ibv_ah_attr {
            dlid: lid as u16,
            ..host.address()
        },
        number as u32,
    );
}

/// The other process: connects, leaves a forked child behind, and never polls.
#[test]
#[ignore = "started by the other tests"]
fn peer() {
    let Ok(address) = std::env::var(ROLE) else {
        return;
    };
    let (mut host, address) = (Host::open(), numbers(&address));
    connect(&mut host, address[0], address[1]);
    println!(
        "\nready {} {} {} {}",
        host.address().dlid,
        host.number(),
        host.at(0),
        host.key
    );
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).unwrap();
    // SAFETY: the child uses only the adapter and standard streams, which no other thread holds.
    unsafe {
        if line == "fork\n" && libc::fork() == 0 {
            let inherited = (VERBS.destroy_qp)(host.qp);
            let own = Host::open();
            println!("ready {inherited} {}", own.address().dlid);
            let _ = std::io::stdin().read_line(&mut line);
            libc::_exit(0);
        }
    }
    let _ = std::io::stdin().read_line(&mut line);
}

struct Peer {
    child: Child,
    output: BufReader<std::process::ChildStdout>,
    lid: u64,
    memory: u64,
    key: u32,
}

impl Peer {
    fn start(host: &mut Host) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["processes::peer", "--exact", "--ignored", "--nocapture"])
            .env(ROLE, format!("{} {}", host.address().dlid, host.number()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut peer = Self {
            child,
            output,
            lid: 0,
            memory: 0,
            key: 0,
        };
        let words = peer.report();
        connect(host, words[0], words[1]);
        (peer.lid, peer.memory, peer.key) = (words[0], words[2], words[3] as u32);
        peer
    }

    fn report(&mut self) -> Vec<u64> {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines
            .find_map(|line| line.strip_prefix("ready ").map(numbers))
            .expect("the peer's report")
    }

    fn check_round_trip(&self, host: &Host) {
        let half = MEMORY / 2;
        host.fill(0, &[pattern(half), vec![0; half]].concat());
        for (opcode, offset) in [(IBV_WR_RDMA_WRITE, 0), (IBV_WR_RDMA_READ, half)] {
            host.rdma(opcode, self.memory, self.key, &[host.buffer(offset, half)]);
            assert_eq!(wait(host).status, IBV_WC_SUCCESS);
        }
        assert!(host.bytes(half, half) == pattern(half));
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_killed_peer_fails_requests_although_its_forked_child_lives() {
    let mut host = Host::open();
    let mut peer = Peer::start(&mut host);
    peer.check_round_trip(&host);
    let mut input = peer.child.stdin.take().unwrap();
    input.write_all(b"fork\n").unwrap();
    let forked = peer.report();
    assert!(
        forked[0] == libc::EIO as u64 && forked[1] != peer.lid,
        "{forked:?}"
    );
    peer.check_round_trip(&host);

    // The peer posts no receive, so this is still being retried when it dies.
    host.send(1, &[]);
    peer.child.kill().unwrap();
    assert_eq!(wait(&host).status, IBV_WC_RETRY_EXC_ERR);
}

#[test]
fn a_restarted_peer_refuses_the_old_key() {
    let mut host = Host::open();
    let old_key = Peer::start(&mut host).key;
    assert_eq!(host.modify(host.qp, IBV_QPS_RESET, 0), 0);
    let peer = Peer::start(&mut host);
    peer.check_round_trip(&host);
    host.rdma(
        IBV_WR_RDMA_WRITE,
        peer.memory,
        old_key,
        &[host.buffer(0, 8)],
    );
    assert_eq!(wait(&host).status, IBV_WC_REM_ACCESS_ERR);
}

#[test]
fn rubbish_on_the_wire_ends_only_its_own_connection() {
    let mut host = Host::open();
    let peer = Peer::start(&mut host);
    let name = SocketAddr::from_abstract_name(format!("ucrux-softnic/4/{:04x}", peer.lid)).unwrap();
    for garbage in [&[0xff; 64][..], &[3, 0, 0, 0, 1, 2, 3]] {
        let mut stranger = UnixStream::connect_addr(&name).unwrap();
        stranger
            .set_read_timeout(Some(Duration::from_secs(20)))
            .unwrap();
        stranger.write_all(garbage).unwrap();
        assert_eq!(std::io::Read::read(&mut stranger, &mut [0]).unwrap(), 0);
    }
    peer.check_round_trip(&host);
}

#[test]
fn one_device_serves_two_contexts_of_a_process() {
    let (mut a, mut b) = (Host::open(), Host::open());
    a.connect(b.address(), b.number());
    b.connect(a.address(), a.number());
    a.fill(0, &pattern(100_000));
    b.receive(5, &[b.buffer(0, MEMORY)]);
    a.send(6, &[a.buffer(0, 100_000)]);
    assert_eq!((wait(&b).wr_id, wait(&a).wr_id), (5, 6));
    assert!(b.bytes(0, 100_000) == pattern(100_000));
    assert_eq!(ucrux_softnic::violations(), [""; 0]);
}

/// `ibv_srq_pingpong` destroys its queues while its peer still sends, and counts on this wait.
#[test]
fn a_dead_target_takes_a_short_retry_time_and_a_long_one_if_asked() {
    for (full_retries, timeout) in [(false, 14), (true, 18)] {
        select(Options {
            full_retries,
            ..Options::default()
        });
        let (mut a, b) = (Host::open(), Host::open());
        (a.attr.timeout, a.attr.retry_cnt) = (timeout, 0);
        a.connect(b.address(), b.number());
        drop(b);
        let start = Instant::now();
        a.send(1, &[]);
        assert_eq!(wait(&a).status, IBV_WC_RETRY_EXC_ERR);
        assert!(start.elapsed() >= Duration::from_nanos(4096 << timeout));
    }
}
