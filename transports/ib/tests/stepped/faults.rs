//! Recovery, liveness and scheduling, each with the one fault or order of events that matters.

use std::{
    cell::Cell,
    process::{Command, Stdio},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use ucrux_softnic::Chaos;
use ucrux_uct::{
    Access, Address, AmId, AtomicOp, Completion, EndpointRef, EndpointState, Error, Pending,
    Result, Step,
};

use crate::cluster::{Cluster, Node};

const ID: AmId = AmId::new(0);
/// The pace of probes on one host.
const INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn send(endpoint: &EndpointRef) -> Result<()> {
    endpoint.am_short(ID, 0, &[])
}

pub(crate) fn count_messages(node: &Node) -> Rc<Cell<u32>> {
    let count = Rc::new(Cell::new(0));
    let shared = Rc::clone(&count);
    node.iface
        .set_am_handler(ID, move |_| shared.update(|count| count + 1));
    count
}

/// Lets one round of probes run.
fn probe(cluster: &Cluster, node: &Node) {
    for time in [Duration::ZERO, INTERVAL] {
        node.pass_time(time);
    }
    cluster.settle(&[node]);
}

pub(crate) fn dc(settings: &str) -> (Cluster, [Node; 3]) {
    let cluster = Cluster::new("dc_mlx5", 0, &format!("IB_RX_QUEUE_LEN=31 {settings}"));
    let nodes = [(); 3].map(|()| cluster.node());
    (cluster, nodes)
}

#[test]
fn a_failed_dci_is_drained_reset_and_reused() {
    let (cluster, [a, dead, live]) = dc("DC_NUM_DCI=1");
    let ((doomed, _), (other, _), received) =
        (a.connect(&dead), a.connect(&live), count_messages(&live));
    cluster.settle(&[&a, &dead, &live]);
    dead.adapter.kill();
    (0..5).for_each(|_| send(&doomed).unwrap());
    let done = Completion::new();
    assert_eq!(doomed.flush(Some(&done)), Ok(Poll::Pending));
    let waiting = Pending::new(|endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Done));
    other.pending_add(&waiting).unwrap();

    cluster.settle(&[&a, &live]);
    assert_eq!(done.status(), Poll::Ready(Err(Error::TimedOut)));
    assert_eq!(doomed.state(), EndpointState::Failed(Error::TimedOut));
    assert_eq!(
        (
            a.counter("dci_resets"),
            a.counter("dcis_held"),
            received.get()
        ),
        (1, 0, 1)
    );
}

#[test]
fn on_a_shared_dci_work_behind_a_dead_peer_s_is_posted_again() {
    let (cluster, [a, dead, live]) = dc("DC_NUM_DCI=1 DC_TX_POLICY=rand");
    let [before, doomed, behind, idle] = [&live, &dead, &live, &live].map(|peer| a.connect(peer).0);
    let received = count_messages(&live);
    cluster.settle(&[&a, &dead, &live]);
    dead.adapter.kill();
    [&before, &doomed, &behind]
        .into_iter()
        .for_each(|endpoint| send(endpoint).unwrap());
    let flushed = Completion::new();
    assert_eq!(before.flush(Some(&flushed)), Ok(Poll::Pending));

    cluster.settle(&[&a, &live]);
    assert_eq!(flushed.status(), Poll::Ready(Ok(())));
    assert_eq!(doomed.state(), EndpointState::Failed(Error::TimedOut));
    assert_eq!(behind.state(), EndpointState::Connected);
    assert_eq!((send(&before), send(&idle)), (Ok(()), Ok(())));
    cluster.settle(&[&a, &live]);
    assert_eq!((a.counter("dci_resets"), received.get()), (1, 4));
}

