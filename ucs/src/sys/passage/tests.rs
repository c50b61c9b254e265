use std::sync::{
    atomic::{AtomicU8, Ordering},
    mpsc,
};

use super::*;

fn pair() -> (Passage, Passage) {
    let [ours, theirs] = [(); 2].map(|()| Passage::open(Process::current()).unwrap());
    ours.connect(theirs.door()).unwrap();
    theirs.connect(ours.door()).unwrap();
    (ours, theirs)
}

fn address_of(bytes: &[AtomicU8]) -> u64 {
    bytes.as_ptr().expose_provenance() as u64
}

fn shared(len: usize, value: u8) -> Vec<AtomicU8> {
    (0..len).map(|_| AtomicU8::new(value)).collect()
}

#[test]
fn copies_work_until_the_other_end_is_dropped() {
    let ((ours, theirs), lent, mut found) = (pair(), shared(5000, 1), vec![0; 5000]);
    // SAFETY: `lent` is made of atomics, and `found` is not borrowed.
    unsafe {
        ours.write(&[2; 4000], address_of(&lent)).unwrap();
        ours.read(address_of(&lent), &raw mut found[..]).unwrap();
        assert_eq!(found, [[2; 4000].as_slice(), &[1; 1000]].concat());

        theirs.door.shut();
        ours.write(&[3; 4000], address_of(&lent)).unwrap_err();
        assert!(!theirs.door.is_in_use_by(theirs.door.shut()));
        ours.read(address_of(&lent), &raw mut found[..])
            .unwrap_err();
        drop(theirs);
        ours.write(&[3; 4000], address_of(&lent)).unwrap_err();
    }
    assert!(lent.iter().all(|byte| byte.load(Ordering::Relaxed) < 3));
}

#[test]
fn a_door_that_is_not_there_is_refused() {
    let (ours, theirs) = pair();
    let gone = Passage::open(Process::current()).unwrap().door();
    for door in [0, gone, u64::MAX] {
        ours.connect(door).unwrap_err();
    }
    ours.connect(theirs.door()).unwrap();
}

#[test]
fn nothing_is_written_once_a_drop_has_returned() {
    let lent = shared(Passage::MAX_COPY, 0);
    let (address, last) = (address_of(&lent), &lent[lent.len() - 1]);
    for _ in 0..20 {
        let ((ours, theirs), (wrote, first_write)) = (pair(), mpsc::channel());
        let writer = thread::spawn(move || {
            let bytes = vec![1; Passage::MAX_COPY];
            // SAFETY: `lent` is made of atomics, and outlives this thread.
            while unsafe { theirs.write(&raw const bytes[..], address) }.is_ok() {
                let _ = wrote.send(());
            }
        });
        first_write.recv().unwrap();
        drop(ours);
        last.store(0, Ordering::SeqCst);
        writer.join().unwrap();
        assert_eq!(last.load(Ordering::SeqCst), 0);
    }
}

#[test]
fn only_a_write_from_before_the_door_was_shut_is_waited_for() {
    let door = Door::open().unwrap();
    let sign = |offset, write| door.word(offset).store(write, Ordering::SeqCst);
    sign(BEGUN, 1);
    let last = door.shut();
    assert!(door.is_in_use_by(last));
    sign(ENDED, 1);
    // The peer is paused after the gate has turned this one away.
    sign(BEGUN, 2);
    assert!(!door.is_in_use_by(last));
}
