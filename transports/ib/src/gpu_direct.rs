//! Whether a card can reach a GPU's memory by itself.

use std::path::Path;

use ucrux_uct::{Device, Error, Iov, MemoryType, Result};

/// Either shows that the kernel lets cards pin NVIDIA's memory.
const PEER_MEMORY_MODULES: [&str; 2] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
];
/// A reply of up to this size may arrive inside its completion, for the processor to copy out.
const MAX_INLINE_REPLY: usize = 64;

/// The kinds of memory that `device` can register.
pub(crate) fn memory_types(device: &Device, allowed: bool) -> Vec<MemoryType> {
    let has_module = || PEER_MEMORY_MODULES.iter().any(|it| Path::new(it).exists());
    // A software device copies with the processor.
    match allowed && !device.emulated && device.name.starts_with("mlx") && has_module() {
        true => vec![MemoryType::Host, MemoryType::Cuda],
        false => vec![MemoryType::Host],
    }
}

/// Refuses a get of `len` bytes whose reply the processor might have to copy to a GPU.
#[inline]
pub(crate) fn check_get(pieces: &[Iov<'_>], len: usize) -> Result<()> {
    let is_on_gpu = |piece: &Iov<'_>| piece.memory_type() != MemoryType::Host;
    match len <= MAX_INLINE_REPLY && pieces.iter().any(is_on_gpu) {
        true => Err(Error::Unsupported),
        false => Ok(()),
    }
}
