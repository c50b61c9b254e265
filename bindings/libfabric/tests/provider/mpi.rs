//! Unmodified MPIs over the provider.

use std::{fs, process::Command};

use ucrux_testkit::{
    job::{DC, SHM, TCP, Transport, has, output_of},
    mpi::{
        Mpi::{self, Mpich4, Mpich5, OpenMpi4, OpenMpi5},
        OPEN_MPI_OPTIONS,
    },
};

use crate::fixture::{assert_carried, isolated, program_file, scratch};

/// `mpiexec` with libfabric as its only way to move messages and to reach windows.
fn launcher(mpi: Mpi, transport: Transport, ranks: usize) -> Option<Command> {
    const OFI: &str = "--mca pml cm --mca mtl ofi";
    // Open MPI's daemons do not use a loopback interface.
    const WITH_NETWORK: &str = r#"ip link add name near type veth peer name far &&
        ip address add 10.0.0.1/24 dev near && ip link set near up && ip link set far up &&
        exec "$@""#;
    let options = match mpi {
        OpenMpi4 => vec![OPEN_MPI_OPTIONS, OFI, "--mca btl self --mca osc pt2pt"],
        OpenMpi5 => vec![OPEN_MPI_OPTIONS, OFI, "--mca btl self,ofi --mca osc rdma"],
        Mpich4 | Mpich5 => vec![
            "-genv MPIR_CVAR_CH4_NETMOD ofi",
            "-genv MPIR_CVAR_NOLOCAL 1",
        ],
    };
    let (mpiexec, mut command) = (mpi.tool("mpiexec")?, isolated(transport)?);
    // Ranks with one host name would reach each other's windows through Open MPI's shared memory.
    let is_spread = mpi == OpenMpi5 && transport.name == TCP.name;
    if is_spread {
        command.args(["sh", "-c", WITH_NETWORK, "sh"]);
    }
    command
        .arg(mpiexec)
        .args(options.iter().flat_map(|it| it.split(' ')));
    if is_spread {
        let agent = program_file("on_host");
        command.args([
            "--host",
            "first:1,second:2",
            "--prtemca",
            "prte_do_not_resolve",
            "1",
        ]);
        command.args(["--prtemca", "plm_ssh_agent"]).arg(agent);
    }
    command.args(["-n", &ranks.to_string()]);
    Some(command)
}

/// Runs the program `name`. Its argument is a file of zeros, for the ranks to share.
fn check(mpi: Mpi, name: &str, transport: Transport, ranks: usize) -> Option<()> {
    let shared = scratch(&format!("{name}-{mpi:?}-{}-{ranks}", transport.name));
    fs::write(&shared, [0; 8]).unwrap();
    let mut command = launcher(mpi, transport, ranks)?;
    let log = output_of(command.arg(mpi.program(name, &scratch(""))?).arg(shared));
    assert_eq!(log.matches("all checks passed").count(), ranks, "{log}");
    let connections = if name == "mpi_check" {
        ranks * (ranks - 1)
    } else {
        1
    };
    assert_carried(&log, transport, connections);
    Some(())
}

macro_rules! runs {
    ($($test:ident: $mpi:ident, $program:ident, $ranks:literal, $transport:ident;)*) => {$(
        #[test]
        fn $test() {
            check($mpi, stringify!($program), $transport, $ranks);
        }
    )*};
}

runs! {
    two_ranks_over_shared_memory: OpenMpi4, mpi_check, 2, SHM;
    four_ranks_over_shared_memory: OpenMpi4, mpi_check, 4, SHM;
    two_ranks_over_tcp: OpenMpi4, mpi_check, 2, TCP;
    four_ranks_over_tcp: OpenMpi4, mpi_check, 4, TCP;
    two_ranks_over_dc_on_softnic: OpenMpi4, mpi_check, 2, DC;
    windows_over_shared_memory: OpenMpi4, mpi_windows, 3, SHM;
    long_backlogs_over_shared_memory: OpenMpi4, mpi_backlog, 2, SHM;
    a_first_send_over_shared_memory_needs_no_answer: OpenMpi4, mpi_first_send, 2, SHM;
    open_mpi_5_over_shared_memory: OpenMpi5, mpi_check, 2, SHM;
    open_mpi_5_windows_over_shared_memory: OpenMpi5, mpi_windows, 3, SHM;
    open_mpi_5_windows_between_hosts: OpenMpi5, mpi_windows, 3, TCP;
    mpich_over_shared_memory: Mpich5, mpi_check, 4, SHM;
    mpich_over_tcp: Mpich5, mpi_check, 4, TCP;
    mpich_windows_over_shared_memory: Mpich5, mpi_windows, 3, SHM;
    mpich_windows_over_tcp: Mpich5, mpi_windows, 3, TCP;
    mpich_does_without_an_absent_rank_over_shared_memory: Mpich5, mpi_absent, 2, SHM;
    mpich_does_without_an_absent_rank_over_tcp: Mpich5, mpi_absent, 2, TCP;
}

fn netpipe(transport: Transport) -> Option<()> {
    has("command -v NPopenmpi", "netpipe-openmpi").then_some(())?;
    let mut command = launcher(OpenMpi4, transport, 2)?;
    command.args(["NPopenmpi", "-i", "-n", "3", "-u", "2097152", "-o"]);
    let log = output_of(command.arg(scratch(&format!("netpipe-{}", transport.name))));
    assert!(log.matches("Integrity check passed").count() >= 30, "{log}");
    assert!(!log.contains("Integrity check failed"), "{log}");
    assert_carried(&log, transport, 2);
    Some(())
}

#[test]
fn netpipe_finds_every_size_intact_over_shared_memory() {
    netpipe(SHM);
}

#[test]
fn netpipe_finds_every_size_intact_over_tcp() {
    netpipe(TCP);
}
