//! A slot for a user's closure that stays valid whatever the closure does.

use std::cell::Cell;

use ucrux_ucs::defer;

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
    pub(crate) fn was_replaced(&self) -> bool {
        self.replaced.get()
    }

    /// Lends the closure to `call`, if there is one.
    #[inline]
    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut F) -> R) -> Option<R> {
        let taken = std::cell::RefCell::new(Some(self.closure.take()?));
        self.replaced.set(false);
        let _put_back = defer(|| {
            if !self.replaced.get() {
                self.closure.set(taken.take());
            }
        });
        let mut closure = taken.borrow_mut();
        closure.as_deref_mut().map(call)
    }
}
