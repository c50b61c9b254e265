//! A put, a get or a rendezvous whose pieces are spread over rails, and moved again if one loses them.

use std::{mem, sync::Arc};

use smallvec::SmallVec;
use ucrux_uct::{Access, Capabilities, Error, Result};

use super::{Progress, direct::Direct};
use crate::{
    Page, RemoteKey,
    connection::{
        LaneId, Stop,
        rails::{RailId, Rails, Traffic, Unflushed, is_link_fault},
    },
    datatype::Cursor,
    engine::Piece,
    key::Route,
    protocol::{Step, Turn},
};

/// A shorter access keeps to the main rail, if striping it would take a further read.
const READ_BACK_FROM: usize = 256 << 10;
/// After losing so many pieces it goes in packets, in case the fault is no link's.
const MAX_LOSSES: u32 = 1024;

pub(super) struct Striped {
    direct: Direct,
    routes: Arc<[Route]>,
    /// A bit for each rail that may take its pieces.
    eligible: u32,
    traffic: Traffic,
    /// The id of a put's region.
    region: u64,
    /// A card acknowledges a put before that is in memory, where another card's next one might pass it. So
    /// each rail reads back a byte that it has written, at these offsets.
    unread: SmallVec<[(RailId, u64); 2]>,
    /// For the same reason it starts with a read on the main rail, if puts there have had none: so many.
    earlier_puts: Option<u64>,
    losses: u32,
}

fn rails<'a>(turn: &'a mut Turn<'_>) -> &'a mut Rails {
    turn.connection.link.rails.as_mut().expect("it has rails")
}

fn route_on(rail: RailId, routes: &[Route]) -> &Route {
    (routes.iter().find(|it| it.lane.0 == rail)).expect("only a rail with a route is chosen")
}

