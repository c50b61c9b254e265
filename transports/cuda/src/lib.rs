//! CUDA memory, and the two transports that move it: [`CudaCopy`] within a process and [`CudaIpc`]
//! between processes on one host.
//!
//! The driver is loaded at run time, and started only by [`Cuda::get`] or by opening one of the
//! transports; see also [`CudaCopy::on_demand`]. Copies run on streams of ucrux's own, in each GPU's
//! primary context. Finish the work that touches a buffer before handing it over; once an operation is
//! complete, work launched on any stream sees its bytes.
//!
//! | Module | Job |
//! |---|---|
//! | `driver` | The driver's functions, its GPUs and their contexts, and a stand-in for tests |
//! | `memory`, `pin` | Device memory, and host memory that a GPU can reach |
//! | `queue` | Copies in flight, and the kernel that copies a list |
//! | `domain`, `iface` | What the two transports share |
//! | `copy`, `ipc` | How each of them reaches a remote region |

// `scripts/gpu-check --stand-in` sets `stand_in_library`.
#![cfg_attr(feature = "testing", allow(unexpected_cfgs))]

mod copy;
mod domain;
mod driver;
mod iface;
mod ipc;
mod memory;
mod peers;
mod pin;
#[cfg(feature = "plain")]
#[doc(hidden)]
pub mod plain;
mod queue;

pub use copy::CudaCopy;
pub use ipc::CudaIpc;
pub use memory::Cuda;

/// A stand-in for the driver, for tests. It is outside the stability promise.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing {
    pub use crate::driver::{
        double::{Occupancy, allocate_unmappable, copy, cuda, ipc, occupy},
        program::{activate, active_gpus, allocate_plainly, is_pinned, memset, pin_plainly, reset},
    };
}
