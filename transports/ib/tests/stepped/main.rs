//! The drivers on a fabric that is stepped from a seed: chosen faults, and random ones.

mod cards;
mod cluster;
mod deaths;
mod faults;
mod locked_memory;
mod ports;
mod sharing;
mod simulation;
mod strangers;
mod streams;
