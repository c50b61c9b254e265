//! A queue of byte strings that share one allocation.

use std::collections::VecDeque;

use ucrux_uct::{Error, Result};

/// An empty backlog keeps this much room when it is [trimmed](Backlog::trim).
const KEPT_ROOM: usize = 16 << 10;

/// Each string has a `T`, and a number that counts on from the first ever pushed.
pub(super) struct Backlog<T> {
    /// Each with the position at which its bytes end.
    entries: VecDeque<(T, u64)>,
    bytes: VecDeque<u8>,
    /// The number of the oldest entry, and the position of its first byte.
    first: u64,
    start: u64,
}

impl<T> Default for Backlog<T> {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            bytes: VecDeque::new(),
            first: 0,
            start: 0,
        }
    }
}

impl<T> Backlog<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How much memory its entries take.
    pub(super) fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * size_of::<(T, u64)>()
    }

    /// The numbers of its entries.
    pub(super) fn numbers(&self) -> std::ops::Range<u64> {
        self.first..self.first + self.entries.len() as u64
    }

    /// Sees that a string of `len` bytes can be pushed.
    pub(super) fn reserve(&mut self, len: usize) -> Result<()> {
        (self.bytes.try_reserve(len).and(self.entries.try_reserve(1)))
            .map_err(|_| Error::OutOfMemory)
    }

    /// Appends the string that `parts` make up.
    pub(super) fn push(&mut self, value: T, parts: &[&[u8]]) {
        parts.iter().for_each(|&part| self.bytes.extend(part));
        (self.entries).push_back((value, self.start + self.bytes.len() as u64));
    }

    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        let index = number.checked_sub(self.first)?;
        Some(&mut self.entries.get_mut(index as usize)?.0)
    }

    /// An entry, and its bytes in two parts.
    pub(super) fn get(&self, number: u64) -> Option<(&T, [&[u8]; 2])> {
        let index = number.checked_sub(self.first)? as usize;
        let (value, end) = self.entries.get(index)?;
        let start = index
            .checked_sub(1)
            .map_or(self.start, |it| self.entries[it].1);
        let [start, end] = [start, *end].map(|it| (it - self.start) as usize);
        let (front, back) = self.bytes.as_slices();
        let [in_front, in_back] = [
            start.min(front.len())..end.min(front.len()),
            start.saturating_sub(front.len())..end.saturating_sub(front.len()),
        ];
        Some((value, [&front[in_front], &back[in_back]]))
    }

    /// Drops the entries whose numbers are below `number`.
    pub(super) fn release(&mut self, number: u64) {
        let count = (number.saturating_sub(self.first) as usize).min(self.entries.len());
        if let Some((_, end)) = self.entries.drain(..count).next_back() {
            self.bytes.drain(..(end - self.start) as usize);
            (self.first, self.start) = (self.first + count as u64, end);
        }
    }

    /// Gives back the memory of a burst that is over.
    pub(super) fn trim(&mut self) {
        if self.is_empty() {
            self.bytes.shrink_to(KEPT_ROOM);
            self.entries.shrink_to(KEPT_ROOM / size_of::<(T, u64)>());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_come_back_whole_wherever_they_wrap() {
        let (mut backlog, mut model) = (Backlog::default(), Vec::<Vec<u8>>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let bytes: Vec<_> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
            let (head, rest) = bytes.split_at(random.usize(..=bytes.len()));
            backlog.push(model.len(), &[head, rest]);
            model.push(bytes);
            backlog.release(backlog.numbers().start + random.u64(..3));
            for number in backlog.numbers() {
                let (&index, parts) = backlog.get(number).unwrap();
                assert_eq!((index as u64, &parts.concat()), (number, &model[index]));
            }
            assert!(
                backlog
                    .get(backlog.numbers().start.wrapping_sub(1))
                    .is_none()
            );
        }
    }
}
