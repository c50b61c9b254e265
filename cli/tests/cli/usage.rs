//! Mistakes, and outputs that cannot be written.

use std::{fs::File, io};

use crate::process::{run, ucrux};

const LOOPBACK: &str = "perf -l -x self -d memory -n 10";

#[test]
fn bad_usage_has_status_two() {
    for (flags, error) in [
        ("", "choose a test with -t"),
        ("-t am_latency", "choose from: app_lat"),
        ("-t am_lat -s 4", "at least 8"),
        ("-t put_bw -s 0", "at least 1"),
        ("-t am_lat -s 8,x", "\"x\" is not a whole number"),
        ("-t am_lat -s 8:99999999999", "from 1 to 1024 pieces"),
        ("-t am_lat -H 16", "header (-H) of 8"),
        ("-t am_lat -D zcopy -s 8,100 -H 9", "fits in the first size"),
        ("-t am_bw -W 0", "window (-W)"),
        ("-t fadd -s 16", "4 or 8"),
        ("-t fadd -D bcopy", "short"),
        ("-t get -D sideways", "short, bcopy, zcopy"),
        ("-t get -m cuda,tape", "give host or cuda"),
        ("-t get --inject", "takes no --inject"),
        ("-t get --libucp x", "takes no --libucp"),
        ("-t get -R 101", "from 0 to 100"),
        ("-t get 127.0.0.1", "cannot be used with"),
    ] {
        run(&mut ucrux(&format!("{LOOPBACK} {flags}"))).failed(2, error);
    }
    for (flags, error) in [
        ("-t app_lat", "needs two processes"),
        ("-t app_lat -s 12", "a multiple of 8"),
        ("-t app_bw -s 1073741824", "at most 256 MiB"),
        ("-t app_bw -O 4", "leave out -O"),
        ("-t tag_bw --inject -s 100000", "--inject needs one size"),
    ] {
        run(ucrux(&format!("perf -l {flags}")).env("UCRUX_NET_DEVICES", "lo")).failed(2, error);
    }
    run(&mut ucrux("perf -l -t am_lat")).failed(2, "needs a transport (-x)");
    run(&mut ucrux("bench no_such_row")).failed(2, "choose from: app_lat");
    run(&mut ucrux("bench --vs ucx --pairs 0")).failed(2, "--pairs");
    run(&mut ucrux("frobnicate")).failed(2, "frobnicate");
}

#[test]
fn what_this_host_cannot_do_has_status_one() {
    for (flags, error) in [
        ("-x pigeon", "no transport \"pigeon\"; choose from: self"),
        ("-d loft", "no device \"loft\"; choose from: memory"),
        ("-s 9000", "takes at most 8192 bytes"),
        ("-D zcopy -s 8:17", "at most 16 pieces"),
        ("-D zcopy -m cuda", "self cannot use cuda memory"),
        ("-c 99999", "cannot run on CPUs"),
    ] {
        run(&mut ucrux(&format!("{LOOPBACK} -t am_bw {flags}"))).failed(1, error);
    }
    run(&mut ucrux("bench --plot /nonexistent/a.svg")).failed(1, "cannot write /nonexistent/a.svg");
    run(ucrux("info").env("UCX_LOG_LEVEL", "loud")).failed(1, "UCX_LOG_LEVEL=loud");
}

#[test]
fn a_full_or_closed_output_is_an_error_and_no_panic() {
    let full = || File::options().write(true).open("/dev/full").unwrap();
    let closed = || io::pipe().unwrap().1;
    for args in ["--help", "info", "config", &format!("{LOOPBACK} -t am_bw")] {
        run(ucrux(args).stdout(full())).failed(1, "No space left");
        assert_eq!(
            run(ucrux(args).stdout(full()).stderr(full())).status,
            Some(1)
        );
    }
    // Another test's fork may hold the pipe open for a moment, so this keeps writing.
    let endless = format!("{LOOPBACK} -t am_bw -n 0");
    run(ucrux(&endless).stdout(closed())).failed(1, "Broken pipe");
}

#[test]
fn a_listing_may_be_left_unread() {
    for args in ["--help", "info", "info --json", "config"] {
        let closed = io::pipe().unwrap().1;
        let ended = run(ucrux(args).stdout(closed));
        assert_eq!((ended.status, &*ended.stderr), (Some(0), ""), "{args}");
    }
}

#[test]
fn the_command_links_no_driver() {
    ucrux_testkit::assert_needs_only_the_c_runtime(crate::process::UCRUX);
}
