//! Starts the members, disturbs them, and judges what they report.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use rustix::process::Signal;

use crate::{
    Options, Outcome,
    child::{Child, Event},
    data::Random,
    ensure,
    ports::Ports,
    protocol::{Order, Report, Totals},
    usage::{self, Usage},
};

/// The members with numbers below this never end, so that a leak has time to show.
const SURVIVORS: u64 = 2;
const DISTURBANCES_PER_ROUND: usize = 6;
/// How long the other members may take to report their side of a failure.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// Each run takes one value of each, so that seeds reach different protocols and shortages.
const VARIED: [(&str, &[&str]); 6] = [
    ("RNDV_THRESH", &["auto", "auto", "1k"]),
    ("ZCOPY_THRESH", &["auto", "auto", "1k"]),
    ("EAGER_WINDOW", &["1m", "64k"]),
    ("UNEXPECTED_BUDGET", &["64m", "256k"]),
    ("DC_NUM_DCI", &["8", "2"]),
    ("RC_FC_WND_SIZE", &["512", "16"]),
];

struct Member {
    child: Child,
    address: Option<Vec<u8>>,
    is_paused: bool,
    is_settled: bool,
}

struct Supervisor<'a> {
    options: &'a Options,
    random: Random,
    settings: Vec<(&'a str, &'a str)>,
    ports: Option<&'a Ports>,
    next_id: u64,
    members: BTreeMap<u64, Member>,
    /// Those that were killed or told to leave, until they have exited.
    ending: BTreeMap<u64, Child>,
    /// Each member that has yet to connect to a peer, and that peer.
    unconnected: BTreeSet<(u64, u64)>,
    histories: [Vec<Usage>; SURVIVORS as usize],
    totals: Totals,
    /// Dropped after the members, which would otherwise complain of broken pipes.
    events: (Sender<Event>, Receiver<Event>),
}

pub(crate) fn run(options: &Options) -> Outcome {
    let started = Instant::now();
    let is_rdma = !matches!(&*options.transport, "shm" | "tcp");
    ensure!(
        is_rdma || !options.flap,
        "--flap needs an RDMA transport, such as dc_mlx5"
    );
    let ports = options.flap.then(Ports::new).transpose()?;
    let mut supervisor = Supervisor::new(options, ports.as_ref());
    for _ in 0..options.processes {
        supervisor.start_member()?;
    }
    supervisor.await_introductions()?;
    while supervisor.histories[0].len() < 3 || started.elapsed().as_secs() < options.seconds {
        supervisor.broadcast(&Order::Resume);
        for _ in 0..DISTURBANCES_PER_ROUND {
            let pause = Duration::from_millis(supervisor.random.below(400) as u64);
            supervisor.listen(pause, |_| false)?;
            supervisor.disturb()?;
        }
        supervisor.checkpoint()?;
    }
    supervisor.finish(started)
}

impl<'a> Supervisor<'a> {
    fn new(options: &'a Options, ports: Option<&'a Ports>) -> Self {
        let mut random = Random::new(options.seed);
        let device = match &*options.transport {
            "shm" | "tcp" => "lo",
            _ => "softnic0:1",
        };
        let mut settings = vec![("TLS", &*options.transport), ("NET_DEVICES", device)];
        settings.extend(VARIED.map(|(name, values)| (name, random.pick(values))));
        settings.extend(ports.iter().flat_map(|it| it.settings()));
        Self {
            ports,
            options,
            random,
            settings,
            events: mpsc::channel(),
            next_id: 0,
            members: BTreeMap::new(),
            ending: BTreeMap::new(),
            unconnected: BTreeSet::new(),
            histories: Default::default(),
            totals: Totals::new(),
        }
    }

    fn start_member(&mut self) -> Outcome {
        // A member uses only the ports that are up when it starts.
        self.ports.map_or(Ok(()), Ports::bring_up)?;
        let member = Member {
            child: Child::start(self.next_id, &self.settings, self.events.0.clone())?,
            address: None,
            is_paused: false,
            is_settled: false,
        };
        self.members.insert(self.next_id, member);
        self.next_id += 1;
        Ok(())
    }

    fn disturb(&mut self) -> Outcome {
        let have_met =
            self.unconnected.is_empty() && self.members.values().all(|it| it.address.is_some());
        if let Some(ports) = self.ports.filter(|_| have_met && self.random.below(2) == 0) {
            *self.totals.entry("flaps".into()).or_default() += 1;
            return ports.flap(self.random.below(2));
        }
        let ids: Vec<u64> = self.members.keys().copied().collect();
        let id = self.random.pick(&ids);
        // No member may be about to connect to a dead one, whose port may belong to another process
        // by then.
        let may_end = id >= SURVIVORS && self.unconnected.iter().all(|&(_, peer)| peer != id);
        let member = self.members.get_mut(&id).expect("it was listed");
        let ending = match self.random.below(6) {
            0..3 if may_end => {
                member.child.signal(Signal::KILL)?;
                "kills"
            }
            3 if may_end && !member.is_paused => {
                member.child.order(&Order::Leave);
                "departures"
            }
            _ if member.is_paused => return member.set_paused(false),
            _ => {
                *self.totals.entry("pauses".into()).or_default() += 1;
                return member.set_paused(true);
            }
        };
        *self.totals.entry(ending.into()).or_default() += 1;
        self.retire(id);
        self.start_member()
    }