#[test]
fn a_lost_grant_is_asked_for_again() {
    let (cluster, [a, b, _]) = dc("RC_FC_WND_SIZE=4");
    let ((endpoint, _), _received) = (a.connect(&b), count_messages(&b));
    // The second byte of the immediate names the notice, and 1 is a grant.
    cluster
        .fabric
        .lose_next(|message| message.immediate().to_be_bytes()[1] == 1);
    (0..4).for_each(|_| send(&endpoint).unwrap());
    a.pass_time(Duration::from_secs(4));
    cluster.settle(&[&a, &b]);
    assert_eq!(
        (send(&endpoint), a.iface.flush()),
        (Err(Error::NoResource), Ok(Poll::Pending))
    );

    a.pass_time(Duration::from_secs(2));
    cluster.settle(&[&a, &b]);
    assert_eq!(
        (a.inside().window(&endpoint), b.counter("tx_pure_grant")),
        (4, 2)
    );
}

#[test]
fn a_repeated_grant_does_not_answer_the_next_request() {
    let (cluster, [a, b, _]) = dc("RC_FC_WND_SIZE=4");
    let ((endpoint, _), _received) = (a.connect(&b), count_messages(&b));
    (0..4).for_each(|_| send(&endpoint).unwrap());
    cluster.settle(&[&a]);
    // The first grant waits at the sender while it asks again.
    b.progress();
    cluster.fabric.settle();
    a.pass_time(Duration::from_secs(6));
    a.inside().serve();
    cluster.settle(&[&a]);
    assert_eq!(a.inside().window(&endpoint), 4);

    // The second is sent before the next request arrives.
    b.progress();
    (0..4).for_each(|_| send(&endpoint).unwrap());
    cluster.settle(&[&a]);
    assert_eq!(
        (b.counter("tx_pure_grant"), a.inside().window(&endpoint)),
        (2, 0)
    );
}

#[test]
fn grants_lost_behind_one_to_a_dead_peer_are_sent_again() {
    let (cluster, [b, dead, live]) = dc("RC_FC_WND_SIZE=4");
    let _received = count_messages(&b);
    let endpoints = [&dead, &live].map(|node| {
        let (endpoint, _) = node.connect(&b);
        (0..4).for_each(|_| send(&endpoint).unwrap());
        cluster.settle(&[node]);
        endpoint
    });
    dead.adapter.kill();
    cluster.settle(&[&b, &live]);
    assert_eq!(live.inside().window(&endpoints[1]), 4);
    assert_eq!(
        (b.counter("dci_resets"), b.counter("endpoints_failed")),
        (1, 0)
    );
}

/// Closes `node`. What is sent to it from now on gets no answer, as while a card retries.
fn close_into_silence(node: Node) {
    let adapter = node.adapter.clone();
    drop(node);
    adapter.pause(true);
}

#[test]
fn a_grant_for_a_peer_that_has_closed_holds_up_no_other() {
    for policy in ["dcs_quota", "rand"] {
        // More messages follow the request than one poll takes, so it is answered before the goodbye.
        let window = "IB_RX_QUEUE_LEN=255 RC_FC_WND_SIZE=80 RC_FC_HARD_THRESH=0.9";
        let (cluster, [b, gone, live]) = dc(&format!("{window} DC_TX_POLICY={policy}"));
        let _received = count_messages(&b);
        // This fills its receive queue.
        let _back = b.connect(&live);
        let [(first, _), (second, _)] = [&gone, &live].map(|node| node.connect(&b));
        (0..80).for_each(|_| send(&first).unwrap());
        cluster.settle(&[&gone]);
        close_into_silence(gone);
        (0..80).for_each(|_| send(&second).unwrap());
        cluster.settle(&[&live]);
        cluster.settle(&[&b, &live]);
        assert_eq!(live.inside().window(&second), 80, "{policy}");
    }
}

#[test]
fn closing_an_endpoint_whose_peer_is_gone_frees_its_dci_at_once() {
    let (cluster, [a, gone, _]) = dc("");
    let (endpoint, _) = a.connect(&gone);
    cluster.settle(&[&a, &gone]);
    close_into_silence(gone);
    send(&endpoint).unwrap();
    cluster.settle(&[&a]);
    assert_eq!(endpoint.state(), EndpointState::PeerClosed);
    drop(endpoint);
    cluster.settle(&[&a]);
    assert_eq!(a.counter("dcis_held"), 0);
}

