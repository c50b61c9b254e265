//! The sending side of a rendezvous.

use std::task::Poll;

use ucrux_uct::{
    self as uct, Access, Capabilities, Error, Loan, LoanKey, MemoryType, Result, SetupError,
};
use zerocopy::little_endian::U64;

use super::{IN_PLACE_FROM, MAX_SINGLE_COPY, Source, fall_back, note_refusal};
use crate::{
    Buffer, Level, Page,
    connection::{Connection, LaneId, Stop, rails::Traffic},
    datatype::{Pack, Pages},
    engine::Shared,
    protocol::{
        Step, Turn,
        flush::Confirmation,
        rma::{Mover, Progress, send_data},
    },
    wire::{self, Question, rtr},
};

/// Below this length, two copies through a ring are as fast as the kernel's one, and twice as fast between
/// distant cores. That holds only for a few peers, which each have a ring and a core to spare.
const SINGLE_COPY_FROM: usize = 1 << 20;
const FEW_PEERS: usize = 16;

pub(crate) struct Sender {
    len: usize,
    exposure: Option<Exposure>,
    state: State,
}

/// What lets the peer read the buffer.
enum Exposure {
    Loan(Loan),
    Regions(Vec<uct::Region>),
}

enum State {
    Waiting,
    /// Sends a range as `Data` for the receiver's operation.
    Sending {
        to: U64,
        pack: Pack,
        offset: usize,
        is_last: bool,
    },
    /// Writes a range into the receiver's loan, where each page's remote offset is.
    Writing {
        to: U64,
        loan: LoanKey,
        pages: Pages,
    },
    /// Puts the last range into the receiver's device memory. That is never on rails, so no pages are stranded.
    Putting {
        to: U64,
        mover: Box<Mover>,
    },
    Sent(Confirmation),
}

impl State {
    fn after_last_packet(turn: &Turn<'_>) -> Self {
        let question = (turn.level() >= Level::Delivered).then_some(Question::Delivery);
        Self::Sent(Confirmation::new(
            question,
            turn.level() == Level::Transmitted,
        ))
    }
}

impl Sender {
    /// The length from which `buffer` is sent by rendezvous.
    pub(crate) fn threshold(buffer: &Buffer, connection: &Connection, shared: &Shared) -> usize {
        let is_registered = |local| buffer.registration(&shared.context, local).is_some();
        let is_unstated =
            |local| (shared.settings().rndv_thresh.on(shared.resource(local))).is_none();
        let is_readable = buffer.is_on_device()
            || (buffer.len() >= IN_PLACE_FROM
                && (connection.serving_resource(MemoryType::Host, shared))
                    .is_some_and(|local| is_unstated(local) && is_registered(local)));
        match is_readable {
            true => connection.thresholds.rendezvous_from.min(IN_PLACE_FROM),
            false => connection.thresholds.rendezvous_from,
        }
    }

    /// Whether the peer takes another rendezvous. If not, the end of an earlier one makes room.
    pub(crate) fn may_start(connection: &Connection, shared: &mut Shared) -> bool {
        let may = connection.sending.allows_rendezvous();
        if !may && !std::mem::replace(&mut shared.has_warned_of_unmatched, true) {
            tracing::warn!(
                "{} sends wait for the receives of {}, and later operations wait for them; if that \
                 peer needs one of those first, raise its MAX_UNMATCHED",
                connection.sending.rendezvous,
                connection.name()
            );
        }
        may
    }

    /// Starts a rendezvous, and gives the source for its RTS. A message that is not long is here
    /// for lack of credit or on request, and is not worth a source.
    pub(crate) fn new(len: usize, is_long: bool, turn: &mut Turn<'_>) -> Result<(Self, Vec<u8>)> {
        let mut sender = Self {
            len,
            exposure: None,
            state: State::Waiting,
        };
        let source = match is_long && turn.request.buffer().is_contiguous() {
            true => sender.expose(turn)?,
            false => Vec::new(),
        };
        turn.connection.sending.rendezvous += 1;
        turn.shared.counters.rendezvous += 1;
        Ok((sender, source))
    }

