//! A piece of a zero-copy operation names registered memory, and so cannot outlive its region.

use ucrux::uct::{AmId, Endpoint, Region};

fn send_after_release(endpoint: &Endpoint, region: Region) {
    let piece = region.iov(..).unwrap();
    drop(region);
    let _ = endpoint.am_zcopy(AmId::new(0), &[], &[piece], None);
}

fn main() {}
