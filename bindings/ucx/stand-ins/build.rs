//! Makes the directory `ucx-stand-ins`, in which the library has each of its three names.

use std::{env, fs, io::ErrorKind, os::unix::fs::symlink, path::Path};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `OUT_DIR` is `PROFILE/build/PACKAGE/out`.
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    let directory = Path::new(&out).join("../../../ucx-stand-ins");
    fs::create_dir_all(&directory).expect("the target directory is writable");
    for name in ["libucs.so.0", "libucm.so.0", "libuct.so.0"] {
        if let Err(error) = symlink("../libucx_stand_ins.so", directory.join(name))
            && error.kind() != ErrorKind::AlreadyExists
        {
            panic!("cannot make {name} in {directory:?}: {error}");
        }
    }
}
