//! `ucrux perf`, on every transport that works without leaving this host.

use std::fs;

use ucrux::{config::Config, uct::Capabilities};
use ucrux_bench::suite::routes;

use ucrux_testkit::skip;

use crate::process::{HOST, Running, UCRUX, command, run, scratch, ucrux};

const SHM: &str = "-x shm -d memory";

/// Flags, and what they need of a transport.
const CASES: &[(&str, Capabilities)] = &[
    ("-t am_lat", Capabilities::AM_SHORT),
    ("-t am_lat -D bcopy -s 1001", Capabilities::AM_BCOPY),
    ("-t am_lat -D zcopy -s 100,900 -H 3", Capabilities::AM_ZCOPY),
    ("-t am_bw -s 21 -n 300", Capabilities::AM_SHORT),
    ("-t am_bw -D bcopy -s 4000 -W 1", Capabilities::AM_BCOPY),
    (
        "-t am_bw -D zcopy -s 500:2 -H 16 -W 5 -O 4",
        Capabilities::AM_ZCOPY,
    ),
    ("-t put_lat -s 1", Capabilities::PUT_SHORT),
    ("-t put_lat -D bcopy -s 1001", Capabilities::PUT_BCOPY),
    ("-t put_lat -D zcopy -s 3000,7", Capabilities::PUT_ZCOPY),
    ("-t put_bw -s 13", Capabilities::PUT_SHORT),
    ("-t put_bw -D zcopy -s 20000", Capabilities::PUT_ZCOPY),
    ("-t get -s 13", Capabilities::GET_SHORT),
    ("-t get -D bcopy -s 1001", Capabilities::GET_BCOPY),
    ("-t get_bw -D zcopy -s 9000,7", Capabilities::GET_ZCOPY),
    ("-t add_lat", Capabilities::ADD64),
    ("-t add_mr -s 4", Capabilities::ADD32),
    ("-t fadd", Capabilities::ADD64),
    ("-t swap -s 4", Capabilities::SWAP32),
    ("-t cswap", Capabilities::CSWAP64),
];

/// Each case with each transport that has what it needs, and also `extra`.
fn runs(extra: Capabilities) -> Vec<String> {
    let context = ucrux::builder().config(Config::default()).build().unwrap();
    let mut runs = Vec::new();
    for route in routes(&context) {
        let (transport, device) = (route.transport, &route.device.name);
        let can = context
            .open_md(transport, device)
            .unwrap()
            .attributes()
            .capabilities;
        if can.contains(Capabilities::INTER_HOST) && !route.device.emulated {
            continue;
        }
        let possible = CASES
            .iter()
            .filter(|(_, needed)| can.contains(*needed | extra));
        runs.extend(
            possible.map(|(flags, _)| format!("-x {transport} -d {device} -n 20 -w 2 {flags}")),
        );
    }
    assert!(runs.len() >= CASES.len());
    runs
}

/// The figures of the one line of CSV.
fn figures(csv: &str) -> [f64; 8] {
    let [_, line] = csv.lines().collect::<Vec<_>>()[..] else {
        panic!("not a heading and a line: {csv}");
    };
    let cells: Vec<f64> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
    cells.try_into().unwrap()
}

fn between_processes(launcher: &str, server_flags: &str, client_flags: &str) {
    let start = |flags: &str| match launcher.split_once(' ') {
        Some((program, args)) => {
            let mut command = command(program, args);
            command
                .arg(UCRUX)
                .arg("perf")
                .args(flags.split_whitespace());
            command
        }
        None => ucrux(&format!("perf {flags}")),
    };
    let (server, port) = Running::server(&mut start(server_flags));
    let csv = run(&mut start(&format!(
        "{HOST} -p {port} -f -v {client_flags}"
    )))
    .succeeded();
    assert!(figures(&csv)[7] > 0.0, "{client_flags}");
    server.finish().succeeded();
}

#[test]
fn every_test_runs_in_loopback_with_and_without_verification() {
    for flags in runs(Capabilities::empty()) {
        for verify in ["--verify", ""] {
            let csv = run(&mut ucrux(&format!("perf -l -f -v {verify} {flags}"))).succeeded();
            assert!(figures(&csv)[7] > 0.0, "{flags}");
        }
    }
}

