//! The kernel that copies a list in one launch.
#![allow(unsafe_code)]

use super::Transfer;
use crate::driver::{
    Entered, Runtime,
    api::{Handle, Status, output},
};

const SOURCE: &str = concat!(include_str!("copy_list.ptx"), "\0");
const THREADS: u32 = 256;
/// The least that is worth a block of its own.
const SHARE: usize = 32 << 10;
/// Enough blocks to fill any GPU several times over.
const ENOUGH_BLOCKS: usize = 32 << 10;

/// The kernel on the current GPU, which the driver compiles on first use.
pub(super) fn load(runtime: &Runtime, entered: &Entered) -> Result<Handle, Status> {
    let api = runtime.api;
    // SAFETY: both texts are C strings, and each call stores one handle.
    let compile = || unsafe {
        let module = output(|module| (api.load_module)(module, SOURCE.as_ptr().cast()))?;
        output(|kernel| (api.module_function)(kernel, module, c"copy_list".as_ptr()))
    };
    // Compiling is slow, so a failure is remembered, unless memory that is freed would cure it.
    let kept = &runtime.gpus()[entered.context.gpu].kernel;
    kept.get_or_make(entered, || match compile() {
        Err(Status::OUT_OF_MEMORY) => Err(Status::OUT_OF_MEMORY),
        outcome => Ok(outcome),
    })?
}

/// # Safety
///
/// The current GPU must be able to address `list` and its ranges until the kernel has run.
pub(super) unsafe fn launch(
    runtime: &Runtime,
    kernel: Handle,
    stream: Handle,
    list: &[Transfer],
) -> Result<(), Status> {
    let longest = list.iter().map(|copy| copy.len).max().unwrap_or(0);
    let shares = (longest / SHARE).min(ENOUGH_BLOCKS / list.len()).max(1) as u32;
    let address = list.as_ptr().expose_provenance() as u64;
    let (arguments, extra) = ([&raw const address], std::ptr::null());
    let (launch, count) = (runtime.api.launch, list.len() as u32);
    // SAFETY: the kernel takes one address. The caller vouches for what lies there.
    unsafe {
        launch(
            kernel,
            count,
            shares,
            1,
            THREADS,
            1,
            1,
            0,
            stream,
            arguments.as_ptr(),
            extra,
        )
    }
    .ok()
}
