//! One seed's cluster, its random moves, and the checks at the end.

use std::{cell::RefCell, rc::Rc, sync::LazyLock, task::Poll, time::Duration};

use fastrand::Rng;
use ucrux_softnic::Chaos;
use ucrux_uct::{Access, Endpoint, EndpointRef, EndpointState};

use super::{
    line::{Action, Books, CONSTANT, ID, Line, MAX_LEN, PATTERN},
    pick,
};
use crate::cluster::{Cluster, Node};

const MOVES: usize = 300;
/// Rounds in which everything must end once the moves have; more means a deadlock.
const MAX_STEPS: usize = 50_000;

struct Member {
    /// `None` once closed.
    node: Option<Node>,
    is_dead: bool,
    /// Whether any of its endpoints may fail, since one of its queues was broken.
    is_shaken: bool,
    /// Whether it can lock no more memory, except to open a line.
    is_at_limit: bool,
    reads: isize,
}

impl Member {
    fn impose_limit(&self) {
        if let Some(Node { adapter, .. }) = self.node.as_ref().filter(|_| self.is_at_limit) {
            adapter.limit_locking(Some(adapter.locked()));
        }
    }
}

pub(super) struct World {
    random: Rng,
    lines: Rc<RefCell<Vec<Rc<Line>>>>,
    /// The lines that are open, with the endpoints at both ends.
    open: Vec<(Rc<Line>, Endpoint, Option<Endpoint>)>,
    members: Vec<Member>,
    is_dc: bool,
    reorders: bool,
    has_faults: bool,
    settings: String,
    cluster: Cluster,
}

fn settings(random: &mut Rng) -> String {
    let choices: [(&str, &[&str]); 18] = [
        ("DC_NUM_DCI", &["1", "2", "3", "12"]),
        (
            "DC_TX_POLICY",
            &["dcs", "dcs_quota", "dcs_hybrid", "rand", "hw_dcs"],
        ),
        ("DC_NUM_DCI_CHANNELS", &["1", "2", "32"]),
        ("DC_QUOTA", &["1", "4", "32"]),
        ("DC_FC_HARD_REQ_TIMEOUT", &["30ms", "1s"]),
        ("IB_TX_QUEUE_LEN", &["4", "8"]),
        ("IB_RX_QUEUE_LEN", &["1", "3", "15"]),
        ("IB_TX_MAX_BUFS", &["1", "3", "inf"]),
        ("IB_RX_INLINE", &["0", "32", "64"]),
        ("IB_TX_INLINE_RESP", &["0", "32", "64"]),
        ("RC_FC_ENABLE", &["y", "y", "y", "n"]),
        ("RC_FC_WND_SIZE", &["1", "2", "5", "15"]),
        ("RC_TIMEOUT", &["100us", "2ms"]),
        ("RC_TX_MAX_BB", &["1", "5", "inf", "inf"]),
        ("RC_TX_NUM_GET_BYTES", &["1", "200", "inf"]),
        ("RC_TX_POLL_ALWAYS", &["y", "n"]),
        ("RC_TX_CQ_LEN", &["8", "64"]),
        ("RC_TX_CQ_MODERATION", &["1", "3", "64"]),
    ];
    let chosen = choices.map(|(name, values)| format!("{name}={} ", pick(random, values)));
    chosen.concat() + "IB_SEG_SIZE=256 BLOCK_POOL_INITIAL_SIZE=32k"
}

impl World {
    pub(super) fn new(transport: &'static str, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (settings, is_dc) = (settings(&mut random), transport == "dc_mlx5");
        let cluster = Cluster::new(transport, seed, &settings);
        let (delay, rnr) = (
            pick(&mut random, &[0.0, 0.3, 0.7]),
            pick(&mut random, &[0.0, 0.1]),
        );
        cluster.fabric.set_chaos(Chaos { delay, rnr });
        let mut world = Self {
            lines: Rc::default(),
            open: Vec::new(),
            members: Vec::new(),
            is_dc,
            reorders: random.usize(..4) > 0,
            has_faults: random.usize(..3) > 0,
            settings,
            random,
            cluster,
        };
        (0..8 + world.random.usize(..2)).for_each(|_| world.add_member());
        (0..10).for_each(|_| world.open_line());
        world
    }

