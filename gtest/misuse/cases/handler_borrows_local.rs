//! A handler stays installed after the function that set it has returned.

use ucrux::ucp::Worker;

fn count_messages(worker: &Worker) {
    let mut count = 0;
    worker.set_am_handler(0, |_| count += 1);
}

fn main() {}
