//! Gives the library the name by which programs ask for UCX's.

use std::{env, io::ErrorKind, os::unix::fs::symlink, path::Path};

const SONAME: &str = "libucp.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // An MPI unloads its components while callbacks may still point here.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME},-z,nodelete");

    // Cargo cannot put a version in a file's name. `OUT_DIR` is `PROFILE/build/PACKAGE/out`.
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    let link = Path::new(&out).join("../../..").join(SONAME);
    if let Err(error) = symlink("libucp.so", &link)
        && error.kind() != ErrorKind::AlreadyExists
    {
        panic!("cannot make {link:?}: {error}");
    }
}
