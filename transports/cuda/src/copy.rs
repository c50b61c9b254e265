//! The transport `cuda_copy`.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use slab::Slab;
use ucrux_config::{Config, Group, Settings};
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{
    Access, Attributes, Capabilities, Device, Error, Memory, Remote, Result, SetupError,
    transport::{
        EndpointId, Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Reader, Registration, Setup,
        Transport,
    },
};
use zerocopy::{IntoBytes, little_endian::U64};

use crate::{
    domain::{CudaSettings, Domain, Prepared},
    driver::{Source, lock},
    iface::Driver,
    memory::address_of,
    peers::{Peers, Reached},
};

/// The transport `cuda_copy`, on the device `cuda`: puts and gets between any of this process's
/// host and device memory. An interface reaches only itself.
///
/// Registering host memory pins it.
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaCopy(pub(crate) Source);

impl CudaCopy {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same for a library that cannot know whether its program will use a GPU. Opening it does
    /// not start the driver, and so succeeds without a GPU; the program or the first copy starts it.
    pub fn on_demand() -> Self {
        Self(Source::OnDemand)
    }
}

impl Transport for CudaCopy {
    fn name(&self) -> &'static str {
        "cuda_copy"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["cuda"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![CudaSettings::GROUP]
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        self.0.devices(config)
    }

    fn open(&self, _: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(CopyDomain {
            domain: Domain::open(self.0, setup)?,
            targets: Targets::default(),
        }))
    }
}

/// A region that keys open. Each copy in flight holds it.
struct Target {
    prepared: Prepared,
    memory: Memory,
    secret: u64,
    access: Access,
}

type Targets = Arc<Mutex<Slab<Arc<Target>>>>;

struct CopyDomain {
    domain: Domain,
    targets: Targets,
}

// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for CopyDomain {
    fn attributes(&self) -> Attributes {
        Domain::attributes(Capabilities::empty(), 25e9)
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        let prepared = self.domain.prepare(memory)?;
        if access.is_empty() {
            return Ok(Box::new(prepared));
        }
        let target = Arc::new(Target {
            prepared,
            memory: memory.clone(),
            secret: random_secret()?,
            access,
        });
        Ok(Box::new(Listed {
            slot: lock(&self.targets).insert(Arc::clone(&target)),
            targets: Some(Arc::clone(&self.targets)),
            target,
        }))
    }

    fn register_cached(
        &self,
        memory: &Memory,
        access: Access,
        _: bool,
    ) -> Result<Box<dyn Registration>, SetupError> {
        match access.is_empty() {
            true => Ok(Box::new(self.domain.prepare_once(memory)?)),
            false => self.register(memory, access),
        }
    }

    fn allocate(
        &self,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        let memory = self.domain.allocate(len)?;
        self.register(&memory, access).map(|done| (memory, done))
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        let itself = Itself {
            identity: random_secret()?,
            targets: Arc::clone(&self.targets),
        };
        Ok(Box::new(Driver::new(&self.domain, itself, host)))
    }
}

struct Listed {
    target: Arc<Target>,
    /// `None` once it is out of the table.
    targets: Option<Targets>,
    slot: usize,
}

// SAFETY: copies check the rights, and hold the target. Revoking waits for those to end. After
// abandoning, they still hold the memory, which therefore lends no slice.
unsafe impl Registration for Listed {
    fn local_key(&self) -> u64 {
        self.target.prepared.local_key()
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        let words = [self.slot as u64, self.target.secret];
        key.extend(words.map(U64::new).as_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        self.abandon()?;
        Arc::get_mut(&mut self.target).map(drop).ok_or(Error::Busy)
    }

    fn abandon(&mut self) -> Result<()> {
        if let Some(targets) = self.targets.take() {
            lock(&targets).remove(self.slot);
        }
        Ok(())
    }
}

struct Itself {
    identity: u64,
    targets: Targets,
}

// SAFETY: the hold keeps the memory and its pin, and makes revoking wait.
unsafe impl Peers for Itself {
    type Hold = Arc<Target>;

    fn pack_address(&self, address: &mut Vec<u8>) {
        address.extend(self.identity.to_le_bytes());
    }

    fn check_reachable(&self, mut peer: Reader<'_>) -> Result<(), SetupError> {
        let identity = peer.u64()?;
        peer.finish()?;
        let advice = "`cuda_copy` reaches only the interface itself; use `cuda_ipc` for any other";
        let is_own = (identity == self.identity).then_some(());
        is_own.ok_or_else(|| SetupError::new(Error::Unreachable, advice))
    }

    fn connect(&mut self, _: EndpointId, peer: Reader<'_>) -> Result<(), SetupError> {
        self.check_reachable(peer)
    }

    fn reach(
        &mut self,
        _: EndpointId,
        remote: Remote<'_>,
        right: Access,
        _: Option<usize>,
    ) -> Result<Reached<Arc<Target>>> {
        let [slot, secret] = remote.key_words();
        let listed = lock(&self.targets).get(slot as usize).cloned();
        let target = listed.filter(|target| target.secret == secret);
        let target = target.ok_or(Error::InvalidKey)?;
        if !target.access.contains(right) {
            return Err(Error::AccessDenied);
        }
        let room = target.memory.len().checked_sub(remote.offset());
        Ok(Reached {
            room: room.ok_or(Error::OutOfRange)?,
            address: address_of(target.memory.as_ptr()) + remote.offset() as u64,
            place: target.prepared.place,
            hold: target,
        })
    }
}
