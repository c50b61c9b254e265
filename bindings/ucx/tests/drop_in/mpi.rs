//! Unmodified MPIs and OpenSHMEM.

use std::{fs, process::Command, sync::Mutex};

use ucrux_testkit::{
    check_pinning_and_watching,
    job::{DC, SHM, TCP, Transport, output_of},
    mpi::{
        Mpi::{self, Mpich4, Mpich5, OpenMpi4, OpenMpi5},
        OPEN_MPI_OPTIONS,
    },
    skip,
};

use crate::fixture::{assert_processes_on_ucrux, on_ucrux, program_file, scratch};

const MPICH_OPTIONS: [&str; 2] = [
    "-genv MPIR_CVAR_CH4_NETMOD ucx",
    "-genv MPIR_CVAR_NOLOCAL 1",
];

/// `mpiexec` with libucp as its only way to move messages and to reach windows.
fn launcher(mpi: Mpi, transport: Transport, ranks: usize) -> Option<Command> {
    const UCX_ALONE: &str = "--mca pml ucx --mca osc ucx --mca btl self \
                             --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
    let options = match mpi {
        OpenMpi4 | OpenMpi5 => [OPEN_MPI_OPTIONS, UCX_ALONE],
        Mpich4 | Mpich5 => MPICH_OPTIONS,
    };
    let (mpiexec, mut command) = (mpi.tool("mpiexec")?, on_ucrux(transport)?);
    command.arg(mpiexec);
    command.args(options.iter().flat_map(|it| it.split(' ')));
    command.args(["-n", &ranks.to_string()]);
    Some(command)
}

fn passed(command: &mut Command, ranks: usize) -> String {
    let log = output_of(command);
    assert_processes_on_ucrux(&log, ranks);
    assert_eq!(log.matches("all checks passed").count(), ranks, "{log}");
    log
}

/// Runs the program `name`. Its argument is a file of zeros, for the ranks to share.
fn check(mpi: Mpi, name: &str, transport: Transport, ranks: usize) -> Option<()> {
    let shared = scratch().join(format!("{name}-{mpi:?}-{}", transport.name));
    fs::write(&shared, [0; 8]).unwrap();
    let (mut command, program) = (
        launcher(mpi, transport, ranks)?,
        mpi.program(name, &scratch())?,
    );
    passed(command.arg(program).arg(shared), ranks);
    Some(())
}

fn check_openshmem(mpi: Mpi, transport: Transport) -> Option<()> {
    let program = mpi.build("oshcc", program_file("shmem_check.c"), &scratch())?;
    let mut command = launcher(mpi, transport, 2)?;
    // With its memory hooks, Debian's crashes at exit, also on UCX.
    let log = passed(
        command.args(["--mca", "memory", "^patcher"]).arg(program),
        2,
    );
    let pointers = if transport.name == SHM.name { 2 } else { 1 };
    assert_eq!(log.matches("with a pointer").count(), pointers, "{log}");
    Some(())
}

/// Each side must register its buffer once for `count` messages, and once for each of three mappings
/// unless the card pages on demand.
fn check_reuse(mpi: Mpi, invalidation: &str, count: usize) -> Option<()> {
    // The kernel charges what softnic pins to the user, so all such jobs share one `ulimit -l`.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if let Err(reason) = check_pinning_and_watching() {
        skip(reason);
        return None;
    }
    let _turn = ucrux_ucs::lock(&ONE_AT_A_TIME);
    let (mut command, program) = (launcher(mpi, DC, 2)?, mpi.program("mpi_reuse", &scratch())?);
    let has_hooks = if invalidation == "notices" { "1" } else { "0" };
    command.envs([
        ("UCRUX_SOFTNIC_DEVICES", "cx5+pin"),
        ("UCRUX_RCACHE_INVALIDATION", invalidation),
        ("UCRUX_IB_RX_QUEUE_LEN", "31"),
        ("UCRUX_LOG_LEVEL", "debug"),
        ("OMPI_MCA_opal_common_ucx_opal_mem_hooks", has_hooks),
    ]);
    let log = passed(command.arg(program).arg(count.to_string()), 2);
    let registrations = log.matches("registered 1048576 bytes").count();
    let is_on_demand = invalidation == "all" && ucrux_ucs::sys::unmaps::has_guard_regions();
    assert_eq!(
        registrations,
        if is_on_demand { 2 } else { 2 * (1 + 3) },
        "{log}"
    );
    Some(())
}

