//! A thread-safe pool of registered memory, in three block sizes.
//!
//! Memory comes in regions. Each serves one [`SizeClass`] and is registered once, through a
//! callback whose result is the region's key.
//!
//! ```
//! use ucrux_ucs::block_pool::{BlockPool, BlockPoolSettings};
//!
//! // A transport would register the range with its device here.
//! let pool = BlockPool::new(&BlockPoolSettings::default(), |_start, _len| Ok(7_u32))?;
//! let mut block = pool.alloc(1500)?;
//! block[..5].copy_from_slice(b"hello");
//! assert_eq!((block.len(), *block.key()), (8192, 7));
//! # Ok::<(), ucrux_ucs::Error>(())
//! ```

mod cache;
mod class;
mod handles;
mod region;
mod settings;
mod spin;
mod store;
#[cfg(test)]
mod tests;
mod usage;

pub use class::SizeClass;
pub use handles::{Block, BlockPool};
pub use settings::BlockPoolSettings;
pub use usage::{Counts, RegionUsage, Usage};
