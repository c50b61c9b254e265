//! The installed MPIs, and the programs in `mpi/` that check them.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use crate::job::{compile, has};

/// Open MPI's options for a small machine, and for root in a namespace.
pub const OPEN_MPI_OPTIONS: &str =
    "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1";

/// An installed MPI.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mpi {
    /// Debian's Open MPI.
    OpenMpi4,
    /// conda-forge's, with libfabric 2 and UCX 1.22.
    OpenMpi5,
    /// Debian's MPICH.
    Mpich4,
    /// conda-forge's, with libfabric 2 and UCX 1.22.
    Mpich5,
}

impl Mpi {
    /// One of its programs. `None` if the test is to be skipped.
    pub fn tool(self, name: &str) -> Option<PathBuf> {
        const SCRIPT: &str = "scripts/install-mpis";
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/mpi");
        let (path, source) = match self {
            Self::OpenMpi4 if name.starts_with("osh") => (name.into(), "openmpi-bin"),
            Self::OpenMpi4 => (format!("{name}.openmpi").into(), "openmpi-bin"),
            Self::Mpich4 => (format!("{name}.mpich").into(), "mpich"),
            Self::OpenMpi5 => (installed.join("openmpi/bin").join(name), SCRIPT),
            Self::Mpich5 => (installed.join("mpich/bin").join(name), SCRIPT),
        };
        has(&format!("command -v '{}'", path.display()), source).then_some(path)
    }

    /// The program `name` of `mpi/`, compiled once into `directory`.
    pub fn program(self, name: &str, directory: &Path) -> Option<PathBuf> {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("mpi/{name}.c"));
        self.build("mpicc", source, directory)
    }

    /// Has the compiler `wrapper` build `source`, once, into `directory`.
    pub fn build(self, wrapper: &str, source: PathBuf, directory: &Path) -> Option<PathBuf> {
        static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
        let wrapper = self.tool(wrapper)?;
        let mut compiler = Command::new(&wrapper);
        if wrapper.is_absolute() {
            let libraries = wrapper.with_file_name("../lib");
            compiler.arg(format!("-Wl,-rpath,{}", libraries.display()));
        } else {
            let check = format!("{} -E -include mpi.h -x c /dev/null", wrapper.display());
            has(&check, "libopenmpi-dev and libmpich-dev").then_some(())?;
        }
        compiler.envs(["MPICH_CC", "OMPI_CC", "OSHMEM_CC"].map(|it| (it, "cc")));
        let executable = directory.join(format!("{}-{self:?}", source.file_stem()?.display()));
        let mut built = BUILT.lock().unwrap();
        if !built.contains(&executable) {
            compile(compiler, &executable, &[source], &["-pthread"]);
            built.push(executable.clone());
        }
        Some(executable)
    }
}
