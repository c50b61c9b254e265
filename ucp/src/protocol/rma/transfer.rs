//! A put or a get, of one piece or a list of pages, at its initiator.

use std::{mem, ops::Range};

use ucrux_uct::{Access, Capabilities, Error, Result};
use zerocopy::IntoBytes;

use super::{Mover, Progress, emulate, submit};
use crate::{
    Level, Page, Remote,
    connection::{
        Connection, Stop,
        rails::{Traffic, Unflushed},
    },
    datatype::{Pack, Pages, Unpack},
    engine::Shared,
    key::Place,
    protocol::{
        Step, Turn,
        flush::{Confirmation, Unfinished},
        send::Send,
    },
    wire::{self, Question},
};

pub(crate) struct Transfer {
    /// `WRITE` for a put, and `READ` for a get.
    right: Access,
    place: Place,
    extent: Range<u64>,
    /// A message to send once it is over.
    notice: Option<Box<Send>>,
    /// Set while it goes directly on rails, or once did.
    unfinished: Option<Unfinished>,
    /// Whether it has started over in packets. A flush may have asked before those, so it asks itself.
    is_stranded: bool,
    method: Method,
}

enum Method {
    Undecided(Pages),
    Direct(Mover),
    PutPackets(Pack),
    GetPackets {
        unasked: Pages,
        /// How many bytes were asked for.
        asked: usize,
        unpack: Unpack,
    },
    /// A put whose bytes are on their way.
    Sent(Confirmation),
}

impl Transfer {
    /// The pages lie in the buffer and the region.
    pub(crate) fn new(
        right: Access,
        place: Place,
        pages: Pages,
        notice: Option<Box<Send>>,
    ) -> Self {
        Self {
            right,
            place,
            extent: pages.extent(),
            notice,
            unfinished: None,
            is_stranded: false,
            method: Method::Undecided(pages),
        }
    }

    /// Whether it is a put that asks the target how it went.
    fn asks(&self, turn: &Turn<'_>) -> bool {
        self.right == Access::WRITE
            && (self.notice.is_some() || self.is_stranded || turn.level() >= Level::Delivered)
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if let Method::Undecided(pages) = &mut self.method {
            let pages = mem::take(pages);
            turn.connection.order.unsent_notices += u32::from(self.notice.is_some());
            // Whatever happens next, the notice is counted.
            self.method = Method::Sent(Confirmation::new(None, false));
            self.method = self.choose_method(pages, turn)?;
        }
        let (asks, has_key) = (self.asks(turn), self.place.key.is_some());
        let [region, start, end] =
            [self.place.region, self.extent.start, self.extent.end].map(Into::into);
        let is_moved = match &mut self.method {
            Method::Undecided(_) => unreachable!("just decided"),
            Method::Sent(confirmation) => return confirmation.advance(turn),
            Method::Direct(mover) => match mover.advance(turn)? {
                Progress::Unfinished(step) => return Ok(step),
                Progress::Moved => true,
                Progress::Stranded(pages) => {
                    (self.method, self.is_stranded) = (self.in_packets(pages, turn)?, true);
                    false
                }
            },
            Method::PutPackets(pack) if pack.is_done() => true,
            Method::PutPackets(pack) => {
                let operation = if asks { turn.wire_id() } else { 0.into() };
                let put = wire::Put {
                    region,
                    start,
                    end,
                    operation,
                };
                let buffer = turn.request.buffer();
                emulate(has_key, turn.connection, turn.shared, |link| {
                    link.send_with(put, Traffic::Rma, |writer| {
                        pack.write_pieces(buffer, writer)
                    })
                })?;
                pack.is_done()
            }
            Method::GetPackets {
                unasked,
                asked,
                unpack,
            } => {
                if !unasked.is_done() {
                    if turn.connection.sending.gets == wire::MAX_GETS {
                        return Ok(Step::Hold);
                    }
                    let get = wire::Get {
                        region,
                        start,
                        end,
                        operation: turn.wire_id(),
                        offset: (*asked as u64).into(),
                    };
                    *asked += ask(get, unasked, has_key, turn)?;
                }
                if unasked.is_done() && !unpack.is_done() {
                    return Ok(Step::Wait);
                }
                unasked.is_done()
            }
        };
        match (is_moved, self.right) {
            (false, _) => Ok(Step::Again),
            (true, Access::READ) => Ok(Step::Done),
            (true, _) => {
                let flushes = asks || turn.level() == Level::Transmitted;
                let question = asks.then_some(Question::Put);
                self.method = Method::Sent(Confirmation::new(question, flushes));
                self.advance(turn)
            }
        }
    }

