//! An atomic on a peer's memory, at its initiator.

use std::task::Poll;

use ucrux_uct::{AtomicOp, Error, Result, transport};
use zerocopy::little_endian::U64;

use super::{emulate, submit};
use crate::{
    Remote,
    connection::{Connection, Stop, rails::Unflushed},
    engine::Shared,
    key::{Place, Route},
    protocol::{Step, Turn},
    wire,
};

/// An atomic whose old value is wanted.
pub(crate) struct Atomic {
    op: transport::Atomic,
    place: Place,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Start,
    AwaitsAck,
    Started,
}

fn narrow(op: transport::Atomic) -> Result<AtomicOp<u32>> {
    let (code, value, expected) = wire::encode_atomic(op.op())?;
    wire::decode_atomic(code, value as u32, expected as u32)
}

/// The route by which a transport can apply `op`, if the settings allow one, and the place on it.
#[inline]
fn direct<'k>(
    op: transport::Atomic,
    at: Remote<'k>,
    connection: &mut Connection,
    shared: &Shared,
) -> Option<(&'k Route, ucrux_uct::Remote<'k>)> {
    let (key, route) = at
        .key
        .and_then(|key| Some((key, connection.route(key, shared)?)))?;
    let needs = match op.width() {
        4 => narrow(op).ok()?.capability(),
        _ => op.op().capability(),
    };
    (route.applies(needs, shared)).then(|| (route, route.at(at.offset, key.origin())))
}

/// Has the target apply `op`, and answer `operation` unless that is zero.
fn send(
    op: transport::Atomic,
    at: Remote<'_>,
    operation: U64,
    connection: &mut Connection,
    shared: &mut Shared,
) -> Result<(), Stop> {
    let (code, value, expected) = wire::encode_atomic(op.op())?;
    let packet = wire::Atomic {
        region: at.region.into(),
        offset: at.offset.into(),
        value: value.into(),
        expected: expected.into(),
        operation,
        code,
        width: op.width() as u8,
    };
    emulate(at.key.is_some(), connection, shared, |link| {
        link.send(packet, &[])
    })
}

impl Atomic {
    pub(crate) fn new(op: transport::Atomic, place: Place) -> Self {
        let state = State::Start;
        Self { op, place, state }
    }

    /// Applies `op` now or not at all, without its old value.
    #[inline]
    pub(crate) fn apply_now(
        op: transport::Atomic,
        at: Remote<'_>,
        connection: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        let Some((route, place)) = direct(op, at, connection, shared) else {
            return Ok(send(op, at, U64::ZERO, connection, shared)?);
        };
        submit(
            (Unflushed::Atomic, &[]),
            route,
            &mut connection.link,
            shared,
            |lane| match op.width() {
                4 => lane.atomic(narrow(op)?, place),
                _ => lane.atomic(op.op(), place),
            },
        )
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        let (op, at) = (self.op, self.place.remote());
        match self.state {
            State::Start => {}
            State::AwaitsAck => return Ok(Step::Wait),
            State::Started => return Ok(Step::Done),
        }
        let Some((route, place)) = direct(op, at, turn.connection, turn.shared) else {
            send(op, at, turn.wire_id(), turn.connection, turn.shared)?;
            self.state = State::AwaitsAck;
            return Ok(Step::Wait);
        };
        let (done, link) = (turn.completion(), &mut turn.connection.link);
        let fetched = submit(
            (Unflushed::FetchingAtomic, &[]),
            route,
            link,
            turn.shared,
            |lane| match op.width() {
                4 => (lane.atomic_fetch(narrow(op)?, place, &done)).map(|old| old.map(u64::from)),
                _ => lane.atomic_fetch(op.op(), place, &done),
            },
        );
        if let Poll::Ready(old) = fetched.map_err(|error| link.stop(route.lane, error))? {
            turn.request.completion.fetched = old;
        }
        self.state = State::Started;
        Ok(Step::Done)
    }

    pub(crate) fn on_ack(&mut self, old: Result<u64>, turn: &mut Turn<'_>) -> Result<()> {
        if std::mem::replace(&mut self.state, State::Started) != State::AwaitsAck {
            return Err(Error::Protocol);
        }
        old.map(|old| turn.request.completion.fetched = old)
    }

    pub(crate) fn on_transferred(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        let done = turn.completion();
        turn.request.completion.fetched = match self.op.width() {
            4 => done.fetched::<u32>().into(),
            _ => done.fetched(),
        };
        Ok(())
    }
}
