//! Single copies, which move a few packets' worth at a time.
#![allow(unsafe_code)]

use ucrux_uct::{
    Access, Error, LoanKey, Memory, SetupError, Span,
    transport::{CrossMemory, EndpointId, Lent, Registration},
};

use super::Network;

struct Loan {
    registration: Box<dyn Registration>,
    network: Network,
    right: Access,
    /// Once it is asked to end, the tick at which a write that is under way is over.
    ends_at: Option<u32>,
}

impl Lent for Loan {
    fn key(&self) -> LoanKey {
        let mut bytes = Vec::new();
        self.registration.pack_key(&mut bytes);
        [0, 1].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
    }

    fn try_end(&mut self) -> bool {
        let network = &self.network;
        let is_written = self.right == Access::WRITE
            && *self
                .ends_at
                .get_or_insert_with(|| network.some_time_later())
                > network.state().ticks;
        self.registration.revoke().is_ok() && !is_written
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let _ = self.registration.revoke();
    }
}

// SAFETY: the key table lends only memory that is registered with that right, and not revoked.
unsafe impl CrossMemory for Network {
    fn check_loans(&mut self, _: EndpointId) -> Result<(), SetupError> {
        Ok(())
    }

    fn lend(
        &mut self,
        _: EndpointId,
        memory: Memory,
        right: Access,
    ) -> Result<Box<dyn Lent>, SetupError> {
        Ok(Box::new(Loan {
            registration: self.register(&memory, right)?,
            network: self.clone(),
            right,
            ends_at: None,
        }))
    }

    fn copy(
        &mut self,
        _: EndpointId,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        if self.profile.refuses_copies && self.state().rng.u8(..16) == 0 {
            return Err(Error::Unsupported.into());
        }
        let len = local.len().min(4 * self.profile.max_packet);
        self.keys.find(key)?.with(right, |lent| {
            let (local, lent) = (local.slice(..len)?, lent.slice(offset..)?.slice(..len)?);
            match right {
                Access::READ => local.copy_from(lent),
                _ => lent.copy_from(local),
            }
        })?;
        Ok(len)
    }
}
