//! Access to peers' memory: mapped where it is a file's, and otherwise by the kernel's copies.
#![allow(unsafe_code)]

use ucrux_uct::{
    Access, Capabilities, Error, LoanKey, Memory, Remote, Result, SetupError, Span,
    transport::{AttachedRegion, CrossMemory, EndpointId, Lent, MappedMemory, MappedRegion},
};

use super::{Endpoints, Outbound};
use crate::key::Key;

/// Copies each piece to its offset from `remote` if `right` is `WRITE`, and otherwise from there.
///
/// # Safety
///
/// The pieces must be valid for that, and end by `extent`.
#[inline(always)]
pub(crate) unsafe fn copy_pieces(
    endpoint: &mut Outbound,
    remote: Remote<'_>,
    right: Access,
    extent: usize,
    mut pieces: impl Iterator<Item = (*mut [u8], usize)>,
) -> Result<()> {
    let key = match Key::of(remote) {
        Key::Allocated(key) | Key::OfFile(key) => key,
        Key::Private(key) => {
            // SAFETY: the caller vouches for the pieces.
            return unsafe { copy_private(endpoint, remote, right, (key, extent), pieces) };
        }
    };
    with_mapped(endpoint, (key, remote.offset()), right, |region| {
        let region = region.slice(..extent)?;
        pieces.try_for_each(|(near, offset)| {
            let far = region.slice(offset..offset + near.len())?.as_ptr();
            let (from, to) = if right == Access::WRITE {
                (near.cast(), far)
            } else {
                (far, near.cast())
            };
            // SAFETY: both are that long, and the caller vouches for the near bytes.
            unsafe { ucrux_ucs::racy::copy(from, to, near.len()) };
            Ok(())
        })
    })
}

#[inline(never)]
unsafe fn copy_private(
    endpoint: &mut Outbound,
    remote: Remote<'_>,
    right: Access,
    (key, extent): (LoanKey, usize),
    pieces: impl Iterator<Item = (*mut [u8], usize)>,
) -> Result<()> {
    let start = remote.offset();
    let pieces = pieces.map(|(near, offset)| (near, start + offset));
    // SAFETY: the caller vouches for the pieces.
    let copied = endpoint
        .cma()
        .and_then(|cma| unsafe { cma.copy_region(right, (key, start + extent), pieces) });
    copied.map_err(|error| endpoint.explain(error))
}

/// Lends `action` the mapped region of `key`, from `offset` on.
#[inline(always)]
fn with_mapped(
    endpoint: &mut Outbound,
    (key, offset): ([u64; 2], usize),
    right: Access,
    action: impl FnOnce(Span<'_>) -> Result<()>,
) -> Result<()> {
    let (regions, files) = endpoint.regions()?;
    if !regions.is_selected(key)
        && let Err(error) = regions.select(key, files)
    {
        return Err(endpoint.explain(error));
    }
    regions.access(right, |region| action(region.slice(offset..)?))
}

impl MappedMemory for Endpoints {
    #[inline]
    fn access(
        &mut self,
        id: EndpointId,
        remote: Remote<'_>,
        right: Access,
        action: &mut dyn FnMut(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        match Key::of(remote) {
            Key::Allocated(key) | Key::OfFile(key) => {
                with_mapped(self.connected(id)?, (key, remote.offset()), right, action)
            }
            Key::Private(_) => Err(Error::Unsupported),
        }
    }

    fn reach(&mut self, id: EndpointId, remote: Remote<'_>) -> Result<Capabilities, SetupError> {
        match Key::of(remote) {
            // A key without a secret is that of memory which the transport does not share.
            Key::Allocated(key @ [_, 1..=u64::MAX]) | Key::OfFile(key) => {
                let (regions, files) = self.connected(id)?.regions()?;
                if !regions.is_selected(key) {
                    regions.select(key, files)?;
                }
                Ok(Capabilities::REMOTE_MEMORY)
            }
            Key::Private(key) if self.local.domain.loans.is_some() => {
                self.connected(id)?.cma()?.probe(key)?;
                Ok(Capabilities::PUT | Capabilities::GET)
            }
            _ => Ok(Capabilities::empty()),
        }
    }

    fn attach(&mut self, id: EndpointId, remote: Remote<'_>) -> Option<AttachedRegion> {
        let Key::Allocated(key) = Key::of(remote) else {
            return None;
        };
        self.connected(id).ok()?.regions().ok()?.0.attach(key)
    }

    fn map(&mut self, id: EndpointId, remote: Remote<'_>) -> Result<MappedRegion, SetupError> {
        let (Key::Allocated(key @ [_, 1..=u64::MAX]) | Key::OfFile(key)) = Key::of(remote) else {
            let message = "a peer's own memory cannot be mapped; have the peer allocate the region, \
                           or register a memory file";
            return Err(SetupError::new(Error::Unsupported, message));
        };
        self.connected(id)?.regions()?.1.map_for_user(key)
    }
}

// SAFETY: `Cma` checks each copy against the record that the loan's owner has published.
unsafe impl CrossMemory for Endpoints {
    fn check_loans(&mut self, id: EndpointId) -> Result<(), SetupError> {
        self.connected(id)?.cma().map(drop)
    }

    fn lend(
        &mut self,
        id: EndpointId,
        memory: Memory,
        right: Access,
    ) -> Result<Box<dyn Lent>, SetupError> {
        self.check_loans(id)?;
        let table = self.local.domain.loans.as_ref().ok_or(Error::Unsupported)?;
        Ok(Box::new(table.lend(
            memory,
            right,
            self.map[id].peer_name,
        )?))
    }

    fn copy(
        &mut self,
        id: EndpointId,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        self.connected(id)?
            .cma()?
            .copy_loan(right, local, key, offset)
    }
}
