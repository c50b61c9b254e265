//! A queue whose entries are built, used and dropped where they lie.
//!
//! A `VecDeque` builds an entry on the stack and then copies it, with wide loads that must wait for
//! the narrow stores before them. That costs more than the rest of a short message.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};

pub(crate) struct Fifo<T> {
    /// Zero or a power of two of them. Those from `head` up to `tail`, wrapping, are initialized.
    slots: Box<[MaybeUninit<T>]>,
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            slots: Box::default(),
            head: 0,
            tail: 0,
        }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// # Safety
    ///
    /// There must be slots.
    #[inline(always)]
    unsafe fn slot(&mut self, position: usize) -> &mut MaybeUninit<T> {
        let index = position & (self.slots.len() - 1);
        // SAFETY: the mask keeps the index below the length.
        unsafe { self.slots.get_unchecked_mut(index) }
    }

    #[inline(always)]
    pub(crate) fn push_with(&mut self, build: impl FnOnce() -> T) -> &mut T {
        // Code to drop it if `grow` panics would pin what it holds to the stack.
        let build = ManuallyDrop::new(build);
        if self.len() == self.slots.len() {
            self.grow();
        }
        let (position, entry) = (self.tail, ManuallyDrop::into_inner(build)());
        self.tail = position.wrapping_add(1);
        // SAFETY: there is a free slot.
        unsafe { self.slot(position) }.write(entry)
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, entry: T) {
        self.push_with(|| entry);
    }

    #[cold]
    fn grow(&mut self) {
        let (len, mut slots) = (
            self.len(),
            Box::new_uninit_slice((2 * self.slots.len()).max(16)),
        );
        for (slot, entry) in slots.iter_mut().zip(self.drain()) {
            slot.write(entry);
        }
        (self.slots, self.head, self.tail) = (slots, 0, len);
    }

    #[inline(always)]
    pub(crate) fn front_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the first of some entries is initialized.
        (!self.is_empty()).then(|| unsafe { self.slot(self.head).assume_init_mut() })
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        // SAFETY: the entry is initialized, and no longer counted.
        self.vacate().map(|slot| unsafe { slot.assume_init_read() })
    }

    pub(crate) fn pop_back(&mut self) -> Option<T> {
        (!self.is_empty()).then(|| {
            self.tail = self.tail.wrapping_sub(1);
            // SAFETY: the last of some entries is initialized, and no longer counted.
            unsafe { self.slot(self.tail).assume_init_read() }
        })
    }

    #[inline(always)]
    pub(crate) fn drop_front(&mut self) {
        if let Some(slot) = self.vacate() {
            // SAFETY: the entry is initialized, and no longer counted.
            unsafe { slot.assume_init_drop() };
        }
    }

    /// Removes the first entry without dropping it.
    #[inline(always)]
    pub(crate) fn forget_front(&mut self) {
        self.vacate();
    }

    #[inline(always)]
    fn vacate(&mut self) -> Option<&mut MaybeUninit<T>> {
        let position = self.head;
        (!self.is_empty()).then(|| {
            self.head = position.wrapping_add(1);
            // SAFETY: there was an entry.
            unsafe { self.slot(position) }
        })
    }

    pub(crate) fn pop_front_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        wanted(self.front_mut()?).then(|| self.pop_front())?
    }

    /// Takes entries out for as long as it is iterated.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.pop_front())
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        self.drain().for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use super::Fifo;

    #[test]
    fn keeps_order_while_it_wraps_and_grows_and_drops_each_entry_once() {
        let (mut fifo, mut model, token) = (Fifo::default(), VecDeque::new(), Rc::new(()));
        for step in 0..1000 {
            match step % 7 {
                1 => assert_eq!(fifo.pop_front().map(|(step, _)| step), model.pop_front()),
                5 => assert_eq!(fifo.pop_back().map(|(step, _)| step), model.pop_back()),
                3 => {
                    fifo.drop_front();
                    model.pop_front();
                }
                _ => {
                    fifo.push_back((step, Rc::clone(&token)));
                    model.push_back(step);
                }
            }
            assert_eq!(
                (fifo.len(), Rc::strong_count(&token) - 1),
                (model.len(), model.len())
            );
        }
        drop(fifo);
        assert_eq!(Rc::strong_count(&token), 1);
    }
}
