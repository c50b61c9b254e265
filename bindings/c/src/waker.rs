//! Waking a worker from another thread.

use ucrux::uct::WakeHandle;

use crate::{
    arguments::given,
    status::{call, destroy, ucrux_status},
};

/// Wakes a worker of either layer, from any thread. It may outlive the worker.
pub struct ucrux_waker(pub(crate) WakeHandle);

/// Ends the worker's sleep or, if it is awake, prevents its next one.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_waker_wake(waker: Option<&ucrux_waker>) -> ucrux_status {
    call(|| {
        given(waker, "waker")?.0.wake();
        Ok(())
    })
}

/// Destroys the waker.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_waker_destroy(waker: Option<Box<ucrux_waker>>) {
    destroy(waker);
}
