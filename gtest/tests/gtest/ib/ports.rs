//! Several software adapters, whose ports a file takes down.

use std::{
    fs,
    path::{Path, PathBuf},
    rc::Rc,
    task::Poll,
};

use ucrux::uct::{Capabilities, EndpointState, Error};
use ucrux_gtest::{Pair, Progress, Target, cases, logged};

use super::scene::send;

fn new_directory(purpose: &str) -> PathBuf {
    let name = format!("ports-{purpose}-{}", std::process::id());
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&directory).unwrap();
    directory
}

fn assert_delivers(pair: &Pair) {
    pair.retry(|| send(&pair.endpoint)).unwrap();
    pair.wait_until(|| pair.endpoint.flush(None).unwrap() == Poll::Ready(()));
}

#[test]
fn masked_atomics_are_offered_where_a_trial_succeeds() {
    let plain = Capabilities::ADD64 | Capabilities::CSWAP64;
    for transport in ["dc_mlx5", "rc_mlx5"] {
        for (model, wish, expected) in [
            ("cx5", "try", Capabilities::ATOMICS),
            ("cx5", "n", plain),
            ("cx5+no_masked", "try", plain),
            ("cx5+no_masked", "y", Capabilities::ATOMICS),
            ("cx5+pkeys=0x7fff", "try", plain),
        ] {
            let target = Target::new(transport, "softnic0:1").with("SOFTNIC_DEVICES", model);
            let offered = target
                .with("RC_MASKED_ATOMICS", wish)
                .attributes()
                .capabilities;
            assert_eq!(
                offered & Capabilities::ATOMICS,
                expected,
                "{transport} {model} {wish}"
            );
        }
    }
}

fn one_port_fails_alone_and_returns(transport: &str) {
    let directory = new_directory(transport);
    let [first, second] = ["softnic0:1", "softnic1:1"].map(|device| {
        Target::new(transport, device)
            .with("SOFTNIC_DEVICES", "cx5,cx5+rate=25")
            .with("SOFTNIC_DOWN_DIR", directory.display())
            .with("RC_TIMEOUT", "8ms")
    });
    let rates = [&first, &second].map(|it| it.attributes().bandwidth * 8e-9);
    assert_eq!(rates.map(f64::round), [100.0, 25.0]);
    let (healthy, cut) = (first.pair(), second.pair());
    assert_delivers(&cut);

    fs::write(directory.join("softnic1"), "").unwrap();
    cut.wait_until(|| !cut.endpoint.state().is_alive());
    assert_eq!(cut.endpoint.state(), EndpointState::Failed(Error::TimedOut));
    assert_delivers(&healthy);
    let found = first.context().discover().into_iter();
    let listed = found.filter(|it| it.transport == transport);
    let mut listed = listed.flat_map(|it| it.devices.unwrap());
    assert!(listed.all(|device| device.name != "softnic1:1"));

    fs::remove_dir_all(&directory).unwrap();
    // The port is back once the adapter's thread has looked, and until then connections fail.
    cut.wait_until(|| {
        let pair = Pair::new(Rc::clone(&cut.sender), Rc::clone(&cut.receiver));
        let sent = pair.retry(|| send(&pair.endpoint));
        pair.wait_until(|| pair.endpoint.flush(None) != Ok(Poll::Pending));
        sent.is_ok() && pair.endpoint.state() == EndpointState::Connected
    });
}

#[test]
fn dc() {
    one_port_fails_alone_and_returns("dc_mlx5");
}

#[test]
fn rc() {
    one_port_fails_alone_and_returns("rc_mlx5");
}

mod log {
    use super::*;
    cases!(Target::new("dc_mlx5", "softnic0:1"), super: a_warning_names_the_port);
}

fn a_warning_names_the_port(target: &Target) {
    target.isolated(|target, _| {
        let directory = new_directory("warning");
        let entity = target
            .with("SOFTNIC_DOWN_DIR", directory.display())
            .entity();
        fs::write(directory.join("softnic0"), "").unwrap();
        ().wait_until(|| logged(|| _ = entity.progress()).contains("softnic0:1 went down"));
        fs::remove_dir_all(&directory).unwrap();
    });
}
