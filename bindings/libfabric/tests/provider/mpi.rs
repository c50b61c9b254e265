//! Unmodified Open MPI over the provider.

use std::{path::PathBuf, process::Command, sync::OnceLock};

use crate::fixture::{
    DC, SHM, TCP, Transport, assert_carried, compile, has, isolated, output_of, scratch,
};

/// `mpirun` with libfabric as its only way to move messages.
fn mpirun(transport: Transport, ranks: usize) -> Option<Command> {
    has("command -v mpirun.openmpi", "openmpi-bin").then_some(())?;
    let mut command = isolated(transport)?;
    command
        .args(["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"])
        .args(["--bind-to", "none", "-n", &ranks.to_string()])
        .args([
            "--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "btl", "self",
        ])
        .args(["--mca", "mpi_yield_when_idle", "1"]);
    Some(command)
}

fn check(transport: Transport, ranks: usize) -> Option<()> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let mut command = mpirun(transport, ranks)?;
    has(
        "mpicc.openmpi -E -include mpi.h -x c /dev/null",
        "libopenmpi-dev",
    )
    .then_some(())?;
    let program = PROGRAM.get_or_init(|| compile("mpicc.openmpi", &["mpi_check.c"], &[]));
    let log = output_of(command.arg(program));
    assert_eq!(log.matches("all checks passed").count(), ranks, "{log}");
    assert_carried(&log, transport, ranks * (ranks - 1));
    Some(())
}

fn netpipe(transport: Transport) -> Option<()> {
    has("command -v NPopenmpi", "netpipe-openmpi").then_some(())?;
    let mut command = mpirun(transport, 2)?;
    command.args(["NPopenmpi", "-i", "-n", "3", "-u", "2097152", "-o"]);
    let log = output_of(command.arg(scratch(&format!("netpipe-{}", transport.name))));
    assert!(log.matches("Integrity check passed").count() >= 30, "{log}");
    assert!(!log.contains("Integrity check failed"), "{log}");
    assert_carried(&log, transport, 2);
    Some(())
}

#[test]
fn two_ranks_over_shared_memory() {
    check(SHM, 2);
}

#[test]
fn four_ranks_over_shared_memory() {
    check(SHM, 4);
}

#[test]
fn two_ranks_over_tcp() {
    check(TCP, 2);
}

#[test]
fn four_ranks_over_tcp() {
    check(TCP, 4);
}

#[test]
fn two_ranks_over_dc_on_softnic() {
    check(DC, 2);
}

#[test]
fn netpipe_finds_every_size_intact_over_shared_memory() {
    netpipe(SHM);
}

#[test]
fn netpipe_finds_every_size_intact_over_tcp() {
    netpipe(TCP);
}
