//! What the provider's own tests need. It is outside the stability promise.
#![allow(unsafe_code)]

use std::{env, ffi::c_int, mem};

use ucrux::{Cuda, ucp::SetupError, uct::ContextBuilder};
use ucrux_cuda::testing as stand_in;

use crate::object::guard;
pub use crate::{abi::FACTS, device::Circumstances};

/// The control command at which an endpoint panics.
pub(crate) const PANIC: c_int = -1;

fn has_stand_in() -> bool {
    env::var_os("STAND_IN_FOR_CUDA").is_some()
}

pub(crate) fn builder() -> ContextBuilder {
    match has_stand_in() {
        true => (ucrux::builder().transport(stand_in::copy())).transport(stand_in::ipc()),
        false => ucrux::builder(),
    }
}

pub(crate) fn cuda() -> Result<Cuda, SetupError> {
    match has_stand_in() {
        true => Ok(stand_in::cuda()),
        false => Cuda::get(),
    }
}

/// The address of `len` zeroed bytes of device memory that are never freed, or a negative error.
#[unsafe(no_mangle)]
extern "C" fn ucrux_fi_test_allocate(len: usize) -> isize {
    guard(|| {
        let memory = mem::ManuallyDrop::new(cuda()?.allocate(0, len)?);
        Ok(memory.as_ptr().addr())
    })
}
