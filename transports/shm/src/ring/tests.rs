//! The ring against a queue, and its races under loom.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering},
};

use loom::{
    sync::{Arc, atomic::fence},
    thread,
};
use proptest::{prelude::*, test_runner::RngSeed};
use ucrux_uct::AmId;

use super::{
    record::{HEADER, encode},
    *,
};
use crate::{
    bell::{Bell, LastSleep},
    word::{LoomWord, Word},
};

const ID: AmId = AmId::new(3);

/// A ring in words. Payloads use relaxed accesses, so a missing ordering shows as a stale value.
struct Words<W> {
    geometry: Geometry,
    control: Control<W>,
    records: Vec<W>,
}

impl<W: Word + Default> Words<W> {
    fn new(capacity: u32, max_message: u32) -> Self {
        let geometry = Geometry {
            capacity,
            max_message,
        };
        Self {
            geometry,
            control: Control::default(),
            records: (0..geometry.storage() / 8).map(|_| W::default()).collect(),
        }
    }
}

impl<W: Word> Words<W> {
    fn record(&self, position: u64) -> &[W] {
        &self.records[(position % self.geometry.capacity() / 8) as usize..]
    }

    fn write(&self, position: u64, offset: usize, payload: &[u64]) {
        for (word, value) in self.record(position)[offset / 8..][..payload.len()]
            .iter()
            .zip(payload)
        {
            word.store(*value, Ordering::Relaxed);
        }
    }

    fn read(&self, position: u64, offset: usize, len: usize) -> Vec<u64> {
        let payload = &self.record(position)[offset / 8..][..len / 8];
        payload.iter().map(|w| w.load(Ordering::Relaxed)).collect()
    }
}

/// Either kind of shared pointer to a ring.
struct Shared<P>(P);

impl<W: Word + 'static, P: std::ops::Deref<Target = Words<W>>> Medium for Shared<P> {
    type Word = W;

    fn geometry(&self) -> Geometry {
        self.0.geometry
    }

    fn control(&self) -> &Control<W> {
        &self.0.control
    }

    fn header(&self, position: u64) -> &W {
        &self.0.record(position)[0]
    }
}

fn send<W, P>(producer: &mut Producer<Shared<P>>, payload: &[u64]) -> Option<Signal>
where
    W: Word + 'static,
    P: std::ops::Deref<Target = Words<W>>,
{
    let len = size_of_val(payload);
    producer.prepare_for(len).then(|| {
        producer
            .medium()
            .0
            .write(producer.position(), HEADER, payload);
        producer.publish(ID, len)
    })
}

fn receive<W, P>(consumer: &mut Consumer<Shared<P>>, most: u16) -> Vec<Vec<u64>>
where
    W: Word + 'static,
    P: std::ops::Deref<Target = Words<W>>,
{
    let Some(run) = consumer.take(most) else {
        return Vec::new();
    };
    assert!(run.id == ID && run.count <= most);
    let offset = |index: usize| run.offset + index * run.stride;
    let read = |index| (consumer.medium().0).read(run.position, offset(index), run.len);
    (0..run.count.into()).map(read).collect()
}

#[derive(Clone, Debug)]
enum Action {
    Send(usize),
    /// Writes this many words, then sends them or fails.
    Pack(usize, bool),
    Receive(u16),
}

const MAX_WORDS: usize = 128;

fn action() -> impl Strategy<Value = Action> {
    let words = || prop_oneof![0..4usize, 0..=MAX_WORDS, Just(MAX_WORDS)];
    prop_oneof![
        words().prop_map(Action::Send),
        (words(), any::<bool>()).prop_map(|(words, succeed)| Action::Pack(words, succeed)),
        (1..4u16).prop_map(Action::Receive),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 64,
        ..ProptestConfig::default()
    })]

    /// Every payload word looks like a header, so a place that was not zeroed yields a message.
    #[test]
    fn a_ring_is_a_queue(actions in prop::collection::vec(action(), 600)) {
        let words = Words::<AtomicU64>::new(4096, 8 * MAX_WORDS as u32);
        let (mut producer, mut consumer) = (Producer::new(Shared(&words)), Consumer::new(Shared(&words)));
        let mut model = VecDeque::new();
        for (serial, action) in actions.into_iter().enumerate() {
            let payload = |len| vec![encode(ID.get(), serial % 5 * 8); len];
            match action {
                Action::Send(len) => match send(&mut producer, &payload(len)) {
                    Some(_) => model.push_back(payload(len)),
                    None => prop_assert!(!model.is_empty(), "an empty ring refused a message"),
                },
                Action::Pack(len, succeed) if producer.has_room_for(8 * MAX_WORDS) => {
                    let sent = producer.publish_with(ID, |ring, position, offset| {
                        ring.0.write(position, offset, &payload(len));
                        succeed.then_some(8 * len).ok_or(())
                    });
                    model.extend(sent.map(|_| payload(len)));
                }
                Action::Pack(..) => prop_assert!(!model.is_empty(), "an empty ring had no room"),
                Action::Receive(most) => {
                    let messages = receive(&mut consumer, most);
                    prop_assert_eq!(messages.is_empty(), model.is_empty());
                    for message in messages {
                        prop_assert_eq!(Some(message), model.pop_front());
                    }
                    if consumer.credit_is_due() {
                        prop_assert!(!consumer.release());
                    }
                }
            }
        }
    }
}

