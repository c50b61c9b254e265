//! One run: random steps, and then coming to rest, where nothing may be left over.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::{Rc, Weak},
};

use fastrand::Rng;
use ucrux_ucp::{Callback, CompletionQueue, Error, Worker, WorkerOptions};

use crate::{
    Links, Network, Port,
    actions::{act, active, connect, receive, stream},
    model::{NodeId, connections::SideId},
    scenario::{CONNECT_TIMEOUT, Scenario, one_in, pick, weighted},
    transport::{Condition, MAX_ROUNDS},
    world::{Node, World},
};

/// The period of the rails' timer.
const RAIL_TIMER: u32 = 10_000;
/// The period at which a peer that has timed out is tried again, to tell it so.
const ABORT_TIMER: u32 = 1_000_000;

/// How often each thing has happened in a run, by name.
pub type Totals = BTreeMap<&'static str, u64>;

/// Runs the simulation that `seed` decides, and traces each step.
///
/// # Panics
///
/// If the protocol layer breaks a promise.
pub fn simulate(seed: u64) -> Totals {
    let mut run = Run::new(seed);
    let steps = run.world.borrow().scenario.steps;
    (0..steps).for_each(|_| run.step());
    run.wind_down();
    let sound = run.close_all();
    run.finish(&sound)
}

/// The world is never borrowed across a call that runs callbacks, which borrow it too.
struct Run {
    world: Rc<RefCell<World>>,
    network: Network,
    /// `None` once dead.
    members: Vec<Option<Member>>,
}

struct Member {
    worker: Worker,
    port: Port,
    /// It stays empty if the node has callbacks.
    queue: CompletionQueue,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut rng);
        tracing::trace!("{scenario:?}");
        let (network, count) = (
            Network::new(scenario.profile, rng.u64(..)),
            scenario.nodes.len(),
        );
        let world = Rc::new(RefCell::new(World::new(rng, scenario)));
        let members = (0..count)
            .map(|node| Some(Member::new(&world, &network, node)))
            .collect();
        Self {
            world,
            network,
            members,
        }
    }

    fn living(&self) -> impl Iterator<Item = (NodeId, &Member)> {
        (self.members.iter().enumerate()).filter_map(|(node, it)| Some((node, it.as_ref()?)))
    }

    fn step(&mut self) {
        let mut world = self.world.borrow_mut();
        let World { rng, scenario, .. } = &mut *world;
        let living: Vec<_> = self.living().collect();
        if rng.u8(..100) < scenario.cut_share {
            let link = rng.usize(..scenario.profile.links.count());
            let conditions = [
                Condition::Works,
                Condition::Works,
                Condition::Silent,
                Condition::Broken,
            ];
            let choices = conditions.len() - usize::from(Some(link) == scenario.sound_link);
            return self
                .network
                .set_condition(link, pick(rng, &conditions[..choices]));
        }
        if scenario.profile.links != Links::One && one_in(rng, 20) {
            // Time for the rails to tick, and so for a silence to be noticed.
            let (periods, sleeper) = (rng.u8(1..30), rng.usize(..2 * living.len()));
            drop(world);
            for _ in 0..periods {
                self.network.advance(RAIL_TIMER);
                for _ in 0..4 {
                    let awake = living.iter().filter(|it| it.0 != sleeper);
                    awake.for_each(|it| _ = self.progress(it.1));
                }
            }
            return;
        }
        if rng.u8(..100) < scenario.progress_share {
            let speeds = living.iter().map(|it| scenario.nodes[it.0].speed);
            let (member, calls) = (living[weighted(rng, speeds)].1, rng.u8(1..4));
            drop(world);
            return (0..calls).for_each(|_| _ = self.progress(member));
        }
        let (node, member) = living[rng.usize(..living.len())];
        if scenario.has_deaths && living.len() > 1 && rng.usize(..scenario.steps) < 3 {
            drop(world);
            return self.end(node);
        }
        act(&mut world, node);
        drop(world);
        self.read_queue(&member.queue);
    }

    fn progress(&self, member: &Member) -> usize {
        let work = member.worker.progress_at(self.network.advance(1));
        work + self.read_queue(&member.queue)
    }

    fn read_queue(&self, queue: &CompletionQueue) -> usize {
        let completions = std::iter::from_fn(|| queue.pop());
        completions
            .map(|it| self.world.borrow_mut().on_completion(it))
            .count()
    }

    /// Drops a worker, in good order or as if its process were killed.
    fn end(&mut self, node: NodeId) {
        let Member {
            worker,
            port,
            queue,
        } = self.members[node].take().unwrap();
        let mut world = self.world.borrow_mut();
        world.connections.is_dead[node] = true;
        let is_killed = world.rng.bool();
        tracing::trace!("node {node} ends; killed: {is_killed}");
        if is_killed {
            self.network.kill(port);
        }
        drop(world);
        drop(worker);
        self.read_queue(&queue);
    }

    /// Calls progress until nothing more happens, and has every worker receive all that comes.
    fn settle(&self) {
        // Rails come to rest only after their longest wait.
        let (waits, wait) = match self.network.profile.links {
            Links::One if self.world.borrow().scenario.has_outages() => (8, ABORT_TIMER),
            Links::One => (1, CONNECT_TIMEOUT),
            _ => (110, RAIL_TIMER),
        };
        let mut waited = 0;
        for _ in 0..MAX_ROUNDS {
            let was_quiet = self.network.is_quiet();
            let work: usize = self.living().map(|(_, it)| self.progress(it)).sum();
            if work > 0 || !was_quiet || !self.network.is_quiet() || self.take_all() {
                waited = 0;
            } else if waited == waits {
                return;
            } else {
                waited += 1;
                self.network.advance(wait);
            }
        }
        panic!("livelock: the workers never come to rest");
    }

    fn take_all(&self) -> bool {
        let world = &mut *self.world.borrow_mut();
        let took = |(node, _)| receive::take_all(world, node) | stream::take_all(world, node);
        self.living().map(took).filter(|&it| it).count() > 0
    }

    /// Finishes all that was started, with the connections still open.
    fn wind_down(&self) {
        tracing::trace!("the steps are over");
        self.world.borrow_mut().is_winding_down = true;
        for link in 0..self.network.profile.links.count() {
            self.network.set_condition(link, Condition::Works);
        }
        self.settle();
        (self.living())
            .for_each(|(node, _)| receive::cancel_all(&mut self.world.borrow_mut(), node));
        self.settle();
        let world = self.world.borrow();
        check_finished(&world, &[stream::RECEIVE]);
        world.connections.check_at_rest();
        world.messages.check_at_rest(&world.connections);
        world.matching.check_order(&world.messages);
        world.matching.check_synchronous(&world.messages);
        world.memory.check_at_rest(&world.connections);
        assert_eq!(
            self.network.registrations(),
            self.members.len() * self.network.profile.links.count(),
            "a loan or a registration is left"
        );
    }

    /// Closes every endpoint, and gives the sides that had no excuse for a failure until then.
    fn close_all(&self) -> Vec<SideId> {
        tracing::trace!("all endpoints close");
        let mut world = self.world.borrow_mut();
        let connections = &world.connections;
        let sound = connections
            .ids()
            .filter(|&it| !connections.may_fail(it))
            .collect();
        for side in self
            .living()
            .flat_map(|(node, _)| connections.of(node))
            .collect::<Vec<_>>()
        {
            while !world.connections[side].endpoints.is_empty() {
                connect::close(&mut world, side);
            }
        }
        drop(world);
        self.settle();
        sound
    }

    fn finish(self, sound: &[SideId]) -> Totals {
        let world = &mut *self.world.borrow_mut();
        check_finished(world, &[]);
        world.streams.check_at_rest(&world.connections, sound);
        let mut totals = Totals::from([
            ("messages", world.messages.0.len() as u64),
            ("events", world.now()),
        ]);
        for (node, member) in self.living() {
            let counters = member.worker.counters();
            for name in [
                "peers",
                "sends",
                "receives",
                "requests",
                "unexpected_bytes",
                "retained_bytes",
            ] {
                assert_eq!(counters.get(name), Some(0), "{name} of node {node}");
            }
            for name in [
                "rendezvous",
                "single_copies",
                "emulated",
                "registrations",
                "fallbacks",
                "throttled",
                "failovers",
                "recoveries",
            ] {
                *totals.entry(name).or_default() += counters.get(name).unwrap();
            }
        }
        totals
    }
}

