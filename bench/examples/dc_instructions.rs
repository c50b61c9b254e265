//! Our half of `scripts/count-instructions`, which explains the method. Its twin for UCX is
//! `scripts/count-instructions-ucx.c`; change both together.

use std::{cell::Cell, env, error::Error, hint::black_box, rc::Rc, thread, time::Duration};

use ucrux::uct::{AmId, Endpoint, Worker};

const ID: AmId = AmId::new(0);
const WARM_UP: u64 = 64;

#[inline(never)]
fn counted_post(endpoint: &Endpoint, header: u64) -> bool {
    endpoint.am_short(ID, header, &[]).is_ok()
}

#[inline(never)]
fn counted_reap(worker: &Worker) -> usize {
    worker.progress()
}

#[inline(never)]
fn start_counting() {
    black_box(());
}

/// Lets the receiver answer, and the adapter finish, so that no polling in vain is counted.
fn settle(receiver: &Worker) {
    while receiver.progress() > 0 {}
    thread::sleep(Duration::from_micros(500));
}

fn main() -> Result<(), Box<dyn Error>> {
    let number = |index| {
        env::args()
            .nth(index)
            .ok_or("usage: dc_instructions MESSAGES BURST")
    };
    let (messages, burst): (u64, u64) = (number(1)?.parse()?, number(2)?.parse()?);
    let context = ucrux::builder().build()?;
    let md = context.open_md("dc_mlx5", "softnic0:1")?;
    let (sender, receiver) = (Worker::new(&context)?, Worker::new(&context)?);
    let (source, target) = (sender.open_iface(&md)?, receiver.open_iface(&md)?);
    let received = Rc::new(Cell::new(0));
    let count = Rc::clone(&received);
    target.set_am_handler(ID, move |_| count.set(count.get() + 1));
    let endpoint = source.connect(target.address())?;

    let mut sent = 0;
    while sent < WARM_UP + messages {
        if sent == WARM_UP {
            start_counting();
        }
        for _ in 0..burst {
            assert!(counted_post(&endpoint, sent), "message {sent} was refused");
            sent += 1;
        }
        while received.get() < sent {
            settle(&receiver);
        }
        loop {
            let events = counted_reap(&sender);
            if source.flush()?.is_ready() {
                break;
            } else if events == 0 {
                settle(&receiver);
            }
        }
    }
    Ok(())
}
