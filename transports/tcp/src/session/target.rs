//! The peer's accesses to this side's memory, each checked for key, rights and bounds.

use ucrux_uct::{
    Access, Error, Result, Span,
    transport::{Atomic, Grant, KeyTable},
};

use super::{
    COPY_BELOW, GATHER, MAX_REFUSALS, REPLY_LIMIT, Shared,
    output::{Output, Source},
};
use crate::wire::frame::{Frame, MAX_CONTROL, MAX_VALUE, Place};

#[derive(Default)]
pub(super) struct Target {
    /// How many of the peer's operations were taken in whole.
    pub(super) taken: u64,
    /// The last key used, and what it opens.
    recent: Option<([u64; 2], Grant)>,
    /// The endpoints whose refusals may still be in the output. One each is enough.
    refused: Vec<u64>,
}

impl Target {
    fn grant(&mut self, key: [u64; 2], keys: &KeyTable) -> Result<&Grant> {
        let recent = match self.recent.take_if(|(known, _)| *known == key) {
            Some(recent) => recent,
            None => (key, keys.find(key)?),
        };
        Ok(&self.recent.insert(recent).1)
    }

    /// Lends `action` the bytes at `place`, if the peer has the `right` to all of them.
    #[inline]
    pub(super) fn access<R>(
        &mut self,
        place: Place,
        right: Access,
        keys: &KeyTable,
        action: impl FnOnce(Span<'_>) -> Result<R>,
    ) -> Result<R> {
        self.grant(place.key, keys)?.with(right, |region| {
            action(region.slice(place.offset..)?.slice(..place.size)?)
        })
    }

    /// Refuses an access that expects no answer. The peer does not count those, so a refusal must
    /// not take the room that is reserved for answers.
    #[cold]
    pub(super) fn refuse(
        &mut self,
        place: Place,
        cause: Error,
        output: &mut Output,
        shared: &mut Shared,
    ) -> Result<()> {
        shared.refusals += 1;
        let (endpoint, refused) = (place.endpoint, &mut self.refused);
        if output.is_empty() || refused.len() == 256 {
            refused.clear();
        }
        if refused.contains(&endpoint) {
            return Ok(());
        }
        refused.push(endpoint);
        let frame = Frame::Refused { endpoint, cause };
        if output.buffered() < GATHER {
            return reply(frame, output, shared);
        }
        if output.insert_count() >= MAX_REFUSALS {
            return Err(Error::Protocol);
        }
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(MAX_CONTROL)).map_err(|_| Error::OutOfMemory)?;
        bytes.resize(MAX_CONTROL, 0);
        let len = frame.encode(&mut bytes);
        output.insert(len, Source::Copy(bytes.into()), shared);
        Ok(())
    }

    pub(super) fn on_get(
        &mut self,
        place: Place,
        output: &mut Output,
        shared: &mut Shared,
    ) -> Result<()> {
        let Place { offset, size, .. } = place;
        let keys = &shared.keys;
        if size <= MAX_VALUE {
            let value = &mut [0; MAX_VALUE][..size];
            let read = self.access(place, Access::READ, keys, |bytes| bytes.read(value));
            return answer(read.map(|()| &*value), output, shared);
        }
        if let Err(cause) = self.access(place, Access::READ, keys, |_| Ok(())) {
            return answer(Err(cause), output, shared);
        }
        reply(Frame::Data(size), output, shared)?;
        let keys = &shared.keys;
        let copied = size <= COPY_BELOW && output.buffered() < GATHER / 2 && {
            let copy = |room: &mut [u8]| {
                self.access(place, Access::READ, keys, |bytes| bytes.read(room))?;
                Ok(size)
            };
            output.append(&mut shared.buffers, size, copy).is_ok()
        };
        if !copied {
            let grant = self.grant(place.key, keys)?.clone();
            output.insert(size, Source::Region { grant, offset }, shared);
        }
        output.push(&mut shared.buffers, Frame::Done(Ok(())));
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        place: Place,
        atomic: Atomic,
        fetch: bool,
        output: &mut Output,
        shared: &mut Shared,
    ) -> Result<()> {
        let apply = |word: Span<'_>| word.atomic(atomic);
        match self.access(place, Access::ATOMIC, &shared.keys, apply) {
            Ok(old) if fetch => answer(Ok(&old.to_le_bytes()[..place.size]), output, shared),
            Err(cause) if fetch => answer(Err(cause), output, shared),
            Ok(_) => Ok(()),
            Err(cause) => self.refuse(place, cause, output, shared),
        }
    }
}

/// Queues a reply. Only a peer that exceeds `MAX_READS` or `MAX_OPEN_FLUSHES` can find no room.
pub(super) fn reply(frame: Frame<'_>, output: &mut Output, shared: &mut Shared) -> Result<()> {
    if output.buffered() > REPLY_LIMIT {
        return Err(Error::Protocol);
    }
    output.push(&mut shared.buffers, frame);
    Ok(())
}

fn answer(value: Result<&[u8]>, output: &mut Output, shared: &mut Shared) -> Result<()> {
    shared.refusals += u64::from(value.is_err());
    let frame = value.map_or_else(|cause| Frame::Done(Err(cause)), Frame::Value);
    reply(frame, output, shared)
}