    fn add_member(&mut self) {
        static CAN_PIN: LazyLock<bool> = LazyLock::new(ucrux_testkit::can_pin_freely);
        let reorder = if self.reorders { "+reorder" } else { "" };
        // Pinning is slow. The number is drawn in any case, so that a seed means the same everywhere.
        let pin = if self.random.usize(..8) == 0 && *CAN_PIN {
            "+pin"
        } else {
            ""
        };
        let node = self.cluster.node_of(&format!("cx5+streams{reorder}{pin}"));
        let lines = Rc::clone(&self.lines);
        node.iface.set_am_handler(ID, move |message| {
            let (header, bytes) = message.split_header().unwrap();
            lines.borrow()[(header >> 32) as usize].receive(header, bytes);
        });
        // The user data is a line's number plus one, and zero at a connection's far end.
        let lines = Rc::clone(&self.lines);
        let ended = move |endpoint: &EndpointRef| {
            if let Some(number) = endpoint.user_data().checked_sub(1) {
                let books = &lines.borrow()[number as usize].books;
                assert!(
                    books.exposed.get(),
                    "line {number} is {:?}",
                    endpoint.state()
                );
                assert_eq!(books.endings.replace(1), 0, "an end is reported once");
            }
        };
        node.iface.set_peer_closed_handler(ended.clone());
        node.iface
            .set_error_handler(move |endpoint, _| ended(endpoint));
        let (reads, node) = (node.inside().reads_left(), Some(node));
        self.members.push(Member {
            node,
            is_dead: false,
            is_shaken: false,
            is_at_limit: self.random.usize(..3) == 0,
            reads,
        });
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.members.iter().flat_map(|member| &member.node)
    }

    /// The first two members get most of the lines, so that their DCIs are fought over.
    fn pick_member(&mut self) -> usize {
        let bound = pick(&mut self.random, &[2, self.members.len()]);
        self.random.usize(..bound)
    }

    fn open_line(&mut self) {
        let (from, to) = (self.pick_member(), self.pick_member());
        let (sender, receiver) = (&self.members[from], &self.members[to]);
        let (Some(near), Some(far)) = (&sender.node, &receiver.node) else {
            return;
        };
        [near, far]
            .iter()
            .for_each(|it| it.adapter.limit_locking(None));
        let memory = [&[0; CONSTANT], &PATTERN[..]].concat().into();
        let window = far.md.register(memory, Access::READ_WRITE_ATOMIC).unwrap();
        let line = Rc::new(Line {
            number: self.lines.borrow().len() as u64,
            from,
            to,
            books: Books::default(),
            reorders: self.reorders,
            key: near.md.unpack_key(&window.pack_key()).unwrap(),
            window,
            source: near
                .md
                .register(PATTERN.to_vec().into(), Access::empty())
                .unwrap(),
        });
        line.books
            .exposed
            .set(sender.is_dead || sender.is_shaken || receiver.is_dead);
        let (endpoint, partner) = near.connect(far);
        [sender, receiver]
            .into_iter()
            .for_each(Member::impose_limit);
        endpoint.set_user_data(line.number + 1);
        self.lines.borrow_mut().push(Rc::clone(&line));
        self.open.push((line, endpoint, partner));
    }

    fn expose(&self, affected: impl Fn(&Line) -> bool) {
        let lines = self.lines.borrow();
        lines
            .iter()
            .filter(|line| affected(line))
            .for_each(|line| line.books.exposed.set(true));
    }

    fn shake(&mut self, member: usize) {
        self.members[member].is_shaken = true;
        self.expose(|line| line.from == member);
    }

    /// No other line may suffer, although it shares a DCI with these.
    fn lose_member(&mut self, member: usize) {
        self.expose(|line| line.to == member);
    }

    fn random_action(&mut self) -> Action {
        use Action::*;
        let len = self.random.usize(..=MAX_LEN);
        let messages = [
            Short(0),
            Short(len),
            Short(len),
            Buffered(len),
            InPlace(len),
        ];
        let rest = [
            Put,
            PutBuffered,
            Get(len),
            GetBuffered(len),
            Add,
            FetchAdd,
            Flush,
            Fence,
        ];
        match self.random.usize(..2) {
            0 => pick(&mut self.random, &messages),
            _ => pick(&mut self.random, &rest),
        }
    }