/// Runs two ranks in two network namespaces with two links, of which `cut` stops one in mid-run.
fn check_outage(cut: &str) -> Option<()> {
    const WIRING: &str = r#"
        PATH=$PATH:/usr/sbin:/sbin
        mount -t tmpfs tmpfs /run
        ip netns add far
        for link in 0 1; do
            ip link add name eth$link type veth peer name eth$link netns far
            host() { printf '%s\n' "address add 10.1.$link.$1/24 dev eth$link" "link set eth$link up"; }
            host 1 | ip -b -
            host 2 | ip -n far -b -
        done
        unset UCRUX_NET_DEVICES
        exec "$@"
    "#;
    const SECOND_RANK_IN_FAR: &str =
        r#"[ "$PMI_RANK" = 0 ] || set nsenter --net=/run/netns/far "$@"; exec "$@""#;
    let (mpiexec, program) = (
        Mpich4.tool("mpiexec")?,
        Mpich4.program("mpi_outage", &scratch())?,
    );
    let mut command = on_ucrux(TCP)?;
    command
        .args(["unshare", "-m", "sh", "-ec", WIRING, "sh"])
        .arg(mpiexec);
    command.args(MPICH_OPTIONS.iter().flat_map(|it| it.split(' ')));
    command.args(["-n", "2", "sh", "-c", SECOND_RANK_IN_FAR, "sh"]);
    let log = passed(command.arg(program).arg(cut), 2);
    assert!(log.contains("is down"), "{log}");
    Some(())
}

macro_rules! runs {
    ($($test:ident: $check:ident($($argument:expr),*);)*) => {$(
        #[test]
        fn $test() {
            $check($($argument),*);
        }
    )*};
}

runs! {
    open_mpi_over_shared_memory: check(OpenMpi4, "mpi_check", SHM, 4);
    open_mpi_over_tcp: check(OpenMpi4, "mpi_check", TCP, 4);
    open_mpi_over_dc_on_softnic: check(OpenMpi4, "mpi_check", DC, 2);
    open_mpi_types_and_threads_over_shared_memory: check(OpenMpi4, "mpi_types", SHM, 2);
    open_mpi_types_and_threads_over_tcp: check(OpenMpi4, "mpi_types", TCP, 2);
    open_mpi_windows_over_shared_memory: check(OpenMpi4, "mpi_windows", SHM, 3);
    open_mpi_windows_over_tcp: check(OpenMpi4, "mpi_windows", TCP, 3);
    open_mpi_windows_over_dc_on_softnic: check(OpenMpi4, "mpi_windows", DC, 2);
    open_mpi_registers_a_buffer_once: check_reuse(OpenMpi4, "all", 1000);
    open_mpi_registers_a_watched_buffer_once: check_reuse(OpenMpi4, "userfaultfd", 1000);
    open_mpi_tells_of_unmapped_buffers: check_reuse(OpenMpi4, "notices", 5);
    open_mpi_5_tells_of_unmapped_buffers: check_reuse(OpenMpi5, "notices", 5);
    mpich_registers_a_buffer_once: check_reuse(Mpich4, "all", 5);
    open_mpi_long_backlogs: check(OpenMpi4, "mpi_backlog", SHM, 2);
    open_mpi_first_send_needs_no_answer: check(OpenMpi4, "mpi_first_send", SHM, 2);
    open_mpi_5_over_shared_memory: check(OpenMpi5, "mpi_check", SHM, 2);
    open_mpi_5_windows_over_tcp: check(OpenMpi5, "mpi_windows", TCP, 3);
    mpich_over_shared_memory: check(Mpich4, "mpi_check", SHM, 2);
    mpich_over_tcp: check(Mpich4, "mpi_check", TCP, 2);
    mpich_types_and_threads_over_tcp: check(Mpich4, "mpi_types", TCP, 2);
    mpich_windows_over_shared_memory: check(Mpich4, "mpi_windows", SHM, 2);
    mpich_windows_over_tcp: check(Mpich4, "mpi_windows", TCP, 2);
    mpich_outlives_a_link_that_goes_down: check_outage("ip link set eth0 down");
    mpich_outlives_a_link_that_goes_silent: check_outage("ip neigh replace 10.1.0.2 dev eth0 lladdr 2:0:0:0:0:1");
    mpich_5_types_and_threads_over_shared_memory: check(Mpich5, "mpi_types", SHM, 2);
    mpich_5_windows_over_tcp: check(Mpich5, "mpi_windows", TCP, 2);
    openshmem_over_shared_memory: check_openshmem(OpenMpi4, SHM);
    openshmem_over_tcp: check_openshmem(OpenMpi4, TCP);
    openshmem_5_over_shared_memory: check_openshmem(OpenMpi5, SHM);
}
