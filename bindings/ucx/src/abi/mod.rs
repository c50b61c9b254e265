//! UCX's constants and structures, under their C names.
#![allow(non_camel_case_types)]

mod constants;
mod masked;
mod structs;

pub(crate) use constants::*;
pub(crate) use masked::{Masked, Member};
pub(crate) use structs::*;

/// Expressions in C, and the values that these declarations take them to have. A test asks the
/// compiler.
pub const FACTS: [&[(&str, u64)]; 3] = [constants::FACTS, PLAIN_FACTS, MASKED_FACTS];
