//! A transport's side of [loans](crate::Loan).
#![allow(unsafe_code)]

use super::EndpointId;
use crate::{Access, LoanKey, Memory, SetupError, Span};

/// Copies between this process's memory and a peer's, for a transport within one host.
///
/// # Safety
///
/// A key may be forged, and the peer may be this very process. A copy must touch only memory that
/// its owner has lent to this interface, with that right, and has not taken back.
pub unsafe trait CrossMemory {
    /// Does the work of [`check_loans`](crate::EndpointRef::check_loans).
    fn check_loans(&mut self, endpoint: EndpointId) -> Result<(), SetupError>;

    /// Does the work of [`lend`](crate::EndpointRef::lend).
    fn lend(
        &mut self,
        endpoint: EndpointId,
        memory: Memory,
        right: Access,
    ) -> Result<Box<dyn Lent>, SetupError>;

    /// Reads the peer's loan into `local` if `right` is `READ`, and otherwise writes it. It may
    /// stop early, after one byte or more, and returns how many it copied.
    fn copy(
        &mut self,
        endpoint: EndpointId,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError>;
}

/// A transport's record of one loan. It keeps the memory alive for as long as the peer can write it.
pub trait Lent {
    /// What the peer passes to [`CrossMemory::copy`].
    fn key(&self) -> LoanKey;

    /// Ends the peer's access, and tells whether its last write is over. It does not wait.
    fn try_end(&mut self) -> bool;
}
