//! What a program does with the driver behind ucrux's back, for tests on any driver.
#![allow(unsafe_code)]

use ucrux_uct::Memory;

use super::api::{MEMORY_HOST, output};
use crate::{Cuda, memory::address_of};

/// Whether this process has a context on each GPU.
pub fn active_gpus(cuda: Cuda) -> Vec<bool> {
    let gpus = 0..cuda.gpus().len();
    gpus.map(|gpu| cuda.0.is_active(gpu)).collect()
}

/// Makes a context on `gpu`, as `cudaSetDevice` on another thread does.
pub fn activate(cuda: Cuda, gpu: usize) {
    // SAFETY: the call stores one handle.
    let retain = |context| unsafe { (cuda.0.api.retain_primary_context)(context, gpu as i32) };
    output(retain).expect("the GPU is available");
}

/// `cudaMalloc` on GPU 0. The memory is never freed.
pub fn allocate_plainly(cuda: Cuda, len: usize) -> u64 {
    let _entered = cuda.0.enter(0).expect("the GPU is available");
    // SAFETY: the call stores one address.
    output(|address| unsafe { (cuda.0.api.allocate)(address, len) }).expect("there is room")
}

/// `cudaHostRegister` on GPU 0. The bytes stay pinned, so they are never freed.
pub fn pin_plainly(cuda: Cuda, bytes: &'static [u8]) {
    let _entered = cuda.0.enter(0).expect("the GPU is available");
    // SAFETY: the bytes last for ever.
    let status = unsafe { (cuda.0.api.register_host)(address_of(bytes.as_ptr()), bytes.len(), 0) };
    status.ok().expect("nothing has pinned them");
}

/// Whether the driver has `address` as pinned host memory.
pub fn is_pinned(cuda: Cuda, address: *const u8) -> bool {
    (cuda.0.facts(address_of(address))).is_ok_and(|facts| facts.memory_type == MEMORY_HOST)
}

/// `cudaMemset` of device memory on GPU 0, which may return before it has finished.
pub fn memset(cuda: Cuda, memory: &Memory, value: u8) {
    let address = address_of(memory.as_ptr());
    cuda.locate(address).expect("device memory");
    let _entered = cuda.0.enter(0).expect("the GPU is available");
    // SAFETY: device memory lends no slice, and freeing it waits for the GPU.
    let status = unsafe { (cuda.0.api.fill_by_default)(address, value, memory.len()) };
    status.ok().expect("the range is valid");
}

/// `cudaDeviceReset`.
///
/// # Safety
///
/// No copy may be in flight, and the GPU's memory may only be dropped afterwards.
pub unsafe fn reset(cuda: Cuda, gpu: usize) {
    // SAFETY: the caller vouches that nothing uses the context.
    let status = unsafe { (cuda.0.api.reset_primary_context)(gpu as i32) };
    status.ok().expect("the GPU resets");
}
