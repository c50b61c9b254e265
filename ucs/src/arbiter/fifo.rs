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
    front: Option<T>,
    back: Option<T>,
}

impl<T: Element> Default for Fifo<T> {
    fn default() -> Self {
        Self {
            front: None,
            back: None,
        }
    }
}

impl<T: Element> Fifo<T> {
    /// Whether the queue holds nothing.
    pub fn is_empty(&self) -> bool {
        self.front.is_none()
    }

    /// Adds `element` after all others.
    pub fn push_back(&mut self, element: T) {
        match self.back.replace(element.clone()) {
            Some(last) => last.link().0.set(Some(element)),
            None => self.front = Some(element),
        }
    }

    /// Adds `element` before all others.
    pub fn push_front(&mut self, element: T) {
        self.back.get_or_insert_with(|| element.clone());
        element.link().0.set(self.front.take());
        self.front = Some(element);
    }
}

impl<T: Element> Iterator for Fifo<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let element = self.front.take()?;
        self.front = element.link().0.take();
        if self.front.is_none() {
            self.back = None;
        }
        Some(element)
    }
}

impl<T: Element> Drop for Fifo<T> {
    fn drop(&mut self) {
        // Unlinking one by one keeps a long queue from being dropped recursively.
        self.for_each(drop);
    }
}
