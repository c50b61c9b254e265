//! The FIFO's races under loom, and what it makes of bad links.

use std::sync::atomic::AtomicU64;

use loom::{sync::Arc, thread};

use super::*;
use crate::{bell::LastSleep, word::LoomWord};

const ID: AmId = AmId::new(3);

/// Cells of one word. Payloads use relaxed accesses, so a missing ordering shows as a stale value.
struct Words<W> {
    bell: Bell<W>,
    owners: Vec<W>,
    headers: Vec<W>,
    payloads: Vec<W>,
}

impl<W: Word> Cells for Words<W> {
    type Word = W;

    fn bell(&self) -> &Bell<W> {
        &self.bell
    }

    fn owners(&self) -> &[W] {
        &self.owners
    }

    fn header(&self, cell: usize) -> &W {
        &self.headers[cell]
    }
}

impl<W: Word + Default> Words<W> {
    fn new(cells: usize) -> (Self, Reader) {
        let words = || (0..cells).map(|_| W::default()).collect();
        let this = Self {
            bell: Bell::default(),
            owners: words(),
            headers: words(),
            payloads: words(),
        };
        (this, Reader::new(cells))
    }

    fn send(&self, value: u64) -> bool {
        self.claim(0..self.owners.len(), value).is_some_and(|cell| {
            self.payloads[cell].store(value, Relaxed);
            self.publish(cell, Content::Message(ID, 8));
            true
        })
    }

    /// Polls as an interface does. Gives the messages, and whether it would announce room.
    fn poll(&self, reader: &mut Reader) -> (Vec<u64>, bool) {
        if reader.has_lent() {
            reader.free_lent(self);
        }
        if self.bell.is_rung() {
            assert!(reader.take(self, self.bell.answer()));
        }
        let read = |(cell, content): (usize, _)| {
            assert_eq!(content, Content::Message(ID, 8));
            self.payloads[cell].load(Relaxed)
        };
        let announces = reader.must_announce_room();
        let messages = std::iter::from_fn(|| reader.pop()).map(read);
        (messages.collect(), announces)
    }
}

fn loomed(cells: usize) -> (Arc<Words<LoomWord>>, Reader) {
    let (words, reader) = Words::new(cells);
    (Arc::new(words), reader)
}

#[test]
fn loom_each_senders_messages_arrive_whole_once_and_in_order() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let (fifo, mut reader) = loomed(2);
        let senders = [&[1, 2][..], &[10]].map(|values| {
            let fifo = fifo.clone();
            let send_all = move || values.iter().copied().filter(|&it| fifo.send(it)).collect();
            thread::spawn::<_, Vec<u64>>(send_all)
        });
        let mut received = fifo.poll(&mut reader).0;
        received.extend(fifo.poll(&mut reader).0);
        let sent = senders.map(|it| it.join().unwrap());
        received.extend(fifo.poll(&mut reader).0);
        let (first, second): (Vec<_>, Vec<_>) = received.into_iter().partition(|&value| value < 10);
        assert_eq!([first, second], sent);
    });
}

#[test]
fn loom_a_message_wakes_the_receiver() {
    loom::model(|| {
        let (fifo, _) = loomed(1);
        let sender = thread::spawn({
            let fifo = fifo.clone();
            move || fifo.send(1) && fifo.bell.must_wake(&LastSleep::default())
        });
        let sleeps = fifo.bell.fall_asleep(1);
        assert!(sender.join().unwrap() || !sleeps);
    });
}

#[test]
fn loom_a_free_cell_wakes_a_sleeping_sender() {
    loom::model(|| {
        let (fifo, mut reader) = loomed(1);
        assert!(fifo.send(1));
        let sender = thread::spawn({
            let fifo = fifo.clone();
            move || {
                fifo.bell.ask_for_room();
                let _ = fifo.bell.must_wake(&LastSleep::default());
                !fifo.has_free(0..1)
            }
        });
        let announced = [(); 2].map(|()| fifo.poll(&mut reader).1);
        let sleeps = sender.join().unwrap();
        assert!(!sleeps || announced.contains(&true));
    });
}

#[test]
fn a_sender_that_stops_in_mid_write_holds_up_nobody_and_its_cell_comes_back() {
    let (fifo, mut reader) = Words::<AtomicU64>::new(2);
    assert_eq!(fifo.claim(0..2, 7), Some(0));
    assert!(fifo.send(1) && !fifo.send(2));
    assert_eq!(Vec::from_iter(reader.claimed(&fifo)), [(0, 7), (1, 1)]);
    assert!(reader.take(&fifo, fifo.bell.answer()));
    // The second was published before its owner died.
    (0..2).for_each(|cell| _ = reader.reclaim(cell));
    assert_eq!(fifo.poll(&mut reader).0, [1]);
    assert!(fifo.send(2) && !fifo.send(3));
}

#[test]
fn a_link_that_loops_or_leads_outside_ends_the_walk() {
    for link in [1, 3] {
        let (fifo, mut reader) = Words::<AtomicU64>::new(2);
        assert!(fifo.send(1));
        fifo.headers[0].store(Header::new(Content::Nothing, link).0, Relaxed);
        assert!(!reader.take(&fifo, fifo.bell.answer()));
        assert_eq!(reader.taken(), 1);
    }
}
