//! A sender outruns its receiver and, instead of spinning, queues a request that carries on whenever
//! there is room: `cargo run --example back_pressure`.

use std::{cell::Cell, rc::Rc};

use ucrux::uct::{AmId, EndpointRef, Error, Pending, Step, Worker};

const NUMBERED: AmId = AmId::new(0);
const TOTAL: u64 = 10_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = ucrux::builder().build()?;
    let worker = Worker::new(&context)?;
    let iface = worker.open_iface(&context.open_md("self", "memory")?)?;
    let endpoint = iface.connect(iface.address())?;

    let received = Rc::new(Cell::new(0));
    let count = Rc::clone(&received);
    iface.set_am_handler(NUMBERED, move |message| {
        let (number, _payload) = message.split_header().expect("a short message");
        assert_eq!(number, count.get(), "messages keep their order");
        count.set(number + 1);
    });

    // Send directly for as long as there is room.
    let mut next = 0;
    assert_eq!(send_from(&mut next, &endpoint), Err(Error::NoResource));
    println!("the transport was full after {next} messages");

    // The request runs inside `progress`, and stays first in its queue until it is done.
    let request = Pending::new(move |endpoint| match send_from(&mut next, endpoint) {
        Ok(()) => Step::Done,
        Err(Error::NoResource) => Step::Blocked,
        Err(error) => panic!("the endpoint ended: {error}"),
    });
    endpoint.pending_add(&request)?;

    while received.get() < TOTAL {
        worker.progress();
    }
    println!("all {TOTAL} arrived, in order");
    Ok(())
}

/// Sends the remaining messages, or as many as fit.
fn send_from(next: &mut u64, endpoint: &EndpointRef) -> Result<(), Error> {
    while *next < TOTAL {
        endpoint.am_short(NUMBERED, *next, &[0; 56])?;
        *next += 1;
    }
    Ok(())
}
