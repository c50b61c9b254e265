//! A round-robin queue of small integers.

/// Marks an index that is not in the queue.
const ABSENT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Neighbours {
    previous: u32,
    next: u32,
}

/// A queue of distinct indices with constant-time removal from anywhere.
///
/// It allocates only when it meets an index beyond those reserved.
#[derive(Debug, Default)]
pub struct RoundRobin {
    /// A circular list, so the back is the front's predecessor.
    links: Vec<Neighbours>,
    front: Option<u32>,
}

impl RoundRobin {
    /// Makes room for `index` and all below it.
    pub fn reserve(&mut self, index: u32) {
        let absent = Neighbours {
            previous: ABSENT,
            next: ABSENT,
        };
        if self.links.len() <= index as usize {
            self.links.resize(index as usize + 1, absent);
        }
    }

    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.front.is_none()
    }

    /// Whether `index` waits.
    pub fn contains(&self, index: u32) -> bool {
        let link = self.links.get(index as usize);
        link.is_some_and(|link| link.next != ABSENT)
    }

    /// Whose turn it is.
    pub fn front(&self) -> Option<u32> {
        self.front
    }

    /// Gives `index` the last turn, unless it waits already.
    pub fn push_back(&mut self, index: u32) {
        if self.contains(index) {
            return;
        }
        self.reserve(index);
        let next = *self.front.get_or_insert(index);
        let previous = if next == index {
            index
        } else {
            self.links[next as usize].previous
        };
        self.links[index as usize] = Neighbours { previous, next };
        self.links[previous as usize].next = index;
        self.links[next as usize].previous = index;
    }

    /// Gives `index` the first turn, wherever it was.
    pub fn push_front(&mut self, index: u32) {
        self.remove(index);
        self.push_back(index);
        self.front = Some(index);
    }

    /// Takes the first turn.
    pub fn pop_front(&mut self) -> Option<u32> {
        let front = self.front?;
        self.remove(front);
        Some(front)
    }

    /// Takes `index` out, if it waits.
    pub fn remove(&mut self, index: u32) {
        if !self.contains(index) {
            return;
        }
        let Neighbours { previous, next } = self.links[index as usize];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        self.links[index as usize].next = ABSENT;
        if self.front == Some(index) {
            self.front = (next != index).then_some(next);
        }
    }
}
