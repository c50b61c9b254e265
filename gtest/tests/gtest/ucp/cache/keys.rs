//! What a peer can do with the key of a cached registration.

use ucrux::uct::{Access, Error, Memory, Region, Result};
use ucrux_gtest::{Pair, Progress, Target};

use super::{Pages, assert_carries, duo, registrations, require};
use crate::suite::operation::Operation::{self, GetZcopy, PutZcopy};

fn register(pair: &Pair, memory: &Memory, access: Access) -> Region {
    let md = &pair.receiver.md;
    (md.register_cached(memory.clone(), access, Some(memory))).unwrap()
}

/// Has the card judge an access with the last bytes of `key`, which are its own. The rest comes
/// from a region that allows everything.
fn try_key(pair: &Pair, key: &[u8], on: &Memory, operation: Operation) -> Result<()> {
    let open = (pair.receiver.md).register(on.clone(), Access::READ | Access::WRITE);
    let (mut forged, len) = (open.unwrap().pack_key(), key.len());
    forged[len - 4..].copy_from_slice(&key[len - 4..]);
    let (pair, key) = (pair.another(), pair.sender.md.unpack_key(&forged).unwrap());
    let local = pair.sender.buffer(0, on.len());
    operation.perform(&pair, &pair.endpoint, &local, key.at(0))
}

pub(super) fn a_key_opens_only_its_bytes_for_reading(target: &Target) {
    let (pair, whole) = (require(target).pair(), Memory::new(4096).unwrap());
    let start = std::ptr::NonNull::new(whole.as_ptr()).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: the whole outlives it.
    let part = unsafe { Memory::from_raw(std::ptr::NonNull::slice_from_raw_parts(start, 4095)) };

    let local = register(&pair, &whole, Access::empty()).pack_key();
    assert!(try_key(&pair, &local, &whole, GetZcopy).is_err());
    register(&pair, &whole, Access::READ).leave_cached();
    let md = &pair.receiver.md;
    let region = md.register_cached(part.clone(), Access::READ, Some(&whole));
    let region = region.unwrap();
    assert_eq!(try_key(&pair, &region.pack_key(), &part, GetZcopy), Ok(()));
    assert!(try_key(&pair, &region.pack_key(), &whole, GetZcopy).is_err());
    assert!(try_key(&pair, &region.pack_key(), &part, PutZcopy).is_err());

    register(&pair, &whole, Access::WRITE).leave_cached();
    assert!(!register(&pair, &whole, Access::WRITE).is_reused());
}

pub(super) fn an_unfinished_transfer_revokes_its_key(target: &Target) {
    let (pair, memory) = (require(target).pair(), Memory::new(4096).unwrap());
    let [finished, unfinished] = [(); 2].map(|()| register(&pair, &memory, Access::READ));
    let key = finished.pack_key();
    assert_eq!(key, unfinished.pack_key());
    unfinished.revoke().unwrap();
    assert_eq!(try_key(&pair, &key, &memory, GetZcopy), Ok(()));
    finished.leave_cached();
    finished.revoke().unwrap();
    assert!(try_key(&pair, &key, &memory, GetZcopy).is_err());
}

pub(super) fn an_aborted_send_leaves_nothing_cached(target: &Target) {
    let (duo, pages) = (duo(target), Pages::pair());
    assert_carries(&duo, &pages, 0);
    let other = duo.separate();
    (other.send(2, pages[0].buffer(), duo.sent.notify(0))).unwrap();
    duo.wait_for(|| duo.receiver.peek(2));
    assert_eq!(registrations(&duo), [1, 1]);
    other.abort();
    assert_eq!(duo.next_sent().result, Err(Error::Canceled));
    assert_carries(&duo, &pages, 1);
    assert_eq!(registrations(&duo), [2, 1]);
}
