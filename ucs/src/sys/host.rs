//! Telling hosts and their namespaces apart.

use std::{fs, io, os::unix::fs::MetadataExt};

/// A number that is the same throughout this boot of this kernel, and nowhere else.
pub fn boot_id() -> io::Result<u64> {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let id = u128::from_str_radix(&text.trim().replace('-', ""), 16).map_err(io::Error::other)?;
    Ok((id >> 64) as u64 ^ id as u64)
}

/// The number of the calling thread's namespace of this `kind`, such as `net` or `pid`.
pub fn namespace_id(kind: &str) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/thread-self/ns/{kind}"))?.ino())
}
