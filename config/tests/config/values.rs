//! What each type accepts and refuses.

use std::fmt::Debug;

use ucrux_config::{AllowList, Limit, PortRange, Ternary, Value};

use crate::*;

#[track_caller]
fn syntax<T: Value + Debug>(good: &[(&str, T)], bad: &[&str]) {
    for (text, value) in good {
        assert_eq!(T::parse(text).as_ref(), Some(value), "{text}");
    }
    for text in bad.iter().chain(&["", "é é"]) {
        assert_eq!(T::parse(text), None, "{text}");
    }
}

#[test]
fn words() {
    syntax(
        &[("Y", true), ("on", true), ("0", false), ("No", false)],
        &["2", "try"],
    );
    syntax(
        &[
            ("Maybe", Ternary::Try),
            ("1", Ternary::Yes),
            ("off", Ternary::No),
        ],
        &["t"],
    );
    syntax(
        &[("LIFO", Policy::Dcs), ("rand", Policy::Random)],
        &["random"],
    );
}

#[test]
fn numbers() {
    syntax(
        &[("010", 10_u16), ("0xFFFF", 65535)],
        &["65536", "-1", "1.0", "0x+1", "1k"],
    );
    syntax(&[("-128", i8::MIN)], &["128"]);
    syntax(&[("0.250", 0.25), ("1e3", 1000.0)], &["nan", "inf", "0,25"]);
}

#[test]
fn sizes() {
    let good = [
        ("0", 0),
        ("5b", 5),
        ("8K", 8192),
        ("2 MiB", 2 << 20),
        ("1tb", 1 << 40),
    ];
    let bad = ["k", "-1", "1.5k", "1kk", "16777216t", "inf"];
    syntax(&good.map(|(text, bytes)| (text, Bytes(bytes))), &bad);
}

#[test]
fn times() {
    let good = [
        ("2", 2_000_000_000),
        ("0.5M", 30_000_000_000),
        ("0.3ms", 300_000),
        ("250000.00us", 250_000_000),
        ("7 ns", 7),
        ("1.65e-6", 1650),
    ];
    let bad = ["-1s", "s", "1h", "1e30", "inf", "auto"];
    syntax(
        &good.map(|(text, ns)| (text, Duration::from_nanos(ns))),
        &bad,
    );
}

#[test]
fn auto_and_inf_nest() {
    let good = [
        ("AUTO", Auto::Auto),
        ("Inf", Auto::Value(Limit::Unlimited)),
        ("-1", Auto::Value(Limit::Unlimited)),
        ("1k", Auto::Value(Limit::Value(Bytes(1024)))),
    ];
    syntax(&good, &["-2"]);
}

#[test]
fn allow_lists() {
    for (text, allowed, requested) in [
        ("ALL", [true, true, true], false),
        ("tcp, SHM,", [true, true, false], true),
        ("^tcp,shm", [false, false, true], false),
    ] {
        let list = AllowList::parse(text).unwrap();
        assert_eq!(
            ["tcp", "shm", "self"].map(|name| list.allows(name)),
            allowed
        );
        assert_eq!(list.allows_any(&["posix", "shm"]), allowed[1]);
        assert_eq!(list.requests("tcp"), requested);
        assert!(!list.requests("self"));
    }
    syntax::<AllowList>(&[], &["^", ",", "a,^b", "a;b", "a,all", "^all"]);
}

#[test]
fn a_range_in_a_list_stands_for_each_name() {
    let list = AllowList::parse("mlx5_[9-11]:1,a[2-1],b[0]").unwrap();
    let names = ["mlx5_9:1", "mlx5_10:1", "mlx5_11:1", "a[2-1]", "b[0]"];
    assert_eq!(list.names().collect::<Vec<_>>(), names);
}

#[test]
fn port_ranges() {
    for (text, ports) in [("0", 0..=0), ("80", 80..=80), ("7000 - 7010", 7000..=7010)] {
        assert_eq!(PortRange::parse(text).unwrap().ports(), ports);
    }
    syntax::<PortRange>(&[], &["9-8", "0-9", "1-", "-1", "1-65536"]);
}
