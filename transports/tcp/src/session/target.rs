//! The peer's accesses to this side's memory, each checked for key, rights and bounds.

use ucrux_uct::{
    Access, Error, Result, Span,
    transport::{Atomic, Grant, KeyTable},
};

use super::{COPY_BELOW, GATHER, MAX_REFUSALS, REPLY_LIMIT, Session, Shared, output::Source};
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
}

impl Session {
    /// Queues a reply. Only a peer that exceeds `MAX_READS` or `MAX_OPEN_FLUSHES` can find no room.
    pub(super) fn reply(&mut self, frame: Frame<'_>, shared: &mut Shared) -> Result<()> {
        if self.output.buffered() > REPLY_LIMIT {
            return Err(Error::Protocol);
        }
        self.output.push(&mut shared.buffers, frame);
        Ok(())
    }

    /// Refuses an access that expects no answer. The peer does not count those, so a refusal must
    /// not take the room that is reserved for answers.
    #[cold]
    pub(super) fn refuse(&mut self, place: Place, cause: Error, shared: &mut Shared) -> Result<()> {
        shared.refusals += 1;
        let (endpoint, refused) = (place.endpoint, &mut self.target.refused);
        if self.output.is_empty() || refused.len() == 256 {
            refused.clear();
        }
        if refused.contains(&endpoint) {
            return Ok(());
        }
        refused.push(endpoint);
        let frame = Frame::Refused { endpoint, cause };
        if self.output.buffered() < GATHER {
            return self.reply(frame, shared);
        }
        if self.output.insert_count() >= MAX_REFUSALS {
            return Err(Error::Protocol);
        }
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(MAX_CONTROL)).map_err(|_| Error::OutOfMemory)?;
        bytes.resize(MAX_CONTROL, 0);
        let len = frame.encode(&mut bytes);
        self.output.insert(len, Source::Copy(bytes.into()), shared);
        Ok(())
    }

    fn answer(&mut self, value: Result<&[u8]>, shared: &mut Shared) -> Result<()> {
        shared.refusals += u64::from(value.is_err());
        let frame = value.map_or_else(|cause| Frame::Done(Err(cause)), Frame::Value);
        self.reply(frame, shared)
    }

    pub(super) fn on_get(&mut self, place: Place, shared: &mut Shared) -> Result<()> {
        let Place { offset, size, .. } = place;
        let (target, keys) = (&mut self.target, &shared.keys);
        if size <= MAX_VALUE {
            let value = &mut [0; MAX_VALUE][..size];
            let read = target.access(place, Access::READ, keys, |bytes| bytes.read(value));
            return self.answer(read.map(|()| &*value), shared);
        }
        if let Err(cause) = target.access(place, Access::READ, keys, |_| Ok(())) {
            return self.answer(Err(cause), shared);
        }
        self.reply(Frame::Data(size), shared)?;
        let (target, keys) = (&mut self.target, &shared.keys);
        let copied = size <= COPY_BELOW && self.output.buffered() < GATHER / 2 && {
            let copy = |room: &mut [u8]| {
                target.access(place, Access::READ, keys, |bytes| bytes.read(room))?;
                Ok(size)
            };
            self.output.append(&mut shared.buffers, size, copy).is_ok()
        };
        if !copied {
            let grant = target.grant(place.key, keys)?.clone();
            self.output
                .insert(size, Source::Region { grant, offset }, shared);
        }
        self.output.push(&mut shared.buffers, Frame::Done(Ok(())));
        Ok(())
    }

    pub(super) fn on_atomic(
        &mut self,
        place: Place,
        atomic: Atomic,
        fetch: bool,
        shared: &mut Shared,
    ) -> Result<()> {
        let apply = |word: Span<'_>| word.atomic(atomic);
        match (self.target).access(place, Access::ATOMIC, &shared.keys, apply) {
            Ok(old) if fetch => self.answer(Ok(&old.to_le_bytes()[..place.size]), shared),
            Err(cause) if fetch => self.answer(Err(cause), shared),
            Ok(_) => Ok(()),
            Err(cause) => self.refuse(place, cause, shared),
        }
    }
}
