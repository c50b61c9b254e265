//! Lists whose links lie in their elements, so that an element changes lists without moving.
#![allow(unsafe_code)]

use std::{
    hint::cold_path,
    marker::PhantomData,
    mem,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

/// A value, with room for the links of one list.
pub(crate) struct Node<T> {
    next: Option<NonNull<Self>>,
    /// Meaningless for the first of a list.
    previous: Option<NonNull<Self>>,
    value: T,
}

impl<T> Node<T> {
    fn new(value: T) -> Box<Self> {
        let (next, previous) = (None, None);
        Box::new(Self {
            next,
            previous,
            value,
        })
    }
}

impl<T: Default> Node<T> {
    #[cold]
    fn blank() -> Box<Self> {
        Self::new(T::default())
    }
}

impl<T> Deref for Node<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Node<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// A queue that owns its nodes.
pub(crate) struct List<T> {
    first: Option<NonNull<Node<T>>>,
    /// Meaningless while the list is empty.
    last: Option<NonNull<Node<T>>>,
    owned: PhantomData<Box<Node<T>>>,
}

impl<T> Default for List<T> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            first: None,
            last: None,
            owned: PhantomData,
        }
    }
}

impl<T> List<T> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// Moves the nodes to a new list.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        Self {
            first: self.first.take(),
            last: self.last,
            owned: PhantomData,
        }
    }

    /// Appends `node`, and returns where it is.
    #[inline(always)]
    pub(crate) fn push_back(&mut self, mut node: Box<Node<T>>) -> NonNull<Node<T>> {
        node.next = None;
        let node = NonNull::from(Box::leak(node));
        if self.is_empty() {
            self.first = Some(node);
        } else {
            // SAFETY: a list that is not empty has a last node, and both nodes are the list's.
            unsafe {
                (*self.last.unwrap_unchecked().as_ptr()).next = Some(node);
                (*node.as_ptr()).previous = self.last;
            }
        }
        self.last = Some(node);
        node
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<Box<Node<T>>> {
        // SAFETY: the node came from a box, and leaves the list here.
        let node = unsafe { Box::from_raw(self.first?.as_ptr()) };
        self.first = node.next;
        Some(node)
    }

    /// Like [`push_back`](Self::push_back), and lends the value.
    #[inline(always)]
    pub(crate) fn push_back_mut(&mut self, node: Box<Node<T>>) -> &mut T {
        // SAFETY: the list owns the node, and is borrowed.
        unsafe { self.push_back(node).as_mut() }
    }

    #[inline(always)]
    pub(crate) fn front_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the list owns the node, and is borrowed.
        Some(unsafe { self.first?.as_mut() })
    }

    #[inline(always)]
    pub(crate) fn pop_front_if(
        &mut self,
        accept: impl FnOnce(&mut T) -> bool,
    ) -> Option<Box<Node<T>>> {
        let mut first = self.first?;
        // SAFETY: the node came from a box, and is the list's until it leaves here.
        unsafe {
            accept(first.as_mut()).then(|| {
                self.first = first.as_ref().next;
                Box::from_raw(first.as_ptr())
            })
        }
    }

    /// Where each node is, and its value, from first to last.
    #[inline(always)]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (NonNull<Node<T>>, &T)> + Clone {
        let mut next = self.first;
        std::iter::from_fn(move || {
            let place = next?;
            // SAFETY: the list owns the node, and is borrowed.
            let node = unsafe { place.as_ref() };
            next = node.next;
            Some((place, &node.value))
        })
    }

    /// # Safety
    ///
    /// `node` must be in this list.
    #[inline(always)]
    pub(crate) unsafe fn remove(&mut self, node: NonNull<Node<T>>) -> Box<Node<T>> {
        // SAFETY: the node and its neighbours are the list's, and all but the first have a previous.
        unsafe {
            let Node { next, previous, .. } = *node.as_ptr();
            if self.first == Some(node) {
                self.first = next;
            } else {
                cold_path();
                (*previous.unwrap_unchecked().as_ptr()).next = next;
                match next {
                    Some(next) => (*next.as_ptr()).previous = previous,
                    None => self.last = previous,
                }
            }
            Box::from_raw(node.as_ptr())
        }
    }

    /// Takes its node if it has only one, and `accept` agrees.
    #[inline(always)]
    pub(crate) fn take_only_if(&mut self, accept: impl FnOnce(&T) -> bool) -> Option<Box<Node<T>>> {
        // SAFETY: the list owns the node, and is borrowed.
        let first = unsafe { self.first?.as_ref() };
        if first.next.is_some() || !accept(first) {
            return None;
        }
        self.pop_front()
    }

    /// Finds the first value that `is_match`, and removes it if `accept` then agrees.
    #[inline(always)]
    pub(crate) fn remove_first_if(
        &mut self,
        is_match: impl Fn(&T) -> bool,
        accept: impl FnOnce(&mut T) -> bool,
    ) -> Option<Box<Node<T>>> {
        let mut place = self.first?;
        // SAFETY: the nodes are this list's, which is borrowed.
        unsafe {
            // The first is tried apart, so that a match with it takes no jump.
            if !is_match(place.as_ref()) {
                cold_path();
                place = place.as_ref().next?;
                while !is_match(place.as_ref()) {
                    place = place.as_ref().next?;
                }
            }
            if !accept(place.as_mut()) {
                cold_path();
                return None;
            }
            Some(self.remove(place))
        }
    }

    /// Takes nodes off the front for as long as it is iterated.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Box<Node<T>>> {
        std::iter::from_fn(|| self.pop_front())
    }
}

