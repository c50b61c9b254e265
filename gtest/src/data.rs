//! Test data, and records of what callbacks saw.

use std::{cell::RefCell, rc::Rc};

use ucrux::uct::Memory;

/// `len` bytes that depend only on `seed` and their position.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.truncate(len);
    bytes
}

/// Telling sizes up to `limit`, or up to 256 KiB if that is less: all the small ones, those
/// around each power of two, and the last two.
pub fn sizes(limit: usize) -> Vec<usize> {
    let limit = limit.min(256 << 10);
    let around_powers = (7..18).flat_map(|power| (1 << power) - 1..=(1 << power) + 1);
    let last = limit.saturating_sub(1)..=limit;
    let below = (0..=66)
        .chain(around_powers)
        .filter(|size| size < last.start());
    below.chain(last.clone()).collect()
}

/// A copy of all of `memory`.
pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

/// A list that callbacks append to. Clones share it.
#[derive(Debug)]
pub struct Log<T>(Rc<RefCell<Vec<T>>>);

impl<T> Log<T> {
    /// An empty list.
    pub fn new() -> Self {
        Self(Rc::default())
    }

    /// Appends `entry`.
    pub fn push(&self, entry: T) {
        self.0.borrow_mut().push(entry);
    }

    /// A closure that appends its argument.
    pub fn sink(&self) -> impl FnMut(T) + use<T> {
        let log = self.clone();
        move |entry| log.push(entry)
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        self.0.borrow().len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Removes the entries and returns them.
    pub fn take(&self) -> Vec<T> {
        self.0.take()
    }
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}
