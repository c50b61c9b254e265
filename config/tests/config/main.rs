//! Settings as a transport declares them and a user sets them.

mod file;
mod layers;
mod nearest;
mod printing;
mod values;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ucrux_config::{Auto, Bytes, Config, ConfigError, Group, Settings};

ucrux_config::choices! {
    enum Policy {
        Dcs = "dcs" | "lifo" ~ "hw_dcs",
        Random = "rand",
    }
}

ucrux_config::settings! {
    /// General
    struct General in [""] {
        /// Where logs go: a path | nothing.
        log_file: String = "";
    }

    /// InfiniBand.
    ///
    /// For every verbs
    /// transport.
    struct Ib in ["IB_"] {
        /// Work requests
        /// in a send queue.
        tx_queue_len: u32 = "256", check = |v: &u32| -> Result<(), &'static str> {
            v.is_power_of_two().then_some(()).ok_or("a power of two")
        };
        /// Bounce buffer.
        seg_size: Bytes = "8256";
    }

    /// DC
    struct Dc in ["DC_MLX5_", "DC_"] {
        /// Initiators.
        num_dci: Auto<u8> = "8";
        /// Sharing.
        tx_policy: Policy = "dcs";
        /// Resend.
        timeout: Duration = "5s";
    }
}

ucrux_config::inherit! {
    struct RcIb(Ib) in ["RC_"] {}
    struct VerbsIb(RcIb) in ["RC_VERBS_"] {}
    struct DcIb(RcIb) in ["DC_MLX5_", "DC_"] {
        tx_queue_len = "128";
    }
}

const GROUPS: &[&Group] = &[General::GROUP, DcIb::GROUP, VerbsIb::GROUP, Dc::GROUP];

fn env(vars: &[(&str, &str)]) -> Config {
    Config::from_vars(vars.iter().copied()).unwrap()
}

fn with_file(contents: impl AsRef<[u8]>, vars: &[(&str, &str)]) -> Result<Config, ConfigError> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let (process, number) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
    let path = format!("{}/{process}-{number}.conf", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, contents).unwrap();
    let file = [("UCRUX_CONFIG_FILE", path.as_str())];
    let config = Config::from_vars(vars.iter().copied().chain(file));
    std::fs::remove_file(&path).unwrap();
    config
}

fn warnings(config: &Config) -> Vec<String> {
    let warnings = config.check(GROUPS).unwrap();
    warnings.iter().map(ToString::to_string).collect()
}

#[track_caller]
fn assert_says(message: impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
