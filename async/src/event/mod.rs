//! Events that any thread can wait for, and a handler that runs their callbacks.
//!
//! An [`Event`] is *queued*, then *submitted*, then *complete*. Whoever does the work moves it on
//! with its [`Trigger`]. Callbacks can be put on the last two states, and an [`EventHandler`] runs
//! them, so that a slow callback never holds up the work.
//!
//! ```
//! use std::sync::mpsc;
//! use ucrux_async::event::{EventHandler, EventSettings};
//!
//! let handler = EventHandler::new(&EventSettings::default());
//! let (event, trigger) = handler.event();
//! let (tell, told) = mpsc::channel();
//! event.on_complete(move |event| tell.send(event.take()).unwrap());
//!
//! trigger.complete(Ok(()), 42);
//! assert_eq!(told.recv(), Ok(Some(42)));
//! ```

mod handler;
mod spares;
mod state;
#[cfg(test)]
mod tests;

pub use handler::EventHandler;
pub(crate) use spares::Spares;
pub(crate) use state::{Abandon, Home};
pub use state::{Event, State, Trigger};

ucrux_config::settings! {
    /// Event handler
    pub struct EventSettings in ["EVENT_"] {
        /// Whether a thread runs the callbacks of events. Without it, the program must call the
        /// handler's `process`.
        thread: bool = "y";
    }
}

impl Default for EventSettings {
    fn default() -> Self {
        let defaults = ucrux_config::Config::default();
        defaults.read().expect("the defaults are valid")
    }
}