impl Striped {
    /// The first of `routes` that has the `right`, and whose rail is up.
    pub(super) fn best<'a>(
        routes: &'a [Route],
        right: Access,
        turn: &mut Turn<'_>,
    ) -> Option<&'a Route> {
        let table = &rails(turn).set.table;
        (routes.iter()).find(|it| it.can(right) && table[it.lane.0].is_active())
    }

    pub(super) fn new(
        direct: Direct,
        routes: Arc<[Route]>,
        mut traffic: Traffic,
        key: Option<&RemoteKey>,
        turn: &mut Turn<'_>,
    ) -> Box<Self> {
        let right = if direct.is_put {
            Access::WRITE
        } else {
            Access::READ
        };
        let can_read_back = key.is_some_and(|it| it.access().contains(Access::READ))
            && (routes.iter().filter(|it| it.can(right)))
                .all(|it| it.key.capabilities().contains(Capabilities::GET_SHORT));
        let earlier_puts = key.and(rails(turn).puts.in_doubt());
        let follows_puts = earlier_puts.is_some();
        if (direct.is_put || follows_puts) && !(can_read_back && direct.total >= READ_BACK_FROM) {
            traffic = Traffic::Short;
        }
        rails(turn).set.note_demand(traffic, direct.total);
        let main = (rails(turn).set.table.main())
            .filter(|&main| routes.iter().any(|it| it.lane.0 == main));
        let first_page = direct.pages.all().iter().find(|it| it.len > 0);
        let first_read = (main.zip(first_page.map(|it| it.remote)))
            .filter(|_| follows_puts && traffic != Traffic::Short);
        let memory_type = turn.request.buffer().memory_type();
        let is_eligible = |it: &&Route| {
            let md = &turn.shared.resource(it.resource).md;
            it.can(right)
                && md.attributes().memory_types.contains(&memory_type)
                && (key.is_some() || turn.connection.allows(it.resource, turn.shared))
        };
        Box::new(Self {
            eligible: (routes.iter().filter(is_eligible)).fold(0, |bits, it| bits | 1 << it.lane.0),
            direct,
            routes,
            traffic,
            region: key.map_or(0, |it| it.0.id),
            unread: first_read.into_iter().collect(),
            earlier_puts: first_read.and(earlier_puts),
            losses: 0,
        })
    }

    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Progress, Stop> {
        let has_pieces = turn.transfers.are_running();
        if let Some(puts) = self
            .earlier_puts
            .take_if(|_| self.unread.is_empty() && !has_pieces)
        {
            rails(turn).puts.note_landed(puts);
        }
        let step = match self.direct.pages.is_done() {
            _ if self.earlier_puts.is_some() && has_pieces => Ok(Step::Wait),
            _ if self.earlier_puts.is_some() => self.read_back(turn),
            false => self.move_piece(turn),
            true if has_pieces => Ok(Step::Wait),
            true if self.unread.is_empty() => return Ok(Progress::Moved),
            true => self.read_back(turn),
        };
        match step {
            Err(Error::Unreachable) if has_pieces => Ok(Progress::Unfinished(Step::Wait)),
            Err(Error::Unreachable) => {
                self.direct.pages.rewind(Cursor::default());
                Ok(Progress::Stranded(mem::take(&mut self.direct.pages)))
            }
            Err(Error::NoResource) => Err(Stop::Full(LaneId::MAIN)),
            step => Ok(Progress::Unfinished(step?)),
        }
    }

    /// It fails as `Unreachable` if no rail is left.
    fn move_piece(&mut self, turn: &mut Turn<'_>) -> Result<Step> {
        if self.losses >= MAX_LOSSES {
            return Err(Error::Unreachable);
        }
        let mut are_full = 0;
        while let Some((rail, most)) =
            rails(turn)
                .set
                .choose_for_piece(self.traffic, self.eligible, are_full)?
        {
            match self.move_piece_on(rail, most, turn) {
                Err(Error::NoResource) => are_full |= 1 << rail,
                moved => return moved.map(|()| Step::Again),
            }
        }
        Ok(Step::Hold)
    }

    fn move_piece_on(&mut self, rail: RailId, most: usize, turn: &mut Turn<'_>) -> Result<()> {
        let (route, mut piece) = (route_on(rail, &self.routes), self.next_piece(rail, turn));
        let direct = &mut self.direct;
        let rails = turn.connection.link.rails.as_mut().expect("it has rails");
        let (buffer, shared) = (turn.request.buffer(), &mut *turn.shared);
        let admitted = if direct.is_put {
            rails.admit_access(rail, 0, shared)
        } else {
            Ok(())
        };
        let moved = admitted.and_then(|()| {
            (rails.set).submit(rail, |lane| {
                direct.move_piece((route, lane), most, &piece.counter.done, buffer, shared)
            })
        });
        if let Ok((Page { local, remote, len }, is_copied)) = moved {
            if is_copied {
                let mut bytes = shared.spare.with_capacity(len)?;
                bytes.resize(len, 0);
                buffer.read(local, &mut bytes)?;
                let (region, offset) = (self.region, remote);
                rails.keep_access(rail, Unflushed::Put { region, offset }, &bytes);
                shared.spare.recycle(bytes);
            }
            if direct.is_put && self.traffic == Traffic::Short {
                rails.puts.add();
            } else if direct.is_put {
                self.unread.retain(|it| it.0 != rail);
                self.unread.push((rail, remote));
            }
        }
        piece.len = moved.map_or(0, |(page, is_copied)| if is_copied { 0 } else { page.len });
        Self::follow(piece, turn);
        moved.map(drop)
    }

    fn read_back(&mut self, turn: &mut Turn<'_>) -> Result<Step> {
        let &(rail, offset) = self.unread.last().expect("one is left");
        // What a rail had acknowledged before it went down has long landed.
        if rails(turn).set.table[rail].is_active() {
            let piece = self.next_piece(rail, turn);
            let from = route_on(rail, &self.routes).at(offset, self.direct.origin);
            let read = rails(turn).set.submit(rail, |lane| {
                lane.fence()
                    .and(lane.get_short(&mut [0], from, &piece.counter.done))
            });
            Self::follow(piece, turn);
            let _ = read?;
        }
        self.unread.pop();
        Ok(Step::Again)
    }

    /// An empty piece on `rail`, at the first byte that is not moved yet.
    fn next_piece(&self, rail: RailId, turn: &mut Turn<'_>) -> Piece {
        Piece {
            counter: (turn.shared.transfers).counter((turn.connection.peer(), turn.id)),
            rail,
            len: 0,
            start: self.direct.pages.mark(),
        }
    }

    /// Has the operation wait for `piece`, unless that is over or was never started.
    fn follow(piece: Piece, turn: &mut Turn<'_>) {
        let set = &mut rails(turn).set;
        if piece.counter.done.outstanding() > 0 {
            set.start_piece(piece.rail, piece.len);
            return turn.transfers.pieces.push(piece);
        }
        set.count_moved(piece.rail, piece.len);
        turn.shared.transfers.recycle_counter(piece.counter);
    }

    pub(super) fn on_piece(
        &mut self,
        piece: &Piece,
        result: Result<()>,
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        match result {
            Ok(()) => self
                .direct
                .take_reply(&piece.counter.done, turn.request.buffer()),
            Err(error) if is_link_fault(error) => {
                // The pieces after it go again too, which spares keeping a list of the lost ones.
                let pages = &mut self.direct.pages;
                pages.rewind(piece.start.min(pages.mark()));
                self.losses += 1;
                Ok(())
            }
            Err(error) => Err(error),
        }
    }
}
