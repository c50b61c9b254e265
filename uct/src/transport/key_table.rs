//! The target's own record of its regions, for transports that check keys in software.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use slab::Slab;
use ucrux_ucs::sys::random_secret;

use super::{Reader, Registration};
use crate::{Access, Error, Memory, Result, SetupError, Span};

/// The regions of one memory domain that peers may use. A key is a slot and a random secret.
///
/// Clones share the table.
#[derive(Clone, Debug, Default)]
pub struct KeyTable(Arc<Mutex<Slab<Grant>>>);

/// Access to one region, for as long as it is not revoked. Worth keeping, to spare the look-up.
#[derive(Clone, Debug)]
pub struct Grant(Arc<Entry>);

#[derive(Debug)]
struct Entry {
    secret: u64,
    access: Access,
    /// Revocation takes the write lock, and so waits for accesses on other threads.
    memory: RwLock<Option<Memory>>,
}

impl KeyTable {
    /// Does the work of [`MdDriver::register`](super::MdDriver::register).
    pub fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        if access.is_empty() {
            return Ok(Self::local_only());
        }
        let secret = random_secret()?;
        let slot = self.grants().insert(Grant(Arc::new(Entry {
            secret,
            access,
            memory: RwLock::new(Some(memory.clone())),
        })));
        let table = Some(self.clone());
        let words = [slot as u64, secret];
        Ok(Box::new(Listed { table, words }))
    }

    /// A registration whose key opens nothing.
    pub fn local_only() -> Box<dyn Registration> {
        let (table, words) = (None, [0; 2]);
        Box::new(Listed { table, words })
    }

    /// Reads the two words that such registrations pack.
    pub fn unpack(key: &mut Reader<'_>) -> Result<[u64; 2], SetupError> {
        Ok([key.u64()?, key.u64()?])
    }

    /// The region that a key opens; `InvalidKey` if there is none.
    pub fn find(&self, [slot, secret]: [u64; 2]) -> Result<Grant> {
        let grants = self.grants();
        let grant = grants.get(slot as usize).filter(|g| g.0.secret == secret);
        grant.cloned().ok_or(Error::InvalidKey)
    }

    fn grants(&self) -> MutexGuard<'_, Slab<Grant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Grant {
    /// Lends the whole region to `action`, which must not block: revocation waits for it. This
    /// itself never waits.
    ///
    /// # Errors
    ///
    /// `InvalidKey` once revoked, and `AccessDenied` without `right`.
    #[inline]
    pub fn with<R>(&self, right: Access, action: impl FnOnce(Span<'_>) -> Result<R>) -> Result<R> {
        // The only writer is revocation.
        let memory = self.0.memory.try_read().map_err(|_| Error::InvalidKey)?;
        let memory = memory.as_ref().ok_or(Error::InvalidKey)?;
        if !self.0.access.contains(right) {
            return Err(Error::AccessDenied);
        }
        action(memory.span(..)?)
    }
}

struct Listed {
    /// `None` when the region is not, or no longer, in a table.
    table: Option<KeyTable>,
    words: [u64; 2],
}

// SAFETY: every access goes through `Grant::with`, which holds the memory, checks the rights, and
// is waited for and then refused by revocation.
unsafe impl Registration for Listed {
    fn pack_key(&self, key: &mut Vec<u8>) {
        key.extend(self.words.iter().flat_map(|word| word.to_le_bytes()));
    }

    fn revoke(&mut self) -> Result<()> {
        if let Some(table) = self.table.take() {
            let grant = table.grants().remove(self.words[0] as usize);
            let memory = grant.0.memory.write();
            *memory.unwrap_or_else(PoisonError::into_inner) = None;
        }
        Ok(())
    }
}
