//! The header, and C programs built against the installed library.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use ucrux_testkit::{output, skip};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Whether every program is installed. If not, the test is skipped, which in CI is a failure.
fn have(programs: &[&str]) -> bool {
    let is_absent = |program: &&&str| Command::new(program).arg("--version").output().is_err();
    let Some(absent) = programs.iter().find(is_absent) else {
        return true;
    };
    skip(format_args!("{absent} is not installed"));
    false
}

/// Installs the library under a prefix of its own, and builds `source` as a user would.
fn build(source: &str, link: &str) -> PathBuf {
    let prefix =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(Path::new(source).file_stem().unwrap());
    let libraries = env::current_exe().unwrap().with_file_name("");
    output(
        Command::new(Path::new(CRATE).join("install"))
            .arg(&prefix)
            .arg(libraries),
    );
    let program = prefix.join("program");
    let compile = format!(r#"cc -std=c99 -Wall -Wextra -Wpedantic -Werror -g -o "$1" "$2" {link}"#);
    output(
        Command::new("sh")
            .args(["-c", &compile, "sh"])
            .arg(&program)
            .arg(Path::new(CRATE).join(source))
            .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")),
    );
    program
}

fn under_valgrind(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.args([
        "120",
        "valgrind",
        "-q",
        "--error-exitcode=9",
        "--fair-sched=yes",
    ]);
    command.args([
        "--leak-check=full",
        "--errors-for-leak-kinds=definite",
        "--show-leak-kinds=definite",
    ]);
    command
        .arg(program)
        .env("LD_LIBRARY_PATH", program.with_file_name("lib"));
    command
}

#[test]
fn the_header_is_current() {
    let path = Path::new(CRATE).join("include/ucrux.h");
    let config = cbindgen::Config::from_file(Path::new(CRATE).join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let mut header = Vec::new();
    builder
        .with_src(Path::new(CRATE).join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut header);
    if env::var_os("REGENERATE").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let is_current = fs::read(path).unwrap() == header;
    assert!(
        is_current,
        "run `REGENERATE=y cargo test -p ucrux-c header`"
    );
}

#[test]
fn the_example_runs_on_the_shared_library() {
    if !have(&["pkg-config"]) {
        return;
    }
    let program = build(
        "examples/two_processes.c",
        "$(pkg-config --cflags --libs ucrux)",
    );
    let mut plain = Command::new("timeout");
    plain
        .arg("60")
        .arg(&program)
        .env("LD_LIBRARY_PATH", program.with_file_name("lib"));
    assert_eq!(output(&mut plain), "the client wrote: hello from C\n");
    if have(&["valgrind"]) {
        assert_eq!(
            output(&mut under_valgrind(&program)),
            "the client wrote: hello from C\n"
        );
    }
}

#[test]
fn the_api_works_on_the_static_library() {
    if !have(&["pkg-config"]) {
        return;
    }
    let link = "$(pkg-config --static --cflags --libs ucrux | sed s/-lucrux/-l:libucrux.a/)";
    let program = build("tests/api.c", link);
    for target in [["shm", "memory"], ["tcp", "lo"], ["rc_mlx5", "softnic0:1"]] {
        output(Command::new(&program).args(target));
    }
    if have(&["valgrind"]) {
        output(under_valgrind(&program).args(["shm", "memory"]));
    }
}
