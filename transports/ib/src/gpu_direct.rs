//! How a card reaches a GPU's memory by itself.
#![allow(unsafe_code)]

use std::{os::fd::AsFd, path::Path, ptr::NonNull};

use ucrux_uct::{Device, Error, Iov, Memory, MemoryType, Result, SetupError};

use crate::verbs::{MemoryRegion, Paging, Port};

/// Either shows that the kernel lets cards pin NVIDIA's memory.
const PEER_MEMORY_MODULES: [&str; 2] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
];
/// A reply of up to this size may arrive inside its completion, for the processor to copy out.
const MAX_INLINE_REPLY: usize = 64;

/// The ways in which a card registers a GPU's memory.
#[derive(Clone, Copy)]
pub(crate) struct GpuDirect {
    has_dma_buf: bool,
    has_peer_memory: bool,
}

impl GpuDirect {
    pub(crate) fn new(device: &Device, port: &Port, is_allowed: bool) -> Self {
        let has_module = || PEER_MEMORY_MODULES.iter().any(|it| Path::new(it).exists());
        // A software device copies with the processor.
        let takes_module = !device.emulated && device.name.starts_with("mlx");
        Self {
            has_dma_buf: is_allowed && port.has_dma_buf(),
            has_peer_memory: is_allowed && takes_module && has_module(),
        }
    }

    /// The kinds of memory that the card can register.
    pub(crate) fn memory_types(self) -> Vec<MemoryType> {
        match self.has_dma_buf || self.has_peer_memory {
            true => vec![MemoryType::Host, MemoryType::Cuda],
            false => vec![MemoryType::Host],
        }
    }

    /// Registers a GPU's `memory`, which is `bytes`: as a dma-buf, or else by its address.
    ///
    /// # Safety
    ///
    /// As for [`Port::register`].
    pub(crate) unsafe fn register(
        self,
        port: &Port,
        (memory, bytes): (&Memory, NonNull<[u8]>),
        rights: u32,
    ) -> Result<MemoryRegion, SetupError> {
        if self.has_dma_buf {
            let registered = memory
                .export_dma_buf(0..memory.len())
                .and_then(|(file, offset)| {
                    // SAFETY: the caller's.
                    unsafe { port.register_dma_buf(bytes, (file.as_fd(), offset), rights) }
                });
            if registered.is_ok() || !self.has_peer_memory {
                return registered;
            }
        }
        // SAFETY: the caller's.
        unsafe { port.register(bytes, rights, Paging::Pinned) }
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
