//! Numbered messages, whose receiver checks their order and contents.

use std::{cell::Cell, rc::Rc};

use ucrux::uct::{AmId, Capabilities, EndpointRef, Error, Pending, Result, Step};

use crate::{Entity, Progress};

/// The longest message, where the transport allows it.
const LARGE: usize = 8192;
const HEADER: usize = size_of::<u64>();
/// No transport may take this many large messages from a sender that does not progress.
const UNBOUNDED: u64 = 100_000;

/// One endpoint's messages for one id. Clones share the counts, and nothing here allocates after
/// construction. Across processes, each side has its own and uses its half.
#[derive(Clone, Debug)]
pub struct Stream(Rc<Counts>);

#[derive(Debug)]
struct Counts {
    id: AmId,
    sent: Cell<u64>,
    received: Cell<u64>,
}

impl Stream {
    /// A stream that `receiver` listens to. It fails the test at a message that is lost, repeated,
    /// out of order or damaged.
    pub fn to(receiver: &Entity, id: u8) -> Self {
        receiver.require(Capabilities::AM_SHORT | Capabilities::AM_BCOPY);
        let stream = Self::new(id);
        let counts = Rc::clone(&stream.0);
        receiver.iface.set_am_handler(counts.id, move |message| {
            let (number, filler) = message.split_header().expect("a numbered message");
            assert_eq!(number, counts.received.get(), "a message is out of turn");
            let intact = filler == &[number as u8; LARGE][..filler.len()];
            assert!(intact, "message {number} is damaged");
            counts.received.set(number + 1);
        });
        stream
    }

    /// A stream whose receiver is elsewhere.
    pub fn new(id: u8) -> Self {
        let (id, sent, received) = (AmId::new(id), Cell::new(0), Cell::new(0));
        Self(Rc::new(Counts { id, sent, received }))
    }

    /// How many messages were accepted.
    pub fn sent(&self) -> u64 {
        self.0.sent.get()
    }

    /// How many have arrived.
    pub fn received(&self) -> u64 {
        self.0.received.get()
    }

    /// Whether all that were accepted have arrived.
    pub fn is_delivered(&self) -> bool {
        self.received() == self.sent()
    }

    /// Tries to send the next message as a short one.
    pub fn send(&self, endpoint: &EndpointRef) -> Result<()> {
        let number = self.sent();
        endpoint.am_short(self.0.id, number, &[number as u8; 8])?;
        self.0.sent.set(number + 1);
        Ok(())
    }

    /// Tries to send the next message as a large, buffered one.
    pub fn send_large(&self, endpoint: &EndpointRef) -> Result<()> {
        let number = self.sent();
        endpoint.am_bcopy(self.0.id, |writer| {
            writer.put(&number.to_le_bytes());
            writer.put(&[number as u8; LARGE][..writer.remaining().min(LARGE - HEADER)]);
        })?;
        self.0.sent.set(number + 1);
        Ok(())
    }

    /// Sends `count` short messages, progressing `parties` when it must.
    #[track_caller]
    pub fn send_many(&self, parties: &impl Progress, endpoint: &EndpointRef, count: u64) {
        for _ in 0..count {
            parties.retry(|| self.send(endpoint)).unwrap();
        }
    }

    /// Sends, without progress, until a large message gets `NoResource`.
    #[track_caller]
    pub fn fill(&self, endpoint: &EndpointRef) {
        let refusal = (0..UNBOUNDED).find_map(|_| self.send_large(endpoint).err());
        assert_eq!(refusal, Some(Error::NoResource));
    }

    /// Sends, without progress, until `request` can be queued, and queues it.
    #[track_caller]
    pub fn block(&self, endpoint: &EndpointRef, request: &Pending) {
        let queued = ().wait_for(|| {
            self.fill(endpoint);
            Some(endpoint.pending_add(request)).filter(|added| *added != Err(Error::Busy))
        });
        queued.unwrap();
    }

    /// A request that sends one large message a turn until its endpoint ends, then calls `then`
    /// with the cause.
    pub fn endless(&self, mut then: impl FnMut(Error) + 'static) -> Pending {
        let stream = self.clone();
        Pending::new(move |endpoint| match stream.send_large(endpoint) {
            Ok(()) => Step::Again,
            Err(Error::NoResource) => Step::Blocked,
            Err(cause) => {
                then(cause);
                Step::Done
            }
        })
    }

    /// A request that sends one large message, then calls `then` with the outcome.
    pub fn request(&self, mut then: impl FnMut(Result<()>) + 'static) -> Pending {
        let stream = self.clone();
        Pending::new(move |endpoint| match stream.send_large(endpoint) {
            Err(Error::NoResource) => Step::Blocked,
            outcome => {
                then(outcome);
                Step::Done
            }
        })
    }
}