#[test]
fn a_connection_closed_in_mid_message_loses_no_receive_buffer() {
    for seed in 0..8 {
        let cluster = Cluster::new("rc_mlx5", seed, "IB_RX_QUEUE_LEN=1 IB_SEG_SIZE=64k");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let (received, (endpoint, partner)) = (count_messages(&b), a.connect(&b));
        cluster.fabric.set_chaos(Chaos {
            delay: 0.7,
            rnr: 0.0,
        });
        endpoint.am_bcopy(ID, |to| to.put(&[0; 64 << 10])).unwrap();
        drop(partner);
        while b.counter("queue_pairs") > 0 {
            cluster.fabric.step();
            b.progress();
        }
        cluster.fabric.set_chaos(Chaos::default());
        cluster.settle(&[&a, &b]);

        received.set(0);
        let (endpoint, _partner) = a.connect(&b);
        send(&endpoint).unwrap();
        cluster.settle(&[&a, &b]);
        assert_eq!(received.get(), 1, "seed {seed}");
    }
}

#[test]
fn an_idle_peer_s_death_is_noticed_in_one_interval_and_its_close_is_no_failure() {
    for transport in ["dc_mlx5", "rc_mlx5"] {
        let cluster = Cluster::new(transport, 1, "IB_RX_QUEUE_LEN=31");
        let [a, dead, closed, live] = [(); 4].map(|()| cluster.node());
        let ends = [&dead, &dead, &closed, &live].map(|peer| a.connect(peer));
        (ends.iter()).for_each(|(endpoint, _)| send(endpoint).unwrap());
        cluster.settle(&[&a]);
        dead.adapter.kill();
        drop(closed);
        probe(&cluster, &a);
        let failed = EndpointState::Failed(Error::TimedOut);
        let expected = [
            failed,
            failed,
            EndpointState::PeerClosed,
            EndpointState::Connected,
        ];
        assert_eq!(
            ends.each_ref().map(|(endpoint, _)| endpoint.state()),
            expected
        );
    }
}

#[test]
fn a_peer_that_does_not_receive_hides_no_other_s_death() {
    let cluster = Cluster::new("dc_mlx5", 0, "IB_RX_QUEUE_LEN=1");
    let [a, filler, full, dead] = [(); 4].map(|()| cluster.node());
    let _filling = filler.connect(&full);
    cluster.settle(&[&filler]);
    let [(slow, _), (doomed, _)] = [&full, &dead].map(|peer| a.connect(peer));
    cluster.settle(&[&a]);
    dead.adapter.kill();
    probe(&cluster, &a);
    assert_eq!(slow.state(), EndpointState::Connected);
    assert!(matches!(doomed.state(), EndpointState::Failed(_)));
}

#[test]
fn a_peer_is_forgotten_on_both_sides_with_its_last_endpoint() {
    let (cluster, [a, b, _]) = dc("");
    let endpoints = [a.connect(&b), a.connect(&b)];
    cluster.settle(&[&a, &b]);
    assert_eq!([&a, &b].map(|node| node.counter("peers")), [1, 1]);
    drop(endpoints);
    cluster.settle(&[&a, &b]);
    assert_eq!([&a, &b].map(|node| node.counter("peers")), [0, 0]);
}

#[test]
fn a_device_s_death_fails_everything_once() {
    for transport in ["dc_mlx5", "rc_mlx5"] {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let ((endpoint, _partner), done) = (a.connect(&b), Completion::new());
        let region = b.md.allocate(8, Access::READ).unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        assert_eq!(
            endpoint.get_short(&mut [0; 8], key.at(0), &done),
            Ok(Poll::Pending)
        );
        a.inside().fail_device();
        a.pass_time(Duration::from_secs(1));
        cluster.settle(&[&a]);
        assert_eq!(done.status(), Poll::Ready(Err(Error::Io)));
        assert_eq!(
            (endpoint.state(), a.counter("endpoints_failed")),
            (EndpointState::Failed(Error::Io), 1)
        );
        assert_eq!(
            (a.iface.flush(), a.counter("tx_buffers")),
            (Ok(Poll::Ready(())), 0)
        );
    }
}

