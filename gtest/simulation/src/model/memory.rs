//! The workers' regions. Each put or atomic writes bytes that no other does, so it is plain whether it
//! has taken effect.

use std::ops::Range;

use ucrux_ucp::{Access, Context, Region};

use super::{
    NodeId, Time,
    connections::{Connections, SideId},
};
use crate::buffers::BYTES;

/// A region starts as a copy of [`BYTES`]. This much of it is never written.
pub(crate) const READ_ONLY: usize = 48 << 10;
const REGION_LEN: usize = 120 << 10;

pub(crate) struct Write {
    pub(crate) side: SideId,
    pub(crate) offset: usize,
    pub(crate) bytes: Vec<u8>,
    pub(crate) started: Time,
    /// Whether a fence has followed it.
    pub(crate) is_fenced: bool,
    /// Whether it is an atomic that may have no effect. It still must not have two.
    pub(crate) may_be_lost: bool,
}

#[derive(Default)]
pub(crate) struct Memory {
    /// By node, with how much of each is given out.
    regions: Vec<(Region, usize)>,
    pub(crate) writes: Vec<Write>,
}

impl Memory {
    pub(crate) fn add_region(&mut self, context: &Context) {
        let region = context.register(
            BYTES[..REGION_LEN].to_vec().into(),
            Access::READ_WRITE_ATOMIC,
        );
        self.regions.push((region.unwrap(), READ_ONLY));
    }

    pub(crate) fn region(&self, node: NodeId) -> &Region {
        &self.regions[node].0
    }

    /// The aligned offset of `len` bytes that nothing else writes, if there are as many left.
    pub(crate) fn reserve(&mut self, node: NodeId, len: usize) -> Option<usize> {
        let used = &mut self.regions[node].1;
        let end = (*used + len + 1).next_multiple_of(8);
        (end <= REGION_LEN).then(|| std::mem::replace(used, end))
    }

    fn read(&self, node: NodeId, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.region(node).read(range.start, &mut bytes).unwrap();
        bytes
    }

    /// The indices of the writes of `side` that `wanted` takes.
    pub(crate) fn writes_of(&self, side: SideId, wanted: impl Fn(&Write) -> bool) -> Vec<usize> {
        let is_wanted =
            |&index: &usize| self.writes[index].side == side && wanted(&self.writes[index]);
        (0..self.writes.len()).filter(is_wanted).collect()
    }

    #[track_caller]
    pub(crate) fn check_applied(&self, writes: &[usize], connections: &Connections) {
        for &index in writes {
            let Write {
                side,
                offset,
                bytes,
                may_be_lost,
                ..
            } = &self.writes[index];
            let found = self.read(connections[*side].remote, *offset..offset + bytes.len());
            assert!(
                found == *bytes || (*may_be_lost && BYTES[*offset..].starts_with(&found)),
                "write {index} of {side:?} has not taken effect"
            );
        }
    }

    /// Checks that every write has taken effect unless it may have failed, and that no other byte has
    /// changed.
    pub(crate) fn check_at_rest(&self, connections: &Connections) {
        for side in connections.ids().filter(|&it| !connections.may_fail(it)) {
            self.check_applied(&self.writes_of(side, |_| true), connections);
        }
        for node in 0..self.regions.len() {
            let mut found = self.read(node, 0..REGION_LEN);
            for write in self
                .writes
                .iter()
                .filter(|it| connections[it.side].remote == node)
            {
                let range = write.offset..write.offset + write.bytes.len();
                found[range.clone()].copy_from_slice(&BYTES[range]);
            }
            assert!(found == BYTES[..REGION_LEN], "a stray write to node {node}");
        }
    }
}
