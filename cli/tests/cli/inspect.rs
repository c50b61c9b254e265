//! `ucrux info`, `ucrux config` and the log.

use std::fs;

use crate::process::{Running, run, scratch, ucrux};

#[test]
fn info_shows_limits_as_the_settings_make_them() {
    let info = |flags| run(ucrux(flags).env("UCX_SELF_SEG_SIZE", "1k"));
    let text = info("info").succeeded();
    assert!(
        text.contains("self on memory") && text.contains("short 1024 B"),
        "{text}"
    );

    let document = info("info --json").json();
    let transports = document["transports"].as_array().unwrap();
    let own = transports
        .iter()
        .find(|transport| transport["name"] == "self")
        .unwrap();
    assert_eq!(own["devices"][0]["am"]["max_bcopy"], 1024);
    assert!(own["devices"][0]["put"]["max_zcopy"].is_null());
    for transport in transports {
        let has_devices = transport["devices"][0].is_object();
        assert_ne!(has_devices, transport["missing"].is_string(), "{transport}");
    }
}

#[test]
fn config_shows_values_their_sources_and_what_is_ignored() {
    let settings = [("UCX_LOG_LEVEL", "error"), ("UCX_NO_SUCH_THING", "1")];
    let text = run(ucrux("config").envs(settings)).succeeded();
    let line = text
        .lines()
        .find(|line| line.starts_with("UCRUX_LOG_LEVEL=error"));
    assert!(
        line.unwrap().ends_with("# environment: UCX_LOG_LEVEL"),
        "{text}"
    );
    assert!(text.ends_with("#   UCX_NO_SUCH_THING\n"), "{text}");
    assert!(
        run(&mut ucrux("config --doc"))
            .succeeded()
            .contains("# Default: warn")
    );
}

#[test]
fn the_settings_page_is_current() {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md"));
    assert!(
        page.unwrap() == run(&mut ucrux("config --markdown")).succeeded(),
        "docs/settings.md is stale; run `cargo run -- config --markdown > docs/settings.md`"
    );
}

#[test]
fn a_misspelt_setting_is_logged_unless_the_level_hides_it() {
    let misspelt = || {
        let mut command = ucrux("config");
        command.env("UCRUX_LOG_LEVLE", "debug");
        command
    };
    let ended = run(&mut misspelt());
    assert_eq!(ended.status, Some(0));
    assert!(
        ended.stderr.contains("did you mean UCRUX_LOG_LEVEL?"),
        "{}",
        ended.stderr
    );
    assert!(!ended.stdout.contains("did you mean"));
    run(misspelt().env("UCX_LOG_LEVEL", "ERROR")).succeeded();
}

#[test]
fn the_log_goes_to_a_file_named_for_the_process() {
    let mut command = ucrux("perf -l -t am_bw -x self -d memory -n 1");
    command
        .env("UCX_LOG_LEVEL", "data")
        .env("UCX_LOG_FILE", scratch("%p.log"));
    let path = scratch("%p.log").to_str().unwrap().to_owned();
    let running = Running::start(&mut command);
    let path = path.replace("%p", &running.child.id().to_string());
    running.finish().succeeded();
    assert!(fs::read_to_string(&path).unwrap().contains("DEBUG"));
    fs::remove_file(path).unwrap();
}

#[test]
fn a_log_file_that_cannot_be_opened_gives_way_to_standard_error() {
    let ended = run(ucrux("config").env("UCX_LOG_FILE", "/nonexistent/log"));
    assert_eq!(ended.status, Some(0));
    assert!(ended.stderr.contains("the LOG_FILE"), "{}", ended.stderr);
}

#[test]
fn what_is_not_honoured_is_said_once() {
    let ended = run(ucrux("perf -l -t tag_lat -n 1 -w 0").envs([
        ("UCX_TCP_TX_SEG_SIZE", "100"),
        ("UCX_TLS", "self,sm,knem,gdr_copy"),
        ("UCX_MEMTYPE_CACHE", "n"),
    ]));
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    let lines: Vec<_> = ended.stderr.lines().collect();
    assert_eq!(lines.len(), 2, "{lines:?}");
    assert!(
        lines[0].contains("100 (environment) cannot be honoured; using 1k"),
        "{lines:?}"
    );
    assert!(lines[1].contains(r#""knem", "gdr_copy""#), "{lines:?}");
}