    fn expose(&mut self, turn: &mut Turn<'_>) -> Result<Vec<u8>> {
        let (buffer, shared) = (turn.request.buffer(), &mut *turn.shared);
        if prefers_packets(buffer, turn.connection, shared) {
            return Ok(Vec::new());
        }
        match lend(buffer, turn.connection, shared) {
            Ok(Some(loan)) => {
                let source = Source::loan_to_bytes(loan.key());
                self.exposure = Some(Exposure::Loan(loan));
                return Ok(source);
            }
            Ok(None) => {}
            Err(refusal) => {
                let allowed = fall_back(&refusal, turn.connection, shared);
                note_refusal(refusal, turn.connection);
                allowed?;
            }
        }
        if let Some(rails) = &mut turn.connection.link.rails {
            rails.set.note_demand(Traffic::Rendezvous, self.len);
        }
        let (mut source, mut regions) = (Vec::new(), Vec::new());
        for local in (turn.connection).serving_resources(buffer.memory_type(), shared) {
            if let Some((region, offset)) = buffer.registration(&shared.context, local)
                && region.access().contains(Access::READ)
            {
                Source::add_region(&mut source, (local, offset as u64, &region.pack_key()));
                continue;
            }
            let registered = buffer.register(&shared.resource(local).md, Access::READ);
            shared.counters.count_registration(&registered);
            match registered {
                Ok(region) => Source::add_region(
                    &mut source,
                    (local, 0, &regions.push_mut(region).pack_key()),
                ),
                Err(error) => fall_back(&error, turn.connection, shared)?,
            }
        }
        self.exposure = Some(Exposure::Regions(regions));
        Ok(source)
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        match &mut self.state {
            State::Waiting => return Ok(Step::Wait),
            State::Sent(confirmation) => return confirmation.advance(turn),
            State::Putting { to, mover } => {
                if let Progress::Unfinished(step) = mover.advance(turn)? {
                    return Ok(step);
                }
                let Poll::Ready(result) = turn.completion().status() else {
                    return Ok(Step::Wait);
                };
                // The receive ends with this packet, so the send must not complete without it.
                turn.connection
                    .link
                    .send(wire::Ack::new(*to, Ok(result?)), &[])?;
                self.state = State::after_last_packet(turn);
            }
            State::Sending {
                to,
                pack,
                offset,
                is_last,
            } => {
                let link = &mut turn.connection.link;
                *offset += send_data(
                    *to,
                    *offset,
                    pack,
                    turn.request.buffer(),
                    link,
                    Traffic::Rendezvous,
                )?;
                match (pack.is_done(), *is_last) {
                    (false, _) => return Ok(Step::Again),
                    (true, false) => self.state = State::Waiting,
                    (true, true) => self.state = State::after_last_packet(turn),
                }
            }
            State::Writing { to, loan, pages } => {
                let page = pages.peek(MAX_SINGLE_COPY).expect("the range is not empty");
                turn.connection.has_copied = true;
                let from = turn.request.buffer().span(page.local, page.len)?;
                let lane = &turn.connection.link.lane(LaneId::MAIN).endpoint;
                let written = lane.write_loan(from, *loan, page.remote as usize);
                let result = written.map(|len| pages.advance(len)).map_err(|error| {
                    note_refusal(error, turn.connection);
                    Error::InvalidKey
                });
                if result.is_ok() && !pages.is_done() {
                    return Ok(Step::Again);
                }
                (turn.connection).send_control(wire::Ack::new(*to, result), turn.shared);
                self.state = State::Waiting;
            }
        }
        self.advance(turn)
    }

