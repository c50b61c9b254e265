//! The way from an interface to its driver, for tests.

use std::any::Any;

use super::{EndpointId, IfaceDriver};
use crate::{EndpointRef, Iface};

/// Lends an interface's driver to `inspect`, if it is a `D`. Gives `None` while the driver is in
/// use or closed.
pub fn with_driver<D: IfaceDriver, R>(
    iface: &Iface,
    inspect: impl FnOnce(&mut D) -> R,
) -> Option<R> {
    let _section = iface.core().worker.enter();
    let _block = iface.core().windows.block();
    let mut driver = iface.core().driver().ok()?;
    let driver: &mut dyn Any = &mut *driver;
    driver.downcast_mut().map(inspect)
}

/// The id by which its driver knows `endpoint`.
pub fn endpoint_id(endpoint: &EndpointRef) -> EndpointId {
    endpoint.id
}