    fn make_move(&mut self) {
        let member = self.pick_member();
        let chosen = self.random.usize(..self.open.len().max(1));
        let line =
            (self.open.get(chosen)).map(|(line, endpoint, _)| (Rc::clone(line), endpoint.handle()));
        match (self.random.usize(..100), line) {
            (0..8, Some((line, endpoint))) => drop(line.attempt(&endpoint, self.random_action())),
            (8..10, Some((line, endpoint))) => {
                let steps = [Action::Put, Action::Fence, Action::PutBuffered];
                steps.into_iter().for_each(|it| line.submit(&endpoint, it));
            }
            (10..35, Some((line, endpoint))) => {
                (0..=self.random.usize(..4))
                    .for_each(|_| line.submit(&endpoint, self.random_action()));
            }
            (35..37, Some((line, endpoint))) => endpoint.pending_purge(|_| line.dequeue()),
            (37..39, Some((line, endpoint))) => {
                line.books.closed.set(true);
                let _ = endpoint.close(None);
                // The far end of a connection stays, to hear the goodbye.
            }
            (39..40, Some((_, endpoint))) => drop(endpoint.check()),
            (40..43, _) => self.open_line(),
            (43..45, Some((line, endpoint))) if self.has_faults => {
                self.inject(member, &line, &endpoint)
            }
            (45..48, _) => {
                let time = Duration::from_millis(pick(&mut self.random, &[4, 50, 2000]));
                self.members[member]
                    .node
                    .iter()
                    .for_each(|node| node.pass_time(time));
            }
            (48..70, _) => drop(self.cluster.fabric.step()),
            (70..80, _) => self.nodes().for_each(Node::progress),
            _ => self.members[member].node.iter().for_each(Node::progress),
        }
    }

    fn inject(&mut self, member: usize, line: &Line, endpoint: &EndpointRef) {
        let Some(node) = &self.members[member].node else {
            return;
        };
        match self.random.usize(..8) {
            0 => {
                node.adapter.kill();
                self.members[member].is_dead = true;
                self.shake(member);
                self.lose_member(member);
            }
            1 => self.close_member(member),
            2 => {
                line.books.exposed.set(true);
                let _ = endpoint.cancel(None);
            }
            3 if self.is_dc => {
                let dci = self.random.u16(..node.counter("dcis") as u16);
                assert!(
                    self.cluster
                        .fabric
                        .fail_qp(node.inside().dci_queue(dci).qpn)
                );
                self.shake(member);
            }
            // The second byte of the immediate is 1 for a grant and 3 for a request.
            4 | 5 if self.is_dc => {
                let notice = pick(&mut self.random, &[1, 3]);
                (self.cluster.fabric)
                    .lose_next(move |sent| sent.immediate().to_be_bytes()[1] == notice);
            }
            6 => node.adapter.pause(self.random.usize(..2) == 0),
            _ => {
                let mut forged = line.window.pack_key();
                *forged.last_mut().unwrap() ^= 0x40;
                if let Some(node) = &self.members[line.from].node {
                    line.books.exposed.set(true);
                    let _ =
                        endpoint.put_short(&[0xff; 8], node.md.unpack_key(&forged).unwrap().at(0));
                }
            }
        }
    }

    /// Closes a member in good order. Whoever it has heard from must not take that for a failure.
    fn close_member(&mut self, member: usize) {
        self.nodes().for_each(|node| node.adapter.pause(false));
        let sound = |line: &Line| !line.books.exposed.get() && !line.books.closed.get();
        let open = self
            .open
            .iter()
            .filter(|(line, ..)| sound(line) && line.from != member);
        let heard = open.filter(|(line, ..)| line.to == member && line.books.received.get() > 0);
        let heard: Vec<_> = heard.map(|(_, endpoint, _)| endpoint.handle()).collect();
        self.lose_member(member);
        for line in self
            .lines
            .borrow()
            .iter()
            .filter(|line| line.from == member)
        {
            line.books.closed.set(true);
        }

        let Node { iface, worker, .. } = self.members[member].node.take().unwrap();
        let others: Vec<_> = self.nodes().map(|node| Rc::clone(&node.worker)).collect();
        let (fabric, mut steps) = (self.cluster.fabric.clone(), 0..MAX_STEPS);
        ucrux_ib::testing::Internals(&iface).set_stepper(move || {
            fabric.step();
            others
                .iter()
                .for_each(|worker| while worker.progress() > 0 {});
            assert!(steps.next().is_some(), "a close does not end");
            true
        });
        drop((iface, worker));
        self.nodes().for_each(Node::progress);
        for endpoint in heard {
            assert_eq!(endpoint.state(), EndpointState::PeerClosed);
        }
    }

