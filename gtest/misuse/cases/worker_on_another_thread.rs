//! A worker has no locks, so it and its endpoints stay on one thread.

use ucrux::{ucp, uct};

fn send_to_thread(_: impl Send) {}

fn protocol_layer(worker: ucp::Worker) {
    send_to_thread(worker);
}

fn transport_layer(worker: uct::Worker) {
    send_to_thread(worker);
}

fn main() {}
