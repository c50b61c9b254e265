//! Values that UCX takes and a setting cannot, and variables that are not meant for ucrux.

use proptest::prelude::*;
use ucrux_config::{AllowList, Limit, PortRange};

use crate::*;

fn within<T: PartialOrd>(value: T, low: T, high: T) -> Result<(), &'static str> {
    (low <= value && value <= high)
        .then_some(())
        .ok_or("a range")
}

ucrux_config::settings! {
    /// One setting of each type.
    struct Sample in [""] {
        count: u32 = "256", check = |it: &u32| within(*it, 4, 4096);
        level: Auto<u8> = "auto";
        bound: Limit<u32> = "inf";
        share: f64 = "0.25", check = |it: &f64| within(*it, 0.1, 0.9);
        size: Bytes = "8k", check = |it: &Bytes| within(it.0, 64, 1 << 20),
            for_ucx = |it: &Bytes| within(it.0, 1024, usize::MAX);
        time: Duration = "5s", check = |it: &Duration| within(it.as_micros(), 1000, 60_000_000);
        list: AllowList = "all";
        ports: PortRange = "0";
        policy: Policy = "rand";
    }
}

/// The value that `ucrux config` would show, and the warnings.
fn effect(variable: &str, value: &str) -> Result<(String, usize), ConfigError> {
    let config = env(&[(variable, value)]);
    let warnings = config.check(&[Sample::GROUP])?;
    config.read::<Sample>().unwrap();
    let mut entries = config.describe(&[Sample::GROUP]).entries.into_iter();
    let entry = entries.find(|it| it.variable.is_some()).unwrap();
    Ok((entry.value, warnings.len()))
}

#[test]
fn what_only_ucx_takes_gives_way_to_the_nearest_value() {
    for (name, written, used) in [
        ("COUNT", "inf", "4096"),
        ("COUNT", "-1", "4096"),
        ("COUNT", "99999999999999999999", "4096"),
        ("COUNT", "0", "4"),
        ("COUNT", "auto", "256"),
        ("COUNT", "100.5", "100"),
        ("LEVEL", "inf", "auto"),
        ("LEVEL", "3rd", "3"),
        ("BOUND", "auto", "inf"),
        ("BOUND", "-2", "inf"),
        ("SHARE", "1", "0.9"),
        ("SHARE", "0.5x", "0.5"),
        ("SIZE", "2g", "1m"),
        ("SIZE", "16kbytes", "16k"),
        ("SIZE", "auto", "8k"),
        ("SIZE", "inf", "8k"),
        ("SIZE", "0", "1k"),
        ("TIME", "inf", "60s"),
        ("TIME", "-1", "1ms"),
        ("TIME", "20msec", "20ms"),
        ("TIME", "auto", "5s"),
        ("LIST", "", "all"),
        ("LIST", "^all", "all"),
        ("LIST", "^a,^b", "^a,b"),
        ("LIST", "a,^b,all", "a"),
        ("LIST", "\"a; b\"", "a,b"),
        ("PORTS", "60000-70000", "60000-65535"),
        ("PORTS", "9000-8000", "8000-9000"),
        ("PORTS", "0-9", "0"),
        ("POLICY", "HW_DCS", "dcs"),
    ] {
        let ours = effect(&format!("UCRUX_{name}"), written);
        assert_says(ours.unwrap_err(), "; allowed: ");
        let theirs = effect(&format!("UCX_{name}"), written);
        assert_eq!(theirs, Ok((used.into(), 1)), "{name}={written}");
    }
}

#[test]
fn what_ucx_refuses_too_is_an_error() {
    for (variable, value) in [
        ("UCX_COUNT", "many"),
        ("UCX_SIZE", "1.5k"),
        ("UCX_TIME", "1h"),
        ("UCX_PORTS", "any"),
        ("UCX_POLICY", "best"),
    ] {
        assert_says(effect(variable, value).unwrap_err(), variable);
    }
}

#[test]
fn another_programs_bare_variable_hides_and_stops_nothing() {
    let vars = [("IB_SEG_SIZE", "large"), ("DC_TX_POLICY", "")];
    let config = with_file("UCX_IB_SEG_SIZE=4k", &vars).unwrap();
    assert_eq!(config.read::<DcIb>().unwrap().seg_size, Bytes(4096));
    assert_eq!(config.read::<Dc>().unwrap().tx_policy, Policy::Dcs);
    let [_, once] = warnings(&config).try_into().unwrap();
    assert_says(
        once,
        "another program's variable: invalid IB_SEG_SIZE=large",
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_value_is_usable_or_refused_by_name(
        name in "UCX_(COUNT|LEVEL|BOUND|SHARE|SIZE|TIME|LIST|PORTS)",
        value in r"([-+.,^\[\]ektms é]|[0-9]{1,30}|inf|nan|0x){0,5}",
    ) {
        if let Err(error) = effect(&name, &value) {
            assert_says(error, &name);
        }
    }
}