#[test]
fn a_batch_runs_on_one_server_and_says_which_path_it_took() {
    let (batch, perf) = (scratch("batch"), |flags: &str| {
        let mut command = ucrux(&format!("perf {flags}"));
        command.env("UCRUX_TLS", "shm");
        command
    });
    let lines =
        "# name, then flags\r\nshort -t tag_bw\r\n\r\na,b -t tag_lat -s 8:4 -i 64  # with gaps\r\n";
    fs::write(&batch, lines).unwrap();
    let (server, port) = Running::server(&mut perf(""));
    let csv = run(perf(&format!("{HOST} -p {port} -n 20 -w 0 -f -v -b")).arg(&batch)).succeeded();
    server.finish().succeeded();
    let starts = ["test,iterations,", "\"short\",20,", "\"a,b\",20,"];
    assert!(
        csv.lines().count() == 3
            && csv
                .lines()
                .zip(starts)
                .all(|(line, it)| line.starts_with(it)),
        "{csv}"
    );
    let text = run(perf("-l -n 2000 -N -f -b").arg(&batch)).succeeded();
    assert!(
        text.contains(" 2,000 ") && text.contains("messages: shm/memory"),
        "{text}"
    );
    fs::write(&batch, "good -t tag_bw\nbad -t tag_bw -n many\n").unwrap();
    run(perf("-l -b").arg(&batch)).failed(2, "line 2");
}

#[test]
fn each_side_may_name_its_own_device() {
    let perf = |flags: &str| {
        let mut command = ucrux(&format!("perf {flags}"));
        command.env("UCRUX_SOFTNIC_DEVICES", "cx5,cx5");
        command
    };
    let (server, port) = Running::server(&mut perf("-d softnic1:1"));
    run(&mut perf(&format!(
        "{HOST} -p {port} -t am_lat -x dc_mlx5 -d softnic0:1 -n 5 -w 0"
    )))
    .succeeded();
    assert!(server.finish().succeeded().contains("on softnic1:1"));
}

#[test]
fn every_test_verifies_between_processes() {
    for flags in runs(Capabilities::INTER_PROCESS) {
        between_processes("", "", &format!("--verify {flags}"));
    }
}

#[test]
fn the_protocol_layers_tests_run_and_verify() {
    for flags in [
        "-t tag_lat -e -I -E sleep",
        "-t tag_bw -C -s 100,900",
        "-t tag_bw -s 300000 -O 4",
        "-t tag_sync_lat -s 0",
        "-t tag_sync_bw -s 100 -U",
        "-t tag_lat -U -z -s 50,60 -D iov,contig",
        "-t stream_lat -s 5",
        "-t stream_bw -s 300000 -r recv",
        "-t ucp_add -s 4",
        "-t ucp_swap",
        "-t ucp_cswap -s 4",
        "-t ucp_am_bw -y -M single -T 1 -B -q -6",
        "-t ucp_am_lat",
        "-t ucp_am_bw -s 100000 -E sleep",
        "-t ucp_put_lat",
        "-t ucp_put_lat -s 100",
        "-t ucp_put_bw -s 5000",
        "-t ucp_get -s 5000",
        "-t ucp_fadd -s 4",
    ] {
        for verify in ["--verify", ""] {
            let flags = format!("-n 20 -w 2 {verify} {flags}");
            between_processes("env UCRUX_NET_DEVICES=lo", "", &flags);
            run(ucrux(&format!("perf -l {flags}")).env("UCRUX_NET_DEVICES", "lo")).succeeded();
        }
    }
}

#[test]
fn special_calls_need_a_flag_and_are_named_in_the_output() {
    const NOTE: &str = "with special calls";
    for test in [
        "tag_lat",
        "tag_bw",
        "ucp_am_bw",
        "ucp_put_lat -s 3",
        "ucp_put_lat -s 100",
        "ucp_put_bw",
    ] {
        let flags = format!("-n 200 -w 2 -t {test}");
        let perf = |flags: &str| {
            let mut command = ucrux(&format!("perf {flags}"));
            command.env("UCRUX_NET_DEVICES", "lo");
            command
        };
        let ordinary = run(&mut perf(&format!("-l {flags}"))).succeeded();
        assert!(!ordinary.contains(NOTE), "{ordinary}");

        let (server, port) = Running::server(&mut perf(""));
        let client = run(&mut perf(&format!("{HOST} -p {port} {flags} --inject")));
        for output in [client.succeeded(), server.finish().succeeded()] {
            assert!(output.contains(NOTE), "{output}");
        }

        let csv = run(&mut perf(&format!("-l {flags} --inject -f -v")));
        assert!(figures(&csv.stdout)[7] > 0.0 && csv.stderr.contains(NOTE));
    }
}

