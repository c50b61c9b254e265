//! The built library, preloaded into programs that were built for UCX.

mod abi;
mod fixture;
mod mpi;
mod programs;
