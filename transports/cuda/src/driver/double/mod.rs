//! A stand-in for the driver, with two GPUs whose memory is the host's.
//!
//! Device addresses fault when dereferenced, and copies run only after their event was asked about
//! a few times. Whatever the driver would refuse or leave undefined aborts the process: a call
//! without the right context, a copy across the edge of an allocation, a kernel's access to
//! pageable memory, freeing what is in use, using what a reset has destroyed, a call
//! that would spoil a graph capture or wait for the program's kernel, a plain copy between GPUs.

pub(super) mod functions;
mod machine;

pub use machine::Occupancy;
use ucrux_uct::Memory;

use super::Source;
use crate::{Cuda, CudaCopy, CudaIpc};

/// `cuda_copy` on the stand-in.
pub fn copy() -> CudaCopy {
    CudaCopy(Source::Double)
}

/// `cuda_ipc` on the stand-in.
pub fn ipc() -> CudaIpc {
    CudaIpc(Source::Double)
}

/// The stand-in itself.
pub fn cuda() -> Cuda {
    Cuda(Source::Double.open().expect("the stand-in starts"))
}

/// Zeroed memory of the stand-in that no peer can map, as on a GPU that theirs cannot reach.
pub fn allocate_unmappable(len: usize) -> Memory {
    let memory = cuda().allocate(0, len).expect("there is room");
    let address = memory.as_ptr().addr() as u64;
    machine::machine().device(address).kind = machine::Kind::Unmappable;
    memory
}

/// Starts or ends a kernel of the program's on the stand-in.
pub fn occupy(occupancy: Occupancy) {
    machine::machine().occupancy = occupancy;
}
