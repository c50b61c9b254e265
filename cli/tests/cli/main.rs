//! Runs the `ucrux` command as its users do. Nothing here connects beyond the loopback address.

mod bench;
mod check;
mod control;
mod inspect;
mod perf;
mod process;
mod run;
mod softnic;
mod stat;
mod usage;