    fn retire(&mut self, id: u64) {
        let member = self.members.remove(&id).expect("it was live");
        self.ending.insert(id, member.child);
        self.unconnected.retain(|&(member, _)| member != id);
    }

    fn checkpoint(&mut self) -> Outcome {
        for member in self.members.values_mut() {
            member.is_settled = false;
            member.set_paused(false)?;
        }
        self.await_introductions()?;
        let peers = self.members.keys().copied().collect();
        self.broadcast(&Order::Settle { peers });
        self.expect("a checkpoint", |this| {
            this.ending.is_empty() && this.members.values().all(|member| member.is_settled)
        })
    }

    fn await_introductions(&mut self) -> Outcome {
        self.expect("starting", |this| {
            this.unconnected.is_empty() && this.members.values().all(|it| it.address.is_some())
        })
    }

    /// Has all members leave at once, and prints the totals.
    fn finish(mut self, started: Instant) -> Outcome {
        self.broadcast(&Order::Leave);
        while let Some(&id) = self.members.keys().next() {
            self.retire(id);
        }
        self.expect("leaving", |this| this.ending.is_empty())?;

        // A peer's second lane is connected only when it is needed, and on softnic takes descriptors.
        let on_demand = self
            .ports
            .map_or(0, |_| 4 * self.options.processes as usize);
        let usages: Outcome<Vec<_>> = self
            .histories
            .iter()
            .map(|it| usage::check_flat(it, on_demand))
            .collect();
        let (usages, rounds) = (usages?, self.histories[0].len());
        let (transport, seed) = (&self.options.transport, self.options.seed);
        let seconds = started.elapsed().as_secs();
        print!("passed transport={transport} seed={seed} seconds={seconds} rounds={rounds}");
        for (name, count) in &self.totals {
            print!(" {name}={count}");
        }
        println!();
        for (id, usage) in usages.iter().enumerate() {
            println!("  member {id}, early->late:{usage}");
        }
        Ok(())
    }

    fn broadcast(&self, order: &Order) {
        (self.members.values()).for_each(|member| member.child.order(order));
    }

    /// Waits for `is_done`, long enough for a member that hangs to report what it waits for.
    fn expect(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) -> Outcome {
        self.listen(self.options.deadline() * 3 / 2, &is_done)?;
        ensure!(is_done(self), "{what} hangs");
        Ok(())
    }

    fn listen(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> Outcome {
        let end = Instant::now() + limit;
        while !is_done(self)
            && let Some(left) = end.checked_duration_since(Instant::now())
            && let Ok((id, report)) = self.events.1.recv_timeout(left)
        {
            self.take(id, report)?;
        }
        Ok(())
    }

    fn take(&mut self, id: u64, report: Option<Report>) -> Outcome {
        match report {
            None => {
                let child = self.ending.remove(&id);
                child.ok_or(format!("member {id} ended unasked"))?.reap()?;
            }
            Some(Report::Ready(address)) => self.connect_to_all(id, address),
            Some(Report::Connected(peer)) => drop(self.unconnected.remove(&(id, peer))),
            Some(Report::Lost { peer, cause }) => ensure!(
                !self.are_alive(id, peer),
                "member {id} lost member {peer}, which lives: {cause}{}",
                self.other_losses()
            ),
            Some(Report::Checked(totals)) => {
                for (name, count) in totals {
                    *self.totals.entry(name).or_default() += count;
                }
            }
            Some(Report::Settled(usage)) => {
                if let Some(history) = self.histories.get_mut(id as usize) {
                    history.push(usage);
                }
                self.members.entry(id).and_modify(|it| it.is_settled = true);
            }
        }
        Ok(())
    }

    fn are_alive(&self, one: u64, other: u64) -> bool {
        self.members.contains_key(&one) && self.members.contains_key(&other)
    }

    /// The other connection failures that live members report, a line for each. The side that ends
    /// a connection revokes its keys before it reports, so the first report may be only a
    /// consequence.
    fn other_losses(&self) -> String {
        let (end, mut lines) = (Instant::now() + FAILURE_REPORT_TIMEOUT, String::new());
        while let Some(left) = end.checked_duration_since(Instant::now())
            && let Ok((id, report)) = self.events.1.recv_timeout(left)
        {
            if let Some(Report::Lost { peer, cause }) = report
                && self.are_alive(id, peer)
            {
                lines += &format!("\n  member {id} lost member {peer}: {cause}");
            }
        }
        lines
    }

    /// Has a new member and each of the others connect to each other at once.
    fn connect_to_all(&mut self, id: u64, address: Vec<u8>) {
        let Some(new) = self.members.get_mut(&id) else {
            return;
        };
        new.address = Some(address);
        for &other in self.members.keys().filter(|&&other| other != id) {
            for (member, peer) in [(id, other), (other, id)] {
                if let Some(address) = self.members[&peer].address.clone()
                    && self.members[&member].address.is_some()
                {
                    let order = Order::Connect { peer, address };
                    self.members[&member].child.order(&order);
                    self.unconnected.insert((member, peer));
                }
            }
        }
    }
}

impl Member {
    fn set_paused(&mut self, is_paused: bool) -> Outcome {
        self.is_paused = is_paused;
        let signal = if is_paused {
            Signal::STOP
        } else {
            Signal::CONT
        };
        self.child.signal(signal)
    }
}
