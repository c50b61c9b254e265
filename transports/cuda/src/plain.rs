//! Plain driver calls, with nothing of ucrux around them: the yardstick of `ucrux bench`. This
//! module is outside the stability promise.
#![allow(unsafe_code)]

use std::fmt;

use ucrux_uct::{Memory, SetupError};

use crate::{
    Cuda,
    driver::{
        Entered,
        api::{Handle, IPC_LAZY_PEER_ACCESS, IpcHandle, Status, output},
    },
    memory::address_of,
};

/// A stream on the default GPU, which is current on this thread for as long as this lives.
pub struct Plain {
    cuda: Cuda,
    stream: Handle,
    imports: Vec<u64>,
    _entered: Entered,
}

impl Plain {
    /// Creates the stream.
    pub fn new(cuda: Cuda) -> Result<Self, SetupError> {
        let failed = |status| cuda.0.api.error("create a stream", status);
        let entered = cuda.0.enter(cuda.0.default_gpu()).map_err(failed)?;
        Ok(Self {
            cuda,
            stream: cuda.0.new_stream(&entered).map_err(failed)?,
            imports: Vec::new(),
            _entered: entered,
        })
    }

    fn check<T>(&self, action: &str, result: Result<T, Status>) -> Result<T, SetupError> {
        result.map_err(|status| self.cuda.0.api.error(action, status))
    }

    /// `cuMemGetInfo`: the GPU's free bytes, whichever process uses the rest.
    pub fn free_bytes(&self) -> Result<usize, SetupError> {
        // SAFETY: the call stores two sizes.
        let free = output(|free| unsafe { (self.cuda.0.api.memory_info)(free, &mut 0) });
        self.check("ask for the free memory", free)
    }

    /// `cuIpcGetMemHandle` of a whole allocation.
    pub fn export(&self, memory: &Memory) -> Result<[u64; 8], SetupError> {
        let address = address_of(memory.as_ptr());
        // SAFETY: the call stores one handle.
        let handle = output(|handle| unsafe { (self.cuda.0.api.export)(handle, address) });
        self.check("export device memory", handle.map(|handle| handle.0))
    }

    /// `cuIpcOpenMemHandle`. The address is valid until this is dropped.
    pub fn import(&mut self, handle: [u64; 8]) -> Result<u64, SetupError> {
        let (import, flags) = (self.cuda.0.api.import, IPC_LAZY_PEER_ACCESS);
        // SAFETY: the call stores one address, and the driver checks the handle.
        let address = output(|address| unsafe { import(address, IpcHandle(handle), flags) });
        self.imports.extend(address);
        self.check("map a peer's device memory", address)
    }

    /// `cuMemcpyAsync`.
    ///
    /// # Safety
    ///
    /// Both ranges must stay valid, and free of references, until [`wait`](Self::wait) returns.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), SetupError> {
        // SAFETY: the caller vouches for the ranges.
        let status = unsafe { (self.cuda.0.api.copy)(to, from, len, self.stream) };
        self.check("start a copy", status.ok())
    }

    /// `cuStreamSynchronize`.
    pub fn wait(&self) -> Result<(), SetupError> {
        // SAFETY: the stream is ours.
        let status = unsafe { (self.cuda.0.api.wait_for_stream)(self.stream) };
        self.check("finish a copy", status.ok())
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        let api = self.cuda.0.api;
        let _ = self.wait();
        // SAFETY: the stream and the mappings are ours, and nothing uses them any more.
        unsafe {
            for &address in &self.imports {
                let _ = (api.close_import)(address);
            }
            let _ = (api.destroy_stream)(self.stream);
        }
    }
}

impl fmt::Debug for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Plain").field(&self.cuda).finish()
    }
}
