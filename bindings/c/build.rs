//! Names the shared library as it is installed.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucrux.so.0");
}
