//! Every test that spans transports, in one binary. See `docs/testing.md`.

mod deferred;
#[macro_use]
mod suite;

use ucrux_gtest::Target;

ucrux_gtest::peer_entry!();

// The conformance suite, once for each line.
conformance!(loopback: Target::new("self", "memory"));
conformance!(loopback_small: Target::new("self", "memory").with("SELF_SEG_SIZE", 100));
conformance!(external: deferred::target());
conformance!(external_paired: deferred::target().paired());

// Tests of one transport or layer, a module each.
mod cuda;
mod faults;
mod fixture;
mod formats;
mod ib;
mod limits;
mod rc_verbs;
mod shm;
mod tcp;
mod ucp;
mod uct;
