//! Recognizing a peer's user, also from another user namespace.
//!
//! Anybody can take the name of a socket that has closed. A caller hands its ring over before any
//! answer, so it first checks that whoever listens is the user who wrote the address.

use std::fs;

use rustix::process::geteuid;

/// How the kernel shows a user that this namespace has no number for, unless it is told otherwise.
const OVERFLOW: u32 = 65534;

/// This process's user namespace.
#[derive(Clone, Debug)]
pub(super) struct Users {
    /// The first id inside, the first in the parent namespace, and how many follow.
    ranges: Vec<[u32; 3]>,
    unmapped: u32,
}

/// A user as this process sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct User(u32);

impl User {
    /// This process's own user always passes: it could read the ring anyway, and the address may
    /// come from a namespace that is nested too deeply to translate.
    pub(crate) fn is(self, uid: u32) -> bool {
        uid == self.0 || uid == geteuid().as_raw()
    }
}

impl Users {
    pub(super) fn here() -> Self {
        let map = fs::read_to_string("/proc/self/uid_map");
        let unmapped = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
        // A kernel without user namespaces has no map.
        let map = map.as_deref().unwrap_or("0 0 4294967295");
        Self::parse(map, unmapped.trim().parse().unwrap_or(OVERFLOW))
    }

    fn parse(map: &str, unmapped: u32) -> Self {
        let numbers: Vec<u32> = map.split_whitespace().flat_map(str::parse).collect();
        let ranges = numbers.as_chunks().0.to_vec();
        Self { ranges, unmapped }
    }

    /// This process's user, as the parent namespace knows it.
    pub(super) fn own(&self) -> u32 {
        let (uid, mut ranges) = (geteuid().as_raw(), self.ranges.iter());
        let outer = ranges.find_map(|&[inner, outer, len]| shift(uid, inner, outer, len));
        outer.unwrap_or(uid)
    }

    /// The user that another process's [`own`](Self::own) gave.
    pub(super) fn seen_here(&self, uid: u32) -> User {
        let mut ranges = self.ranges.iter();
        let inner = ranges.find_map(|&[inner, outer, len]| shift(uid, outer, inner, len));
        User(inner.unwrap_or(self.unmapped))
    }
}

fn shift(uid: u32, from: u32, to: u32, len: u32) -> Option<u32> {
    let offset = uid.checked_sub(from).filter(|&offset| offset < len)?;
    Some(to + offset)
}

#[test]
fn a_user_is_translated_into_a_container() {
    let users = Users::parse("0 1000 1\n1 100000 65536\n", OVERFLOW);
    let seen = [1000, 100_004, 165_536, 0].map(|uid| users.seen_here(uid).0);
    assert_eq!(seen, [0, 5, OVERFLOW, OVERFLOW]);
}
