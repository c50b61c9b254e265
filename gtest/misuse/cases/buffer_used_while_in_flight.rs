//! An operation owns its buffer until its completion gives it back.

use ucrux::ucp::{Endpoint, Notify, Worker};

fn change_while_sending(endpoint: &Endpoint, mut bytes: Vec<u8>) {
    let _ = endpoint.send(7, bytes, Notify::none());
    bytes.clear();
}

fn read_while_receiving(worker: &Worker, bytes: Vec<u8>) -> u8 {
    let _ = worker.recv(7, bytes, Notify::none());
    bytes[0]
}

fn main() {}
