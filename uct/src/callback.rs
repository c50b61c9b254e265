//! A slot for a user's closure that stays valid whatever the closure does.

use std::cell::{Cell, RefCell};

/// A closure may replace or clear itself; that takes effect when it returns.
pub(crate) struct Callback<F: ?Sized> {
    closure: RefCell<Option<Box<F>>>,
    /// What replaces the running closure, if `replaced` is set.
    successor: Cell<Option<Box<F>>>,
    replaced: Cell<bool>,
}

impl<F: ?Sized> Default for Callback<F> {
    fn default() -> Self {
        Self {
            closure: RefCell::new(None),
            successor: Cell::new(None),
            replaced: Cell::new(false),
        }
    }
}

impl<F: ?Sized> Callback<F> {
    pub(crate) fn set(&self, closure: Option<Box<F>>) {
        let is_running = self.closure.try_borrow_mut().is_err();
        self.replaced.set(is_running);
        drop(match is_running {
            true => self.successor.replace(closure),
            false => self.closure.replace(closure),
        });
    }

    /// Lends the closure to `call`, if there is one and it is not running.
    #[inline(always)]
    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut F) -> R) -> Option<R> {
        let _afterwards = Afterwards(self);
        self.closure.try_borrow_mut().ok()?.as_deref_mut().map(call)
    }

    #[cold]
    fn install_successor(&self) {
        self.set(self.successor.take());
    }
}

/// Carries out a replacement, even if the closure panics.
struct Afterwards<'a, F: ?Sized>(&'a Callback<F>);

impl<F: ?Sized> Drop for Afterwards<'_, F> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.replaced.get() {
            self.0.install_successor();
        }
    }
}