    fn is_gone(&self, member: usize) -> bool {
        self.members[member].is_dead || self.members[member].node.is_none()
    }

    fn is_over(&self) -> bool {
        let is_settled = |line: &Rc<Line>| {
            let books = &line.books;
            books.open.get() == 0
                && (books.exposed.get() || books.received.get() == books.sent.get())
        };
        let knows_the_worst = |(line, endpoint, _): &(Rc<Line>, Endpoint, _)| {
            !self.is_gone(line.to) || !endpoint.state().is_alive()
        };
        let is_flushed = |node: &&Node| node.iface.flush() == Ok(Poll::Ready(()));
        let has_dcis_back = |node: &Node| !self.is_dc || node.inside().stack_top() == 0;
        self.nodes().filter(is_flushed).count() == self.nodes().count()
            && self
                .nodes()
                .all(|node| has_dcis_back(node) && node.inside().queued_grants() == 0)
            && self.lines.borrow().iter().all(is_settled)
            && self.open.iter().all(knows_the_worst)
    }

    fn describe(&self) -> String {
        let members = self.members.iter().enumerate().map(|(number, member)| {
            let state = member
                .node
                .as_ref()
                .map(|node| (node.iface.flush(), node.iface.counters()));
            format!("member {number}: dead {}, {state:?}\n", member.is_dead)
        });
        let lines = self.open.iter().map(|(line, endpoint, _)| {
            let Line {
                from, to, books, ..
            } = &**line;
            format!(
                "{from} to {to}: {:?}, {books:?}, {:?}\n",
                endpoint.state(),
                endpoint.counters()
            )
        });
        members
            .chain(lines)
            .chain([self.settings.clone()])
            .collect()
    }

    /// Returns each line's count of messages.
    pub(super) fn run(mut self) -> Vec<u64> {
        (0..MOVES).for_each(|_| self.make_move());
        self.nodes().for_each(|node| node.adapter.pause(false));
        // Without faults no time passes, so that a timer cannot make up for a lost wake-up.
        let may_need_time = self.has_faults;
        let ended = (1..MAX_STEPS).any(|round| {
            let is_stuck = !self.cluster.fabric.step();
            self.nodes().for_each(Node::progress);
            if may_need_time && round % if is_stuck { 8 } else { 512 } == 0 {
                self.nodes()
                    .for_each(|node| node.pass_time(Duration::from_secs(1)));
            }
            self.is_over()
        });
        assert!(ended, "deadlock\n{}", self.describe());

        assert_eq!(self.cluster.fabric.violations(), [""; 0]);
        for member in &self.members {
            let Some(node) = &member.node else { continue };
            assert_eq!(
                (node.counter("tx_buffers"), node.inside().reads_left()),
                (0, member.reads)
            );
            if self.is_dc {
                let mut stack = node.inside().stack();
                stack.sort_unstable();
                let count = node.counter("dcis") as u16;
                assert!((count - stack.len() as u16..count).eq(stack));
                for queue in (0..count).map(|dci| node.inside().dci_queue(dci)) {
                    assert_eq!(queue.available, queue.capacity);
                }
            }
        }
        let lines = self.lines.take();
        lines
            .iter()
            .filter(|line| !line.books.exposed.get())
            .for_each(|line| line.assert_applied());
        let counts = lines.iter().map(|line| line.books.received.get()).collect();
        // Nothing is left to deliver, so the interfaces need not linger.
        self.nodes()
            .for_each(|node| node.inside().set_stepper(|| false));
        counts
    }
}
