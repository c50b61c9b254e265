//! What a key opens through one endpoint, beyond what it does through any.
#![allow(unsafe_code)]

use std::ptr;

use crate::{EndpointRef, Error, RemoteKey, SetupError};

impl EndpointRef {
    /// Adds to the key's [capabilities](RemoteKey::capabilities) what works only between some
    /// processes. On shm, those are puts, gets and lists on registered memory. It also maps the
    /// region now if accesses will need that, and so tells whether they can.
    ///
    /// # Errors
    ///
    /// `Unsupported`, with the reason, if the system refuses them. The key stays as it was.
    pub fn extend_key(&self, key: &mut RemoteKey) -> Result<(), SetupError> {
        self.state().ensure_alive()?;
        key.check_domain(&self.iface.md)?;
        if let Some(memory) = self.iface.driver()?.mapped_memory() {
            key.support(memory.reach(self.id, key.at(0))?);
            if let Some(region) = memory.attach(self.id, key.at(0)) {
                key.attach(region);
            }
        }
        Ok(())
    }

    /// The peer's region itself, mapped into this process for as long as `key` lives. It must be
    /// allocated or [a file's](crate::Memory::map_file), and grant `READ`.
    ///
    /// # Errors
    ///
    /// `Unsupported` if this transport cannot map it, and `NoResource` while connecting.
    ///
    /// # Safety
    ///
    /// Nothing checks accesses through the pointer. They must keep to the region's rights, end
    /// before its owner revokes or drops it, and allow for other processes' accesses.
    pub unsafe fn key_pointer(&self, key: &RemoteKey) -> Result<*mut [u8], SetupError> {
        self.state().ensure_alive()?;
        key.check_domain(&self.iface.md)?;
        let region = match key.mapped.get() {
            Some(region) => region,
            None => {
                let mut driver = self.iface.driver()?;
                let memory = driver.mapped_memory().ok_or(Error::Unsupported)?;
                let region = memory.map(self.id, key.at(0))?;
                key.mapped.get_or_init(|| region)
            }
        };
        let start = ptr::with_exposed_provenance_mut(region.bytes.start);
        Ok(ptr::slice_from_raw_parts_mut(start, region.bytes.len()))
    }
}
