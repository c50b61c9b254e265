//! Programs that we did not write, on the software adapter.

use std::{env, fs, process::Command};

use ucrux_testkit::skip;

use crate::process::{Ended, run, scratch, ucrux};

/// Runs its arguments as a server and then as that server's client. They listen on every address,
/// so they get a network of their own.
const PAIR: &str = r#"
    ip link set lo up || exit
    while : & [ $(($! + 1)) -lt "${SERVER_PID:-0}" ]; do :; done
    "$@" &
    until ss -Hltn | grep -q .; do kill -0 $! || exit; sleep 0.02; done
    "$@" 127.0.0.1 && wait $!
"#;
const ISOLATED: &str = "timeout 60 unshare --user --map-root-user --net --pid --kill-child";

fn softnic(args: &str) -> Command {
    let mut command = ucrux(&format!("softnic {args}"));
    command.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

fn has(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).any(|directory| directory.join(program).is_file());
    if !found {
        skip(format_args!("{program} is missing"));
    }
    found
}

fn can_pair(program: &str) -> bool {
    let isolates = run(&mut softnic(&format!("{ISOLATED} ip link set lo up"))).status == Some(0);
    if !isolates {
        skip("iproute2, or the right to make user namespaces, is missing");
    }
    isolates && has(program)
}

fn pair(args: &str, settings: &[(&str, &str)]) -> Ended {
    let mut command = softnic(&format!("{ISOLATED} sh -c"));
    command.args([PAIR, "sh"]).args(args.split(' '));
    run(command.envs(settings.iter().copied()))
}

/// Each test must finish with no violation, which would be on standard error.
fn ucx_perftest_finishes(transport: &str) {
    if !can_pair("ucx_perftest") {
        return;
    }
    for test in [
        "am_lat",
        "am_bw",
        "am_bw -D bcopy -s 5000",
        "put_lat",
        "put_bw -D zcopy -s 200000",
        "get -D zcopy -s 4096",
        "fadd -s 8",
    ] {
        let args = format!("ucx_perftest -d softnic0:1 -x {transport} -n 50 -w 1 -t {test}");
        // Without DEVX, UCX 1.22 aims an RC atomic 8 * (the target's process id % 256) bytes too far.
        let is_misaimed = transport == "rc_mlx5" && test.starts_with("fadd");
        let server_pid = if is_misaimed { "256" } else { "0" };
        let output = pair(&args, &[("SERVER_PID", server_pid)]).succeeded();
        assert!(
            output.contains("Final:") && !output.contains("UCX  "),
            "{test}: {output}"
        );
    }
}

#[test]
fn ucx_runs_dc() {
    ucx_perftest_finishes("dc_mlx5");
}

#[test]
fn ucx_runs_rc() {
    ucx_perftest_finishes("rc_mlx5");
}

/// UCP connects RC through UD, and moves a large message by rendezvous.
#[test]
fn ucp_sends_tagged_messages() {
    if can_pair("ucx_perftest") {
        for transports in ["dc_x", "rc_x", "rc_v", "ud_x"] {
            let args = "ucx_perftest -t tag_lat -s 100000 -n 10 -w 1";
            let output = pair(args, &[("UCX_TLS", transports)]).succeeded();
            assert!(
                output.contains("Final:") && !output.contains("UCX  "),
                "{transports}: {output}"
            );
        }
    }
}

#[test]
fn ucx_lists_dc_and_rc() {
    if has("ucx_info") {
        let listing =
            run(softnic("sh -c").arg("ucx_info -d | grep -A9 Transport.*c_mlx5")).succeeded();
        for transport in ["dc_mlx5", "rc_mlx5"] {
            let entry = listing
                .split("Transport: ")
                .find(|entry| entry.starts_with(transport));
            let is_open =
                |entry: &str| entry.contains("softnic0:1") && entry.contains("capabilities");
            assert!(entry.is_some_and(is_open), "{listing}");
        }
    }
}