/// Checks that only operations with these names are unfinished.
#[track_caller]
fn check_finished(world: &World, allowed: &[&str]) {
    let unfinished = world
        .unfinished
        .iter()
        .map(|(context, it)| (context, it.name, it.side));
    let stuck: Vec<_> = unfinished.filter(|it| !allowed.contains(&it.1)).collect();
    assert!(stuck.is_empty(), "deadlock: {stuck:?} never complete");
}

impl Member {
    fn new(shared: &Rc<RefCell<World>>, network: &Network, node: NodeId) -> Self {
        let world = &mut *shared.borrow_mut();
        let chosen = &world.scenario.nodes[node];
        let (context, port) = network.attach(&chosen.settings);
        let mut options = WorkerOptions::default();
        if let Some(len) = chosen.queues {
            (options.send_queue, options.receive_queue) = (len, len);
        }
        let worker = Worker::with_options(&context, &options).unwrap();
        let in_callback = InCallback(Rc::downgrade(shared), node);
        let [on_message, on_error, on_close, on_completion] = [(); 4].map(|()| in_callback.clone());
        worker.set_am_recv_handler(active::HANDLER, move |message| {
            on_message.run(|world| active::on_message(world, node, message));
        });
        worker.set_error_handler(move |peer, cause| {
            on_error.run(|world| world.connections.on_end(node, peer, cause));
        });
        worker.set_peer_closed_handler(move |peer| {
            on_close.run(|world| world.connections.on_end(node, peer, Error::PeerClosed));
        });
        let queue = CompletionQueue::new(usize::MAX);
        let callback = match chosen.has_callbacks {
            true => Callback::new(move |done| on_completion.run(|world| world.on_completion(done))),
            false => queue.clone().into(),
        };
        world.memory.add_region(&context);
        // A compact address has room only for the first links.
        let (profile, sound_link) = (world.scenario.profile, world.scenario.sound_link);
        let compact = match profile.links {
            Links::Alike(_) if sound_link > Some(0) => worker.address(),
            _ => worker.compact_address().unwrap(),
        };
        world.nodes.push(Node {
            worker: worker.handle(),
            addresses: [worker.address(), compact],
            callback,
            claims: Vec::new(),
        });
        Self {
            worker,
            port,
            queue,
        }
    }
}

/// How a node's callbacks reach the world, which owns them.
#[derive(Clone)]
struct InCallback(Weak<RefCell<World>>, NodeId);

impl InCallback {
    /// Runs `check`, and now and then makes a call from inside the callback.
    fn run(&self, check: impl FnOnce(&mut World)) {
        // After a failure, dropping the workers must not cause a second panic.
        let Some(world) = self.0.upgrade().filter(|_| !std::thread::panicking()) else {
            return;
        };
        let world = &mut *world.borrow_mut();
        check(world);
        if !world.is_winding_down && !world.connections.is_dead[self.1] && one_in(&mut world.rng, 4)
        {
            act(world, self.1);
        }
    }
}
