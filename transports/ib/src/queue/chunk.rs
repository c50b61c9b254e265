//! Blocks of the pool that are registered together.
//!
//! The pool would register a whole region at once, which is more than a usual locked-memory limit
//! allows. So it registers nothing, and an interface locks only the blocks that it takes.

use std::ptr::NonNull;

use ucrux_rdma_core_sys::ibv_mr;
use ucrux_ucs::block_pool::{Block, BlockPool, SizeClass};
use ucrux_uct::Result;

use super::Segment;
use crate::verbs::{Owned, Port};

pub(super) struct Chunk {
    /// One for each run of adjacent blocks. They are dropped before the blocks.
    regions: Vec<Owned<ibv_mr>>,
    /// In the order of their addresses.
    blocks: Vec<Block<()>>,
}

impl Chunk {
    /// Registers the blocks for `count` buffers of `size` bytes, or as many as the pool has left.
    pub(super) fn new(
        pool: &BlockPool<()>,
        port: &Port,
        size: usize,
        count: usize,
    ) -> Result<Self> {
        let block_size = SizeClass::fitting(size)
            .expect("a segment fits the largest block")
            .size();
        let mut blocks = vec![pool.alloc(size)?];
        blocks.extend((1..count.div_ceil(block_size / size)).map_while(|_| pool.alloc(size).ok()));
        blocks.sort_unstable_by_key(Block::as_ptr);
        let are_adjacent =
            |a: &Block<()>, b: &Block<()>| a.as_ptr().wrapping_add(a.len()) == b.as_ptr();
        let register = |run: &mut [Block<()>]| {
            let start = NonNull::new(run[0].as_mut_ptr()).expect("a block has an address");
            // SAFETY: the blocks outlive the region, and peers get no rights.
            unsafe { port.register(start, run.len() * block_size, 0) }.map_err(|error| error.kind())
        };
        let regions = blocks
            .chunk_by_mut(are_adjacent)
            .map(register)
            .collect::<Result<_>>()?;
        Ok(Self { regions, blocks })
    }

    /// Cuts each block into as many buffers of `size` bytes as fit.
    pub(super) fn cut(&mut self, size: usize) -> Vec<Segment> {
        // SAFETY: the regions are live.
        let mut regions = self
            .regions
            .iter()
            .map(|it| unsafe { *it.as_ptr() })
            .peekable();
        let mut buffers = Vec::new();
        for block in &mut self.blocks {
            let first = block.as_mut_ptr();
            regions.next_if(|region| region.addr.addr() + region.length <= first.addr());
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
