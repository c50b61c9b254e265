//! The buffers that a connection holds while it has bytes to send or to parse.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use ucrux_ucs::block_pool::{Block, BlockPool};
use ucrux_uct::{Error, Result};

/// The length of every buffer.
pub(crate) const CAPACITY: usize = 64 << 10;

/// How many free buffers an interface keeps, which spares sends the pool's lock.
const SPARES: usize = 8;

/// [`CAPACITY`] bytes that stay in place when this moves.
pub(crate) enum Buffer {
    Pooled(Block<()>),
    /// Receiving and replying must go on when the pool is dry, or peers could deadlock.
    Unpooled(Vec<u8>),
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Pooled(block) => block,
            Self::Unpooled(bytes) => bytes,
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pooled(block) => block,
            Self::Unpooled(bytes) => bytes,
        }
    }
}

/// One interface's supply of buffers.
pub(crate) struct Buffers {
    pool: Arc<BlockPool<()>>,
    spare: Vec<Buffer>,
    /// Done with, but for the messages in them that handlers have yet to see.
    retired: Vec<Buffer>,
    pub(crate) in_use: u64,
    pub(crate) unpooled: u64,
}

impl Buffers {
    pub(crate) fn new(pool: Arc<BlockPool<()>>) -> Self {
        Self {
            pool,
            spare: Vec::with_capacity(SPARES),
            retired: Vec::with_capacity(SPARES),
            in_use: 0,
            unpooled: 0,
        }
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Result<Buffer> {
        let buffer = self.spare.pop().map_or_else(|| self.allocate(), Ok)?;
        self.in_use += 1;
        Ok(buffer)
    }

    #[cold]
    fn allocate(&mut self) -> Result<Buffer> {
        // Every buffer may come to be retired, and that must not fail.
        let room = self.retired.try_reserve(self.in_use as usize + 1);
        room.map_err(|_| Error::OutOfMemory)?;
        if let Ok(block) = self.pool.alloc(CAPACITY) {
            return Ok(Buffer::Pooled(block));
        }
        let mut bytes = Vec::new();
        (bytes.try_reserve_exact(CAPACITY)).map_err(|_| Error::OutOfMemory)?;
        bytes.resize(CAPACITY, 0);
        self.unpooled += 1;
        Ok(Buffer::Unpooled(bytes))
    }

    #[inline]
    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        self.in_use -= 1;
        if self.spare.len() < SPARES {
            self.spare.push(buffer);
        }
    }

    /// Takes a buffer back, and leaves its bytes alone until [`recycle`](Self::recycle).
    #[inline]
    pub(crate) fn retire(&mut self, buffer: Buffer) {
        self.retired.push(buffer);
    }

    #[inline]
    pub(crate) fn recycle(&mut self) {
        while let Some(buffer) = self.retired.pop() {
            self.give_back(buffer);
        }
    }
}
