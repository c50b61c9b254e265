//! Work that must happen even when a callback panics.

/// Runs `action` when the returned guard goes out of scope.
#[inline]
pub fn defer<F: FnOnce()>(action: F) -> Deferred<F> {
    Deferred(Some(action))
}

/// The guard that [`defer`] returns.
#[derive(Debug)]
#[must_use = "dropping the guard runs the action"]
pub struct Deferred<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Deferred<F> {
    /// Drops the action without running it.
    #[inline]
    pub fn cancel(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for Deferred<F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(action) = self.0.take() {
            action();
        }
    }
}
