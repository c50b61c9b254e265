//! Puts, gets, page lists and atomics on a region that each side lends to one peer. Whatever is
//! written is read back, and the target also checks page lists when their notice comes.

use ucrux::ucp::{
    Access, AtomicOp, Completion, Envelope, Level, Memory, Page, Region, RemoteKey, Selector,
};

use super::{
    Shared,
    link::{Handler, Purpose, Wire},
    messages::OTHER_TAGS,
};
use crate::{
    Outcome,
    data::{LONGEST, Random, verify},
    ensure,
};

const KEY: u64 = OTHER_TAGS;
const NOTICE: u64 = OTHER_TAGS + 1;
/// Sets the accesses' contents apart from those of messages.
const ACCESS: u64 = 1 << 61;
/// The region starts with the atomics' counter. Puts start anywhere in the next `SPREAD` bytes.
const DATA: usize = 8;
const SPREAD: usize = 4096;

/// What the access under way waits for.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Idle,
    Put,
    PagesChecked,
    Get,
    Atomic,
}

pub(super) struct Accesses {
    outgoing: Random,
    incoming: Random,
    region: Region,
    key: Option<RemoteKey>,
    step: Step,
    /// The number of the access under way.
    number: u64,
    /// What the peer's counter must be.
    counter: u64,
}

/// The bytes of an access, and where they go. As pages they go there in reverse order.
struct Plan {
    bytes: &'static [u8],
    offset: usize,
    pages: Vec<Page>,
}

impl Plan {
    fn new(stream: &Random, number: u64) -> Self {
        let mut random = stream.branch(ACCESS | number);
        let (bytes, offset) = (random.payload(), DATA + random.below(SPREAD));
        let size = bytes.len() / (1 + random.below(40)) + 1;
        let pages = (0..bytes.len()).step_by(size).map(|local| {
            let len = size.min(bytes.len() - local);
            Page::new(local, (bytes.len() - local - len) as u64, len)
        });
        let pages = pages.collect();
        Self {
            bytes,
            offset,
            pages,
        }
    }
}

impl Accesses {
    /// Makes the region, and trades keys.
    pub(super) fn new(
        outgoing: Random,
        incoming: Random,
        wire: &mut Wire,
        shared: &mut Shared,
    ) -> Outcome<Self> {
        let (context, len) = (shared.worker.context(), DATA + SPREAD + LONGEST);
        let region = match shared.random.below(3) {
            0 => context.register(Memory::new(len)?, Access::all())?,
            _ => context.allocate(len, Access::all())?,
        };
        wire.start(Purpose::Send, shared, |endpoint, notify| {
            endpoint.send(KEY, region.pack_key(), notify)
        })?;
        wire.start(Purpose::Key, shared, |endpoint, notify| {
            let selector = Selector::tag(KEY).source(endpoint.peer());
            shared.worker.recv(selector, vec![0; 1024], notify)
        })?;
        Ok(Self {
            outgoing,
            incoming,
            region,
            key: None,
            step: Step::Idle,
            number: 0,
            counter: 0,
        })
    }

    pub(super) fn on_key(&mut self, done: Completion, wire: &Wire) -> Outcome {
        self.key = Some(wire.endpoint.unpack_key(&done.into_vec()?)?);
        Ok(())
    }

