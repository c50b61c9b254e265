//! Protection and thread domains, and the keys and address handles inside them.

use std::ffi::c_void;
use std::sync::Arc;

use ucrux_rdma_core_sys::*;

use super::context::{self, SharedContext};
use super::handle::{Handle, Object};
use super::{object, status};
use crate::address::VECTOR_LEN;
use crate::card::REGISTER_HALF;
use crate::card::keys::Region;
use crate::dma_buf::Attachment;
use crate::locked::{Charge, PAGE};
use crate::memory::{Dma, QueueMemory};
use crate::os::{self, EFAULT, EINVAL, EOPNOTSUPP, Errno};
use crate::pinned::Pinned;
use crate::report::{Name, Violation};

/// A protection domain, or a parent domain that pairs one with a thread domain.
pub(super) struct Domain {
    pub(super) context: SharedContext,
    pub(super) number: u32,
    thread: Option<Arc<Handle<ThreadDomain>>>,
    _protection: Option<Arc<Handle<Domain>>>,
}

impl Object for Domain {
    type Raw = ibv_pd;
}

impl Domain {
    /// The doorbell register for a new queue pair: its thread domain's, or one of its own.
    pub(super) fn register(&self) -> Result<Arc<QueueMemory>, Errno> {
        self.thread
            .as_ref()
            .map_or_else(new_register, |thread| Ok(thread.register.clone()))
    }
}

fn new_register() -> Result<Arc<QueueMemory>, Errno> {
    QueueMemory::new(2 * REGISTER_HALF)
}

struct ThreadDomain {
    context: SharedContext,
    register: Arc<QueueMemory>,
}

impl Object for ThreadDomain {
    type Raw = ibv_td;
}

pub(super) struct Registration {
    domain: Arc<Handle<Domain>>,
    pub(super) key: u32,
    _charge: Option<Charge>,
}

impl Object for Registration {
    type Raw = ibv_mr;
}

pub(super) struct AddressHandle {
    pub(super) vector: Arc<QueueMemory>,
    _domain: Arc<Handle<Domain>>,
}

impl Object for AddressHandle {
    type Raw = ibv_ah;
}

fn publish_domain(domain: Domain) -> *mut ibv_pd {
    Handle::new(
        ibv_pd {
            context: domain.context.ibv(),
            handle: domain.number,
        },
        domain,
    )
    .publish()
}

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the verb's contract.
    let context = unsafe { context::share(context) };
    object(|| {
        let number = context.device.card()?.next_number();
        Ok(publish_domain(Domain {
            context,
            number,
            thread: None,
            _protection: None,
        }))
    })
}

pub(super) unsafe extern "C" fn alloc_parent_domain(
    _: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the verb's contract.
    let (protection, thread, extras) = unsafe {
        let protection = Handle::<Domain>::share_optional((*attr).pd);
        (
            protection,
            Handle::share_optional((*attr).td),
            (*attr).comp_mask,
        )
    };
    object(|| {
        let protection = protection.ok_or(EINVAL)?;
        if extras != 0 {
            return Err(EOPNOTSUPP);
        }
        let (context, number) = (protection.context.clone(), protection.number);
        Ok(publish_domain(Domain {
            context,
            number,
            thread,
            _protection: Some(protection),
        }))
    })
}

pub(super) unsafe extern "C" fn dealloc_pd(domain: *mut ibv_pd) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let domain = Handle::<Domain>::share(domain);
        // A forked child could not destroy what depends on it, which is no fault of the program's.
        drop(domain.context.device.card()?);
        domain
            .context
            .check_unused(Name("pd", domain.number), &domain)?;
        domain.release();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn alloc_td(
    raw: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: the verb's contract.
    let (context, extras) = unsafe { (context::share(raw), (*attr).comp_mask) };
    object(|| {
        let register = if extras == 0 {
            new_register()?
        } else {
            return Err(EINVAL);
        };
        Ok(Handle::new(ibv_td { context: raw }, ThreadDomain { context, register }).publish())
    })
}

pub(super) unsafe extern "C" fn dealloc_td(thread: *mut ibv_td) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let thread = Handle::<ThreadDomain>::share(thread);
        drop(thread.context.device.card()?);
        thread.context.check_unused("thread domain", &thread)?;
        thread.release();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn reg_mr(
    domain: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    rights: u32,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    unsafe { reg_mr_iova2(domain, start, length, start.addr() as u64, rights) }
}

