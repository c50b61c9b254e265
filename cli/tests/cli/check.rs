//! `ucrux check`, on the loopback device and the software adapter.

use std::{fs, process::Command};

use crate::process::{HOST, Running, run, scratch, ucrux};

fn check(args: &str) -> Command {
    let mut command = ucrux(&format!("check {args}"));
    command.env("UCRUX_NET_DEVICES", "lo,softnic0:1");
    command
}

fn passed(output: &str) -> Vec<&str> {
    let results = output.split("For a bug report").next().unwrap().lines();
    (results.filter_map(|it| it.strip_prefix("ok")?.split_whitespace().next())).collect()
}

#[test]
fn alone_it_tries_every_transport_and_gives_a_report() {
    let output = run(&mut check("")).succeeded();
    for device in [
        "shm:",
        "tcp/lo:",
        "dc_mlx5/softnic0:1",
        "rc_mlx5/softnic0:1",
        "rc_verbs/softnic0:1",
    ] {
        assert!(passed(&output).contains(&device), "{output}");
    }
    let on_card = "dc_mlx5/softnic0:1 (emulated): messages, remote memory, atomics, recovery";
    for words in [on_card, "ulimit -l", "UCRUX_NET_DEVICES=lo,softnic0:1"] {
        assert!(output.contains(words), "{output}");
    }
}

#[test]
fn against_a_second_host_it_tries_what_leaves_a_host() {
    let (server, port) = Running::server(&mut check(""));
    let output = run(&mut check(&format!("{HOST} -p {port}"))).succeeded();
    assert!(
        passed(&output).contains(&"dc_mlx5/softnic0:1") && !passed(&output).contains(&"shm:"),
        "{output}"
    );
    server.finish().succeeded();
    run(&mut check(&format!("{HOST} -p {port}"))).failed(1, "run `ucrux check --listen` there");
}

#[test]
fn tls_is_obeyed_and_a_named_card_that_is_missing_fails() {
    let output = check("")
        .env("UCRUX_TLS", "tcp")
        .env("UCRUX_NET_DEVICES", "lo,mlx5_9:1")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        (output.status.code(), passed(&text)),
        (Some(1), vec!["tcp/lo:"]),
        "{text}"
    );
    assert!(
        text.contains("FAILED  mlx5_9:1: no such device is up"),
        "{text}"
    );
}

#[test]
fn a_dead_link_is_named_with_a_fix() {
    let (mut server, down) = (check(""), scratch("down"));
    fs::create_dir_all(&down).unwrap();
    fs::write(down.join("softnic0"), "").unwrap();
    let (_server, port) = Running::server(server.env("UCRUX_SOFTNIC_DOWN_DIR", down));
    let mut client = check(&format!("{HOST} -p {port}"));
    let output = client.env("UCRUX_RC_TIMEOUT", "10ms").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    assert!(
        text.contains("FAILED  dc_mlx5/softnic0:1") && text.contains("likely fix: see"),
        "{text}"
    );
}
