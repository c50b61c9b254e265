//! Device memory. Nothing here runs for a context that did not ask for it.
//!
//! A transfer goes `direct` where a transport reaches the memory on both sides. Otherwise its bytes
//! travel in the usual packets, and are `staged` on each side that has device memory.

mod direct;
mod pipe;
mod staged;

use std::rc::Rc;

use pipe::{Pipe, Stager};
use ucrux_uct::{self as uct, Error, MemoryType, Result};

use super::{Engine, request::Request};
use crate::{Buffer, Operation};

/// From here on a message waits for its receive, which can then fetch it directly.
pub(super) const RENDEZVOUS_FROM: usize = 16 << 10;

/// A worker's part.
#[derive(Default)]
pub(super) struct Devices {
    landing: Option<staged::Landing>,
    stager: Option<Rc<Stager>>,
}

/// A request's part.
#[derive(Default)]
pub(super) struct OnDevice {
    /// The user's buffer, while the request sends a host copy of it.
    original: Option<Buffer>,
    pipe: Option<Pipe>,
    /// Once decided, whether a transfer goes directly.
    is_direct: Option<bool>,
    /// The buffer's registration for that, if it is no region.
    registration: Option<uct::Region>,
}

impl OnDevice {
    /// Lets go of the memory, and gives the user's buffer back to the request.
    pub(super) fn release(self, buffer: &mut Buffer) {
        if let Some(original) = self.original {
            *buffer = original;
        }
    }
}

impl Engine {
    #[cold]
    pub(super) fn check_device_memory(&self, memory_type: MemoryType) -> Result<()> {
        let is_offered = self
            .context
            .offer()
            .provides
            .memory_types
            .contains(&memory_type);
        is_offered.then_some(()).ok_or(Error::Unsupported)
    }

    /// Gives a request a host copy to send, where neither way suits its device buffer: in a short
    /// message, an active message or a scatter list.
    #[cold]
    pub(super) fn copy_to_host(&mut self, request: &mut Request) {
        let buffer = &request.buffer;
        let wanted = match request.operation {
            Operation::Send => buffer.is_list() || buffer.len() < RENDEZVOUS_FROM,
            Operation::Put => buffer.is_list(),
            operation => operation == Operation::ActiveMessage,
        };
        if !wanted {
            return;
        }
        self.tallies.staged += 1;
        match buffer.read_all() {
            Ok(copy) => {
                let original = std::mem::replace(&mut request.buffer, copy.into());
                request.device.get_or_insert_default().original = Some(original);
            }
            Err(error) => (request.result, request.step) = (Err(error), super::request::Step::Done),
        }
    }

    fn stager(&mut self, memory_type: MemoryType) -> Result<Rc<Stager>> {
        if let Some(stager) = &self.devices.stager {
            return Ok(Rc::clone(stager));
        }
        let copier = self
            .context
            .0
            .resources
            .iter()
            .find(|it| it.stages(memory_type));
        let md = &copier.ok_or(Error::Unsupported)?.md;
        let stager = Stager::open(self.context.transports(), md).map_err(pipe::report)?;
        Ok(Rc::clone(self.devices.stager.insert(Rc::new(stager))))
    }
}
