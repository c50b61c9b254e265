//! A handler's bytes lie in a receive buffer, which is used again when the handler returns.

use ucrux::{ucp, uct};

fn protocol_layer(worker: &ucp::Worker) {
    let mut kept = Vec::new();
    worker.set_am_handler(0, move |message| kept.push(message));
}

fn transport_layer(iface: &uct::Iface) {
    let mut kept: Vec<&[u8]> = Vec::new();
    iface.set_am_handler(uct::AmId::new(0), move |message| kept.push(&message));
}

fn main() {}