#[test]
fn the_trace_decodes_requests_and_completions() {
    if can_pair("ucx_perftest") {
        let args = "ucx_perftest -d softnic0:1 -x dc_mlx5 -n 1 -w 0 -t fadd -s 8";
        let ended = pair(args, &[("UCX_SOFTNIC_TRACE", "on")]);
        for words in [
            "wqe ATOMIC_FA index=0 ds=7",
            "key=0x1ee7a330",
            "cqe REQ counter=0 bytes=8",
        ] {
            assert!(ended.stderr.contains(words), "{}", ended.stderr);
        }
    }
}

#[test]
fn ibv_devinfo_shows_an_active_port_of_either_link_layer() {
    if has("ibv_devinfo") {
        for (setting, words) in [("ib", "InfiniBand"), ("eth", "RoCE v2")] {
            let mut command = softnic("ibv_devinfo -v");
            let output = run(command.env("UCRUX_SOFTNIC_LINK_LAYER", setting)).succeeded();
            assert!(
                ["softnic0", "PORT_ACTIVE", words]
                    .iter()
                    .all(|w| output.contains(w)),
                "{output}"
            );
        }
    }
}

#[test]
fn ibv_devinfo_shows_each_device_and_a_port_that_is_down() {
    if has("ibv_devinfo") {
        let directory = scratch("down-ports");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join("softnic1"), "").unwrap();
        let mut command = softnic("ibv_devinfo");
        command.env("UCRUX_SOFTNIC_DEVICES", "cx5,cx5,cx5");
        let output = run(command.env("UCRUX_SOFTNIC_DOWN_DIR", directory)).succeeded();
        let words = output.split_whitespace();
        let states: Vec<_> = words.filter(|word| word.starts_with("PORT_")).collect();
        assert_eq!(states, ["PORT_ACTIVE", "PORT_DOWN", "PORT_ACTIVE"]);
    }
}

/// Under the launcher, ucrux finds the adapters as it would find cards.
#[test]
fn a_port_without_dc_is_listed_for_rc_alone() {
    let mut command = softnic(&format!("{} info", env!("CARGO_BIN_EXE_ucrux")));
    let output = run(command.env("UCRUX_SOFTNIC_DEVICES", "cx5,cx5+no_dc")).succeeded();
    let counts = ["softnic0:1", "softnic1:1"].map(|port| output.matches(port).count());
    assert_eq!(counts, [3, 2], "{output}");
}

#[test]
fn the_verbs_examples_pass_their_own_checks() {
    if can_pair("ibv_rc_pingpong") {
        for (args, link_layer) in [
            ("ibv_rc_pingpong -c", "ib"),
            ("ibv_rc_pingpong -c -e -g 3 -s 100000", "eth"),
            ("ibv_srq_pingpong -c", "ib"),
            ("ibv_ud_pingpong -c", "ib"),
        ] {
            let settings = [("UCRUX_SOFTNIC_LINK_LAYER", link_layer)];
            let output = pair(&format!("{args} -n 50"), &settings).succeeded();
            assert!(
                output.contains("50 iters") && !output.contains("invalid"),
                "{output}"
            );
        }
    }
}

#[test]
fn arguments_and_the_exit_status_are_the_programs_own() {
    let ended = run(softnic("sh -c").args(["echo \"$1\"; exit 7", "sh", "--help $HOME"]));
    assert_eq!((ended.status, &*ended.stdout), (Some(7), "--help $HOME\n"));
}

#[test]
fn a_failure_to_start_names_its_cause() {
    run(&mut softnic("no-such-program")).failed(1, "no-such-program");
    run(softnic("true").env("UCRUX_SOFTNIC_LINK_LAYER", "atm")).failed(1, "ib or eth");
    run(softnic("true").env_remove("XDG_CACHE_HOME")).failed(1, "set XDG_CACHE_HOME or HOME");
    let file = scratch("not-a-directory");
    fs::write(&file, "").unwrap();
    run(softnic("true").env("XDG_CACHE_HOME", file)).failed(1, "cannot unpack");
}