    /// `target` is empty, or a [`Source`] for the receiver's buffer.
    pub(crate) fn on_rtr(
        &mut self,
        rtr: wire::Rtr,
        target: &[u8],
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        let has = |flag| rtr.flags & flag != 0;
        let (start, end, to) = (rtr.start.get(), rtr.end.get(), rtr.receiver);
        let is_lent = matches!(self.exposure, Some(Exposure::Loan(_)));
        if !matches!(self.state, State::Waiting)
            || start >= end
            || end > self.len as u64
            || (has(rtr::WRITE) && !is_lent)
        {
            return Err(Error::Protocol);
        }
        let pages = Pages::one(Page::new(start as usize, 0, (end - start) as usize));
        if has(rtr::WRITE) {
            let loan = rtr.loan.map(U64::get);
            self.state = State::Writing { to, loan, pages };
            return Ok(());
        }
        if has(rtr::LAST)
            && turn.connection.link.rails.is_none()
            && let Ok(Source::Regions(parts)) = Source::read(target)
            && let Some(mover) =
                Mover::for_rendezvous(Access::WRITE, pages.clone(), parts.iter().copied(), turn)
        {
            let mover = Box::new(mover);
            self.state = State::Putting { to, mover };
            return Ok(());
        }
        let packed = Pack::new(turn.request.buffer(), pages, &mut turn.shared.staging);
        let pack = packed.and_then(|pack| {
            if is_lent && has(rtr::LOANS_REFUSED) {
                note_refusal(refused_by_peer(), turn.connection);
            }
            match &turn.connection.loan_refusal {
                Some(refusal) if is_lent => {
                    fall_back(refusal, turn.connection, turn.shared).map(|()| pack)
                }
                _ => Ok(pack),
            }
        });
        let pack = pack.inspect_err(|&error| {
            (turn.connection).send_control(wire::Ack::new(to, Err(error)), turn.shared);
        })?;
        self.state = State::Sending {
            to,
            pack,
            offset: 0,
            is_last: has(rtr::LAST),
        };
        Ok(())
    }

    pub(crate) fn on_ack(&mut self, result: Result<()>, turn: &mut Turn<'_>) -> Result<()> {
        match &mut self.state {
            State::Sent(confirmation) if result.is_ok() => confirmation.on_ack(turn),
            State::Sending { .. } | State::Writing { .. } | State::Putting { .. }
                if result.is_ok() =>
            {
                Err(Error::Protocol)
            }
            _ => {
                self.state = State::Sent(Confirmation::new(None, false));
                result
            }
        }
    }

    pub(crate) fn try_revoke(&mut self) -> bool {
        self.exposure = match self.exposure.take() {
            Some(Exposure::Loan(loan)) => loan.end().err().map(Exposure::Loan),
            Some(Exposure::Regions(regions)) => {
                let left: Vec<_> = regions
                    .into_iter()
                    .filter_map(|it| it.revoke().err())
                    .collect();
                (!left.is_empty()).then_some(Exposure::Regions(left))
            }
            None => None,
        };
        self.exposure.is_none()
    }

    pub(crate) fn finish(
        self,
        result: Result<()>,
        connection: &mut Connection,
        shared: &mut Shared,
    ) {
        connection.sending.rendezvous -= 1;
        if let (State::Sending { to, .. } | State::Putting { to, .. }, Err(_)) =
            (self.state, result)
        {
            connection.send_control(wire::Ack::new(to, result), shared);
        }
    }
}

/// Lends all of `buffer` to the peer, if single copies are for this buffer and connection.
fn lend(
    buffer: &mut Buffer,
    connection: &Connection,
    shared: &Shared,
) -> Result<Option<Loan>, SetupError> {
    if buffer.is_on_device() || !connection.has_loans(shared)? {
        return Ok(None);
    }
    let lane = &connection.link.lane(LaneId::MAIN).endpoint;
    (lane.lend(buffer.share(0..buffer.len()), Access::READ)).map(Some)
}

/// Whether packets are faster for `buffer` than the single copy that the path offers.
fn prefers_packets(buffer: &Buffer, connection: &Connection, shared: &Shared) -> bool {
    let Some(resource) = connection
        .link
        .main()
        .map(|it| shared.resource(it.ends.local))
    else {
        return true;
    };
    (buffer.len() < SINGLE_COPY_FROM && !buffer.is_on_device())
        && resource.has(Capabilities::LOANS)
        && shared.settings().rndv_thresh.on(resource).is_none()
        && shared.expected_peers() <= FEW_PEERS
}

fn refused_by_peer() -> SetupError {
    let message = "a single copy is impossible, since the peer's system refuses it; allow both \
                   processes to trace each other, or set SHM_SINGLE_COPY=n";
    SetupError::new(Error::Unsupported, message)
}
