//! Contexts, slower paths, and what may change threads.

use std::{
    fs::File,
    os::{fd::AsFd, unix::net::UnixStream},
};

use ucrux::uct::*;

use crate::deferred;

#[test]
fn an_alias_opens_the_transport() {
    let md = deferred::target()
        .context()
        .open_md("later", "queue")
        .unwrap();
    assert_eq!(md.transport(), "deferred");
}

#[test]
fn a_bad_setting_names_itself() {
    let config = deferred::target().with("STRICT", "perhaps").config();
    let error = ucrux::builder().config(config).build().unwrap_err();
    assert_eq!(error.kind(), Error::InvalidArgument);
    let text = error.to_string();
    assert!(
        text.contains("STRICT") && text.contains("perhaps"),
        "{text}"
    );
}

#[test]
fn a_slower_path_is_recorded_or_in_strict_mode_refused() {
    let context = deferred::target().context();
    let md = context.open_md("deferred", "slow").unwrap();
    assert_eq!(md.fallbacks(), ["this device is slow; use the other"]);
    assert_eq!(
        deferred::target()
            .entity_on(&context, &md)
            .counter("fallbacks"),
        1
    );

    let strict = deferred::target().with("STRICT", "y").context();
    let error = strict.open_md("deferred", "slow").unwrap_err();
    assert_eq!(error.kind(), Error::Unsupported);
    assert!(error.to_string().contains("this device is slow"), "{error}");
}

#[test]
fn an_older_address_is_refused_by_its_version() {
    let entity = deferred::target().entity();
    let mut bytes = entity.iface.address().as_bytes().to_vec();
    bytes[2] = 1;
    let address = Address::from_bytes(&bytes).unwrap();
    let error = entity.iface.check_reachable(&address).unwrap_err();
    assert_eq!(error.kind(), Error::VersionMismatch);
    assert!(error.to_string().contains("version 1"), "{error}");
}

#[test]
fn a_descriptor_that_cannot_be_watched_is_no_limit() {
    let entity = deferred::target().entity();
    let (socket, _other) = UnixStream::pair().unwrap();
    let file = File::open("/dev/null").unwrap();
    let outcomes = [socket.as_fd(), socket.as_fd(), file.as_fd()].map(|fd| entity.worker.watch(fd));
    let refused = Err(Error::InvalidArgument);
    assert_eq!(outcomes, [Ok(()), refused, refused]);
}

/// Whether a type is `Send`, and whether it is `Sync`: an inherent constant hides the trait's, but
/// only where its bound holds.
macro_rules! auto_traits {
    ($type:ty) => {
        (Probe::<$type>::SEND, Probe::<$type>::SYNC)
    };
}

struct Probe<T>(T);

trait Neither {
    const SEND: bool = false;
    const SYNC: bool = false;
}

impl<T> Neither for Probe<T> {}

impl<T: Send> Probe<T> {
    const SEND: bool = true;
}

impl<T: Sync> Probe<T> {
    const SYNC: bool = true;
}

#[test]
fn only_a_workers_graph_stays_on_its_thread() {
    macro_rules! check {
        ($expected:expr; $($type:ty),+) => {
            $(assert_eq!(auto_traits!($type), ($expected, $expected), stringify!($type));)+
        };
    }
    check!(true; Context, Md, Memory, Region, RemoteKey, Address, WakeHandle, OwnedMessage, Attributes, Counters, Error, SetupError, ucrux::config::Config);
    check!(false; Worker, Iface, Endpoint, EndpointRef, Completion, Pending, transport::Host);
}
