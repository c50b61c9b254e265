//! Writes that later requests overtake, as under adaptive routing.
//!
//! Writes that arrive together are placed newest first, and a read or atomic among them sees none.
//! Replies keep their order, and none leaves before the writes ahead of it are placed.

use super::packet::Packet;
use crate::memory::Dma;

#[derive(Debug, Default)]
pub(crate) struct LateWrites {
    writes: Vec<(Dma, Vec<u8>)>,
    replies: Vec<Packet>,
}

impl LateWrites {
    pub(super) fn add(&mut self, to: Dma, bytes: &[u8]) {
        self.writes.push((to, bytes.to_vec()));
    }

    /// Sends a reply, unless it must wait for a write.
    pub(super) fn reply(&mut self, reply: Packet, outbox: &mut Vec<Packet>) {
        match self.writes.is_empty() {
            true => outbox.push(reply),
            false => self.replies.push(reply),
        }
    }

    pub(super) fn place(&mut self, outbox: &mut Vec<Packet>) {
        for (to, bytes) in self.writes.drain(..).rev() {
            to.write(&bytes);
        }
        outbox.append(&mut self.replies);
    }
}
