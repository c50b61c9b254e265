//! A slot for a user's closure that stays valid whatever the closure does.

use std::cell::Cell;

/// The closure is out of the slot while it runs, so it may replace or clear itself; that takes
/// effect when it returns.
pub(crate) struct Callback<F: ?Sized> {
    closure: Cell<Option<Box<F>>>,
    replaced: Cell<bool>,
}

impl<F: ?Sized> Default for Callback<F> {
    fn default() -> Self {
        Self {
            closure: Cell::new(None),
            replaced: Cell::new(false),
        }
    }
}

impl<F: ?Sized> Callback<F> {
    pub(crate) fn set(&self, closure: Option<Box<F>>) {
        self.replaced.set(true);
        drop(self.closure.replace(closure));
    }

    /// Whether [`set`](Self::set) was called since the running closure was taken out.
    #[inline]
    pub(crate) fn replaced(&self) -> &Cell<bool> {
        &self.replaced
    }

    /// Lends the closure to `call`, if there is one.
    #[inline(always)]
    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut F) -> R) -> Option<R> {
        let closure = Some(self.closure.take()?);
        self.replaced.set(false);
        let mut running = Running {
            slot: self,
            closure,
        };
        running.closure.as_deref_mut().map(call)
    }
}

/// Puts the closure back, even if it panics.
struct Running<'a, F: ?Sized> {
    slot: &'a Callback<F>,
    closure: Option<Box<F>>,
}

impl<F: ?Sized> Drop for Running<'_, F> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.slot.replaced.get() {
            self.slot.closure.set(self.closure.take());
        }
    }
}
