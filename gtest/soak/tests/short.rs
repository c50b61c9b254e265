//! A few seconds of the soak on each kind of transport.

use std::process::Command;

fn soak(transport: &str) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucrux-soak"));
    command.args(["--transport", transport, "--seconds=3", "--seed=0"]);
    let output = command.output().unwrap();
    let totals = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{errors}");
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
    soak("shm");
}

#[test]
fn tcp() {
    soak("tcp");
}

#[test]
fn dc_mlx5() {
    soak("dc_mlx5");
}
