//! A few seconds of the soak on each kind of transport.

use std::process::Command;

/// Runs it, and gives the totals.
fn run(options: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucrux-soak"));
    command
        .args(["--seconds=3", "--seed=0", "--transport"])
        .args(options);
    let output = command.output().unwrap();
    let totals = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{errors}");
    totals.into()
}

fn soak(options: &[&str]) {
    let totals = run(options);
    for done in [
        "tagged",
        "active",
        "puts_and_gets",
        "atomics",
        "page_lists",
        "pauses",
    ] {
        assert!(totals.contains(&format!(" {done}=")), "{totals}");
    }
    assert!(totals.contains(" kills=") || totals.contains(" departures="));
}

#[test]
fn shm() {
    soak(&["shm"]);
}

#[test]
fn tcp() {
    soak(&["tcp"]);
}

#[test]
fn dc_mlx5() {
    soak(&["dc_mlx5"]);
}

#[test]
fn dc_mlx5_with_flapping_ports() {
    // At the usual pace, two software adapters leave a debug build no time for traffic.
    let totals = run(&["dc_mlx5", "--flap", "--pace=200"]);
    assert!(
        totals.contains(" flaps=") && totals.contains(" tagged="),
        "{totals}"
    );
}
