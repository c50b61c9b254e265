//! Builds the drop-in `libibverbs.so.1` and `libmlx5.so.1`, for the library to embed.
//!
//! Stable Cargo can neither hand one crate another's shared library nor give it symbol versions.
//! So this runs rustc on the four dependency-free crates involved, and links the result itself.

use std::collections::BTreeMap;
use std::env;
use std::fmt::Write;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

const SYMBOLS: &str = include_str!("drop-in/symbols.txt");
/// rdma-core's own tools ask for the private version of the release that they were built with.
const PRIVATE_VERSIONS: std::ops::Range<u32> = 17..100;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn run(command: &mut Command) {
    let status = command
        .status()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}

/// Compiles the crates in order, each seeing those before it, the last into an archive.
fn compile(out: &Path) -> PathBuf {
    let source = |dir: Option<&str>| Path::new(dir.expect("built by Cargo")).join("src/lib.rs");
    let crates = [
        (
            "ucrux_rdma_core_sys",
            "rlib",
            source(ucrux_rdma_core_sys::SOURCE_DIR),
        ),
        ("ucrux_mlx5_sys", "rlib", source(ucrux_mlx5_sys::SOURCE_DIR)),
        (
            "ucrux_softnic",
            "rlib",
            source(ucrux_softnic::drop_in::SOURCE_DIR),
        ),
        ("drop_in", "staticlib", "drop-in/lib.rs".into()),
    ];
    for (index, (name, kind, root)) in crates.iter().enumerate() {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc
            .arg(root)
            .args(["--crate-name", name, "--crate-type", kind]);
        rustc.args([
            "--edition=2024",
            "--cap-lints=allow",
            "-Cpanic=abort",
            "-Cembed-bitcode=no",
        ]);
        rustc.args(["--target", &variable("TARGET")]);
        rustc.arg(format!("-Copt-level={}", variable("OPT_LEVEL")));
        rustc.arg("--out-dir").arg(out).arg("-L").arg(out);
        for (earlier, ..) in &crates[..index] {
            rustc.args(["--extern", earlier]);
        }
        run(&mut rustc);
    }
    out.join("libdrop_in.a")
}

/// Each exported symbol with its version, and the stub that stands for it if there is one.
fn symbols() -> impl Iterator<Item = (&'static str, &'static str, Option<&'static str>)> {
    SYMBOLS
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .flat_map(|line| {
            let mut words = line.split_whitespace();
            let (version, kind) = words
                .next()
                .zip(words.next())
                .expect("a version and a kind");
            words.map(move |name| (name, version, (kind != "real").then_some(kind)))
        })
}

/// Declares the versions, with their symbols if the library `defines` them.
fn version_script(defines: bool) -> String {
    let mut versions = BTreeMap::<String, String>::new();
    versions.extend(PRIVATE_VERSIONS.map(|n| (format!("IBVERBS_PRIVATE_{n}"), String::new())));
    for (name, version, _) in symbols().filter(|&(_, version, _)| version != "any") {
        let names = versions.entry(version.to_owned()).or_default();
        if defines {
            write!(names, "{name}; ").expect("writing to a string");
        }
    }
    // A symbol with no version suits a request for any, so only Rust's own are hidden.
    let hidden = "SOFTNIC_PRIVATE { local: _ZN*; _R*; rust_*; __rust*; anon.*; unsupported_*; };\n";
    versions
        .iter()
        .fold(hidden.to_owned(), |script, (version, names)| {
            script + &format!("{version} {{ {names}}};\n")
        })
}

fn link(out: &Path, soname: &str, script: &str, inputs: impl FnOnce(&mut Command) -> &mut Command) {
    fs::write(out.join("versions"), script).expect("write the version script");
    let mut cc = Command::new(env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned()));
    cc.current_dir(out)
        .args(["-shared", "-o", soname, &format!("-Wl,-soname,{soname}")]);
    cc.arg("-Wl,--version-script,versions,--gc-sections,--strip-debug,-z,nodelete,-z,noexecstack");
    run(inputs(&mut cc));
}

fn main() {
    println!("cargo::rerun-if-changed=drop-in");
    let out = PathBuf::from(variable("OUT_DIR"));
    let archive = compile(&out);
    link(&out, "libibverbs.so.1", &version_script(true), |cc| {
        for (name, _, stub) in symbols() {
            cc.arg(match stub {
                Some(stub) => {
                    format!("-Wl,-u,unsupported_{stub},--defsym,{name}=unsupported_{stub}")
                }
                None => format!("-Wl,-u,{name}"),
            });
        }
        cc.arg(&archive)
            .args(["-Wl,-Bsymbolic,-z,defs", "-lpthread", "-ldl", "-lm"])
    });
    // One copy of the adapter serves both names: this library only brings in the other.
    link(&out, "libmlx5.so.1", &version_script(false), |cc| {
        cc.args(["-Wl,--no-as-needed", "./libibverbs.so.1"])
    });
    fs::remove_file(archive).expect("remove the archive");

    let mut hasher = DefaultHasher::new();
    for library in ["libibverbs.so.1", "libmlx5.so.1"] {
        hasher.write(&fs::read(out.join(library)).expect("read the library"));
    }
    println!("cargo::rustc-env=DROP_IN_HASH={:016x}", hasher.finish());
}
