//! Which transports of a context share a protection domain.

use std::sync::{Arc, Mutex, Weak};

use ucrux_ucs::{lock, sys::Origin};
use ucrux_uct::SetupError;

use super::{Context, Device, Needs};
use crate::settings::CacheSettings;

/// A context's last opening of each device.
#[derive(Default)]
pub(super) struct Openings(Mutex<Vec<Opening>>);

struct Opening {
    device: Weak<Device>,
    /// The address of its `ibv_device`, which is unique while it is open.
    address: usize,
    /// Each transport and port that has joined.
    users: Vec<(Needs, u8)>,
}

impl Openings {
    /// Gives a newly opened device a protection domain, unless other transports have it open. A
    /// transport that opens a port again starts a new domain, so that the peers of one opening cannot
    /// use the keys of another.
    pub(super) fn join(
        &self,
        context: Arc<Context>,
        name: &str,
        user: (Needs, u8),
        settings: &CacheSettings,
    ) -> Result<Arc<Device>, SetupError> {
        // SAFETY: the context is open.
        let address = unsafe { (*context.as_ptr()).device }.addr();
        let open = lock(&self.0).iter_mut().find_map(|it| {
            let suits = it.address == address && !it.users.contains(&user);
            let device = suits.then(|| it.device.upgrade())??;
            it.users.push(user);
            Some(device)
        });
        let is_usable = |it: &Arc<Device>| {
            it.origin == Origin::current() && !it.has_failed() && !it.context.is_wedged()
        };
        if let Some(device) = open.filter(is_usable) {
            return Ok(device);
        }
        let device = Device::new(context, name, settings)?;
        let mut openings = lock(&self.0);
        openings.retain(|it| it.address != address && it.device.strong_count() > 0);
        openings.push(Opening {
            device: Arc::downgrade(&device),
            address,
            users: vec![user],
        });
        Ok(device)
    }
}
