//! The TCP ports that a process listens on. The kernel knows them even if the process hangs.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, SocketAddr},
    path::Path,
};

/// `TCP_LISTEN`, as the kernel's tables write it.
const LISTENING: &str = "0A";

/// `folder` is the process's in `/proc`, and `sockets` has the inodes of its sockets.
pub(super) fn listening(folder: &Path, sockets: &BTreeSet<u64>) -> BTreeSet<SocketAddr> {
    let tables = ["net/tcp", "net/tcp6"].map(|it| File::open(folder.join(it)));
    (tables.into_iter().flatten().flat_map(listeners))
        .filter_map(|(inode, address)| sockets.contains(&inode).then_some(address))
        .collect()
}

/// Listeners come first in a table, so a busy host's many connections are never read.
fn listeners(table: File) -> impl Iterator<Item = (u64, SocketAddr)> {
    BufReader::new(table).lines().skip(1).map_while(|row| {
        let row = row.ok()?;
        let columns: Vec<_> = row.split_whitespace().collect();
        let inode = columns.get(9)?.parse().ok()?;
        (columns[3] == LISTENING).then_some((inode, parse(columns[1])?))
    })
}

/// The inode that a descriptor's link names, if it is a socket's.
pub(super) fn socket_inode(link: &Path) -> Option<u64> {
    let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
    inode.parse().ok()
}

/// The kernel writes an address as 32-bit words in the host's byte order.
fn parse(column: &str) -> Option<SocketAddr> {
    let (words, port) = column.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(short) => IpAddr::from(short),
        Err(long) => IpAddr::from(<[u8; 16]>::try_from(long).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}
