//! The mlx5 transports.

use ucrux_gtest::Target;

/// The software adapter, with the atomics that cards are not trusted with by default.
fn emulated(transport: &str) -> Target {
    Target::new(transport, "softnic0:1").with("RC_MASKED_ATOMICS", "y")
}

conformance!(rc_mlx5: emulated("rc_mlx5"));
conformance!(dc_mlx5_dcs_quota: emulated("dc_mlx5"));