    fn choose_method(&mut self, mut pages: Pages, turn: &mut Turn<'_>) -> Result<Method> {
        if let Some(key) = self.place.key.as_ref().filter(|_| !pages.is_done())
            && let Some(mover) = Mover::for_access(self.right, &mut pages, key, turn)
        {
            let connection = &mut *turn.connection;
            self.unfinished =
                (connection.link.rails.is_some()).then(|| connection.order.start_striped());
            return Ok(Method::Direct(mover));
        }
        self.in_packets(pages, turn)
    }

    fn in_packets(&self, pages: Pages, turn: &mut Turn<'_>) -> Result<Method> {
        let (buffer, staging) = (turn.request.buffer(), &mut turn.shared.staging);
        Ok(match self.right {
            Access::WRITE => Method::PutPackets(Pack::new(buffer, pages, staging)?),
            _ => Method::GetPackets {
                unpack: Unpack::new(buffer, pages.clone(), staging)?,
                unasked: pages,
                asked: 0,
            },
        })
    }

    pub(crate) fn unpack(&mut self) -> Option<&mut Unpack> {
        match &mut self.method {
            Method::GetPackets { unpack, .. } => Some(unpack),
            _ => None,
        }
    }

    pub(crate) fn mover(&mut self) -> Option<&mut Mover> {
        match &mut self.method {
            Method::Direct(mover) => Some(mover),
            _ => None,
        }
    }

    pub(crate) fn on_ack(&mut self, result: Result<()>, turn: &mut Turn<'_>) -> Result<()> {
        match &mut self.method {
            Method::Sent(confirmation) => confirmation.on_ack(turn).and(result),
            Method::GetPackets { .. } => result.and(Err(Error::Protocol)),
            _ => Err(Error::Protocol),
        }
    }

    pub(crate) fn has_notice(&self) -> bool {
        self.notice.is_some()
    }

    /// The send that continues a transfer which has succeeded, if it has a notice.
    pub(crate) fn take_notice(&mut self) -> Option<Send> {
        self.notice.take().map(|it| *it)
    }

    pub(crate) fn finish(self, connection: &mut Connection) {
        let has_started = !matches!(self.method, Method::Undecided(_));
        connection.order.unsent_notices -= u32::from(has_started && self.notice.is_some());
    }
}

/// Asks for as many pages as one packet names, and returns how many bytes those have.
fn ask(
    get: wire::Get,
    pages: &mut Pages,
    has_key: bool,
    turn: &mut Turn<'_>,
) -> Result<usize, Stop> {
    let asked = emulate(has_key, turn.connection, turn.shared, |link| {
        link.send_with(get, Traffic::Short, |writer| {
            let room = (writer.remaining() / size_of::<wire::Piece>()).min(wire::MAX_GET_PIECES);
            let named = std::iter::from_fn(|| pages.take(usize::MAX)).take(room);
            let named = named.inspect(|page| writer.put(page.piece().as_bytes()));
            Ok(named.map(|page| page.len).sum())
        })
    })?;
    turn.connection.sending.gets += 1;
    Ok(asked)
}

/// Writes a copy of `bytes`, which fit in one packet and in the region, now or not at all.
#[inline]
pub(crate) fn put_now(
    bytes: &[u8],
    to: Remote<'_>,
    connection: &mut Connection,
    shared: &mut Shared,
) -> Result<()> {
    if let Some(key) = to.key
        && let Some(route) = connection.route(key, shared).filter(|it| !it.only_gets)
    {
        let (region, offset, link) = (to.region, to.offset, &mut connection.link);
        let put = (Unflushed::Put { region, offset }, bytes);
        let limits = &shared.resource(route.resource).md.attributes().put;
        let (able, at) = (route.key.capabilities(), route.at(to.offset, key.origin()));
        if able.contains(Capabilities::PUT_SHORT) && bytes.len() <= limits.max_short {
            match submit(put, route, link, shared, |lane| lane.put_short(bytes, at)) {
                // A peer's GPU turns out to be beyond reach only when its memory is mapped.
                Err(Error::Unsupported) => {}
                result => return result,
            }
        } else if able.contains(Capabilities::PUT_BCOPY) && bytes.len() <= limits.max_bcopy {
            return submit(put, route, link, shared, |lane| {
                lane.put_bcopy(|writer| writer.put(bytes), at).map(drop)
            });
        }
    }
    let page = Page::new(0, to.offset, bytes.len());
    Ok(emulate(to.key.is_some(), connection, shared, |link| {
        link.send_with(wire::Put::of(to.region, page), Traffic::Short, |writer| {
            writer.put(page.piece().as_bytes());
            writer.put(bytes);
            Ok(())
        })
    })?)
}
