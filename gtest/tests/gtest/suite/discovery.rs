//! Finding a transport, and what it says about itself.

use std::time::Duration;

use ucrux::uct::{Capabilities, Completion, Error, MAX_GET_SHORT, MemoryType};
use ucrux_gtest::{Progress, Target, skip};

use super::operation::Operation;

pub(crate) fn opens_by_name(target: &Target) {
    let entity = target.entity();
    assert_eq!(entity.md.transport(), target.transport());
    assert_eq!(entity.md.device().name, target.device(&entity.context));
    assert_eq!(entity.iface.attributes(), entity.md.attributes());
    let found = entity.context.discover();
    let ours = found
        .iter()
        .filter(|found| found.transport == target.transport());
    let devices = ours.flat_map(|found| found.devices.as_ref().unwrap());
    assert_eq!(
        devices
            .filter(|device| *device == entity.md.device())
            .count(),
        1
    );
}

pub(crate) fn unknown_names(target: &Target) {
    let context = target.context();
    let device = target.device(&context);
    let (transport, device) = (target.transport(), device.as_str());
    for (names, choice) in [
        ((transport, "nothing"), device),
        (("nothing", device), transport),
    ] {
        let error = context.open_md(names.0, names.1).unwrap_err();
        assert_eq!(error.kind(), Error::NoDevice);
        let text = error.to_string();
        assert!(text.contains("nothing") && text.contains(choice), "{text}");
    }
}

pub(crate) fn limits_match_capabilities(target: &Target) {
    let attributes = target.attributes();
    let has = |capability| attributes.capabilities.contains(capability);
    let kinds = [
        (attributes.am, Capabilities::AM),
        (attributes.put, Capabilities::PUT),
        (attributes.get, Capabilities::GET),
    ];
    for (limits, layouts) in kinds {
        let sizes = [limits.max_short, limits.max_bcopy, limits.max_zcopy];
        for (layout, limit) in layouts.iter().zip(sizes) {
            assert!(
                if has(layout) { limit >= 8 } else { limit == 0 },
                "{layout:?}: {limit}"
            );
        }
        assert_eq!(limits.max_iov > 0, limits.max_zcopy > 0, "{layouts:?}");
    }
    assert!(attributes.get.max_short <= MAX_GET_SHORT);
    assert!(attributes.max_am_header <= attributes.am.max_zcopy);
    assert!(has(attributes.on_registered_memory));
    assert!(has(Capabilities::CONNECT_TO_IFACE) || has(Capabilities::CONNECT_TO_ENDPOINT));
    assert!(has(Capabilities::INTER_PROCESS) || !has(Capabilities::INTER_HOST));
    assert!(attributes.memory_types.contains(&MemoryType::Host));
}

pub(crate) fn estimates(target: &Target) {
    let attributes = target.attributes();
    for time in [attributes.latency, attributes.overhead] {
        assert!(!time.is_zero() && time < Duration::from_secs(1), "{time:?}");
    }
    assert!(attributes.bandwidth.is_finite() && attributes.bandwidth > 0.0);
}

pub(crate) fn lacking_is_unsupported(target: &Target) {
    let pair = target.pair();
    let (iface, window) = (&pair.sender.iface, pair.window(8));
    let mut errors = Vec::new();
    for operation in Operation::among(Capabilities::all() - iface.attributes().capabilities) {
        let (local, done) = (pair.sender.buffer(0, 8), Completion::new());
        let refused =
            pair.retry(|| operation.start(&pair.endpoint, &local, window.key.at(0), &done));
        errors.push(refused.unwrap_err());
    }
    if !pair.sender.has(Capabilities::CONNECT_TO_IFACE) {
        errors.push(iface.connect(iface.address()).unwrap_err().kind());
    }
    if !pair.sender.has(Capabilities::CONNECT_TO_ENDPOINT) {
        errors.push(iface.create_endpoint().unwrap_err().kind());
    }
    if errors.is_empty() {
        skip("the transport lacks nothing");
    }
    assert!(
        errors.iter().all(|error| *error == Error::Unsupported),
        "{errors:?}"
    );
}

/// A slower path is either on record, or not taken and so no obstacle in strict mode.
pub(crate) fn strict_mode(target: &Target) {
    let pair = target.pair();
    if pair.sender.md.fallbacks().is_empty() && pair.receiver.md.fallbacks().is_empty() {
        assert_eq!(pair.sender.counter("fallbacks"), 0);
        target.with("STRICT", "y").pair().assert_healthy();
    } else {
        assert!(pair.sender.counter("fallbacks") + pair.receiver.counter("fallbacks") > 0);
    }
}
