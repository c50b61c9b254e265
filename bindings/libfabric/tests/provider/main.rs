//! The built library, loaded by the system's libfabric and driven by C programs and by MPIs.

mod api;
mod fixture;
mod hmem;
mod mpi;
