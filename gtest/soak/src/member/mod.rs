//! One of the processes: a worker with a [`Link`] to each of the others.

mod access;
mod link;
mod messages;

use std::{
    collections::BTreeMap,
    io, mem, process,
    sync::mpsc::{self, Receiver, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    process::{Signal, set_parent_process_death_signal},
    time::{ClockId, clock_gettime},
};
use ucrux::ucp::{Completion, CompletionQueue, Context, Error, PeerId, Worker, WorkerAddress};

use crate::{
    Options, Outcome,
    data::Random,
    ensure,
    protocol::{self, Order, Report, Totals},
    usage::Usage,
};
use link::{Handler, Link};

/// What the worker's handlers pass to the main loop.
enum Upcall {
    Message(PeerId, Handler, u64, Vec<u8>),
    Ended(PeerId, Error),
}

/// What all of a member's links use.
struct Shared {
    worker: Worker,
    queue: CompletionQueue,
    random: Random,
    totals: BTreeMap<&'static str, u64>,
}

impl Shared {
    fn count(&mut self, what: &'static str, bytes: usize) {
        *self.totals.entry(what).or_default() += 1;
        *self.totals.entry("bytes").or_default() += bytes as u64;
    }
}

enum Phase {
    Working,
    /// Which members are alive, and when waiting for them becomes a hang.
    Settling(Vec<u64>, Instant),
    Settled,
}

struct Member<'a> {
    id: u64,
    options: &'a Options,
    links: Vec<Link>,
    shared: Shared,
    upcalls: Receiver<Upcall>,
    phase: Phase,
    /// When work last resumed, and the processor time used until then.
    resumed: (Instant, Duration),
}

pub(crate) fn run(id: u64, options: &Options) -> Outcome {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut member = Member::new(id, options)?;
    // Report the error before dropping the member. That revokes its keys, and a peer's report of a
    // refused access would have the supervisor kill it before it had named the cause.
    if let Err(error) = run_orders(&mut member) {
        options.print_failure(&*error);
        process::exit(1);
    }
    Ok(())
}

/// Works and follows orders, until it is told to leave.
fn run_orders(member: &mut Member<'_>) -> Outcome {
    let (sender, orders) = mpsc::channel();
    let waker = member.shared.worker.wake_handle();
    thread::spawn(move || {
        for order in protocol::read(io::stdin()) {
            let _ = sender.send(order);
            waker.wake();
        }
    });
    let address = member.shared.worker.address();
    report(&Report::Ready(address.as_bytes().into()))?;

    let mut reported = Instant::now();
    loop {
        match orders.try_recv() {
            Ok(Order::Connect { peer, address }) => member.meet(peer, &address)?,
            Ok(Order::Settle { peers }) => {
                member.phase = Phase::Settling(peers, Instant::now() + member.options.deadline());
            }
            Ok(Order::Resume) => member.resume(),
            Ok(Order::Leave) | Err(TryRecvError::Disconnected) => return member.report_totals(),
            Err(TryRecvError::Empty) => member.step()?,
        }
        if reported.elapsed() > Duration::from_millis(200) {
            member.report_totals()?;
            reported = Instant::now();
        }
    }
}

impl<'a> Member<'a> {
    fn new(id: u64, options: &'a Options) -> Outcome<Self> {
        let worker = Worker::new(&Context::new(&ucrux::builder().build()?)?)?;
        let (sender, upcalls) = mpsc::channel();
        for handler in [Handler::Data, Handler::Mark, Handler::PagesChecked] {
            let sender = sender.clone();
            worker.set_am_handler(handler as u16, move |message| {
                let (source, header) = (message.source(), message.header());
                let _ = sender.send(Upcall::Message(source, handler, header, message.into_vec()));
            });
        }
        let on_end = move |peer, cause| drop(sender.send(Upcall::Ended(peer, cause)));
        worker.set_error_handler(on_end.clone());
        worker.set_peer_closed_handler(move |peer| on_end(peer, Error::PeerClosed));
        Ok(Self {
            id,
            options,
            links: Vec::new(),
            shared: Shared {
                worker,
                queue: CompletionQueue::new(usize::MAX),
                random: Random::new(options.seed).branch(id),
                totals: BTreeMap::new(),
            },
            upcalls,
            phase: Phase::Working,
            resumed: (Instant::now(), processor_time()),
        })
    }

