//! Operations that outlast their call.

use std::fmt;

use super::EndpointId;
use crate::{Completion, Iov, Memory, iface::IfaceCore};

/// The memory that must outlive an operation.
#[derive(Clone, Copy)]
pub(crate) enum Holds<'a> {
    Nothing,
    Regions(&'a [Iov<'a>]),
    Memory(&'a Memory),
}

/// The offer to finish an operation later. Dropping it costs nothing and leaves no trace.
pub struct Ticket<'a> {
    pub(crate) iface: &'a IfaceCore,
    pub(crate) endpoint: EndpointId,
    pub(crate) completion: Option<&'a Completion>,
    pub(crate) holds: Holds<'a>,
}

impl Ticket<'_> {
    /// Whether the caller gave a completion.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.completion.is_some()
    }

    /// Takes the operation on. Its memory stays alive until it is given to
    /// [`Host::complete`](super::Host::complete).
    pub fn accept(self) -> Operation {
        self.iface.open_operation(&self)
    }
}

impl fmt::Debug for Ticket<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.endpoint).finish()
    }
}

/// An accepted operation. It cannot be cloned, so it is completed at most once.
#[derive(Debug)]
#[must_use = "an operation that is never completed hangs its caller until the interface closes"]
pub struct Operation(pub(crate) u32);
