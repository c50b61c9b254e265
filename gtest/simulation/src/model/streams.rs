//! The byte streams. Each side sends [`BYTES`], from an offset of its own.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use super::connections::{Connections, SideId};
use crate::buffers::BYTES;

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) sent: usize,
    received: usize,
    /// Whether a send has failed because the reader had closed.
    pub(crate) was_refused: bool,
    /// The contexts of its unchecked receives in the order of their calls, and what each has got.
    pub(crate) receives: VecDeque<(u64, Option<Vec<u8>>)>,
}

#[derive(Default)]
pub(crate) struct Streams(BTreeMap<SideId, Stream>);

fn payload(side: SideId, offset: usize, len: usize) -> Range<usize> {
    let start = side.0 * 1001 + offset;
    start..start + len
}

impl Streams {
    pub(crate) fn of(&mut self, side: SideId) -> &mut Stream {
        self.0.entry(side).or_default()
    }

    /// The next `len` bytes that `side` sends, if there are as many left.
    pub(crate) fn next(&mut self, side: SideId, len: usize) -> Option<Range<usize>> {
        Some(payload(side, self.of(side).sent, len)).filter(|it| it.end <= BYTES.len())
    }

    /// Checks the bytes of a receive, once those of the earlier ones are known.
    pub(crate) fn on_received(
        &mut self,
        side: SideId,
        context: u64,
        bytes: Vec<u8>,
        connections: &Connections,
    ) {
        let stream = self.of(side);
        let receive = stream.receives.iter_mut().find(|it| it.0 == context);
        receive.unwrap().1 = Some(bytes);
        while let Some((_, Some(bytes))) = stream.receives.pop_front_if(|it| it.1.is_some()) {
            let offset = stream.received;
            let is_next = |from| bytes == BYTES[payload(from, offset, bytes.len())];
            assert!(
                bytes.is_empty() || connections[side].partner.is_some_and(is_next),
                "{side:?} has wrong bytes from {offset} on"
            );
            stream.received += bytes.len();
        }
    }

    /// Checks that every stream has arrived whole, unless it was refused or its connection may have failed.
    pub(crate) fn check_at_rest(&mut self, connections: &Connections, sound: &[SideId]) {
        for &side in sound {
            let received = connections[side]
                .partner
                .map_or(0, |it| self.of(it).received);
            let stream = self.of(side);
            assert_eq!(
                received == stream.sent,
                !stream.was_refused,
                "the stream of {side:?}"
            );
        }
    }
}
