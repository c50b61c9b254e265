use std::{
    sync::{atomic::Ordering, mpsc},
    thread,
};

use super::*;

const LENDER: u64 = 1;
const BORROWER: u64 = 2;

fn cma(own: (u64, Rc<Table>), name: u64, table: u64) -> Cma {
    Cma::new(own, Party { name, table }, Process::current()).unwrap()
}

fn lender() -> Cma {
    let table = Table::open().unwrap();
    let address = table.address();
    cma((LENDER, table), BORROWER, address)
}

fn borrower(name: u64, table: u64) -> Cma {
    cma((name, Table::open().unwrap()), LENDER, table)
}

fn filled(len: usize, value: u8) -> Memory {
    vec![value; len].into()
}

fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

fn copy(cma: &mut Cma, right: Access, local: &Memory, key: LoanKey, at: usize) -> Option<usize> {
    let copied = cma.copy(right, local.span(..).unwrap(), key, at);
    (copied.inspect_err(|error| assert_eq!(error.kind(), Error::InvalidKey))).ok()
}

#[test]
fn a_copy_touches_only_what_is_lent_with_that_right_to_that_interface() {
    let (mut lender, lent, local) = (lender(), filled(100, 1), filled(60, 2));
    let table = lender.own_table.address();
    let (mut borrower, mut stranger) = (borrower(BORROWER, table), self::borrower(3, table));
    let readable = lender.lend(lent.clone(), Access::READ).unwrap();
    let writable = lender.lend(lent.clone(), Access::WRITE).unwrap();
    let [slot, serial] = writable.key();
    for (key, offset) in [
        (readable.key(), 0),
        ([slot, serial], 41),
        ([slot, serial], usize::MAX),
        ([slot, serial + 1], 0),
        ([slot + 1, 0], 0),
        ([u64::MAX, serial], 0),
    ] {
        assert_eq!(
            copy(&mut borrower, Access::WRITE, &local, key, offset),
            None
        );
    }
    assert_eq!(
        copy(&mut stranger, Access::WRITE, &local, writable.key(), 0),
        None
    );
    assert_eq!(
        copy(&mut borrower, Access::READ, &local, writable.key(), 0),
        None
    );
    assert_eq!(
        (contents(&lent), contents(&local)),
        (vec![1; 100], vec![2; 60])
    );

    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, writable.key(), 40),
        Some(60)
    );
    assert_eq!(
        copy(&mut borrower, Access::READ, &local, readable.key(), 0),
        Some(60)
    );
    assert_eq!(contents(&local), [&[1; 40][..], &[2; 20]].concat());
}

#[test]
fn a_write_to_the_end_finishes_the_loan_and_spares_the_guard() {
    let (mut lender, local) = (lender(), filled(8, 2));
    let mut borrower = borrower(BORROWER, lender.own_table.address());
    let mut loan = lender.lend(filled(8, 1), Access::WRITE).unwrap();
    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, loan.key(), 0),
        Some(8)
    );
    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, loan.key(), 0),
        None
    );
    assert!(loan.try_end() && !lender.guard.unwrap().is_shut());
}

#[test]
fn an_ended_loan_opens_nothing_and_later_ones_work() {
    let (mut lender, local) = (lender(), filled(8, 2));
    let mut borrower = borrower(BORROWER, lender.own_table.address());
    for right in [Access::READ, Access::WRITE] {
        let stale = lender.lend(filled(8, 1), right).unwrap().key();
        let loan = lender.lend(filled(8, 1), right).unwrap();
        assert_eq!(copy(&mut borrower, right, &local, stale, 0), None);
        assert_eq!(copy(&mut borrower, right, &local, loan.key(), 0), Some(8));
    }
}

#[test]
fn a_table_that_this_process_did_not_make_is_refused() {
    let forged = [0u64; 6];
    let table = forged.as_ptr().addr() as u64;
    let (own, peer) = ((BORROWER, Table::open().unwrap()), Party { name: 1, table });
    assert!(Cma::new(own, peer, Process::current()).is_err());
}

#[test]
fn nothing_is_written_once_a_loan_has_ended() {
    let (mut lender, lent) = (lender(), filled(MAX_COPY + 1, 0));
    let table = lender.own_table.address();
    for _ in 0..20 {
        let loan = lender.lend(lent.clone(), Access::WRITE).unwrap();
        let (key, (wrote, first_write)) = (loan.key(), mpsc::channel());
        let writer = thread::spawn(move || {
            let (mut borrower, local) = (borrower(BORROWER, table), filled(MAX_COPY, 1));
            while copy(&mut borrower, Access::WRITE, &local, key, 0).is_some() {
                let _ = wrote.send(());
            }
        });
        first_write.recv().unwrap();
        drop(loan);
        lent.write(MAX_COPY - 1, &[0]).unwrap();
        writer.join().unwrap();
        assert_eq!(contents(&lent)[MAX_COPY - 1], 0);
    }
}

#[test]
fn only_a_write_from_before_the_gate_was_shut_is_waited_for() {
    let guard = Guard::open(Process::current()).unwrap();
    let store = |at, write| guard.pages.word(at as usize).store(write, Ordering::SeqCst);
    store(BEGUN, 1);
    assert!(!guard.shut());
    store(ENDED, 1);
    // The peer is paused after the gate has turned this one away.
    store(BEGUN, 2);
    assert!(guard.shut());
}
