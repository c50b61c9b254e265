//! Moving an operation's pages without packets: on one lane, or striped over rails.

use std::sync::Arc;

use ucrux_uct::{Access, Result};

use super::{direct::Direct, striped::Striped};
use crate::{
    RemoteKey,
    connection::{Stop, rails::Traffic},
    datatype::Pages,
    engine::Piece,
    key::{KeyPart, Route},
    protocol::{Step, Turn},
};

/// How far a [`Mover`] has come in a turn.
pub(crate) enum Progress {
    /// It needs this next.
    Unfinished(Step),
    /// The transports have all of it.
    Moved,
    /// No rail that reaches the region is up, and none has a piece. These pages must go in packets.
    Stranded(Pages),
}

pub(crate) struct Mover(Way);

enum Way {
    ByKey(Direct, RemoteKey),
    ByRoute(Direct, Box<Route>),
    Striped(Box<Striped>),
}

impl Mover {
    /// Takes the `pages` of a put or a get, unless no transport can move them.
    pub(super) fn for_access(
        right: Access,
        pages: &mut Pages,
        key: &RemoteKey,
        turn: &mut Turn<'_>,
    ) -> Option<Self> {
        if turn.connection.link.rails.is_some() {
            let routes = Arc::clone(turn.connection.rail_routes(key, turn.shared));
            let direct = Direct::new(
                right,
                pages,
                key.origin(),
                Striped::best(&routes, right, turn)?,
                true,
                turn,
            )?;
            return Some(Self(Way::Striped(Striped::new(
                direct,
                routes,
                Traffic::Rma,
                Some(key),
                turn,
            ))));
        }
        let route = turn.connection.route(key, turn.shared)?;
        let direct = Direct::new(right, pages, key.origin(), route, true, turn)?;
        Some(Self(Way::ByKey(direct, key.clone())))
    }

    /// For `pages` of a rendezvous, whose other side has made these keys.
    pub(crate) fn for_rendezvous<'a>(
        right: Access,
        mut pages: Pages,
        parts: impl Iterator<Item = KeyPart<'a>> + Clone,
        turn: &mut Turn<'_>,
    ) -> Option<Self> {
        let mut plan = |route: &Route, turn: &mut Turn<'_>| {
            let is_allowed = turn.connection.allows(route.resource, turn.shared);
            is_allowed.then(|| Direct::new(right, &mut pages, 0, route, false, turn))?
        };
        if turn.connection.link.rails.is_some() {
            let routes = turn.connection.find_rail_routes(parts, turn.shared);
            let direct = plan(Striped::best(&routes, right, turn)?, turn)?;
            return Some(Self(Way::Striped(Striped::new(
                direct,
                routes,
                Traffic::Rendezvous,
                None,
                turn,
            ))));
        }
        let route = turn.connection.find_route(parts, turn.shared)?;
        Some(Self(Way::ByRoute(plan(&route, turn)?, Box::new(route))))
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Progress, Stop> {
        let is_moved = match &mut self.0 {
            Way::ByKey(direct, key) => {
                direct.advance(key.known_route().expect("it was chosen"), turn)?
            }
            Way::ByRoute(direct, route) => direct.advance(route, turn)?,
            Way::Striped(striped) => return striped.advance(turn),
        };
        Ok(if is_moved {
            Progress::Moved
        } else {
            Progress::Unfinished(Step::Again)
        })
    }

    /// Everything that it had started on its one lane is over.
    pub(crate) fn on_transferred(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        match &mut self.0 {
            Way::ByKey(direct, _) | Way::ByRoute(direct, _) => {
                direct.take_reply(&turn.completion(), turn.request.buffer())
            }
            Way::Striped(_) => Ok(()),
        }
    }

    pub(crate) fn on_piece(
        &mut self,
        piece: &Piece,
        result: Result<()>,
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        match &mut self.0 {
            Way::Striped(striped) => striped.on_piece(piece, result, turn),
            _ => result,
        }
    }
}
