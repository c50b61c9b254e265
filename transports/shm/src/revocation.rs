//! What every way of revoking a region ends with.

use std::{
    thread,
    time::{Duration, Instant},
};

use ucrux_uct::Error;

/// Waits until peers `have_finished` the accesses that were under way; `Busy` after a second.
pub(crate) fn wait_for_peers(mut have_finished: impl FnMut() -> bool) -> Result<(), Error> {
    let mut since = None;
    while !have_finished() {
        if since.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(1) {
            return Err(Error::Busy);
        }
        thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}
