//! The configuration file as people save it.

use proptest::prelude::*;

use crate::*;

const CLEAN: &str = "UCX_DC_TX_POLICY=rand\nUCX_IB_SEG_SIZE=4k\n";

#[test]
fn untidy_files_read_like_a_clean_one() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        let text = format!("\u{feff}{CLEAN}");
        text.encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    let files: [Vec<u8>; 12] = [
        CLEAN.into(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into(),
        CLEAN.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
        "\n  UCX_DC_TX_POLICY =\tRAND \n\n\tUCX_IB_SEG_SIZE\u{a0}= 4 KB".into(),
        "export UCX_DC_TX_POLICY=\"rand\"; # why\nexport\tUCX_IB_SEG_SIZE='4k'".into(),
        "; note\n[a] # b\nUCX_DC_TX_POLICY=rand # c\n[d]\nUCX_IB_SEG_SIZE: 4k ; e".into(),
        "ucrux_dc_tx_policy=\u{201c}rand\u{201d}\nIB_SEG_SIZE=4k".into(),
        format!("UCX_DC_TX_POLICY=dcs\n{CLEAN}").into(),
        format!("UCRUX_DC_TX_POLICY=rand\n{}", CLEAN.replace("rand", "dcs")).into(),
    ];
    for file in files {
        let config = with_file(&file, &[]).unwrap();
        let policy = config.read::<Dc>().unwrap().tx_policy;
        let read = (
            policy,
            config.read::<Ib>().unwrap().seg_size,
            warnings(&config),
        );
        assert_eq!(
            read,
            (Policy::Random, Bytes(4096), vec![]),
            "{}",
            file.escape_ascii()
        );
    }
}

#[test]
fn text_values_keep_what_was_meant() {
    for (written, meant) in [
        ("/Logs/a#1;b=c:d", "/Logs/a#1;b=c:d"),
        ("\"a # b\" # c", "a # b"),
        (r"'a\n'", r"a\n"),
        (r#""a\"\\\q""#, r#"a"\\q"#),
        (" # none", ""),
    ] {
        let config = with_file(format!("UCX_LOG_FILE={written}"), &[]).unwrap();
        assert_eq!(config.read::<General>().unwrap().log_file, meant);
    }
}

#[test]
fn a_fault_names_its_line() {
    for (line, fault) in [
        (&b"UCX_LOG_FILE"[..], "expected NAME=value"),
        (b"=1", "expected NAME=value"),
        (b"UCX LOG FILE=1", "expected NAME=value"),
        (b"[open", "expected NAME=value"),
        (b"UCX_LOG_FILE=\"a", "not closed"),
        (b"UCX_LOG_FILE='a' b", "follows the closing quote"),
        (b"UCRUX_LOG_FILE=caf\xe9", "UTF-8"),
        (b"UCX_IB_SEG_SIZE=1,024", "a size"),
    ] {
        let config = with_file([b"# one\r\n\r\n", line].concat(), &[]);
        let error = config.and_then(|config| config.check(GROUPS)).unwrap_err();
        assert_says(&error, ".conf:3");
        assert_says(&error, fault);
    }
}

#[test]
fn a_file_that_cannot_be_read_is_an_error_and_an_empty_name_is_no_file() {
    let named = |path| Config::from_vars([("UCRUX_CONFIG_FILE", path)]);
    assert_says(
        named("/no/such").unwrap_err(),
        "UCRUX_CONFIG_FILE=/no/such: No such file",
    );
    assert_says(named("/dev/zero").unwrap_err(), "larger than 1 MiB");
    assert_says(with_file("A\0=\0", &[]).unwrap_err(), "save it as UTF-8");
    assert_eq!(warnings(&named("").unwrap()), [""; 0]);
}

#[test]
fn what_only_ucx_would_use_draws_one_line() {
    let file = "[Big]\nCPU model=X\nUCX_IB_SEG_SIZE=1m\n[All]\nUCX_DC_NUM_DCI=2\n\
                UCX_A=3\nUCX_B=3\nDC_NUM_DC=3";
    let config = with_file(file, &[]).unwrap();
    assert_eq!(config.read::<Ib>().unwrap().seg_size, Bytes(8256));
    assert_eq!(config.read::<Dc>().unwrap().num_dci, Auto::Value(2));
    let [unknown, summary] = warnings(&config).try_into().unwrap();
    assert_says(&summary, "UCX_A; UCX_B; the section from");
    assert_says(summary, ".conf:2, whose condition");
    assert_says(unknown, ".conf:8); did you mean DC_NUM_DCI?");

    let many: String = (0..100).map(|it| format!("UCX_A{it}=1\n")).collect();
    let [summary] = warnings(&with_file(many, &[]).unwrap()).try_into().unwrap();
    assert_says(summary, "UCX_A7; 92 more names");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_value_is_read_or_refused_by_line(value in r#"(["'\\ #;{}u1é“”]|\\u\{){0,12}"#) {
        if let Err(error) = with_file(format!("UCX_LOG_FILE={value}"), &[]) {
            assert_says(error, ".conf:1: ");
        }
    }
}
