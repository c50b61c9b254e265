use std::{sync::mpsc, thread};

use ucrux_uct::{
    Memory,
    transport::{Lent, Registration},
};

use super::*;

const BORROWER: u64 = 2;

fn peer_of(table: u64, name: u64) -> Cma {
    Cma::new(name, std::process::id(), table).unwrap()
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
    let copied = cma.copy_loan(right, local.span(..).unwrap(), key, at);
    (copied.inspect_err(|error| assert_eq!(error.kind(), Error::InvalidKey))).ok()
}

fn access(
    cma: &mut Cma,
    right: Access,
    local: &Memory,
    key: LoanKey,
    at: usize,
) -> Result<(), Error> {
    let piece = (
        ptr::slice_from_raw_parts_mut(local.as_ptr(), local.len()),
        at,
    );
    // SAFETY: the memory is writable, and the piece ends at the extent.
    unsafe { cma.copy_region(right, (key, at + local.len()), [piece].into_iter()) }
        .map_err(|error| error.kind())
}

#[test]
fn a_copy_touches_only_what_is_lent_with_that_right_to_that_interface() {
    let (table, lent, local) = (Table::open().unwrap(), filled(100, 1), filled(60, 2));
    let [mut borrower, mut stranger] = [BORROWER, 3].map(|name| peer_of(table.address(), name));
    let readable = table.lend(lent.clone(), Access::READ, BORROWER).unwrap();
    let writable = table.lend(lent.clone(), Access::WRITE, BORROWER).unwrap();
    let key @ [slot, serial] = writable.key();
    for (key, offset) in [
        (readable.key(), 0),
        (key, 41),
        (key, usize::MAX),
        ([slot, serial + 1], 0),
        ([slot + 1, 0], 0),
        ([u64::MAX, serial], 0),
    ] {
        assert_eq!(
            copy(&mut borrower, Access::WRITE, &local, key, offset),
            None
        );
    }
    assert_eq!(copy(&mut stranger, Access::WRITE, &local, key, 0), None);
    assert_eq!(copy(&mut borrower, Access::READ, &local, key, 0), None);
    assert_eq!(
        access(&mut borrower, Access::WRITE, &local, key, 0),
        Err(Error::InvalidKey)
    );
    assert_eq!(
        (contents(&lent), contents(&local)),
        (vec![1; 100], vec![2; 60])
    );

    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, key, 40),
        Some(60)
    );
    assert_eq!(
        copy(&mut borrower, Access::READ, &local, readable.key(), 0),
        Some(60)
    );
    assert_eq!(contents(&local), [&[1; 40][..], &[2; 20]].concat());
}

#[test]
fn a_write_to_the_end_finishes_the_loan_and_spares_the_gate() {
    let (table, local) = (Table::open().unwrap(), filled(8, 2));
    let mut borrower = peer_of(table.address(), BORROWER);
    let mut loan = table.lend(filled(8, 1), Access::WRITE, BORROWER).unwrap();
    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, loan.key(), 0),
        Some(8)
    );
    let gate = borrower.gate;
    assert!(loan.try_end());
    assert_eq!(
        copy(&mut borrower, Access::WRITE, &local, loan.key(), 0),
        None
    );
    assert_eq!(borrower.gate, gate);
}

#[test]
fn an_ended_loan_opens_nothing_and_later_ones_work() {
    let (table, local) = (Table::open().unwrap(), filled(8, 2));
    let mut borrower = peer_of(table.address(), BORROWER);
    for right in [Access::READ, Access::WRITE] {
        let stale = table.lend(filled(8, 1), right, BORROWER).unwrap().key();
        let loan = table.lend(filled(8, 1), right, BORROWER).unwrap();
        assert_eq!(copy(&mut borrower, right, &local, stale, 0), None);
        assert_eq!(copy(&mut borrower, right, &local, loan.key(), 0), Some(8));
    }
}

#[test]
fn revoking_a_remembered_region_ends_it_and_no_other() {
    let table = Table::open().unwrap();
    let mut peer = peer_of(table.address(), BORROWER);
    for right in [Access::READ, Access::WRITE] {
        let (memory, local) = (filled(8, 1), filled(8, 2));
        let register = |memory| table.register(memory, right).unwrap().unwrap();
        let (mut revoked, kept) = (register(&memory), register(&local));
        let mut access = |key, at| access(&mut peer, right, &local, key, at);
        assert_eq!(
            [revoked.key(), kept.key()].map(|key| access(key, 0)),
            [Ok(()); 2]
        );
        assert_eq!(access(kept.key(), 1), Err(Error::OutOfRange));
        revoked.revoke().unwrap();
        memory.write(0, &[3; 8]).unwrap();
        assert_eq!(access(revoked.key(), 0), Err(Error::InvalidKey));
        assert_eq!(access(kept.key(), 0), Ok(()));
        assert!(contents(&memory) == [3; 8] && contents(&local) != [3; 8]);
    }
}

#[test]
fn a_table_that_this_process_did_not_make_is_refused() {
    let forged = [0u64; 6];
    assert!(Cma::new(BORROWER, std::process::id(), forged.as_ptr().addr() as u64).is_err());
}

#[test]
fn nothing_is_written_once_a_loan_or_region_has_ended() {
    let (table, lent) = (Table::open().unwrap(), filled(MAX_COPY + 1, 0));
    let address = table.address();
    for is_region in [false, true].repeat(20) {
        let loan = match is_region {
            true => table.register(&lent, Access::WRITE).unwrap().unwrap(),
            false => table.lend(lent.clone(), Access::WRITE, BORROWER).unwrap(),
        };
        let (key, (wrote, first_write)) = (loan.key(), mpsc::channel());
        let writer = thread::spawn(move || {
            let (mut peer, local) = (peer_of(address, BORROWER), filled(MAX_COPY, 1));
            while match is_region {
                true => access(&mut peer, Access::WRITE, &local, key, 0).is_ok(),
                false => copy(&mut peer, Access::WRITE, &local, key, 0).is_some(),
            } {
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
