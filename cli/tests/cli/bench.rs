//! `ucrux bench`. These judge the form of its results, never their speed.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use ucrux_testkit::skip;

use crate::process::{Running, command, run, scratch, ucrux, wait_until};

#[test]
fn the_table_has_the_chosen_rows() {
    let table = run(&mut ucrux("bench shm_bw")).succeeded();
    let rows: Vec<_> = table
        .lines()
        .skip(3)
        .take_while(|it| !it.is_empty())
        .collect();
    assert!(
        matches!(rows[..], [row] if row.starts_with("shm_bw") && row.contains("B/s")),
        "{table}"
    );
}

#[test]
fn ordinary_calls_come_first_and_special_ones_are_named() {
    let table = run(&mut ucrux(
        "bench self_rate inject_rate app_rate --time-each",
    ))
    .succeeded();
    let rows = table.lines().skip(3).zip([
        ("app_rate", " ordinary "),
        ("inject_rate", " inject "),
        ("self_rate", " transport "),
    ]);
    let right = rows.filter(|(row, (name, calls))| row.starts_with(name) && row.contains(calls));
    assert_eq!(right.count(), 3, "{table}");
    assert_eq!(table.matches("Special calls").count(), 2, "{table}");
}

#[test]
fn an_application_and_special_calls_can_be_compared_with_ucx() {
    if command("ucx_info", "-v").output().is_err() {
        return skip("UCX is missing");
    }
    let flags = "bench app_lat app_tcp_rate inject_rate --vs ucx --pairs 1 --json";
    let document = run(&mut ucrux(flags)).json();
    let rows = document["rows"].as_array().unwrap();
    let calls: Vec<_> = rows.iter().map(|row| &row["calls"]).collect();
    assert_eq!(calls, ["ordinary", "ordinary", "inject"]);
    assert!(rows.iter().all(|row| row["ucx"].is_object()), "{document}");
}

#[test]
fn json_and_a_plot_can_be_had_together() {
    let path = scratch("sweep.svg");
    let document = run(ucrux("bench self_rate --json --plot").arg(&path)).json();
    let [row] = &document["rows"].as_array().unwrap()[..] else {
        panic!("not one row: {document}");
    };
    assert_eq!(row["flags"], "-l -t am_bw -x self -d memory");
    assert_eq!(row["emulated"], false);
    let speed = |unit: &str| row["ucrux"][unit].as_f64().unwrap();
    assert!((speed("bytes_per_second") * speed("seconds_per_message") - 8.0).abs() < 1e-6);

    let svg = fs::read_to_string(&path).unwrap();
    assert_eq!(svg.matches("\nself on memory\n").count(), 2, "{svg}");
    assert!(!svg.contains("shm") && !svg.contains("NaN"), "{svg}");
    fs::remove_file(path).unwrap();
}

#[test]
fn a_comparison_divides_our_rate_by_that_of_ucx() {
    if command("ucx_info", "-v").output().is_err() {
        return skip("UCX is missing");
    }
    let document = run(&mut ucrux("bench self_rate --vs ucx --pairs 1 --json")).json();
    assert!(
        document["ucx"]["version"]
            .as_str()
            .unwrap()
            .starts_with("1.")
    );
    let row = &document["rows"][0];
    let rate = |of: &str| row[of]["messages_per_second"].as_f64().unwrap();
    let ratio = row["ratio"]["median"].as_f64().unwrap();
    assert!(
        (rate("ucrux") / rate("ucx") / ratio - 1.0).abs() < 1e-6,
        "{row}"
    );
    assert_eq!(row["target"]["goal"], 2.0);
}

#[test]
fn a_missing_or_broken_ucx_is_an_error() {
    run(ucrux("bench --vs ucx").env("PATH", "/nonexistent")).failed(1, "no ucx_perftest on PATH");
    for (program, error) in [
        ("/bin/false", "failed (exit status: 1)"),
        ("/bin/true", "printed no result"),
    ] {
        let link = scratch("ucx_perftest");
        symlink(program, &link).unwrap();
        run(ucrux("bench self_rate --vs ucx --ucx-perftest").arg(&link)).failed(1, error);
        run(ucrux("bench app_lat --vs ucx --ucx-perftest").arg(&link)).failed(1, "loads no libucp");
        fs::remove_file(link).unwrap();
    }
}

#[test]
fn children_die_with_a_killed_bench() {
    let (script, pid_file) = (scratch("stuck"), scratch("stuck.pid"));
    // A shell writes it: a descriptor that this process held could leak into a fork, and make the
    // file busy.
    let write = r#"printf '#!/bin/sh\necho $$ > "$0.pid"\nexec sleep 200\n' > "$0"; chmod +x "$0""#;
    assert!(
        Command::new("sh")
            .args(["-c", write])
            .arg(&script)
            .status()
            .unwrap()
            .success()
    );
    let bench = Running::start(ucrux("bench self_rate --vs ucx --ucx-perftest").arg(&script));
    let pid = || fs::read_to_string(&pid_file).unwrap_or_default();
    wait_until("the child's start", || pid().ends_with('\n'));
    let program = Path::new("/proc").join(pid().trim()).join("exe");
    assert!(program.exists());
    drop(bench);
    wait_until("the child's end", || !program.exists());
    [script, pid_file]
        .iter()
        .try_for_each(fs::remove_file)
        .unwrap();
}
