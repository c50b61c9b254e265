//! `ucrux run`, from a directory of its own.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use ucrux_testkit::{
    job::{SHM, isolated, output_of},
    mpi::{Mpi, OPEN_MPI_OPTIONS},
};

/// Puts the command in the directory `name`, and the libraries too if they are wanted.
fn install(name: &str, with_library: bool) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_ucrux"), directory.join("ucrux")).unwrap();
    if with_library {
        for name in ["libucp.so", "libucx_stand_ins.so"] {
            let built = env::current_exe().unwrap().with_file_name(name);
            fs::hard_link(built, directory.join(name)).unwrap();
        }
        let links = Path::new(env!("CARGO_BIN_EXE_ucrux")).with_file_name("ucx-stand-ins");
        output_of(Command::new("cp").arg("-a").arg(links).arg(&directory));
    }
    directory.join("ucrux")
}

#[test]
fn the_exit_status_is_the_programs() {
    let mut command = Command::new(install("run-status", true));
    let status = command.args(["run", "sh", "-c", "exit 7"]).status();
    assert_eq!(status.unwrap().code(), Some(7));
    for (program, status) in [("/no/such/program", 127), ("/etc/passwd", 126)] {
        let output = Command::new(command.get_program())
            .args(["run", program])
            .output();
        assert_eq!(output.unwrap().status.code(), Some(status));
    }
}

#[test]
fn an_installed_command_finds_its_library() {
    let ucrux = install("run-prefix/bin", true);
    let libraries = ucrux.ancestors().nth(2).unwrap().join("lib/ucrux");
    // Renaming onto an earlier run's link to the same file would do nothing.
    let _ = fs::remove_dir_all(&libraries);
    fs::create_dir_all(&libraries).unwrap();
    fs::rename(
        ucrux.with_file_name("libucp.so"),
        libraries.join("libucp.so"),
    )
    .unwrap();
    let output = output_of(Command::new(ucrux).args(["run", "printenv", "LD_PRELOAD"]));
    assert_eq!(Path::new(output.trim()), libraries.join("libucp.so"));
}

#[test]
fn another_libucp_is_not_preloaded() {
    let ucrux = install("run-preload", true);
    let mut command = Command::new(&ucrux);
    command.env("LD_PRELOAD", "/opt/ucx/libucp.so.0 libm.so.6");
    let output = command
        .args(["run", "printenv", "LD_PRELOAD"])
        .output()
        .unwrap();
    let expected = format!(
        "libm.so.6:{}\n",
        ucrux.with_file_name("libucp.so").display()
    );
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
}

#[test]
fn nothing_runs_unless_the_library_can_be_preloaded() {
    for (name, with_library, fix) in [
        ("run-alone", false, "scripts/install"),
        ("run a", true, "space"),
    ] {
        let mut command = Command::new(install(name, with_library));
        let output = command.args(["run", "echo", "ran"]).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(fix),
            "{output:?}"
        );
    }
}

/// Debian's Open MPI has UCX turned off, and conda-forge's finds its own by an RPATH.
#[test]
fn open_mpi_needs_no_options_in_front_of_mpirun_or_behind_it() {
    let ucrux = install("run-mpi", true);
    let run = [ucrux.to_str().unwrap(), "run"];
    for (mpi, before, after) in [
        (Mpi::OpenMpi4, &run[..], &[][..]),
        (Mpi::OpenMpi5, &[], &run),
    ] {
        let program = mpi.program("mpi_windows", ucrux.parent().unwrap());
        let (Some(mut command), Some(mpiexec), Some(program)) =
            (isolated(SHM), mpi.tool("mpiexec"), program)
        else {
            return;
        };
        command
            .args(before)
            .arg(mpiexec)
            .args(OPEN_MPI_OPTIONS.split(' '));
        assert_passed(command.args(["-n", "2"]).args(after).arg(program));
    }
}

#[test]
fn debians_mpis_run_on_a_host_with_no_ucx() {
    const HIDE_UCX: &str = r#"for file in /etc/ld.so.cache /usr/lib/*/libuc[mpst].so.0; do
        mount --bind /dev/null "$file" || exit; done; exec "$@""#;
    let ucrux = install("run-no-ucx", true);
    for (mpi, options) in [
        (Mpi::OpenMpi4, OPEN_MPI_OPTIONS),
        (Mpi::Mpich4, "-prepend-rank"),
    ] {
        let program = mpi.program("mpi_windows", ucrux.parent().unwrap());
        let (Some(mut command), Some(mpiexec), Some(program)) =
            (isolated(SHM), mpi.tool("mpiexec"), program)
        else {
            return;
        };
        command
            .args(["unshare", "-m", "sh", "-c", HIDE_UCX, "sh"])
            .arg(&ucrux)
            .arg("run");
        command.arg(mpiexec).args(options.split(' '));
        assert_passed(command.args(["-n", "2"]).arg(program));
    }
}

fn assert_passed(job: &mut Command) {
    let log = output_of(job);
    assert_eq!(log.matches("is in use in place of UCX").count(), 2, "{log}");
    assert_eq!(log.matches("all checks passed").count(), 2, "{log}");
}
