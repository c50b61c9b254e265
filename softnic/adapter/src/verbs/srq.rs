//! Creating shared receive queues.

use std::sync::{Arc, Mutex};

use ucrux_rdma_core_sys::*;

use super::domain::Domain;
use super::handle::{Handle, Object};
use super::post::Receiver;
use super::{object, status};
use crate::card::receive_queue::{MAX_STRIDE, ReceiveQueue, ReceiveRing};
use crate::locked::Charge;
use crate::memory::QueueMemory;
use crate::os::Errno;
use crate::report::{Name, Violation, ensure};

pub(super) const MAX_ENTRIES: u32 = 1 << 15;

pub(super) struct Srq {
    pub(super) number: u32,
    pub(super) receiver: Arc<Mutex<Receiver>>,
    domain: Arc<Handle<Domain>>,
    _charge: Charge,
}

impl Object for Srq {
    type Raw = ibv_srq;
}

/// The entry count and stride that hold `requests` receives of `buffers` buffers each.
pub(super) fn shape(
    requests: u32,
    buffers: u32,
    is_linked: bool,
) -> Result<(u32, usize), Violation> {
    let most = MAX_ENTRIES - u32::from(is_linked);
    let stride = (16 * (buffers.max(1) as usize + usize::from(is_linked))).next_power_of_two();
    ensure!(
        (1..=most).contains(&requests),
        "max_wr",
        "{requests} receives is not 1 to {most}"
    );
    ensure!(
        stride <= MAX_STRIDE,
        "max_sge",
        "{buffers} buffers do not fit in an entry"
    );
    Ok((
        (requests + u32::from(is_linked)).next_power_of_two(),
        stride,
    ))
}

pub(super) fn ring(
    (count, stride): (u32, usize),
    record: Arc<QueueMemory>,
    is_linked: bool,
) -> Result<ReceiveRing, Errno> {
    let entries = QueueMemory::new(count as usize * stride)?;
    Ok(ReceiveRing {
        entries,
        record,
        count,
        stride,
        is_linked,
    })
}

pub(super) unsafe extern "C" fn create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the verb's contract.
    let (domain, init) = unsafe { (Handle::<Domain>::share(pd), &mut *init) };
    object(|| {
        let context = domain.context.clone();
        let shape = shape(init.attr.max_wr, init.attr.max_sge, true);
        let shape = shape.map_err(|violation| context.refuse("ibv_create_srq", violation))?;
        let _charge = context.device.lock_pages(0, shape.0 as usize * shape.1)?;
        let ring = ring(shape, QueueMemory::new(8)?, true)?;
        for index in 1..ring.count as u16 {
            ring.set_link(index - 1, index);
        }
        init.attr.max_wr = ring.count - 1;
        let mut card = context.device.card()?;
        let number = card.next_number();
        let queue = ReceiveQueue::new(context.owner, domain.number, ring.clone());
        card.shared.shared_queues.insert(number, queue);
        let (srq_context, handle) = (init.srq_context, number);
        let raw = ibv_srq {
            context: context.ibv(),
            srq_context,
            pd,
            handle,
            ..Default::default()
        };
        let receiver = Arc::new(Mutex::new(Receiver::new(ring)));
        Ok(Handle::new(
            raw,
            Srq {
                number,
                receiver,
                domain,
                _charge,
            },
        )
        .publish())
    })
}

pub(super) unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> i32 {
    // SAFETY: the verb's contract.
    let srq = unsafe { Handle::<Srq>::share(srq) };
    status(|| {
        let context = srq.domain.context.clone();
        let mut card = context.device.card()?;
        context.check_unused(Name("srq", srq.number), &srq)?;
        card.shared.shared_queues.remove(&srq.number);
        // SAFETY: the verb's contract.
        unsafe { srq.release() };
        Ok(())
    })
}
