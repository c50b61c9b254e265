//! Refusing to grow before the allocator does, since that would abort the process.
//!
//! An operation or a waiting message has an entry in several tables, and some small allocations of its
//! own. Instead of making each of them fallible, the worker asks for all that they may need next, in one
//! allocation that it never touches.

use std::hint::black_box;

use ucrux_uct::{Error, Result};

/// What is left for reporting the failure, and for whatever else the process does meanwhile.
const MARGIN: usize = 4 << 20;
/// How much may be taken from the margin without a check.
pub(crate) const UNCHECKED: usize = MARGIN / 16;

/// Checks that the process can allocate `bytes` more.
#[cold]
pub(crate) fn ensure(bytes: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    (probe.try_reserve_exact(bytes.saturating_add(MARGIN))).map_err(|_| Error::OutOfMemory)?;
    black_box(probe);
    Ok(())
}

/// Checks for something that grows by small steps, each time that it has grown by an eighth.
pub(crate) struct Headroom {
    checked: usize,
}

impl Default for Headroom {
    fn default() -> Self {
        Self { checked: UNCHECKED }
    }
}

impl Headroom {
    /// `bytes` is what its next growth may take at once, which rises with its size.
    #[inline(always)]
    pub(crate) fn ensure(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.checked {
            let more = bytes.saturating_add(bytes / 8);
            ensure(more)?;
            self.checked = more;
        }
        Ok(())
    }
}
