//! Gives the library the name by which programs ask for UCX's.

use std::{env, fs, io::ErrorKind, os::unix::fs::symlink, path::Path};

const SONAME: &str = "libucp.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // An MPI unloads its components while callbacks may still point here.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME},-z,nodelete");

    // Cargo cannot put a version in a file's name. The link is not beside the library: `cargo run` has
    // the loader search there, and a comparison with UCX would then measure ucrux twice.
    let out = env::var_os("OUT_DIR").expect("Cargo sets it to PROFILE/build/PACKAGE/out");
    let directory = Path::new(&out).join("../../../ucx");
    fs::create_dir_all(&directory).expect("the target directory is writable");
    let link = directory.join(SONAME);
    if let Err(error) = symlink("../libucp.so", &link)
        && error.kind() != ErrorKind::AlreadyExists
    {
        panic!("cannot make {link:?}: {error}");
    }
}
