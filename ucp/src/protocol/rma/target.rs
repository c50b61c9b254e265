//! The target's side of emulated puts, gets and atomics. It trusts nothing that the key said.

use std::{ops::Range, rc::Rc};

use smallvec::SmallVec;
use ucrux_uct::{Access, Error, Memory, MemoryType, Result};
use zerocopy::little_endian::U64;

use super::send_data;
use crate::{
    Buffer, Page,
    connection::{Connection, Stop, rails::Traffic},
    datatype::{CHUNK, Chunk, Pack, Pages, Stager},
    engine::Shared,
    protocol::{Step, Turn},
    wire::{self, Question},
};

/// Reads the offset and length of a piece, which must lie in `extent`.
fn take_piece(payload: &mut &[u8], extent: &Range<u64>) -> Result<Page> {
    let piece: wire::Piece = wire::take(payload)?;
    let (offset, len) = (piece.offset.get(), piece.len.get());
    let is_inside =
        offset >= extent.start && offset.checked_add(len).is_some_and(|it| it <= extent.end);
    (is_inside.then_some(Page::new(0, offset, len as usize))).ok_or(Error::Protocol)
}

/// What became of one peer's puts and atomics that have no answer of their own.
#[derive(Default)]
pub(crate) struct Target {
    /// The peer's operation that sent the latest ones. Zero stands for all that will not ask.
    operation: U64,
    /// The first refusal of that operation, and the first before it, that nothing has reported.
    refusal: Option<Error>,
    earlier_refusal: Option<Error>,
    /// The last operation that was refused before it. One that has started over may ask after a later one.
    refused: Option<(U64, Error)>,
    is_last_refused: bool,
    batch: Option<Box<Batch>>,
}

/// Puts into one region of device memory, gathered for one copy. It lasts no longer than a progress
/// call.
struct Batch {
    region: u64,
    chunk: Chunk,
    stager: Rc<Stager>,
}

impl Target {
    /// Blames the refusals that follow on `operation`.
    fn attribute_to(&mut self, operation: U64, shared: &mut Shared) {
        if self.operation != operation {
            self.write_batch(shared);
            let asks = self.operation != U64::ZERO;
            self.refused =
                (self.refusal.filter(|_| asks).map(|it| (self.operation, it))).or(self.refused);
            self.earlier_refusal = self.earlier_refusal.or(self.refusal.take());
            self.operation = operation;
        }
    }

    fn note(&mut self, result: Result<()>) -> Result<()> {
        self.is_last_refused = result.is_err();
        match result {
            Err(Error::Protocol) => return result,
            _ => self.refusal = self.refusal.or(result.err()),
        }
        Ok(())
    }

    pub(crate) fn on_put(
        &mut self,
        put: wire::Put,
        mut payload: &[u8],
        connection: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        self.attribute_to(put.operation, shared);
        if connection.trust.is_err() {
            return self.note(connection.trust);
        }
        let (region, extent) = (put.region.get(), put.start.get()..put.end.get());
        let mut take_bytes = |origin: u64| {
            (!payload.is_empty()).then(|| -> Result<_> {
                let page = take_piece(&mut payload, &extent)?;
                let bytes = wire::take_bytes(&mut payload, page.len)?;
                Ok(((page.remote - origin) as usize, bytes))
            })
        };
        let targets = &shared.context.0.targets;
        let on_device = targets.with(region, Access::WRITE, extent.clone(), |memory, origin| {
            if memory.memory_type() != MemoryType::Host {
                return Ok(Some((memory.memory_type(), origin)));
            }
            while let Some((offset, bytes)) = take_bytes(origin).transpose()? {
                memory.write(offset, bytes)?;
            }
            Ok(None)
        });
        let applied = on_device.and_then(|on_device| {
            while let Some((memory_type, origin)) = on_device
                && let Some((offset, bytes)) = take_bytes(origin).transpose()?
            {
                connection.wake(shared);
                self.add_to_batch((region, memory_type), offset, bytes, shared)?;
            }
            Ok(())
        });
        self.note(applied)
    }

    fn add_to_batch(
        &mut self,
        (region, memory_type): (u64, MemoryType),
        mut offset: usize,
        bytes: &[u8],
        shared: &mut Shared,
    ) -> Result<()> {
        for part in bytes.chunks(CHUNK) {
            let fits = |it: &Batch| {
                it.region == region
                    && it.chunk.len + part.len() <= CHUNK
                    && it.chunk.pieces.len() < it.stager.max_pieces()
            };
            if !self.batch.as_deref().is_some_and(fits) {
                self.write_batch(shared);
                let stager = shared.staging.stager(memory_type)?;
                let chunk = stager.chunk()?;
                self.batch = Some(Box::new(Batch {
                    region,
                    chunk,
                    stager,
                }));
            }
            let chunk = &mut self.batch.as_mut().expect("just made").chunk;
            chunk.region.write(chunk.len, part)?;
            chunk.add(offset, part.len());
            offset += part.len();
        }
        Ok(())
    }

