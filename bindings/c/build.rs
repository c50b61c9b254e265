//! Names the shared library as it is installed, and keeps it loaded, since it may have threads.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucrux.so.0,-z,nodelete");
}
