//! Unmodified MPIs over the provider.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use crate::fixture::{
    DC, SHM, TCP, Transport, assert_carried, compile, has, isolated, output_of, scratch,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mpi {
    /// Debian's, with its libfabric.
    OpenMpi4,
    /// These two are conda-forge's, with libfabric 2.
    OpenMpi5,
    Mpich,
}

use Mpi::{Mpich, OpenMpi4, OpenMpi5};

impl Mpi {
    /// One of its programs. `None` if the test is to be skipped.
    fn tool(self, name: &str) -> Option<PathBuf> {
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/mpi");
        let (path, source) = match self {
            OpenMpi4 => (
                format!("{name}.openmpi").into(),
                "openmpi-bin and libopenmpi-dev",
            ),
            OpenMpi5 => (
                installed.join("openmpi/bin").join(name),
                "scripts/install-mpis",
            ),
            Mpich => (
                installed.join("mpich/bin").join(name),
                "scripts/install-mpis",
            ),
        };
        has(&format!("command -v '{}'", path.display()), source).then_some(path)
    }

    /// The program `name`, compiled once.
    fn program(self, name: &str) -> Option<PathBuf> {
        static BUILT: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let mpicc = self.tool("mpicc")?;
        let mut compiler = Command::new(&mpicc);
        if self == OpenMpi4 {
            has(
                "mpicc.openmpi -E -include mpi.h -x c /dev/null",
                "libopenmpi-dev",
            )
            .then_some(())?;
        } else {
            compiler.arg(format!(
                "-Wl,-rpath,{}",
                mpicc.with_file_name("../lib").display()
            ));
        }
        compiler.env("MPICH_CC", "cc").env("OMPI_CC", "cc");
        let (executable, mut built) = (format!("{name}-{self:?}"), BUILT.lock().unwrap());
        if !built.contains(&executable) {
            compile(compiler, &executable, &[&format!("{name}.c")], &[]);
            built.push(executable.clone());
        }
        Some(scratch(&executable))
    }

    /// `mpiexec` with libfabric as its only way to move messages and to reach windows.
    fn launcher(self, transport: Transport, ranks: usize) -> Option<Command> {
        const OPEN_MPI: &str = "--allow-run-as-root --oversubscribe --bind-to none \
                                --mca mpi_yield_when_idle 1 --mca pml cm --mca mtl ofi";
        // Open MPI's daemons do not use a loopback interface.
        const WITH_NETWORK: &str = r#"ip link add name near type veth peer name far &&
            ip address add 10.0.0.1/24 dev near && ip link set near up && ip link set far up &&
            exec "$@""#;
        let options = match self {
            OpenMpi4 => [OPEN_MPI, "--mca btl self --mca osc pt2pt"],
            OpenMpi5 => [OPEN_MPI, "--mca btl self,ofi --mca osc rdma"],
            Mpich => [
                "-genv MPIR_CVAR_CH4_NETMOD ofi",
                "-genv MPIR_CVAR_NOLOCAL 1",
            ],
        };
        let (mpiexec, mut command) = (self.tool("mpiexec")?, isolated(transport)?);
        // Ranks with one host name would reach each other's windows through Open MPI's shared memory.
        let is_spread = self == OpenMpi5 && transport.name == TCP.name;
        if is_spread {
            command.args(["sh", "-c", WITH_NETWORK, "sh"]);
        }
        command
            .arg(mpiexec)
            .args(options.iter().flat_map(|it| it.split(' ')));
        if is_spread {
            let agent =
                Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/provider/programs/on_host");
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
    fn check(self, name: &str, transport: Transport, ranks: usize) -> Option<()> {
        let shared = scratch(&format!("{name}-{self:?}-{}-{ranks}", transport.name));
        fs::write(&shared, [0; 8]).unwrap();
        let mut command = self.launcher(transport, ranks)?;
        let log = output_of(command.arg(self.program(name)?).arg(shared));
        assert_eq!(log.matches("all checks passed").count(), ranks, "{log}");
        let connections = if name == "mpi_check" {
            ranks * (ranks - 1)
        } else {
            1
        };
        assert_carried(&log, transport, connections);
        Some(())
    }
}

macro_rules! runs {
    ($($test:ident: $mpi:ident, $program:ident, $ranks:literal, $transport:ident;)*) => {$(
        #[test]
        fn $test() {
            $mpi.check(stringify!($program), $transport, $ranks);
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
    mpich_over_shared_memory: Mpich, mpi_check, 4, SHM;
    mpich_over_tcp: Mpich, mpi_check, 4, TCP;
    mpich_windows_over_shared_memory: Mpich, mpi_windows, 3, SHM;
    mpich_windows_over_tcp: Mpich, mpi_windows, 3, TCP;
    mpich_does_without_an_absent_rank_over_shared_memory: Mpich, mpi_absent, 2, SHM;
    mpich_does_without_an_absent_rank_over_tcp: Mpich, mpi_absent, 2, TCP;
}

fn netpipe(transport: Transport) -> Option<()> {
    has("command -v NPopenmpi", "netpipe-openmpi").then_some(())?;
    let mut command = OpenMpi4.launcher(transport, 2)?;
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