#[test]
fn an_application_runs_on_shm_and_tcp() {
    for transports in ["sm", "tcp"] {
        let launcher = format!("env UCRUX_NET_DEVICES=lo UCRUX_TLS={transports}");
        for test in ["app_lat", "app_bw", "app_lat -s 300000", "app_bw -s 300000"] {
            between_processes(&launcher, "", &format!("-n 3 -w 2 -t {test}"));
        }
    }
}

#[test]
fn a_client_cannot_choose_the_library_of_the_server() {
    let (server, port) = Running::server(&mut ucrux("perf"));
    let flags = format!("perf {HOST} -p {port} -t app_lat --libucp /nonexistent");
    run(&mut ucrux(&flags)).failed(1, "give --libucp to both sides");
    server.finish().failed(1, "give --libucp to both sides");
}

#[test]
fn two_sides_can_share_a_cpu() {
    let cpu = format!("-c {}", rustix::thread::sched_getcpu());
    between_processes("", &cpu, &format!("{cpu} {SHM} -t am_lat -n 300"));
}

#[test]
fn each_side_can_have_its_own_namespaces() {
    let launcher = "unshare -Urpif --kill-child";
    let allowed = command("unshare", "-Urpif true").status();
    if !allowed.is_ok_and(|status| status.success()) {
        return skip("`unshare -Urpif` does not work");
    }
    for test in ["am_bw", "put_lat"] {
        between_processes(launcher, "", &format!("{SHM} -t {test} -n 100 --verify"));
    }
}

#[test]
fn the_csv_has_the_columns_and_units_of_ucx_perftest() {
    let flags = "perf -l -x self -d memory -t am_lat -D bcopy -s 4096 -n 500 -R 99.5 -f -v";
    let csv = run(&mut ucrux(flags)).succeeded();
    let heading =
        "iterations,99.5_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
    assert_eq!(csv.lines().next(), Some(heading));
    let [
        iterations,
        percentile,
        _,
        microseconds,
        _,
        mebibytes,
        _,
        rate,
    ] = figures(&csv);
    assert_eq!(iterations, 500.0);
    assert!(percentile > 0.0);
    assert!((microseconds * rate / 1e6 - 1.0).abs() < 0.05, "{csv}");
    assert!((mebibytes * 256.0 / rate - 1.0).abs() < 0.05, "{csv}");
}

/// The pairs are started together, because each takes a second to report that it is under way.
#[test]
fn killing_either_side_ends_the_other_through_the_transport() {
    let tests = ["am_lat", "am_bw", "put_lat", "put_bw", "fadd"];
    for kill_server in [true, false] {
        let pairs = tests.map(|test| {
            let (server, port) = Running::server(&mut ucrux("perf"));
            let flags = format!("perf {HOST} -p {port} {SHM} -t {test} -n 0 -w 0 -v");
            (server, Running::start(&mut ucrux(&flags)))
        });
        for (server, mut client) in pairs {
            assert!(client.line().starts_with("iterations,"));
            let (victim, survivor) = if kill_server {
                (server, client)
            } else {
                (client, server)
            };
            drop(victim);
            let ended = survivor.finish();
            ended.failed(1, "lost the peer: shm reports that the peer died");
            assert_eq!(ended.stderr.lines().count(), 1, "{}", ended.stderr);
        }
    }
}

#[test]
fn the_client_hears_why_the_server_cannot_run_the_test() {
    let (server, port) = Running::server(ucrux("perf").env("UCX_MM_SEG_SIZE", "4k"));
    let flags = format!("perf {HOST} -p {port} {SHM} -t am_bw -D bcopy -s 5000");
    run(&mut ucrux(&flags)).failed(1, "the peer failed: shm takes at most 4096 bytes");
    server.finish().failed(1, "shm takes at most 4096 bytes");
}

#[test]
fn more_threads_are_refused_with_the_alternative() {
    run(&mut ucrux("perf -l -t tag_bw -T 2")).failed(2, "use `ucrux run ucx_perftest -T`");
}