/// How many messages a second endpoint gets out while the first never lets its only DCI go idle.
fn turns_beside_a_flood(policy: &str) -> u32 {
    let (cluster, [a, b, c]) = dc(&format!(
        "DC_NUM_DCI=1 RC_FC_ENABLE=n DC_TX_POLICY={policy}"
    ));
    let received = [&b, &c].map(count_messages);
    let endpoints = [&b, &c].map(|peer| a.connect(peer).0);
    for endpoint in &endpoints {
        while send(endpoint).is_ok() {}
        let flood = Pending::new(|endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Again));
        endpoint.pending_add(&flood).unwrap();
    }
    for _ in 0..200 {
        cluster.fabric.step();
        [&a, &b, &c].into_iter().for_each(Node::progress);
    }
    endpoints
        .iter()
        .for_each(|endpoint| endpoint.pending_purge(drop));
    received[1].get()
}

#[test]
fn only_the_policy_without_a_quota_starves() {
    assert_eq!(turns_beside_a_flood("dcs"), 0);
    for policy in ["dcs_quota", "rand"] {
        let turns = turns_beside_a_flood(policy);
        assert!(turns > 50, "{policy}: {turns}");
    }
}

#[test]
fn dcis_are_added_only_while_slow_peers_hold_them_all() {
    let (cluster, [a, slow, live]) = dc("");
    let held: Vec<_> = (0..33).map(|_| a.connect(&slow).0).collect();
    let ((other, _), received) = (a.connect(&live), count_messages(&live));
    let send_soon = |endpoint: &EndpointRef| {
        let once = Pending::new(|endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Done));
        send(endpoint)
            .or_else(|_| endpoint.pending_add(&once))
            .unwrap();
    };
    held[..20].iter().for_each(|it| send_soon(it));
    cluster.settle(&[&a, &slow]);
    cluster.run_for(INTERVAL, &[&a, &slow]);
    assert_eq!(a.counter("dcis"), 8);

    slow.adapter.pause(true);
    held[..20]
        .iter()
        .chain([&other])
        .for_each(|it| send_soon(it));
    cluster.run_for(Duration::from_secs(1), &[&a, &live]);
    assert_eq!((a.counter("dcis"), received.get()), (21, 1));
    held[20..].iter().for_each(|it| send_soon(it));
    cluster.run_for(Duration::from_secs(1), &[&a]);
    assert_eq!(a.counter("dcis"), 32);

    slow.adapter.pause(false);
    cluster.settle(&[&a, &slow]);
    assert_eq!(a.counter("dcis_held"), 0);
}

#[test]
fn a_pool_that_cannot_grow_makes_do() {
    let (cluster, [a, slow, _]) = dc("");
    let endpoints: Vec<_> = (0..9).map(|_| a.connect(&slow).0).collect();
    cluster.settle(&[&a, &slow]);
    slow.adapter.pause(true);
    a.adapter.limit_locking(Some(a.adapter.locked()));
    assert_eq!(endpoints.iter().filter(|it| send(it).is_ok()).count(), 8);
    cluster.run_for(INTERVAL, &[&a]);
    slow.adapter.pause(false);
    cluster.settle(&[&a, &slow]);
    assert_eq!((a.counter("dcis"), send(&endpoints[8])), (8, Ok(())));
}

