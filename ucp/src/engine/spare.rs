//! Vectors that are kept for the next message, so that a stream of like ones allocates nothing.

use ucrux_uct::{Error, Result};

/// The most that the vectors of unexpected messages hold together.
const MAX_UNEXPECTED: usize = 256 << 10;
/// The largest vector in which active messages are put together.
const MAX_ASSEMBLY: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Spare {
    unexpected: Vec<Vec<u8>>,
    unexpected_bytes: usize,
    assembly: Vec<u8>,
}

fn reserve(mut bytes: Vec<u8>, len: usize) -> Result<Vec<u8>> {
    (bytes.try_reserve_exact(len)).map_err(|_| Error::OutOfMemory)?;
    Ok(bytes)
}

impl Spare {
    /// An empty vector for an unexpected message of `len` bytes.
    #[inline]
    pub(crate) fn with_capacity(&mut self, len: usize) -> Result<Vec<u8>> {
        let spare = self.unexpected.pop().unwrap_or_default();
        self.unexpected_bytes -= spare.capacity();
        // A much larger one would hold memory that the budget does not count.
        match (len..=len + len / 4).contains(&spare.capacity()) {
            true => Ok(spare),
            false => reserve(Vec::new(), len),
        }
    }

    #[inline]
    pub(crate) fn copy_of(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut copy = self.with_capacity(bytes.len())?;
        copy.extend_from_slice(bytes);
        Ok(copy)
    }

    #[inline]
    pub(crate) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if (1..=MAX_UNEXPECTED - self.unexpected_bytes).contains(&bytes.capacity()) {
            self.unexpected_bytes += bytes.capacity();
            bytes.clear();
            self.unexpected.push(bytes);
        }
    }

    /// An empty vector for an active message of `len` bytes, whose pages may be warm.
    pub(crate) fn for_assembly(&mut self, len: usize) -> Result<Vec<u8>> {
        reserve(std::mem::take(&mut self.assembly), len)
    }

    pub(crate) fn recycle_assembly(&mut self, mut bytes: Vec<u8>) {
        if (self.assembly.capacity()..=MAX_ASSEMBLY).contains(&bytes.capacity()) {
            bytes.clear();
            self.assembly = bytes;
        }
    }
}
