//! Blocks of the pool that are registered together.
//!
//! The pool would register a whole region at once, which is more than a usual locked-memory limit
//! allows. So it registers nothing, and an interface locks only the blocks that it takes.

use std::ptr::NonNull;

use ucrux_ucs::block_pool::{Block, BlockPool, SizeClass};
use ucrux_uct::{Error, Result};

use super::{
    Segment,
    budget::{Claim, LEAST_SHARE},
};
use crate::verbs::{MemoryRegion, Paging, Port};

pub(super) struct Chunk {
    /// One for each run of adjacent blocks. They are dropped before the blocks.
    regions: Vec<MemoryRegion>,
    /// In the order of their addresses.
    blocks: Vec<Block<()>>,
    /// `None` for buffers that an interface cannot work without.
    claim: Option<Claim>,
}

/// The size of the blocks that hold buffers of `size` bytes, and how many hold `count` of them.
fn blocks_for(size: usize, count: usize) -> (usize, usize) {
    let class = SizeClass::fitting(size).expect("a segment fits the largest block");
    (class.size(), count.div_ceil(class.size() / size))
}

impl Chunk {
    /// Registers the blocks for `count` buffers of `size` bytes, or as many as the pool has left.
    pub(super) fn new(
        pool: &BlockPool<()>,
        port: &Port,
        size: usize,
        count: usize,
    ) -> Result<Self> {
        Self::register(pool, port, blocks_for(size, count))
    }

    /// The same for buffers that an interface can work without. It takes fewer if the budget or the
    /// locked-memory limit allows no more. Their use `holds` so many bytes of the budget already.
    pub(super) fn extra(
        pool: &BlockPool<()>,
        port: &Port,
        size: usize,
        count: usize,
        holds: usize,
    ) -> Result<Self> {
        let (block_size, wanted) = blocks_for(size, count);
        let mut claim = Claim::new(port, wanted * block_size, holds);
        let mut blocks = claim.bytes() / block_size;
        while blocks > 0 {
            match Self::register(pool, port, (block_size, blocks)) {
                // The program holds most of the limit, and may need the rest too.
                Err(Error::LimitReached) => blocks = (blocks / 2).min(LEAST_SHARE / block_size),
                registered => {
                    let mut chunk = registered?;
                    claim.shrink_to(chunk.blocks.len() * block_size);
                    chunk.claim = Some(claim);
                    return Ok(chunk);
                }
            }
        }
        Err(Error::LimitReached)
    }

    fn register(
        pool: &BlockPool<()>,
        port: &Port,
        (block_size, count): (usize, usize),
    ) -> Result<Self> {
        let mut blocks = vec![pool.alloc(block_size)?];
        blocks.extend((1..count).map_while(|_| pool.alloc(block_size).ok()));
        blocks.sort_unstable_by_key(Block::as_ptr);
        let are_adjacent =
            |a: &Block<()>, b: &Block<()>| a.as_ptr().wrapping_add(a.len()) == b.as_ptr();
        let register = |run: &mut [Block<()>]| {
            let start = NonNull::new(run[0].as_mut_ptr()).expect("a block has an address");
            let bytes = NonNull::slice_from_raw_parts(start, run.len() * block_size);
            // SAFETY: the blocks outlive the region, and peers get no rights.
            unsafe { port.register(bytes, 0, Paging::Pinned) }.map_err(|error| error.kind())
        };
        let regions = blocks
            .chunk_by_mut(are_adjacent)
            .map(register)
            .collect::<Result<_>>()?;
        Ok(Self {
            regions,
            blocks,
            claim: None,
        })
    }

    /// Its bytes of the budget.
    pub(super) fn claimed(&self) -> usize {
        self.claim.as_ref().map_or(0, Claim::bytes)
    }

    /// Cuts each block into as many buffers of `size` bytes as fit.
    pub(super) fn cut(&mut self, size: usize) -> Vec<Segment> {
        let mut regions = self.regions.iter().peekable();
        let mut buffers = Vec::new();
        for block in &mut self.blocks {
            let first = block.as_mut_ptr();
            regions.next_if(|region| region.end <= first.addr());
            let (key, len) = (
                regions.peek().expect("every block is registered").lkey,
                size as u32,
            );
            let starts = (0..block.len() / size).map(|index| first.wrapping_add(index * size));
            buffers.extend(starts.map(|start| Segment { start, len, key }));
        }
        buffers
    }
}
