//! Which source and prefix wins, and what is reported.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::*;

fn queue_lens(config: &Config) -> (u32, u32) {
    let (dc, verbs) = (config.read::<DcIb>(), config.read::<VerbsIb>());
    (dc.unwrap().tx_queue_len, verbs.unwrap().tx_queue_len)
}

#[test]
fn a_config_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync + Clone + 'static>() {}
    shareable::<(Config, ConfigError)>();
}

#[test]
fn each_source_beats_the_weaker_ones() {
    let vars = [
        ("UCRUX_IB_TX_QUEUE_LEN", "2"),
        ("UCX_IB_TX_QUEUE_LEN", "4"),
        ("IB_TX_QUEUE_LEN", "8"),
    ];
    for (skip, expected) in [2, 4, 8, 16].into_iter().enumerate() {
        let mut config = with_file("UCRUX_IB_TX_QUEUE_LEN=16", &vars[skip..]).unwrap();
        assert_eq!(queue_lens(&config), (expected, expected));
        config
            .set("IB_TX_QUEUE_LEN", 64)
            .set("IB_TX_QUEUE_LEN", "1");
        assert_eq!(queue_lens(&config), (1, 1));
    }
    assert_eq!(queue_lens(&Config::default()), (128, 256));
}

#[test]
fn within_a_source_the_most_specific_prefix_wins() {
    let vars = [
        ("UCX_DC_MLX5_TX_QUEUE_LEN", "2"),
        ("UCX_DC_TX_QUEUE_LEN", "4"),
        ("UCX_RC_TX_QUEUE_LEN", "8"),
        ("UCX_IB_TX_QUEUE_LEN", "16"),
    ];
    for (skip, expected) in [(2, 8), (4, 8), (8, 8), (16, 16)].into_iter().enumerate() {
        assert_eq!(queue_lens(&env(&vars[skip..])), expected);
    }
}

#[test]
fn a_stronger_source_beats_a_more_specific_prefix() {
    let config = env(&[("UCX_DC_TX_QUEUE_LEN", "4"), ("UCRUX_IB_TX_QUEUE_LEN", "8")]);
    assert_eq!(queue_lens(&config), (8, 8));
    let config = with_file("UCRUX_DC_TX_QUEUE_LEN=4", &[("IB_TX_QUEUE_LEN", "8")]);
    assert_eq!(queue_lens(&config.unwrap()), (8, 8));
}

#[test]
fn only_known_ib_names_count_without_a_namespace() {
    let config = env(&[("DC_NUM_DCI", "1"), ("LOG_FILE", "x"), ("RC_OTHER", "x")]);
    assert_eq!(config.read::<Dc>().unwrap().num_dci, Auto::Value(1));
    assert_eq!(config.read::<General>().unwrap().log_file, "");
    assert_eq!(warnings(&config), [""; 0]);
}

#[test]
fn a_bad_value_names_the_variable_the_value_and_what_is_allowed() {
    let config = env(&[("UCRUX_RC_TX_QUEUE_LEN", "3")]);
    let expected = "invalid UCRUX_RC_TX_QUEUE_LEN=3 (environment); allowed: a power of two";
    assert_eq!(config.read::<DcIb>().unwrap_err().to_string(), expected);
    assert_eq!(config.check(GROUPS).unwrap_err().to_string(), expected);
    let error = env(&[("UCX_DC_TX_POLICY", "a\n\x1b")])
        .check(GROUPS)
        .unwrap_err();
    assert_says(
        error,
        r#"="a\n\u{1b}" (environment); allowed: one of dcs/lifo, rand"#,
    );
}

#[test]
fn a_value_that_is_overridden_is_not_judged() {
    let config = env(&[
        ("UCX_DC_TX_POLICY", "other"),
        ("UCRUX_DC_TX_POLICY", "rand"),
    ]);
    assert_eq!(warnings(&config), [""; 0]);
    assert_eq!(config.read::<Dc>().unwrap().tx_policy, Policy::Random);
}

#[test]
fn text_that_is_not_utf8_matters_only_where_it_is_used() {
    let bad = OsStr::from_bytes(b"caf\xe9");
    let with = |name: &OsStr| Config::from_vars([(name, bad)]).unwrap().check(GROUPS);
    assert_eq!(with(bad), Ok(vec![]));
    assert_eq!(with("UCX_OTHER".as_ref()), Ok(vec![]));
    assert_says(
        with("UCRUX_LOG_FILE".as_ref()).unwrap_err(),
        "allowed: UTF-8",
    );
}

#[test]
fn an_unknown_name_draws_one_warning_with_the_nearest_match() {
    for (name, advice) in [
        ("UCRUX_DC_NUM_DIC", "did you mean UCRUX_DC_NUM_DCI?"),
        ("UCRUX_NUM_DCI", "did you mean UCRUX_DC_NUM_DCI?"),
        ("UCRUX_log_file", "did you mean UCRUX_LOG_FILE?"),
        ("UCRUX_CONFG_FILE", "did you mean UCRUX_CONFIG_FILE"),
        ("UCRUX_ZEBRA", "`ucrux config` lists"),
    ] {
        let mut config = env(&[(name, "1"), ("UCX_RNDV_THRESH", "1")]);
        let [warning] = warnings(&config).try_into().unwrap();
        assert_says(&warning, name);
        assert_says(&warning, advice);
        assert_eq!(warnings(config.set("WARN_UNUSED_ENV_VARS", "n")), [""; 0]);
    }
}

#[test]
fn an_unknown_name_from_the_program_is_an_error() {
    let error = Config::default().set("DC_NUM_DC", 1).check(GROUPS);
    assert_says(error.unwrap_err(), "did you mean DC_NUM_DCI?");
}

#[test]
fn an_option_works_alone_and_must_agree_with_the_environment() {
    let timeout = |config: &Config| config.read::<Dc>().unwrap().timeout.as_millis();
    let mut config = with_file("UCRUX_DC_TIMEOUT=9", &[]).unwrap();
    for seconds in [1, 2] {
        config.set_option(Dc::GROUP, "TIMEOUT", seconds).unwrap();
        assert_eq!(timeout(&config), seconds * 1000);
    }
    assert_says(
        config.set_option(Dc::GROUP, "TIMEOUT", "soon").unwrap_err(),
        "a time",
    );
    assert_says(
        config.set_option(Dc::GROUP, "OTHER", 1).unwrap_err(),
        "OTHER",
    );

    let mut config = env(&[("DC_TIMEOUT", "1s")]);
    config
        .set_option(Dc::GROUP, "DC_TIMEOUT", "1000ms")
        .unwrap();
    let error = config.set_option(Dc::GROUP, "timeout", "2s").unwrap_err();
    assert_says(
        error,
        "=2s (program) disagrees with DC_TIMEOUT=1s (environment)",
    );
    assert_eq!(timeout(&config), 1000);
}

#[test]
fn a_conflict_cites_each_setting() {
    let settings = [(Dc::GROUP, "NUM_DCI"), (DcIb::GROUP, "TX_QUEUE_LEN")];
    let error = env(&[("DC_NUM_DCI", "200")]).conflict(&settings, "too many");
    assert_eq!(
        error.to_string(),
        "cannot use DC_NUM_DCI=200 (environment) with \
         UCRUX_DC_MLX5_TX_QUEUE_LEN=128 (default): too many"
    );
}
