//! What a peer can do with the key of a cached registration.

use std::collections::HashSet;

use ucrux::uct::{Access, Error, Memory, Region, Result};
use ucrux_gtest::{Pair, Progress, Target, logged, payload};

use super::{LEN, Pages, assert_carries, duo, pages::REPLACEMENTS, registrations, require};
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
    register(&pair, &whole, Access::READ);
    let md = &pair.receiver.md;
    let region = md.register_cached(part.clone(), Access::READ, Some(&whole));
    let region = region.unwrap();
    // Soft-RoCE would let the window open all of the first registration.
    assert!(region.is_reused() || !target.device(&target.context()).starts_with("softnic"));
    assert_eq!(try_key(&pair, &region.pack_key(), &part, GetZcopy), Ok(()));
    assert!(try_key(&pair, &region.pack_key(), &whole, GetZcopy).is_err());
    assert!(try_key(&pair, &region.pack_key(), &part, PutZcopy).is_err());

    register(&pair, &whole, Access::WRITE);
    assert!(!register(&pair, &whole, Access::WRITE).is_reused());
}

pub(super) fn read_only_pages_get_a_key(target: &Target) {
    let (pair, pages) = (require(target).pair(), Pages::new());
    pages.set_writable(false);
    let region = (pair.receiver.md).register_cached(pages.memory(), Access::READ, None);
    let region = region.unwrap();
    let key = pair.sender.md.unpack_key(&region.pack_key()).unwrap();
    let local = pair.sender.buffer(0, LEN);
    assert_eq!(
        GetZcopy.perform(&pair, &pair.endpoint, &local, key.at(0)),
        Ok(())
    );
    assert!(pair.receiver.md.has_cache());
}

pub(super) fn a_key_ends_with_its_transfer(target: &Target) {
    let (pair, memory) = (require(target).pair(), Memory::new(4096).unwrap());
    let works = |key: &[u8]| try_key(&pair, key, &memory, GetZcopy).is_ok();
    let [first, second] = [(); 2].map(|()| register(&pair, &memory, Access::READ));
    let keys = [first.pack_key(), second.pack_key()];
    assert!(works(&keys[0]));
    first.revoke().unwrap();
    assert!(!works(&keys[0]) && works(&keys[1]));
    drop(second);
    let third = register(&pair, &memory, Access::READ);
    assert!(third.is_reused() && works(&third.pack_key()));
    assert!(!works(&keys[0]) && !works(&keys[1]));
    let own = register(&pair, &memory, Access::empty());
    assert!(own.is_reused() && !works(&own.pack_key()));
}

/// A card may give a new window an old one's number, as it may for a region.
pub(super) fn a_windows_keys_do_not_repeat(target: &Target) {
    let (pair, memory) = (require(target).pair(), Memory::new(4096).unwrap());
    let card_key = |_| {
        *(register(&pair, &memory, Access::READ)
            .pack_key()
            .last_chunk::<4>())
        .unwrap()
    };
    assert_eq!((0..300).map(card_key).collect::<HashSet<_>>().len(), 300);
}

pub(super) fn an_on_demand_key_does_not_open_what_is_mapped_next(target: &Target) {
    let target = (target.with("SOFTNIC_DEVICES", "cx5+pin")).with("RCACHE_INVALIDATION", "odp");
    let (pair, pages) = (require(&target).pair(), Pages::new());
    let register = || (pair.receiver.md).register_cached(pages.memory(), Access::READ, None);
    let region = register().unwrap();
    let key = region.pack_key();
    assert_eq!(try_key(&pair, &key, &pages.memory(), GetZcopy), Ok(()));
    region.revoke().unwrap();
    REPLACEMENTS[0].1(pages);
    assert!(try_key(&pair, &key, &pages.memory(), GetZcopy).is_err());
    assert!(register().unwrap().is_reused());
}

pub(super) fn an_aborted_send_leaves_no_key(target: &Target) {
    let (duo, pages) = (duo(target), Pages::pair());
    assert_carries(&duo, &pages, 0);
    let other = duo.separate();
    (other.send(2, pages[0].buffer(), duo.sent.notify(0))).unwrap();
    duo.wait_for(|| duo.receiver.peek(2));
    other.abort();
    assert_eq!(duo.next_sent().result, Err(Error::Canceled));

    // The receiver has had no progress, so only the card can refuse it.
    pages[0].write(&payload(1, LEN));
    (duo.receiver
        .recv(2, pages[1].buffer(), duo.receiver.notify(0)))
    .unwrap();
    assert!(duo.next_received().result.is_err());
    assert!(pages[1].read() == payload(0, LEN));
    assert_eq!(registrations(&duo)[0], 1);
}

pub(super) fn without_windows_a_source_is_not_cached(target: &Target) {
    let target = target.with("SOFTNIC_DEVICES", "cx5+pin+no_odp+no_mw");
    let (duo, pages) = (duo(&target), Pages::pair());
    let log = logged(|| (0..3).for_each(|seed| assert_carries(&duo, &pages, seed)));
    assert_eq!(registrations(&duo), [3, 1]);
    assert_eq!(log.matches("no memory windows").count(), 1, "{log}");
}
