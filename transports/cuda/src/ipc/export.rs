//! The exporter's side: labels for regions, and memory that must wait for its importers.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex},
};

use slab::Slab;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::{Access, Error, Memory, MemoryType, Result, SetupError, transport::Registration};
use zerocopy::{IntoBytes, little_endian::U64};

use super::{
    address::{IfaceAddress, file_name},
    ledger::{Export, LABELS, Ledger, Pass, Subject},
};
use crate::{
    Cuda,
    driver::{Runtime, api::output, lock},
    memory::address_of,
    queue::Place,
};

/// A memory domain's ledger, with the record of which labels are taken.
pub(super) struct Exports {
    ledger: Ledger,
    file: OwnedFd,
    name: u64,
    labels: Mutex<Slab<()>>,
}

/// A label that was published. Its index is free again once this is dropped.
pub(super) struct Published {
    exports: Arc<Exports>,
    pass: Pass,
}

impl Published {
    fn withdraw(&self) {
        self.exports.ledger.withdraw(self.pass[0]);
    }

    fn is_claimed(&self) -> bool {
        self.exports.ledger.is_claimed(Subject::Label(self.pass[0]))
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.withdraw();
        lock(&self.exports.labels).remove(self.pass[0] as usize);
    }
}

impl Exports {
    pub(super) fn create() -> Result<Arc<Self>, SetupError> {
        let name = random_secret()?;
        let (ledger, file) = Ledger::create(&file_name(name))?;
        let labels = Mutex::default();
        Ok(Arc::new(Self {
            ledger,
            file,
            name,
            labels,
        }))
    }

    fn publish(self: &Arc<Self>, export: &Export) -> Result<Published, SetupError> {
        let secret = random_secret()?;
        let mut labels = lock(&self.labels);
        if labels.len() == LABELS {
            let message = format!("cuda_ipc has {LABELS} regions already; use fewer, larger ones");
            return Err(SetupError::new(Error::LimitReached, message));
        }
        let (exports, pass) = (Arc::clone(self), [labels.insert(()) as u64, secret]);
        self.ledger.publish(pass, export);
        Ok(Published { exports, pass })
    }

    /// An address for a new interface. Peers see that close when the label is dropped.
    pub(super) fn announce(self: &Arc<Self>) -> Result<(IfaceAddress, Published), SetupError> {
        let label = self.publish(&Export::default())?;
        let address = IfaceAddress::here(self.file.as_fd(), self.name, label.pass)?;
        Ok((address, label))
    }

    pub(super) fn export(
        self: &Arc<Self>,
        runtime: &'static Runtime,
        memory: &Memory,
        access: Access,
    ) -> Result<Exported, SetupError> {
        let refuse = |what: &str| {
            let message = format!("cuda_ipc cannot export {what}");
            Err(SetupError::new(Error::Unsupported, message))
        };
        if memory.memory_type() != MemoryType::Cuda {
            return refuse("host memory; use `shm` for that");
        }
        let address = address_of(memory.as_ptr());
        let facts = Cuda(runtime).locate(address)?;
        if !facts.exportable || !facts.covers(address, memory.len()) {
            return refuse("managed, pooled or mapped memory; allocate it with cudaMalloc");
        }
        let handle = runtime.enter(facts.gpu).and_then(|_entered| {
            // SAFETY: the call stores one handle.
            output(|handle| unsafe { (runtime.api.export)(handle, facts.base) })
        });
        let label = self.publish(&Export {
            access: access.bits().into(),
            len: memory.len() as u64,
            offset: address - facts.base,
            base: facts.base,
            buffer: facts.buffer,
            gpu_uuid: runtime.gpus()[facts.gpu].uuid,
            handle: handle.map_err(|status| runtime.api.error("export device memory", status))?,
        })?;
        *lock(&runtime.retired.exported)
            .entry(facts.buffer)
            .or_default() += 1;
        Ok(Exported {
            runtime,
            gpu: facts.gpu,
            pass: label.pass,
            retiree: Some(Retiree {
                runtime,
                exports: Arc::clone(self),
                label: Some(label),
                buffer: facts.buffer,
                _memory: memory.clone(),
            }),
        })
    }
}

/// The registration of an exported region.
pub(super) struct Exported {
    runtime: &'static Runtime,
    gpu: usize,
    pass: Pass,
    /// `None` once it has retired.
    retiree: Option<Retiree>,
}

// SAFETY: importers check the label's rights, and claim it for as long as a copy runs. Revoking
// succeeds only with no claim left. Device memory is exposed, and stays allocated while claimed.
unsafe impl Registration for Exported {
    fn local_key(&self) -> u64 {
        Place::Gpu(self.gpu).to_bits()
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        key.extend(self.pass.map(U64::new).as_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        if self.retiree.as_mut().is_some_and(Retiree::is_being_copied) {
            return Err(Error::Busy);
        }
        self.abandon()
    }

    fn abandon(&mut self) -> Result<()> {
        if let Some(retiree) = self.retiree.take() {
            self.runtime.retired.add(retiree);
        }
        Ok(())
    }
}

/// Keeps an allocation while importers copy it or have it mapped.
struct Retiree {
    runtime: &'static Runtime,
    exports: Arc<Exports>,
    /// `None` once no copy can use it.
    label: Option<Published>,
    buffer: u64,
    _memory: Memory,
}

impl Retiree {
    /// Refuses new copies, and tells whether earlier ones still run.
    fn is_being_copied(&mut self) -> bool {
        self.label.take_if(|label| {
            label.withdraw();
            !label.is_claimed()
        });
        self.label.is_some()
    }

    fn is_mapped(&self) -> bool {
        self.exports.ledger.is_claimed(Subject::Buffer(self.buffer))
    }
}

impl Drop for Retiree {
    fn drop(&mut self) {
        let mut exported = lock(&self.runtime.retired.exported);
        let count = exported.get_mut(&self.buffer).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            exported.remove(&self.buffer);
        }
    }
}

/// The process's memory that only importers still need. It outlives memory domains.
#[derive(Default)]
pub(crate) struct Retired {
    waiting: Mutex<Vec<Retiree>>,
    /// How many retirees each allocation has: waiting here, or still in a registration.
    exported: Mutex<HashMap<u64, usize>>,
}

impl Retired {
    fn add(&self, mut new: Retiree) {
        let copied = new.is_being_copied();
        let mut retired = lock(&self.waiting);
        // A buffer that is sent again and again needs keeping only once.
        let keeps_it =
            |old: &Retiree| old.buffer == new.buffer && Arc::ptr_eq(&old.exports, &new.exports);
        if copied || !retired.iter().any(keeps_it) && new.is_mapped() {
            retired.push(new);
        }
    }

    pub(crate) fn is_exported(&self, buffer: u64) -> bool {
        self.release_unclaimed();
        lock(&self.exported).contains_key(&buffer)
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.waiting).is_empty()
    }

    pub(crate) fn release_unclaimed(&self) {
        let unclaimed = |old: &mut Retiree| !old.is_being_copied() && !old.is_mapped();
        // Freeing waits for the GPU, so it comes after the lock.
        let released: Vec<_> = lock(&self.waiting).extract_if(.., unclaimed).collect();
        drop(released);
    }
}
