//! A queue whose elements carry their own links, so that queuing allocates nothing.

use std::{cell::Cell, fmt};

/// A cheaply cloned handle to a node with an embedded [`Link`].
///
/// A node may be in one [`Fifo`] at a time.
pub trait Element: Clone {
    /// The node's link.
    fn link(&self) -> &Link<Self>;
}

/// The part of a node that a [`Fifo`] owns.
pub struct Link<T>(Cell<Option<T>>);

impl<T> Default for Link<T> {
    fn default() -> Self {
        Self(Cell::new(None))
    }
}

impl<T> fmt::Debug for Link<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Link")
    }
}

/// A first-in, first-out queue. Iterating takes elements from the front.
#[derive(Debug)]
pub struct Fifo<T: Element> {
    /// It links to the front, so that a queue takes one word: there may be millions.
    back: Option<T>,
}

impl<T: Element> Default for Fifo<T> {
    fn default() -> Self {
        Self { back: None }
    }
}

impl<T: Element> Fifo<T> {
    /// Whether the queue holds nothing.
    pub fn is_empty(&self) -> bool {
        self.back.is_none()
    }

    /// Adds `element` after all others.
    pub fn push_back(&mut self, element: T) {
        self.push_front(element.clone());
        self.back = Some(element);
    }

    /// Adds `element` before all others.
    pub fn push_front(&mut self, element: T) {
        let back = self.back.get_or_insert_with(|| element.clone());
        if let Some(second) = back.link().0.replace(Some(element.clone())) {
            element.link().0.set(Some(second));
        }
    }
}

impl<T: Element> Iterator for Fifo<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let back = self.back.as_ref()?;
        let front = back.link().0.take()?;
        match front.link().0.take() {
            Some(second) => back.link().0.set(Some(second)),
            // It was the back too, whose link was just taken.
            None => self.back = None,
        }
        Some(front)
    }
}

impl<T: Element> Drop for Fifo<T> {
    fn drop(&mut self) {
        // The links form a cycle, which would keep every element alive.
        self.for_each(drop);
    }
}
