//! The mlx5 transports: the conformance suite, and cases that look at the drivers' internals.

mod closing;
mod dc;
mod flow;
mod ports;
mod queues;
mod rc;
mod scene;
mod settings;

use std::sync::LazyLock;

use ucrux_gtest::Target;

/// `transport` on a card if there is one, and else on the software adapter.
fn on_device(transport: &str) -> Target {
    static HAS_CARD: LazyLock<bool> = LazyLock::new(|| {
        let found = ucrux::builder().build().unwrap().discover().into_iter();
        let mlx5 = found.filter(|found| found.transport == "rc_mlx5");
        let mut devices = mlx5.flat_map(|found| found.devices).flatten();
        devices.any(|device| !device.emulated) || std::env::var_os("GTEST_DEVICE").is_some()
    });
    let target = match *HAS_CARD {
        true => Target::hardware(transport),
        false => Target::new(transport, "softnic0:1"),
    };
    // On a card, this shows whether queues made through verbs accept them.
    target.with("RC_MASKED_ATOMICS", "y")
}

/// On softnic, the card is as awkward as it can be, and no receive queue fits the locked-memory limit.
/// That limit is a process's, so each case has one to itself.
fn dc_with(policy: &str) -> Target {
    let pin = if ucrux_testkit::can_pin_freely() {
        "+pin"
    } else {
        ""
    };
    (on_device("dc_mlx5").with("DC_TX_POLICY", policy))
        .with("SOFTNIC_DEVICES", format_args!("cx5+streams+reorder{pin}"))
        .with("SOFTNIC_MEMLOCK", "16m")
        .except(
            "am::many_senders",
            "seven interfaces exceed the locked-memory limit",
        )
        .cases_under(&["env"])
}

conformance!(rc_mlx5: on_device("rc_mlx5"));
conformance!(dc_mlx5: on_device("dc_mlx5"));
conformance!(dc_mlx5_dcs_quota: dc_with("dcs_quota"));
// These two also vary the link layer, and where small payloads land.
conformance!(dc_mlx5_dcs: dc_with("dcs").with("SOFTNIC_LINK_LAYER", "eth"));
conformance!(dc_mlx5_rand: dc_with("rand").with("IB_RX_INLINE", 0).with("IB_TX_INLINE_RESP", 0));
conformance!(dc_mlx5_hw_dcs: dc_with("hw_dcs"));
// With one DCI to take, a second endpoint overflows to the shared one.
conformance!(dc_mlx5_dcs_hybrid: dc_with("dcs_hybrid").with("DC_NUM_DCI", 1));

macro_rules! without_limit {
    ($($name:ident: $target:expr;)+) => {$(
        mod $name {
            use super::*;

            ucrux_gtest::cases!($target.with("SOFTNIC_MEMLOCK", "inf"), crate::suite::am: many_senders);
        }
    )+};
}

without_limit! {
    unlimited_dcs: dc_with("dcs").with("SOFTNIC_LINK_LAYER", "eth");
    unlimited_dcs_quota: dc_with("dcs_quota");
    unlimited_rand: dc_with("rand").with("IB_RX_INLINE", 0).with("IB_TX_INLINE_RESP", 0);
    unlimited_hw_dcs: dc_with("hw_dcs");
    unlimited_dcs_hybrid: dc_with("dcs_hybrid").with("DC_NUM_DCI", 1);
}

macro_rules! closing {
    ($($name:ident: $target:expr;)+) => {$(
        mod $name {
            use super::*;

            ucrux_gtest::cases!($target, closing: an_open_endpoints_messages_arrive,
                a_closed_endpoints_messages_arrive,
                messages_arrive_after_an_exit_that_drops_nothing);
        }
    )+};
}

closing! {
    closing_rc: on_device("rc_mlx5");
    closing_dc: dc_with("dcs_quota");
    closing_dc_rand: dc_with("rand");
    closing_dc_hw_dcs: dc_with("hw_dcs");
}