    pub(super) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.step == Step::Idle
    }

    /// Starts a random access, unless one is under way.
    pub(super) fn start(&mut self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let (Step::Idle, Some(key)) = (self.step, self.key.clone()) else {
            return Ok(());
        };
        self.number += 1;
        let plan = Plan::new(&self.outgoing, self.number);
        let (bytes, place) = (plan.bytes, key.at(plan.offset as u64));
        match shared.random.below(4) {
            0 => {
                self.step = Step::Put;
                wire.start(Purpose::Access, shared, |endpoint, notify| {
                    endpoint.put(bytes.to_vec(), place, notify.at(Level::Delivered))
                })?;
            }
            1 => {
                if !wire.injected(wire.endpoint.put_inject(bytes, place))? {
                    wire.start(Purpose::Send, shared, |endpoint, notify| {
                        endpoint.put(bytes.to_vec(), place, notify)
                    })?;
                }
                wire.accept("a fence", wire.endpoint.fence())?;
                self.get(None, wire, shared)?;
            }
            2 => {
                self.step = Step::PagesChecked;
                let notice = Some(Envelope::tagged(NOTICE).with_data(self.number));
                wire.start(Purpose::Send, shared, |endpoint, notify| {
                    endpoint.put_pages(bytes.to_vec(), place, plan.pages, notice, notify)
                })?;
            }
            _ => {
                let add = AtomicOp::Add(1u64);
                for _ in 0..shared.random.below(8) {
                    let added = wire.injected(wire.endpoint.atomic_inject(add, key.at(0)))?;
                    self.counter += u64::from(added);
                }
                wire.accept("a fence", wire.endpoint.fence())?;
                self.step = Step::Atomic;
                wire.start(Purpose::Access, shared, |endpoint, notify| {
                    endpoint.atomic(add, key.at(0), notify)
                })?;
            }
        }
        Ok(())
    }

    /// Reads back what the access under way has written, whole or as `pages`.
    fn get(&mut self, pages: Option<Vec<Page>>, wire: &mut Wire, shared: &Shared) -> Outcome {
        let plan = Plan::new(&self.outgoing, self.number);
        let place = self.key.as_ref().ok_or("no key")?.at(plan.offset as u64);
        let buffer = vec![0; plan.bytes.len()];
        self.step = Step::Get;
        wire.start(Purpose::Access, shared, |endpoint, notify| match pages {
            Some(pages) => endpoint.get_pages(buffer, place, pages, None, notify),
            None => endpoint.get(buffer, place, notify),
        })?;
        Ok(())
    }

    pub(super) fn on_step(
        &mut self,
        done: Completion,
        wire: &mut Wire,
        shared: &mut Shared,
    ) -> Outcome {
        match std::mem::replace(&mut self.step, Step::Idle) {
            Step::Put => self.get(None, wire, shared),
            Step::Get => {
                shared.count("puts_and_gets", 2 * done.len);
                let written = Plan::new(&self.outgoing, self.number).bytes;
                verify("get", self.number, &done.into_vec()?, written)
            }
            Step::Atomic => {
                let (fetched, due) = (done.fetched, self.counter);
                ensure!(fetched == due, "an atomic fetched {fetched} for {due}");
                self.counter += 1;
                shared.count("atomics", 8);
                Ok(())
            }
            Step::Idle | Step::PagesChecked => Err("an access completed twice".into()),
        }
    }

    pub(super) fn on_pages_checked(&mut self, wire: &mut Wire, shared: &Shared) -> Outcome {
        ensure!(self.step == Step::PagesChecked, "a notice came twice");
        let pages = Plan::new(&self.outgoing, self.number).pages;
        self.get(Some(pages), wire, shared)
    }

    /// Checks that the pages are in place if their notice has come, and tells the peer.
    pub(super) fn check_pages(&self, wire: &mut Wire, shared: &mut Shared) -> Outcome {
        let selector = Selector::tag(NOTICE).source(wire.endpoint.peer());
        let Some(claim) = shared.worker.claim(selector) else {
            return Ok(());
        };
        let notice = claim.message();
        let number = notice.envelope.data().ok_or("a notice lost its data")?;
        let plan = Plan::new(&self.incoming, number);
        let mut arrived = vec![0; plan.bytes.len()];
        for page in plan.pages {
            let into = &mut arrived[page.local..][..page.len];
            self.region.read(plan.offset + page.remote as usize, into)?;
        }
        verify("page list", number, &arrived, plan.bytes)?;
        shared.count("page_lists", 0);
        wire.notify_peer(Handler::PagesChecked, Vec::new(), shared)
    }
}