/// Some providers refuse work for a queue pair that has failed.
#[test]
fn a_refused_post_fails_only_its_own_connection() {
    for seed in 0..16 {
        let cluster = Cluster::new("rc_verbs", seed, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let [(doomed, _first), (other, _second)] = [(); 2].map(|()| a.connect(&b));
        let region = b.md.allocate(8, Access::READ).unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        let gets = [(); 3].map(|()| Completion::new());
        cluster.fabric.set_chaos(Chaos {
            delay: 0.5,
            rnr: 0.0,
        });
        for (index, done) in gets.iter().enumerate() {
            send(&doomed).unwrap();
            if index == seed as usize % 2 {
                (0..seed / 2).for_each(|_| _ = cluster.fabric.step());
                a.adapter.refuse_next_send();
            }
            assert_eq!(
                doomed.get_short(&mut [0; 8], key.at(0), done),
                Ok(Poll::Pending)
            );
        }
        cluster.settle(&[&a, &b]);
        assert!(gets[0].status().is_ready(), "seed {seed}");
        assert!(
            gets[1..]
                .iter()
                .all(|it| it.status() == Poll::Ready(Err(Error::Io)))
        );
        assert_eq!(doomed.state(), EndpointState::Failed(Error::Io));
        drop(doomed);

        let received = count_messages(&b);
        a.pass_time(Duration::from_secs(1));
        send(&other).unwrap();
        cluster.settle(&[&a, &b]);
        let left = ["queue_pairs", "tx_buffers"].map(|name| a.counter(name));
        assert_eq!((received.get(), left), (1, [1, 0]), "seed {seed}");
    }
}

#[test]
fn a_request_that_never_sends_does_not_keep_its_dci() {
    let (cluster, [a, b, _]) = dc("DC_NUM_DCI=1");
    let ([first, stuck, last], received) = ([(); 3].map(|()| a.connect(&b).0), count_messages(&b));
    send(&first).unwrap();
    stuck.pending_add(&Pending::new(|_| Step::Blocked)).unwrap();
    let sending = Pending::new(|endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Done));
    last.pending_add(&sending).unwrap();
    cluster.settle(&[&a, &b]);
    a.pass_time(Duration::from_millis(4));
    cluster.settle(&[&a, &b]);
    assert_eq!(received.get(), 2);
}

#[test]
fn a_local_peer_s_exit_ends_it_after_its_messages_though_its_queues_still_answer() {
    for transport in ["dc_mlx5", "rc_mlx5"] {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=255");
        let [a, orphaned, live] = [(); 3].map(|()| cluster.node());
        let mut process = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        orphaned.inside().pose_as(process.id());
        let ((doomed, back), (other, _partner)) = (a.connect(&orphaned), a.connect(&live));
        let back = back.unwrap_or_else(|| orphaned.connect(&a).0);
        let (received, received_at_failure) = (count_messages(&a), Rc::new(Cell::new(None)));
        let (count, note) = (Rc::clone(&received), Rc::clone(&received_at_failure));
        (a.iface).set_error_handler(move |_, _| assert_eq!(note.replace(Some(count.get())), None));
        cluster.settle(&[&a, &orphaned, &live]);
        probe(&cluster, &a);
        assert_eq!(doomed.state(), EndpointState::Connected);

        // More than one poll takes in.
        (0..150).for_each(|_| send(&back).unwrap());
        cluster.settle(&[&orphaned]);
        assert!(process.wait().unwrap().success());
        probe(&cluster, &a);
        assert_eq!(doomed.check(), Err(Error::ConnectionReset));
        assert_eq!(received_at_failure.get(), Some(150));
        assert_eq!(other.state(), EndpointState::Connected);
    }
}

/// Send queues and the receive queue count their entries in 16 bits.
#[test]
fn work_in_flight_survives_the_wrap_of_the_queues_indices() {
    const ROUND: u32 = 37;
    for transport in ["dc_mlx5", "rc_mlx5"] {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=255 RC_FC_ENABLE=n");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let ((endpoint, _partner), received) = (a.connect(&b), count_messages(&b));
        let region = b.md.allocate(8, Access::ATOMIC).unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        cluster.settle(&[&a, &b]);
        let (fetched, flushed) = (Completion::new(), Completion::new());
        for round in 0..(1 << 16) / ROUND + 20 {
            (0..ROUND).for_each(|_| send(&endpoint).unwrap());
            let fetch = endpoint.atomic_fetch(AtomicOp::Add(1u64), key.at(0), &fetched);
            assert_eq!(fetch, Ok(Poll::Pending));
            assert_eq!(endpoint.flush(Some(&flushed)), Ok(Poll::Pending));
            cluster.fabric.settle();
            [&a, &b].into_iter().for_each(Node::progress);
            assert_eq!(flushed.status(), Poll::Ready(Ok(())));
            assert_eq!(fetched.fetched::<u64>(), u64::from(round));
            assert_eq!(received.get(), (round + 1) * ROUND);
        }
        cluster.settle(&[&a, &b]);
    }
}

