//! One test between a client and a server, or within one process.
//!
//! The client sends its [`Params`] over a control connection. Each side then calls the test's
//! entry in [`TESTS`], which connects a transport and hands its loop to the session. A new family
//! of tests needs a module like `uct`, and a line in that table for each test.

mod app;
mod catalog;
mod clock;
mod control;
mod laps;
mod listener;
mod memory;
mod params;
mod recorder;
mod session;
mod ucp;
mod uct;

pub use catalog::{TESTS, Test};
pub use listener::Server;
pub use memory::MemoryTypes;
pub use params::{Layout, Params};
pub use recorder::{Report, Speed};
use ucrux::uct::Context;

use crate::Result;
use control::{Channel, Frame};
use session::{Role, Session};

/// Receives a report each second, and the final one. An error ends the test.
pub type Observer<'a> = &'a mut dyn FnMut(&Report) -> Result<()>;

/// Runs a test within this process, on an interface that is connected to itself.
pub fn run_loopback(context: &Context, params: &Params, observer: Observer<'_>) -> Result<()> {
    Session::new(context, params, Role::Loopback, None)?.run(observer)
}

/// Runs a test against the [`Server`] at `host` and `port`.
pub fn run_client(
    context: &Context,
    params: &Params,
    (host, port): (&str, u16),
    observer: Observer<'_>,
) -> Result<()> {
    params.validate()?;
    let channel = Channel::connect(host, port)?;
    channel.send(&Frame::Hello(params.clone()))?;
    Session::new(context, params, Role::Client, Some(channel))?.run(observer)
}