    fn meet(&mut self, peer: u64, address: &[u8]) -> Outcome {
        let address = WorkerAddress::from_bytes(address)?;
        let endpoint = self.shared.worker.connect(&address)?;
        let seed = Random::new(self.options.seed);
        let link = Link::new(endpoint, (self.id, peer), seed, &mut self.shared)?;
        self.links.push(link);
        report(&Report::Connected(peer))
    }

    fn resume(&mut self) {
        self.phase = Phase::Working;
        self.resumed = (Instant::now(), processor_time());
    }

    /// Takes in what has happened, starts what is due, and sleeps if there was nothing.
    fn step(&mut self) -> Outcome {
        let mut work = self.shared.worker.progress();
        while let Ok(upcall) = self.upcalls.try_recv() {
            self.on_upcall(upcall)?;
            work += 1;
        }
        while let Some(completion) = self.shared.queue.pop() {
            self.on_completion(completion)?;
            work += 1;
        }
        for link in &mut self.links {
            link.advance(&mut self.shared)?;
        }
        self.links.retain(|link| !link.is_over());

        let timeout = match self.phase {
            Phase::Working => Some(self.work()?),
            Phase::Settling(..) => self.settle()?,
            Phase::Settled => None,
        };
        if work == 0 && self.shared.queue.is_empty() {
            self.shared.worker.wait(timeout)?;
        }
        Ok(())
    }

    /// Starts a burst on one link, if the pace allows. Returns how long to rest.
    fn work(&mut self) -> Outcome<Duration> {
        let used = processor_time() - self.resumed.1;
        let due = used * 100 * self.options.processes as u32 / self.options.pace;
        let rest = due.saturating_sub(self.resumed.0.elapsed());
        if rest.is_zero() && !self.links.is_empty() {
            let chosen = self.shared.random.below(self.links.len());
            self.links[chosen].burst(&mut self.shared)?;
        }
        Ok(rest.max(Duration::from_micros(200)))
    }

    /// Moves towards the checkpoint. Only the library's wake-ups end the sleeps on the way.
    fn settle(&mut self) -> Outcome<Option<Duration>> {
        let Phase::Settling(peers, deadline) = &self.phase else {
            return Ok(None);
        };
        let mut busy = Vec::new();
        for link in &mut self.links {
            if !link.settle(&mut self.shared)? || !peers.contains(&link.peer()) {
                busy.push(&*link);
            }
        }
        let (counters, left) = (self.shared.worker.counters(), *deadline - Instant::now());
        let held = ["sends", "receives", "requests", "unexpected_bytes"];
        let is_at_rest = held.iter().all(|name| counters.get(name) == Some(0));
        ensure!(!left.is_zero(), "hangs, with {counters:?} and {busy:#?}");
        if !(busy.is_empty() && is_at_rest) {
            return Ok(Some(left));
        }
        self.links.iter_mut().for_each(Link::pass_checkpoint);
        self.phase = Phase::Settled;
        report(&Report::Settled(Usage::of_this_process()?))?;
        Ok(None)
    }

    fn on_upcall(&mut self, upcall: Upcall) -> Outcome {
        let (Upcall::Message(id, ..) | Upcall::Ended(id, _)) = upcall;
        let link = self.links.iter_mut().find(|link| link.id() == id);
        match (link, upcall) {
            (Some(link), Upcall::Message(_, handler, header, bytes)) => {
                link.on_message(handler, header, &bytes, &mut self.shared)
            }
            (Some(link), Upcall::Ended(_, cause)) => link.on_end(cause),
            (None, Upcall::Message(_, handler, ..)) => {
                Err(format!("a {handler:?} message came from {id:?}, which has ended").into())
            }
            (None, Upcall::Ended(_, cause)) => {
                Err(format!("{id:?}, to which no endpoint leads, has ended: {cause}").into())
            }
        }
    }

    fn on_completion(&mut self, completion: Completion) -> Outcome {
        match self.links.iter_mut().find(|link| link.owns(&completion)) {
            Some(link) => link.on_completion(completion, &mut self.shared),
            None => Err(format!("an operation completed twice: {completion:?}").into()),
        }
    }

    fn report_totals(&mut self) -> Outcome {
        let totals = mem::take(&mut self.shared.totals).into_iter();
        let totals: Totals = totals.map(|(name, count)| (name.into(), count)).collect();
        report(&Report::Checked(totals))
    }
}

fn report(report: &Report) -> Outcome {
    Ok(protocol::write(io::stdout(), report)?)
}

fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}
