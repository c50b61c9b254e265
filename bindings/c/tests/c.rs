//! The header, and C programs built against the installed library.

use std::{
    env, fs, mem,
    path::{Path, PathBuf},
    process::Command,
};

use ucrux::{
    ucp::Features,
    uct::{Access, Capabilities},
};
use ucrux_testkit::{assert_needs_only_the_c_runtime, assert_promises_kept, output, skip};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const SHARED: &str = "$(pkg-config --cflags --libs ucrux)";
const STATIC: &str = "$(pkg-config --static --cflags --libs ucrux | sed s/-lucrux/-l:libucrux.a/)";

/// Whether every program is installed. If not, the test is skipped, which in CI is a failure.
fn have(programs: &[&str]) -> bool {
    let is_absent = |program: &&&str| Command::new(program).arg("--version").output().is_err();
    let Some(absent) = programs.iter().find(is_absent) else {
        return true;
    };
    skip(format_args!("{absent} is not installed"));
    false
}

fn shared_library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libucrux_c.so")
}

/// The header's constants, functions and struct fields, one to a line, each field with its place.
fn declarations() -> Vec<String> {
    let header = fs::read_to_string(Path::new(CRATE).join("include/ucrux.h")).unwrap();
    let (_, header) = header.split_once("#include <stdint.h>").unwrap();
    let (mut found, mut statement, mut fields) = (Vec::new(), String::new(), None);
    for line in header.lines().map(str::trim) {
        if line.starts_with("#define") {
            found.push(line.to_owned());
        } else if let Some(name) = line
            .strip_prefix("typedef struct ")
            .and_then(|it| it.strip_suffix(" {"))
        {
            fields = Some((name, 0));
        } else if line.starts_with('}') {
            fields = None;
        } else if !(line.is_empty() || line.starts_with(['#', '/']) || line.starts_with("extern")) {
            statement += line;
            if !line.ends_with(';') {
                statement.push(' ');
            } else if let Some((name, place)) = &mut fields {
                found.push(format!("{name} {place}: {}", mem::take(&mut statement)));
                *place += 1;
            } else {
                found.push(mem::take(&mut statement).replace("struct ", ""));
            }
        }
    }
    found
}

/// Installs the library under a test's own `prefix`, and builds `source` as a user would.
fn build(prefix: &str, source: &str, link: &str) -> PathBuf {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join(prefix);
    output(
        Command::new(Path::new(CRATE).join("install"))
            .arg(&prefix)
            .arg(shared_library().with_file_name("")),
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

fn bounded(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.arg("60").arg(program).env("UCRUX_TLS", "self,shm");
    command.env("LD_LIBRARY_PATH", program.with_file_name("lib"));
    command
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
fn every_promised_declaration_is_kept_and_exported() {
    let declarations = declarations();
    let list = Path::new(CRATE).join("tests/promised.txt");
    let symbols = output(
        Command::new("nm")
            .args(["-Dj", "--defined-only"])
            .arg(shared_library()),
    );
    let mut exported: Vec<_> = symbols.lines().collect();
    let mut declared: Vec<_> = (declarations.iter().filter(|it| !it.contains(':')))
        .filter_map(|it| it.split_once('(')?.0.rsplit([' ', '*']).next())
        .collect();
    exported.sort_unstable();
    declared.sort_unstable();
    assert_eq!(exported, declared);
    assert_promises_kept(list, declarations);
}

#[test]
fn flags_have_the_values_that_they_have_in_rust() {
    let declarations = declarations();
    let check = |kind: &str, name: &str, bits: u64| {
        let line = format!("#define UCRUX_{kind}_{name} {bits}");
        assert!(declarations.contains(&line), "the header lacks {line}");
    };
    for (name, flag) in Capabilities::all().iter_names() {
        check("CAP", name, flag.bits());
    }
    for (name, flag) in Features::all().iter_names() {
        check("FEATURE", name, flag.bits().into());
    }
    for (name, flag) in Access::all().iter_names() {
        check("ACCESS", name, flag.bits().into());
    }
}

#[test]
fn the_library_links_no_driver() {
    assert_needs_only_the_c_runtime(shared_library());
}

#[test]
fn loading_the_library_has_no_effect() {
    ucrux_testkit::assert_loading_has_no_effect(shared_library(), &["ucrux_"]);
}

#[test]
fn the_example_runs_on_the_shared_library() {
    if !have(&["pkg-config"]) {
        return;
    }
    let program = build("example", "examples/two_processes.c", SHARED);
    assert_eq!(
        output(&mut bounded(&program)),
        "the client wrote: hello from C\n"
    );
}

#[test]
fn the_example_is_clean_under_valgrind() {
    if have(&["pkg-config", "valgrind"]) {
        let program = build("example-valgrind", "examples/two_processes.c", SHARED);
        assert_eq!(
            output(&mut under_valgrind(&program)),
            "the client wrote: hello from C\n"
        );
    }
}

#[test]
fn the_program_in_the_manual_runs() {
    if !have(&["pkg-config"]) {
        return;
    }
    let page = fs::read_to_string(Path::new(CRATE).join("../../docs/c.md")).unwrap();
    let code = page.split("```").find_map(|it| it.strip_prefix("c\n"));
    let source = concat!(env!("CARGO_TARGET_TMPDIR"), "/manual.c");
    fs::write(source, code.unwrap()).unwrap();
    let program = build("manual", source, SHARED);
    assert_eq!(output(&mut bounded(&program)), "hello\n");
}

#[test]
fn the_api_works_on_the_static_library() {
    if !have(&["pkg-config"]) {
        return;
    }
    let program = build("api", "tests/api.c", STATIC);
    for target in [["shm", "memory"], ["tcp", "lo"], ["rc_mlx5", "softnic0:1"]] {
        output(Command::new(&program).args(target));
    }
}

#[test]
fn the_static_library_links_no_driver_and_is_clean_under_valgrind() {
    if !have(&["pkg-config"]) {
        return;
    }
    let program = build("api-valgrind", "tests/api.c", STATIC);
    assert_needs_only_the_c_runtime(&program);
    if have(&["valgrind"]) {
        output(under_valgrind(&program).args(["shm", "memory"]));
    }
}

#[test]
fn the_stat_file_gets_one_report_however_the_program_exits() {
    if !have(&["pkg-config"]) {
        return;
    }
    let program = build("exit", "tests/exit.c", &format!("-pthread {SHARED}"));
    for case in ["alone", "thread", "fork", "close", "handler"] {
        let text = output(bounded(&program).arg(case).env("UCRUX_STAT_FILE", "stdout"));
        assert_eq!(text.matches("tag 0x2a,").count(), 1, "{case}: {text}");
        assert_eq!(text.matches("devices: ").count(), 1, "{case}: {text}");
        let is_earlier = text.contains("s before the exit");
        assert_eq!(is_earlier, case == "thread", "{case}: {text}");
    }
}
