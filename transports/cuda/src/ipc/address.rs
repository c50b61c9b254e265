//! Where an interface's ledger can be found, and who can get there.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
};

use rustix::fs::OFlags;
use ucrux_ucs::sys::{boot_id, namespace_id};
use ucrux_uct::{Error, SetupError, transport::Reader};
use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U64};

use super::ledger::{Ledger, Pass};

/// The transport's part of an interface address.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct IfaceAddress {
    boot: U64,
    pid_namespace: U64,
    pub(super) pid: U64,
    descriptor: U64,
    /// A random number, which the ledger's file is named after.
    pub(super) ledger: U64,
    /// A label that is valid while the interface is open.
    pub(super) pass: [U64; 2],
}

pub(super) fn file_name(ledger: u64) -> String {
    format!("ucrux-cuda-{ledger:016x}")
}

impl IfaceAddress {
    pub(super) fn here(file: impl AsRawFd, ledger: u64, pass: Pass) -> Result<Self, SetupError> {
        let failed = |error| SetupError::os("read /proc, which cuda_ipc needs", error);
        Ok(Self {
            boot: boot_id().map_err(failed)?.into(),
            pid_namespace: namespace_id("pid").map_err(failed)?.into(),
            pid: U64::new(std::process::id().into()),
            descriptor: U64::new(file.as_raw_fd() as u64),
            ledger: ledger.into(),
            pass: pass.map(U64::new),
        })
    }

    /// Reads a peer's address, if it can be reached from this one.
    pub(super) fn unpack_peer(&self, mut bytes: Reader<'_>) -> Result<Self, SetupError> {
        let peer: Self = zerocopy::transmute!(bytes.array::<{ size_of::<Self>() }>()?);
        bytes.finish()?;
        if peer.boot != self.boot {
            Err(unreachable("it is on another host"))
        } else if peer.pid_namespace != self.pid_namespace {
            Err(unreachable(
                "it is in another process namespace; let the containers share one",
            ))
        } else {
            Ok(peer)
        }
    }

    pub(super) fn open_ledger(&self) -> Result<Ledger, SetupError> {
        let failed = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound => gone(),
            ErrorKind::PermissionDenied => unreachable("run both sides as the same user"),
            _ => SetupError::os("open the peer's cuda_ipc ledger", error),
        };
        // A stale address may name a stranger's file, which must not even be opened.
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let found = File::options()
            .read(true)
            .custom_flags(OFlags::PATH.bits() as i32)
            .open(path);
        let found = found.map_err(failed)?;
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let expected = format!("/memfd:{} (deleted)", file_name(self.ledger.get()));
        if fs::read_link(&path).map_err(failed)?.as_os_str() != expected.as_str() {
            return Err(gone());
        }
        let file = File::options().read(true).write(true).open(path);
        Ledger::map(file.map_err(failed)?.as_fd())
    }
}

pub(super) fn gone() -> SetupError {
    unreachable("it has closed or exited; get its current address")
}

fn unreachable(reason: &str) -> SetupError {
    let message = format!("cuda_ipc cannot reach the peer: {reason}");
    SetupError::new(Error::Unreachable, message)
}
