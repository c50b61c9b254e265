//! The kernel's count of locked memory, which `RLIMIT_MEMLOCK` bounds.

use std::sync::{Arc, Mutex};

use crate::lock;
use crate::os::{ENOMEM, Errno};

pub(crate) const PAGE: usize = 4096;

/// One process's account, which all its devices share.
#[derive(Debug, Default)]
pub(crate) struct LockedMemory {
    pub(crate) bytes: usize,
    pub(crate) limit: Option<usize>,
}

/// The pages of one region or queue, which are charged until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    account: Arc<Mutex<LockedMemory>>,
    bytes: usize,
}

impl Charge {
    /// Pages that are locked already count again, as they do in the kernel.
    pub(crate) fn new(
        account: &Arc<Mutex<LockedMemory>>,
        start: usize,
        len: usize,
    ) -> Result<Self, Errno> {
        let bytes = (start % PAGE + len).next_multiple_of(PAGE);
        let mut locked = lock(account);
        if locked
            .limit
            .is_some_and(|limit| locked.bytes + bytes > limit)
        {
            return Err(ENOMEM);
        }
        locked.bytes += bytes;
        let account = account.clone();
        Ok(Self { account, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.account).bytes -= self.bytes;
    }
}