/// `address` with another host, which differs only in its highest bit. `after_port` bytes follow the port's part.
pub(crate) fn on_another_host(address: &Address, after_port: usize) -> Address {
    let mut bytes = address.as_bytes().to_vec();
    *bytes.iter_mut().nth_back(after_port).unwrap() ^= 0x80;
    Address::from_bytes(&bytes).unwrap()
}

#[test]
fn an_idle_dc_peer_on_another_host_outlasts_an_outage_of_a_minute() {
    let (cluster, [a, b, _]) = dc("");
    let endpoint = (a.iface.connect(&on_another_host(b.iface.address(), 11))).unwrap();
    cluster.settle(&[&a, &b]);
    let state_after = |seconds| {
        for _ in 0..seconds {
            a.pass_time(Duration::from_secs(1));
            cluster.settle(&[&a]);
        }
        endpoint.state()
    };
    for _ in 0..2 {
        b.adapter.kill();
        assert_eq!(state_after(60), EndpointState::Connected);
        b.adapter.revive();
        assert_eq!(state_after(2), EndpointState::Connected);
    }
    b.adapter.kill();
    assert_eq!(state_after(63), EndpointState::Failed(Error::TimedOut));
}

#[test]
fn work_for_another_host_is_sent_again_for_over_a_minute() {
    let seconds = |node: &Node, endpoint: &EndpointRef| {
        send(endpoint).unwrap();
        node.inside().retry_time(endpoint).as_secs()
    };
    let (_cluster, [a, b, _]) = dc("");
    assert_eq!(seconds(&a, &a.connect(&b).0), 68);

    for (settings, expected) in [("", [8, 68]), ("RC_TIMEOUT=1s", [8, 8])] {
        let cluster = Cluster::new("rc_mlx5", 0, &format!("IB_RX_QUEUE_LEN=31 {settings}"));
        let [a, b] = [(); 2].map(|()| cluster.node());
        let ((near, _partner), (far, _)) = (a.connect(&b), a.iface.create_endpoint().unwrap());
        let (_other, address) = b.iface.create_endpoint().unwrap();
        far.connect_to(&on_another_host(&address, 21)).unwrap();
        assert_eq!([&near, &far].map(|it| seconds(&a, it)), expected);
    }
}

#[test]
fn a_peer_that_is_known_to_be_dead_holds_no_dci() {
    let (cluster, [a, dead, _]) = dc("");
    let mut process = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    dead.inside().pose_as(process.id());
    let ((endpoint, _), _back, flushed) = (a.connect(&dead), dead.connect(&a), Completion::new());
    cluster.settle(&[&a, &dead]);
    dead.adapter.pause(true);
    send(&endpoint).unwrap();
    assert_eq!(endpoint.flush(Some(&flushed)), Ok(Poll::Pending));
    assert!(process.wait().unwrap().success());
    probe(&cluster, &a);
    assert_eq!(flushed.status(), Poll::Ready(Err(Error::ConnectionReset)));
    assert_eq!(a.counter("dcis_held"), 0);
}

#[test]
fn one_probe_follows_a_last_packet_that_gets_no_answer() {
    for (transport, settings) in [
        ("rc_mlx5", "RC_TX_CQ_MODERATION=1"),
        ("dc_mlx5", ""),
        ("dc_mlx5", "DC_TX_POLICY=rand"),
    ] {
        let cluster = Cluster::new(transport, 0, &format!("IB_RX_QUEUE_LEN=31 {settings}"));
        let [a, b] = [(); 2].map(|()| cluster.node());
        let ((endpoint, _partner), received) = (a.connect(&b), count_messages(&b));
        cluster.settle(&[&a, &b]);
        b.adapter.pause(true);
        send(&endpoint).unwrap();
        let credits_after = |seconds| {
            for _ in 0..seconds {
                a.pass_time(Duration::from_secs(1));
                cluster.settle(&[&a]);
            }
            a.inside().queue(&endpoint).unwrap().available
        };
        let [sent, soon, later] = [0, 2, 5].map(credits_after);
        assert!(soon < sent && later == soon, "{transport} {settings}");
        b.adapter.pause(false);
        cluster.settle(&[&a, &b]);
        assert_eq!(received.get(), 1);
        assert_eq!(endpoint.flush(None), Ok(Poll::Ready(())));
    }
}