pub(super) unsafe extern "C" fn reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    base: u64,
    rights: u32,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    let domain = unsafe { Handle::<Domain>::share(pd) };
    object(|| {
        let context = domain.context.clone();
        let start = addr.expose_provenance();
        // As in Linux, since a window could allow writes.
        let writable = rights & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0;
        check_region(&context, length, rights)?;
        let is_locked = rights & IBV_ACCESS_ON_DEMAND == 0;
        if !is_locked && !context.port.model.has_odp {
            return Err(EOPNOTSUPP);
        } else if is_locked && !os::could_pin(start, length, writable) {
            return Err(EFAULT);
        }
        let charge = is_locked.then(|| context.device.lock_pages(start, length));
        let charge = charge.transpose()?;
        let mut pinned = None;
        if is_locked && context.port.model.pins {
            let table = context.device.card()?.shared.pin_table()?;
            // SAFETY: the program gives the card these pages, for as long as the key exists.
            pinned = match unsafe { Pinned::new(&table, start, length) } {
                // io_uring pins only pages that can be written.
                Err(EFAULT) if !writable => None,
                outcome => Some(outcome?),
            };
        }
        // SAFETY: the program gives the card these addresses, which it uses only while the key
        // exists and with the rights given here.
        let memory = unsafe { Dma::new(start, length) }.with_pages(pinned);
        publish_region(domain, (addr, base), memory, rights, charge)
    })
}

pub(super) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    base: u64,
    descriptor: i32,
    rights: u32,
) -> *mut ibv_mr {
    // SAFETY: the verb's contract.
    let domain = unsafe { Handle::<Domain>::share(pd) };
    object(|| {
        let context = &domain.context;
        if !context.port.model.has_dma_buf {
            return Err(EOPNOTSUPP);
        }
        check_region(context, length, rights)?;
        if offset % PAGE as u64 != base % PAGE as u64 {
            let violation = Violation::new("iova", "it must lie in its page as the offset does");
            return Err(context.refuse("ibv_reg_dmabuf_mr", violation));
        }
        let end = length.checked_add(offset as usize).ok_or(EINVAL)?;
        // SAFETY: the verb's contract.
        let whole = Dma::of_dma_buf(unsafe { Attachment::new(descriptor, end) }?);
        let memory = whole.part(offset, length).ok_or(EINVAL)?;
        let addr = std::ptr::without_provenance_mut(offset as usize);
        publish_region(domain, (addr, base), memory, rights, None)
    })
}

fn check_region(context: &SharedContext, length: usize, rights: u32) -> Result<(), Errno> {
    const REMOTE_CHANGE: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    const SUPPORTED: u32 = IBV_ACCESS_LOCAL_WRITE
        | IBV_ACCESS_REMOTE_READ
        | REMOTE_CHANGE
        | IBV_ACCESS_MW_BIND
        | IBV_ACCESS_ON_DEMAND
        | IBV_ACCESS_HUGETLB
        | IBV_ACCESS_OPTIONAL_RANGE;
    let refuse = |field, rule| Err(context.refuse("ibv_reg_mr", Violation::new(field, rule)));
    if rights & !SUPPORTED != 0 {
        Err(EOPNOTSUPP)
    } else if rights & REMOTE_CHANGE != 0 && rights & IBV_ACCESS_LOCAL_WRITE == 0 {
        refuse("access", "remote write and atomic rights need local write")
    } else if length == 0 {
        refuse("length", "an empty range cannot be registered")
    } else {
        Ok(())
    }
}

/// Gives `memory` a key. Work requests name its first byte `base`.
fn publish_region(
    domain: Arc<Handle<Domain>>,
    (addr, base): (*mut c_void, u64),
    memory: Dma,
    rights: u32,
    _charge: Option<Charge>,
) -> Result<*mut ibv_mr, Errno> {
    let (context, length) = (domain.context.clone(), memory.len());
    let region = Region {
        owner: context.owner,
        domain: domain.number,
        base,
        memory,
        rights,
    };
    let shared = &mut context.device.card()?.shared;
    let key = shared.keys.insert(region, &mut shared.random);
    let raw = ibv_mr {
        context: context.ibv(),
        pd: domain.raw(),
        addr,
        length,
        handle: key,
        lkey: key,
        rkey: key,
    };
    let registration = Registration {
        domain,
        key,
        _charge,
    };
    Ok(Handle::new(raw, registration).publish())
}

pub(super) unsafe extern "C" fn dereg_mr(registration: *mut ibv_mr) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let registration = Handle::<Registration>::share(registration);
        let context = &registration.domain.context;
        // A forked child could not unbind the windows.
        drop(context.device.card()?);
        context.check_unused(Name("mr", registration.key), &registration)?;
        context.device.card()?.shared.remove_key(registration.key);
        registration.release();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the verb's contract.
    let (domain, attr) = unsafe { (Handle::<Domain>::share(pd), &*attr) };
    object(|| {
        let context = &domain.context;
        context.device.card()?.shared.usage.resolutions += 1;
        context
            .port
            .check_source(attr)
            .map_err(|violation| context.refuse("ibv_create_ah", violation))?;
        let vector = QueueMemory::new(VECTOR_LEN)?;
        vector.write(0, &context.port.vector(attr)?);
        let raw = ibv_ah {
            context: context.ibv(),
            pd,
            handle: 0,
        };
        Ok(Handle::new(
            raw,
            AddressHandle {
                vector,
                _domain: domain,
            },
        )
        .publish())
    })
}

pub(super) unsafe extern "C" fn destroy_ah(handle: *mut ibv_ah) -> i32 {
    // SAFETY: the verb's contract.
    unsafe { Handle::<AddressHandle>::share(handle).release() };
    0
}
