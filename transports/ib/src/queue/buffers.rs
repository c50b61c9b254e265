//! An interface's registered buffers, all of the segment size.

use std::{mem::ManuallyDrop, sync::Arc};

use ucrux_ucs::block_pool::BlockPool;
use ucrux_uct::{Error, Result, SetupError};

use super::{Segment, chunk::Chunk};
use crate::{path::Path, verbs::memlock_failure};

const SMALLEST_GROWTH: usize = 64 << 10;
const LARGEST_GROWTH: usize = 1 << 20;

/// The sole right to one buffer. Its memory belongs to the [`Buffers`].
pub(crate) struct Buffer {
    start: *mut u8,
    key: u32,
}

impl Buffer {
    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// Its first `len` bytes.
    #[inline]
    pub(crate) fn segment(&self, len: usize) -> Segment {
        let (start, len, key) = (self.start, len as u32, self.key);
        Segment { start, len, key }
    }
}

/// Registered blocks of the pool, each cut into as many buffers as fit.
pub(crate) struct Buffers {
    free: Vec<Buffer>,
    /// Send buffers that are out.
    lent: u32,
    max_lent: u32,
    claimed_for_sends: usize,
    size: usize,
    memory: ManuallyDrop<Backing>,
    path: Arc<Path>,
}

struct Backing {
    chunks: Vec<Chunk>,
    pool: BlockPool<()>,
}

impl Buffers {
    pub(crate) fn new(path: &Arc<Path>) -> Result<Self, SetupError> {
        let pool = BlockPool::new(&path.pool, |_, _| Ok(()));
        let (chunks, pool) = (Vec::new(), pool.map_err(explain)?);
        Ok(Self {
            free: Vec::new(),
            lent: 0,
            claimed_for_sends: 0,
            max_lent: path.ib.tx_max_bufs.unwrap_or(u32::MAX),
            size: path.ib.seg_size.0,
            memory: ManuallyDrop::new(Backing { chunks, pool }),
            path: Arc::clone(path),
        })
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn lent(&self) -> u32 {
        self.lent
    }

    /// A buffer that is never given back. It leaves one over, so that a send can always go ahead
    /// once the others have finished.
    pub(crate) fn take_permanent(&mut self) -> Result<Buffer, SetupError> {
        while self.free.len() < 2 {
            let count = SMALLEST_GROWTH / self.size;
            let chunk = Chunk::new(&self.memory.pool, &self.path.port, self.size, count);
            let buffers = self.keep(chunk.map_err(explain)?);
            self.free.extend(buffers);
        }
        Ok(self.free.pop().expect("there are two"))
    }

    /// Up to `wanted` buffers that are never given back, as far as locked memory allows.
    pub(crate) fn take_many(&mut self, wanted: usize) -> Vec<Buffer> {
        let chunk = self.register_extra(wanted, 0);
        let mut buffers = chunk.map_or_else(|_| Vec::new(), |chunk| self.keep(chunk));
        self.free.extend(buffers.drain(wanted.min(buffers.len())..));
        buffers
    }

    /// Whether [`next`](Self::next) would succeed.
    #[inline]
    pub(crate) fn has_spare(&mut self) -> bool {
        self.lent < self.max_lent && (!self.free.is_empty() || self.grow_for_sends())
    }

    /// The buffer that [`take`](Self::take) will give. Filling it first leaves nothing to undo if
    /// that fails.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<&Buffer> {
        let has_spare = self.has_spare();
        (self.free.last().filter(|_| has_spare)).ok_or(Error::NoResource)
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Result<Buffer> {
        self.next()?;
        self.lent += 1;
        self.free.pop().ok_or(Error::NoResource)
    }

    #[inline]
    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        self.lent -= 1;
        self.free.push(buffer);
    }

    /// Doubles the send buffers, within bounds. After a failure it makes do with what it has, rather
    /// than ask the kernel at every send.
    #[cold]
    fn grow_for_sends(&mut self) -> bool {
        let bytes = (self.lent as usize * self.size).clamp(SMALLEST_GROWTH, LARGEST_GROWTH);
        match self.register_extra((bytes / self.size).max(1), self.claimed_for_sends) {
            Ok(chunk) => {
                self.claimed_for_sends += chunk.claimed();
                let buffers = self.keep(chunk);
                self.free.extend(buffers);
            }
            Err(error) => {
                self.max_lent = self.lent;
                let why = match error {
                    Error::LimitReached => {
                        "they have their share of `ulimit -l` (RLIMIT_MEMLOCK); raise it".into()
                    }
                    _ => explain(error).to_string(),
                };
                tracing::warn!(buffers = self.lent, "sends are throttled: {why}");
            }
        }
        !self.free.is_empty()
    }

    fn register_extra(&self, count: usize, holds: usize) -> Result<Chunk> {
        Chunk::extra(&self.memory.pool, &self.path.port, self.size, count, holds)
    }

    fn keep(&mut self, mut chunk: Chunk) -> Vec<Buffer> {
        let buffers = chunk.cut(self.size).into_iter();
        self.memory.chunks.push(chunk);
        buffers
            .map(|Segment { start, key, .. }| Buffer { start, key })
            .collect()
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if !self.path.port.context.is_wedged() {
            // SAFETY: this is its only drop.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

fn explain(error: Error) -> SetupError {
    match error {
        Error::LimitReached => memlock_failure("register more buffers"),
        Error::OutOfMemory => SetupError::new(
            error,
            "the pool of registered buffers is full; raise BLOCK_POOL_GROWTH_SIZE, or lower \
             IB_RX_QUEUE_LEN or IB_SEG_SIZE",
        ),
        _ => SetupError::new(error, format_args!("cannot register buffers: {error}")),
    }
}