impl<T> Drop for List<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_empty() {
            self.drain().for_each(drop);
        }
    }
}

/// Nodes that are not in use. It always has one, the *next*, so filling that calls nothing.
pub(crate) struct Pool<T> {
    /// It owns the rest through its link.
    next: Box<Node<T>>,
}

impl<T: Default> Default for Pool<T> {
    fn default() -> Self {
        let next = Node::blank();
        Self { next }
    }
}

impl<T: Default> Pool<T> {
    #[inline(always)]
    pub(crate) fn next(&mut self) -> &mut T {
        &mut self.next
    }

    #[inline(always)]
    pub(crate) fn take_next(&mut self) -> Box<Node<T>> {
        (self.try_take()).unwrap_or_else(|| mem::replace(&mut self.next, Node::blank()))
    }

    /// Like [`take_next`](Self::take_next), unless that would allocate.
    #[inline(always)]
    pub(crate) fn try_take(&mut self) -> Option<Box<Node<T>>> {
        // SAFETY: `put` made the link from a box, and the node that has it leaves the pool here.
        let following = unsafe { Box::from_raw(self.next.next?.as_ptr()) };
        Some(mem::replace(&mut self.next, following))
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, node: Box<Node<T>>) {
        let following = mem::replace(&mut self.next, node);
        self.next.next = Some(Box::leak(following).into());
    }
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        let (first, last, owned) = (self.next.next, None, PhantomData);
        drop(List { first, last, owned });
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use super::*;

    #[test]
    fn a_list_keeps_order_under_removals_and_drops_each_value_once() {
        let mut list = List::<(i32, Rc<()>)>::default();
        let (mut model, token) = (VecDeque::new(), Rc::new(()));
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..2000 {
            match random.u8(..4) {
                0 => assert_eq!(list.pop_front().map(|node| node.0), model.pop_front()),
                1 if !model.is_empty() => {
                    let index = random.usize(..model.len());
                    let (node, _) = list.iter().nth(index).unwrap();
                    // SAFETY: it was just found in the list.
                    let node = unsafe { list.remove(node) };
                    assert_eq!(Some(node.0), model.remove(index));
                }
                _ => {
                    list.push_back(Node::new((step, Rc::clone(&token))));
                    model.push_back(step);
                }
            }
            assert!(list.iter().map(|(_, value)| &value.0).eq(&model));
        }
        drop(list);
        assert_eq!(Rc::strong_count(&token), 1);
    }
}
