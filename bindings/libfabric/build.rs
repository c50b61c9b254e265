//! Keeps the library mapped after libfabric's `dlclose`, which may come while endpoints are open.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