    /// Copies the gathered puts to the device, unless their region was revoked meanwhile.
    pub(crate) fn write_batch(&mut self, shared: &mut Shared) {
        let Some(batch) = self.batch.take() else {
            return;
        };
        shared.staging.count += 1;
        let written = (shared.context.0.targets).with_any(batch.region, Access::WRITE, |memory| {
            let window = batch.stager.window(memory.clone())?;
            batch.stager.start(Access::WRITE, &batch.chunk, &window)?;
            batch.stager.recycle(batch.chunk)
        });
        self.refusal = self.refusal.or(written.err());
        self.is_last_refused |= written.is_err();
    }

    /// Whether the latest put, or atomic without an answer, was refused. If not, it has taken effect.
    pub(crate) fn has_refused_last(&mut self, shared: &mut Shared) -> bool {
        self.write_batch(shared);
        self.is_last_refused
    }

    pub(crate) fn on_atomic(
        &mut self,
        atomic: wire::Atomic,
        connection: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        let (offset, code) = (atomic.offset.get(), atomic.code);
        let (value, expected) = (atomic.value.get(), atomic.expected.get());
        let extent = offset..offset.saturating_add(atomic.width.into());
        let targets = &shared.context.0.targets;
        let old = connection.trust.and_then(|()| {
            targets.with(
                atomic.region.get(),
                Access::ATOMIC,
                extent,
                |memory, origin| {
                    let at = (offset - origin) as usize;
                    match atomic.width {
                        4 => (memory.atomic(
                            at,
                            wire::decode_atomic(code, value as u32, expected as u32)?,
                        ))
                        .map(u64::from),
                        8 => memory.atomic(at, wire::decode_atomic(code, value, expected)?),
                        _ => Err(Error::Protocol),
                    }
                },
            )
        });
        if atomic.operation == 0 || old == Err(Error::Protocol) {
            self.attribute_to(U64::ZERO, shared);
            return self.note(old.map(drop));
        }
        let mut ack = wire::Ack::new(atomic.operation, old.map(drop));
        ack.value = old.unwrap_or(0).into();
        connection.send_control(ack, shared);
        Ok(())
    }

    /// The answer to `question` from the peer's `operation`.
    pub(crate) fn answer(
        &mut self,
        question: Question,
        operation: U64,
        shared: &mut Shared,
    ) -> wire::Ack {
        self.write_batch(shared);
        let refusal = match question {
            Question::Delivery | Question::Fence | Question::Close => None,
            Question::Flush => self.earlier_refusal.take().or(self.refusal.take()),
            Question::Put if self.operation == operation => self.refusal.take(),
            Question::Put => self.refused.take_if(|it| it.0 == operation).map(|it| it.1),
        };
        wire::Ack::new(operation, refusal.map_or(Ok(()), Err))
    }
}

/// Answers one packet of an emulated get.
pub(crate) struct Serve {
    get: wire::Get,
    /// How many of its bytes are sent.
    sent: usize,
    /// The pages, until the region has been found and they can be packed.
    pages: SmallVec<[Page; 1]>,
    pack: Option<Pack>,
}

impl Serve {
    pub(crate) fn new(
        get: wire::Get,
        mut payload: &[u8],
        connection: &mut Connection,
    ) -> Result<Self> {
        if payload.len() > wire::MAX_GET_PIECES * size_of::<wire::Piece>() {
            return Err(Error::Protocol);
        }
        let mut pages = SmallVec::new();
        while !payload.is_empty() {
            pages.push(take_piece(&mut payload, &(get.start.get()..get.end.get()))?);
        }
        connection.receiving.admit_get()?;
        let (sent, pack) = (0, None);
        Ok(Self {
            get,
            sent,
            pages,
            pack,
        })
    }

    /// The region may have been revoked since the last step, so each looks for it again.
    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        let (get, trust, link) = (self.get, turn.connection.trust, &mut turn.connection.link);
        let (targets, staging) = (&turn.shared.context.0.targets, &mut turn.shared.staging);
        let extent = get.start.get()..get.end.get();
        let serve = |memory: &Memory, origin: u64| {
            let mut buffer = Buffer::from(memory.clone());
            if self.pack.is_none() {
                let in_memory =
                    |page: Page| Page::new((page.remote - origin) as usize, 0, page.len);
                let pages = Pages::new(self.pages.drain(..).map(in_memory).collect());
                self.pack = Some(Pack::without_read_ahead(&mut buffer, pages, staging)?);
            }
            let pack = self.pack.as_mut().expect("just made");
            let offset = (get.offset.get() as usize).wrapping_add(self.sent);
            match send_data(get.operation, offset, pack, &mut buffer, link, Traffic::Rma) {
                Err(Stop::Failed(error)) => Err(error),
                sent => Ok(sent.map(|len| (len, pack.is_done()))),
            }
        };
        match trust.and_then(|()| targets.with(get.region.get(), Access::READ, extent, serve)) {
            Ok(sent) => {
                let (len, is_done) = sent?;
                self.sent += len;
                Ok(if is_done { Step::Done } else { Step::Again })
            }
            Err(refusal) => {
                (turn.connection)
                    .send_control(wire::Ack::new(get.operation, Err(refusal)), turn.shared);
                Ok(Step::Done)
            }
        }
    }

    pub(crate) fn finish(self, connection: &mut Connection, shared: &mut Shared) {
        if let Some(served) = connection.receiving.end_get() {
            connection.send_control(served, shared);
        }
    }
}
