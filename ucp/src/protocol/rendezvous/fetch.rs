//! The receiving side of a rendezvous.

use ucrux_uct::{self as uct, Access, Error, Loan, LoanKey, Result};
use zerocopy::little_endian::U64;

use super::{IN_PLACE_FROM, MAX_SINGLE_COPY, Rts, Source, fall_back, note_refusal};
use crate::{
    Page,
    connection::{Connection, LaneId, Stop},
    datatype::{Pages, Unpack},
    engine::Shared,
    protocol::{
        Step, Turn,
        rma::{Mover, Progress},
    },
    wire::{self, rtr},
};

/// From this length on, the sender's help with a single copy is worth its system calls and packets.
const SHARED_COPY_FROM: usize = 32 << 10;
/// The sender starts later, and a write costs it more than a read would. So the receiver takes this
/// part of the message on top of its half.
const RECEIVERS_LEAD: usize = 32;
/// The halves meet at a multiple of this in the receiver's memory, so they share no cache line.
const HALVES_ALIGNMENT: usize = 4096;

/// Moves one range of a rendezvous into a receive's buffer.
pub(crate) struct Fetch {
    sender: U64,
    /// Its remote offset is in the message.
    page: Page,
    /// Whether the rendezvous is over with it. A stream may fetch one in many ranges.
    is_last: bool,
    pub(crate) is_for_stream: bool,
    /// The part of the buffer that the sender may write.
    loan: Option<Loan>,
    /// The same in a device's memory.
    region: Option<uct::Region>,
    /// A packet that found no room, and what follows its head.
    unsent: Option<(wire::Rtr, Vec<u8>)>,
    method: Method,
}

enum Method {
    /// With the source, since lanes are chosen only on an open connection.
    Undecided(Box<[u8]>),
    Get(Box<Mover>),
    SingleCopy {
        source: LoanKey,
        unread: Pages,
        awaits_write: bool,
        has_failed: bool,
    },
    /// The sender may put the bytes, or send them in packets.
    Put {
        is_done: bool,
    },
    Packets(Unpack),
}

impl Fetch {
    /// For the first `len` bytes, which is all that the receive wants.
    pub(crate) fn of_message(rts: Rts, len: usize, connection: &mut Connection) -> Self {
        connection.order.fetches += 1;
        Self {
            sender: rts.operation,
            page: Page::new(0, 0, len),
            is_last: true,
            is_for_stream: false,
            loan: None,
            region: None,
            unsent: None,
            method: Method::Undecided(rts.source),
        }
    }

