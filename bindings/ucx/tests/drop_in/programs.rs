//! C programs of ours, on this library and on UCX.

use std::{fs, path::PathBuf, process::Command};

use ucrux_testkit::job::{DC, SHM, TCP, Transport, compile, has, output_of};

use crate::fixture::{assert_processes_on_ucrux, on_ucrux, on_ucx, program_file, scratch};

/// Builds the program `name` against the installed UCX, for one `test`.
fn build(name: &str, test: &str) -> Option<PathBuf> {
    has("cc -E -include ucp/api/ucp.h -x c /dev/null", "libucx-dev").then_some(())?;
    let (source, executable) = (program_file(name), scratch().join(test));
    compile(
        Command::new("cc"),
        &executable,
        &[source],
        &["-lucp", "-lucs", "-pthread"],
    );
    Some(executable)
}

fn rules_hold_as_on_ucx(transport: Transport) -> Option<()> {
    let program = build("rules.c", &format!("rules-{}", transport.name))?;
    let logs = [on_ucrux(transport)?, on_ucx()?].map(|mut it| output_of(it.arg(&program)));
    assert_processes_on_ucrux(&logs[0], 1);
    assert_processes_on_ucrux(&logs[1], 0);
    let [ours, theirs] = logs.map(|log| log.matches("kept: ").count());
    assert!(ours > 0 && ours == theirs);
    Some(())
}

#[test]
fn rules_hold_over_shared_memory() {
    rules_hold_as_on_ucx(SHM);
}

#[test]
fn rules_hold_with_the_least_threshold_and_window() {
    if let (Some(program), Some(mut command)) = (build("rules.c", "rules-least"), on_ucrux(SHM)) {
        command.envs([("UCX_RNDV_THRESH", "16k"), ("UCX_EAGER_WINDOW", "64k")]);
        assert!(output_of(command.arg(program)).contains("kept: a_stream_keeps_no_bounds"));
    }
}

#[test]
fn rules_hold_over_tcp() {
    rules_hold_as_on_ucx(TCP);
}

#[test]
fn rules_hold_over_dc_on_softnic() {
    rules_hold_as_on_ucx(DC);
}

#[test]
fn threads_a_fork_and_a_killed_peer_do_no_harm() {
    for transport in [SHM, TCP] {
        if let (Some(program), Some(mut command)) =
            (build("faults.c", "faults"), on_ucrux(transport))
        {
            let log = output_of(command.arg(program));
            assert_processes_on_ucrux(&log, 1);
            assert!(log.contains("all checks passed"), "{log}");
        }
    }
}

#[test]
fn a_tools_error_is_logged_with_its_arguments() {
    if let (true, Some(mut command)) = (has("command -v ucx_perftest", "ucx-utils"), on_ucrux(SHM))
    {
        let output = command
            .args(["ucx_perftest", "127.0.0.1", "-t", "tag_bw"])
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(log.contains("Connection refused"), "{output:?}");
    }
}

#[test]
fn an_address_from_ucx_is_refused_with_the_fix() {
    let (Some(program), Some(mut ucx), Some(mut ucrux)) =
        (build("setup.c", "stranger"), on_ucx(), on_ucrux(SHM))
    else {
        return;
    };
    let address = scratch().join("address");
    let _ = fs::remove_file(&address);
    output_of(ucx.arg(&program).arg(&address));
    let log = output_of(ucrux.arg(&program).arg(&address));
    assert!(
        log.contains("every process of a job must use ucrux"),
        "{log}"
    );
    assert!(log.contains("Destination is unreachable"), "{log}");
}

#[test]
fn settings_come_from_ucxs_places_but_not_the_working_directory() {
    let (Some(program), Some(mut command)) = (build("setup.c", "settings"), on_ucrux(SHM)) else {
        return;
    };
    let directory = |name: &str, lines: &str| {
        let directory = scratch().join(name);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("ucx.conf"), lines).unwrap();
        directory
    };
    let home = "UCX_DC_NUM_DCI=2\nUCX_MAX_UNMATCHED=2\nUCX_ONLY_UCX_KNOWS_THIS=1\n";
    let site = "UCX_MAX_UNMATCHED=3\nUCX_SHM_MAX_RINGS=3\n";
    (command.env("HOME", directory("home", home)))
        .env("UCX_CONFIG_DIR", directory("site", site))
        .current_dir(directory("working", "UCX_STRICT=y\n"))
        .envs([("UCX_SHM_MAX_RINGS", "4"), ("UCX_NUM_EPS", "4")])
        .envs([("UCX_AM_MAX_SIZE", "4m"), ("APP_UCX_AM_MAX_SIZE", "5m")]);
    let log = output_of(command.arg(program));
    assert_processes_on_ucrux(&log, 1);
    let expected = "NUM_DCI=2 MAX_UNMATCHED=3 SHM_MAX_RINGS=4 AM_MAX_SIZE=5m NUM_EPS=7 STRICT=n";
    for setting in expected.split(' ') {
        assert!(
            log.lines().any(|it| it.ends_with(setting)),
            "{setting}: {log}"
        );
    }
    assert!(!log.contains(" WARN "), "{log}");
}
