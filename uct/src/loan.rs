//! Single copies between two processes' private memory, which needs no registration.

use std::fmt;

use crate::{
    Access, EndpointRef, Error, Memory, SetupError, Span,
    transport::{CrossMemory, Lent},
};

/// Memory that one endpoint's peer may copy from or to, and the only kind that it can.
///
/// It keeps the memory alive. Dropping it ends the peer's access, and waits a bounded time for a
/// write that is under way; [`end`](Self::end) does not wait.
pub struct Loan(Box<dyn Lent>);

/// What the peer needs to use a [`Loan`]. A forged one opens nothing.
pub type LoanKey = [u64; 2];

impl Loan {
    /// The key to send to the peer.
    pub fn key(&self) -> LoanKey {
        self.0.key()
    }

    /// Ends the peer's access.
    ///
    /// # Errors
    ///
    /// Gives the loan back while the peer is in the middle of a write. Try again later.
    pub fn end(mut self) -> Result<(), Self> {
        if self.0.try_end() { Ok(()) } else { Err(self) }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").finish_non_exhaustive()
    }
}

/// These need [`Capabilities::LOANS`](crate::Capabilities::LOANS). Their errors are `InvalidKey` if
/// one loan is unusable, and `Unsupported`, with the reason, if the system refuses all of them.
impl EndpointRef {
    /// Fails if loans to this peer are known not to work.
    pub fn check_loans(&self) -> Result<(), SetupError> {
        self.with_cross_memory(|driver| driver.check_loans(self.id))
    }

    /// Lends host memory to the peer. With `READ` it may read it any number of times. With `WRITE`
    /// it may write it until a write has reached the end.
    pub fn lend(&self, memory: Memory, right: Access) -> Result<Loan, SetupError> {
        memory.span(..)?;
        self.with_cross_memory(|driver| driver.lend(self.id, memory, right))
            .map(Loan)
    }

    /// Fills the start of `into` from `offset` in the peer's loan, and returns how many bytes that
    /// was. After an error, the bytes of `into` are unspecified.
    pub fn read_loan(
        &self,
        into: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        self.with_cross_memory(|driver| driver.copy(self.id, Access::READ, into, key, offset))
    }

    /// Copies the start of `from` to `offset` in the peer's loan, and returns how many bytes that
    /// was. After an error, any part may have been written.
    pub fn write_loan(
        &self,
        from: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        self.with_cross_memory(|driver| driver.copy(self.id, Access::WRITE, from, key, offset))
    }

    fn with_cross_memory<R>(
        &self,
        action: impl FnOnce(&mut dyn CrossMemory) -> Result<R, SetupError>,
    ) -> Result<R, SetupError> {
        self.state().ensure_alive()?;
        let mut driver = self.iface.driver()?;
        action(driver.cross_memory().ok_or(Error::Unsupported)?)
    }
}
