//! Services under ucrux that know nothing of transports.

mod error;

pub use error::{Error, Result, SetupError};