#[test]
fn an_impossible_length_is_corruption_and_not_a_message() {
    let words = Words::<AtomicU64>::new(4096, 64);
    let mut consumer = Consumer::new(Shared(&words));
    words.records[0].store(encode(ID.get(), 65), Ordering::Relaxed);
    assert!(consumer.has_record() && consumer.is_corrupt());
    assert!(receive(&mut consumer, 1).is_empty());
}

#[test]
fn credit_for_what_was_never_sent_gives_no_more_than_the_ring() {
    let words = Words::<AtomicU64>::new(4096, 64);
    let mut producer = Producer::new(Shared(&words));
    words.control.released.0.store(u64::MAX, Ordering::Relaxed);
    assert!(!producer.has_room_for(4096));
}

type Loomed = Shared<Arc<Words<LoomWord>>>;

/// Room for three one-word messages and the header after them.
fn tiny_ring() -> (Producer<Loomed>, Consumer<Loomed>) {
    let words = Arc::new(Words::new(64, 8));
    (
        Producer::new(Shared(words.clone())),
        Consumer::new(Shared(words)),
    )
}

/// Sends as an endpoint does, and tells whether it would wake the consumer.
fn send_and_ring(producer: &mut Producer<Loomed>, bell: &Bell<LoomWord>) -> bool {
    let signal = send(producer, &[7]).expect("the ring has room");
    signal == Signal::Wanted && producer.must_ring() && {
        bell.ring(0);
        bell.must_wake(&LastSleep::default())
    }
}

#[test]
fn loom_messages_arrive_whole_and_in_order_across_a_lap() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let (mut producer, mut consumer) = tiny_ring();
        for value in 1..=3 {
            assert!(send(&mut producer, &[value]).is_some());
        }
        let sender = thread::spawn(move || {
            let sent = (4..=5).map_while(|value| send(&mut producer, &[value]));
            3 + sent.count()
        });
        let mut received = Vec::new();
        let mut drain = |rounds| {
            for _ in 0..rounds {
                received.extend(receive(&mut consumer, 1).concat());
                assert!(!consumer.release());
            }
        };
        drain(5);
        let sent = sender.join().unwrap();
        drain(3);
        assert_eq!(received, Vec::from_iter(1..=sent as u64));
    });
}

/// Lets a send race with `before_sleep` and with falling asleep.
fn assert_no_lost_wake_up(
    prepare: fn(&Consumer<Loomed>),
    before_sleep: fn(&Consumer<Loomed>) -> bool,
) {
    loom::model(move || {
        let (mut producer, consumer) = tiny_ring();
        let bell = Arc::new(Bell::default());
        prepare(&consumer);
        let sender = thread::spawn({
            let bell = bell.clone();
            move || send_and_ring(&mut producer, &bell)
        });
        let sleeps = before_sleep(&consumer) && bell.fall_asleep(1);
        let woken = sender.join().unwrap();
        assert!(!sleeps || woken, "the consumer sleeps on a message");
    });
}

#[test]
fn loom_a_signalled_ring_wakes_its_consumer() {
    assert_no_lost_wake_up(Consumer::claim, |_| true);
}

#[test]
fn loom_claiming_a_ring_misses_no_message() {
    assert_no_lost_wake_up(
        |_| {},
        |consumer| {
            consumer.claim();
            !consumer.has_record()
        },
    );
}

#[test]
fn loom_ending_polling_misses_no_message() {
    assert_no_lost_wake_up(Consumer::waive_signals, |consumer| {
        consumer.ask_for_signals();
        fence(Ordering::SeqCst);
        !consumer.has_record()
    });
}

#[test]
fn loom_whoever_answers_the_bell_finds_the_message() {
    loom::model(|| {
        let (mut producer, consumer) = tiny_ring();
        let bell = Arc::new(Bell::default());
        consumer.claim();
        let sender = thread::spawn({
            let bell = bell.clone();
            move || send_and_ring(&mut producer, &bell)
        });
        let found = bell.answer().groups().next().is_some() && consumer.has_record();
        sender.join().unwrap();
        assert!(found || bell.is_rung());
    });
}

#[test]
fn loom_returning_credit_wakes_a_sleeping_producer() {
    loom::model(|| {
        let (mut producer, mut consumer) = tiny_ring();
        while send(&mut producer, &[1]).is_some() {}
        let receiver = thread::spawn(move || {
            assert_eq!(receive(&mut consumer, 1).len(), 1);
            consumer.release()
        });
        producer.ask_for_room();
        let sleeps = !producer.prepare_for(8);
        let woken = receiver.join().unwrap();
        assert!(
            !sleeps || woken,
            "the producer sleeps although there is room"
        );
    });
}

/// Whatever the producer does after leaving shows in the bell together with the ring's end.
#[test]
fn loom_a_ring_that_was_left_shows_its_last_message_first() {
    loom::model(|| {
        let (mut producer, consumer) = tiny_ring();
        let bell = Arc::new(Bell::<LoomWord>::default());
        let sender = thread::spawn({
            let bell = bell.clone();
            move || {
                assert!(send(&mut producer, &[7]).is_some());
                producer.leave();
                bell.ring(0);
                bell.push(1, drop);
            }
        });
        let news = bell.answer();
        let is_ready = news.groups().eq([0]) && consumer.producer_left() && consumer.has_record();
        assert!(news.newest_cell() == 0 || is_ready);
        sender.join().unwrap();
    });
}