    pub(crate) fn of_stream(rts: &Rts, page: Page, connection: &mut Connection) -> Self {
        let whole = Rts::new(rts.operation, rts.len, &rts.source);
        Self {
            page,
            is_last: page.remote as usize + page.len == rts.len,
            is_for_stream: true,
            ..Self::of_message(whole, 0, connection)
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.page.len
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if let Method::Undecided(source) = &mut self.method {
            if self.page.len == 0 {
                return Ok(Step::Done);
            }
            let source = std::mem::take(source);
            self.choose_method(&source, turn)?;
        }
        if let Some((rtr, target)) = &self.unsent {
            turn.connection.link.send(*rtr, target)?;
            self.unsent = None;
        }
        let is_done = match &mut self.method {
            Method::Undecided(_) => unreachable!("just decided"),
            Method::Packets(unpack) if !unpack.is_done() => return Ok(Step::Wait),
            Method::Put { is_done: false } => return Ok(Step::Wait),
            Method::Packets(_) | Method::Put { .. } => true,
            Method::Get(get) => match get.advance(turn)? {
                Progress::Unfinished(step) => return Ok(step),
                Progress::Moved => true,
                Progress::Stranded(_) => self.ask_for_bytes(turn).map(|()| false)?,
            },
            Method::SingleCopy {
                source,
                unread,
                awaits_write,
                has_failed,
            } => {
                if let Some(page) = unread.peek(MAX_SINGLE_COPY).filter(|_| !*has_failed) {
                    turn.connection.has_copied = true;
                    let into = turn.request.buffer().span(page.local, page.len)?;
                    let lane = &turn.connection.link.lane(LaneId::MAIN).endpoint;
                    match lane.read_loan(into, *source, page.remote as usize) {
                        Ok(len) => unread.advance(len),
                        Err(error) => {
                            note_refusal(error, turn.connection);
                            *has_failed = true;
                        }
                    }
                }
                match (unread.is_done(), *awaits_write, *has_failed) {
                    (false, _, false) => false,
                    (_, true, _) => return Ok(Step::Wait),
                    (_, false, true) => self.give_up_single_copy(turn).map(|()| false)?,
                    (true, false, false) => true,
                }
            }
        };
        Ok(if is_done { Step::Done } else { Step::Again })
    }

    fn choose_method(&mut self, source: &[u8], turn: &mut Turn<'_>) -> Result<()> {
        let buffer = turn.request.buffer();
        match Source::read(source) {
            Ok(Source::Loan(source)) if buffer.is_contiguous() && !buffer.is_on_device() => {
                match turn.connection.has_loans(turn.shared) {
                    Ok(true) => return self.start_single_copy(source, turn),
                    Ok(false) => {}
                    Err(refusal) => note_refusal(refusal, turn.connection),
                }
                self.give_up_single_copy(turn)
            }
            Ok(Source::Regions(parts)) if !parts.is_empty() => {
                match Mover::for_rendezvous(
                    Access::READ,
                    Pages::one(self.page),
                    parts.iter().copied(),
                    turn,
                ) {
                    Some(mover) => {
                        self.method = Method::Get(Box::new(mover));
                        Ok(())
                    }
                    None => self.ask_for_bytes(turn),
                }
            }
            _ => self.ask_for_bytes(turn),
        }
    }

    fn start_single_copy(&mut self, source: LoanKey, turn: &mut Turn<'_>) -> Result<()> {
        let (buffer, mut ours) = (turn.request.buffer(), self.page);
        if ours.len >= SHARED_COPY_FROM {
            let share = ours.len / 2 + ours.len / RECEIVERS_LEAD;
            let half = share - (buffer.as_ptr().addr() + ours.local + share) % HALVES_ALIGNMENT;
            let theirs = buffer.share(ours.local + half..ours.local + ours.len);
            let lane = &turn.connection.link.lane(LaneId::MAIN).endpoint;
            // Without a loan, this side copies everything.
            if let Ok(loan) = lane.lend(theirs, Access::WRITE) {
                let mut rtr = self.rtr(rtr::WRITE, turn);
                (rtr.start, rtr.loan) = (rtr.start + half as u64, loan.key().map(U64::new));
                (ours.len, self.loan, self.unsent) = (half, Some(loan), Some((rtr, Vec::new())));
            }
        }
        turn.shared.counters.single_copies += 1;
        self.method = Method::SingleCopy {
            source,
            unread: Pages::one(ours),
            awaits_write: self.loan.is_some(),
            has_failed: false,
        };
        Ok(())
    }

    fn give_up_single_copy(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        if let Some(refusal) = &turn.connection.loan_refusal {
            fall_back(refusal, turn.connection, turn.shared)?;
        }
        self.ask_for_bytes(turn)
    }

    fn ask_for_bytes(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        let target = self.expose(turn);
        self.method = match target {
            Some(_) => Method::Put { is_done: false },
            None => self.in_packets(turn)?,
        };
        let last = if self.is_last { rtr::LAST } else { 0 };
        let refused = (turn.connection.loan_refusal.as_ref()).map_or(0, |_| rtr::LOANS_REFUSED);
        self.unsent = Some((self.rtr(last | refused, turn), target.unwrap_or_default()));
        Ok(())
    }

    /// Lets the sender put the range, if it is on a device and a device's transport reaches that peer.
    fn expose(&mut self, turn: &mut Turn<'_>) -> Option<Vec<u8>> {
        let (buffer, Page { local, len, .. }) = (turn.request.buffer(), self.page);
        if !(self.is_last
            && len >= IN_PLACE_FROM
            && buffer.is_on_device()
            && buffer.is_contiguous())
        {
            return None;
        }
        let resource = (turn
            .connection
            .serving_resource(buffer.memory_type(), turn.shared))
        .filter(|&it| turn.shared.resource(it).is_for_device())?;
        let md = &turn.shared.resource(resource).md;
        let region = md
            .register(buffer.share(local..local + len), Access::WRITE)
            .ok()?;
        let mut target = Vec::new();
        Source::add_region(
            &mut target,
            (resource, 0, &self.region.insert(region).pack_key()),
        );
        Some(target)
    }

    fn in_packets(&self, turn: &mut Turn<'_>) -> Result<Method> {
        let (buffer, pages) = (turn.request.buffer(), Pages::one(self.page));
        Unpack::new(buffer, pages, &mut turn.shared.staging).map(Method::Packets)
    }

    /// Asks for the whole range.
    fn rtr(&self, flags: u8, turn: &Turn<'_>) -> wire::Rtr {
        wire::Rtr {
            sender: self.sender,
            receiver: turn.wire_id(),
            start: self.page.remote.into(),
            end: (self.page.remote + self.page.len as u64).into(),
            loan: [U64::ZERO; 2],
            flags,
        }
    }

    /// Where the sender's packets go, if it may send any.
    pub(crate) fn unpack(&mut self, turn: &mut Turn<'_>) -> Result<Option<&mut Unpack>> {
        if let Method::Put { is_done: false } = self.method {
            self.method = self.in_packets(turn)?;
        }
        Ok(match &mut self.method {
            Method::Packets(unpack) => Some(unpack),
            _ => None,
        })
    }

    pub(crate) fn mover(&mut self) -> Option<&mut Mover> {
        match &mut self.method {
            Method::Get(get) => Some(get),
            _ => None,
        }
    }

    /// The sender has written its half or put the range, or cannot send what was asked for.
    pub(crate) fn on_ack(&mut self, result: Result<()>) -> Result<()> {
        match &mut self.method {
            Method::SingleCopy {
                awaits_write: awaits_write @ true,
                has_failed,
                ..
            } => {
                (*awaits_write, *has_failed) = (false, *has_failed || result.is_err());
                Ok(())
            }
            Method::Put { is_done } => result.map(|()| *is_done = true),
            _ => result.and(Err(Error::Protocol)),
        }
    }

    pub(crate) fn try_revoke(&mut self) -> bool {
        self.loan = self.loan.take().and_then(|loan| loan.end().err());
        self.region = self.region.take().and_then(|region| region.revoke().err());
        self.loan.is_none() && self.region.is_none()
    }

    pub(crate) fn finish(
        self,
        result: Result<()>,
        connection: &mut Connection,
        shared: &mut Shared,
    ) {
        connection.order.fetches -= 1;
        // A sender that has sent the last byte itself needs no word.
        let sender_waits =
            self.is_last && !matches!(self.method, Method::Packets(_) | Method::Put { .. });
        if sender_waits || result.is_err() {
            connection.send_control(wire::Ack::new(self.sender, result), shared);
        }
    }
}
