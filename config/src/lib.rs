//! Typed settings: declare, parse, layer, print.
//!
//! A setting is declared once, with [`settings!`]. Its parsing, its line in `ucrux config` and
//! its row in the reference page all come from that declaration.
//!
//! ```
//! use ucrux_config::{Bytes, Config, Settings};
//!
//! ucrux_config::settings! {
//!     /// Shared memory.
//!     pub struct ShmSettings in ["SHM_", "MM_"] {
//!         /// Size of a bounce buffer.
//!         seg_size: Bytes = "32k", check = |v: &Bytes| match v.0 {
//!             64.. => Ok(()),
//!             _ => Err("at least 64 bytes"),
//!         };
//!     }
//! }
//!
//! let config = Config::from_vars([("UCX_MM_SEG_SIZE", "8k")])?;
//! assert!(config.check(&[ShmSettings::GROUP])?.is_empty());
//! assert_eq!(config.read::<ShmSettings>()?.seg_size, Bytes(8192));
//! # Ok::<(), ucrux_config::ConfigError>(())
//! ```
//!
//! - [`Config`] holds what the program, the environment and the file say, and picks the winner.
//! - [`Value`] is the syntax of one type; [`choices!`] implements it for an enum.
//! - [`inherit!`] reads a group again under more specific prefixes.
//! - [`Description`] lists and prints the effective settings.

mod check;
mod config;
mod describe;
mod error;
mod file;
mod group;
mod macros;
mod nearest;
mod reference;
mod source;
mod text;
mod value;

pub use config::Config;
pub use describe::{Description, Entry};
pub use error::{ConfigError, Warning};
pub use group::{Group, Settings};
pub use source::Source;
pub use value::{AllowList, Auto, Bytes, Limit, PortRange, Ternary, Value};
#[doc(hidden)]
pub use {nearest::Allowed, reference::markdown};

/// What the macros expand to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::config::Reader;
    pub use crate::group::{Setting, parse_checked};
}
