//! Creating and arming completion queues, and their channels.

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use ucrux_mlx5_sys::{MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, mlx5dv_cq_init_attr};
use ucrux_rdma_core_sys::*;

use super::context::{self, SharedContext};
use super::handle::{Handle, Object};
use super::poll::Poller;
use super::{minus_one, object, status};
use crate::card::completion::{
    ARM_DOORBELL, ARM_SLOT, ARM_SOLICITED, CompletionQueue, CompletionRing, INDEX_MASK,
};
use crate::events::{EventQueue, Notifier};
use crate::lock;
use crate::locked::Charge;
use crate::os::{EOPNOTSUPP, Errno};
use crate::report::{Name, Violation, ensure};

pub(super) const MAX_ENTRIES: u32 = (1 << 22) - 1;

struct Channel {
    context: SharedContext,
    events: Arc<EventQueue>,
}

impl Object for Channel {
    type Raw = ibv_comp_channel;
}

pub(super) struct Cq {
    pub(super) context: SharedContext,
    pub(super) number: u32,
    pub(super) ring: CompletionRing,
    pub(super) poller: Mutex<Poller>,
    channel: Option<Arc<Handle<Channel>>>,
    user_data: usize,
    events_read: AtomicU32,
    _charge: Charge,
}

/// Room for the `ibv_cq_ex` that callers of the extended constructors take this for.
#[repr(C)]
pub(super) struct RawCq(ibv_cq, [usize; 32]);

impl Object for Cq {
    type Raw = RawCq;
}

pub(super) unsafe extern "C" fn create_comp_channel(
    raw: *mut ibv_context,
) -> *mut ibv_comp_channel {
    // SAFETY: the verb's contract.
    let context = unsafe { context::share(raw) };
    object(|| {
        let events = EventQueue::new()?;
        let raw = ibv_comp_channel {
            context: raw,
            fd: events.fd(),
            refcnt: 0,
        };
        Ok(Handle::new(raw, Channel { context, events }).publish())
    })
}

pub(super) unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let channel = Handle::<Channel>::share(channel);
        drop(channel.context.device.card()?);
        channel
            .context
            .check_unused("completion channel", &channel)?;
        channel.release();
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    entries: i32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: i32,
) -> *mut ibv_cq {
    let (cqe, comp_vector) = (entries as u32, vector as u32);
    let mut attr = ibv_cq_init_attr_ex {
        cqe,
        cq_context,
        channel,
        comp_vector,
        ..Default::default()
    };
    // SAFETY: the verb's contract.
    unsafe { create_cq_ex(context, &mut attr) }
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    // SAFETY: the verb's contract.
    unsafe { create_direct_cq(context, attr, null_mut()) }
}

pub(super) unsafe extern "C" fn create_direct_cq(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    direct: *mut mlx5dv_cq_init_attr,
) -> *mut ibv_cq {
    // SAFETY: the verb's contract.
    let (context, attr, direct, channel) = unsafe {
        (
            context::share(context),
            &*attr,
            direct.as_ref(),
            Handle::share_optional((*attr).channel),
        )
    };
    object(|| {
        let direct = direct.filter(|direct| direct.comp_mask != 0);
        if direct.is_some_and(|direct| direct.comp_mask != MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE)
            || attr.wc_flags & !IBV_WC_STANDARD_FLAGS != 0
        {
            return Err(EOPNOTSUPP);
        }
        let stride = direct.map_or(64, |direct| direct.cqe_size);
        check(attr, stride).map_err(|violation| context.refuse("create_cq", violation))?;
        create(context, attr, stride, channel)
    })
}

fn check(attr: &ibv_cq_init_attr_ex, stride: u16) -> Result<(), Violation> {
    let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
    ensure!(
        (1..=MAX_ENTRIES).contains(&attr.cqe),
        "cqe",
        "{} is not 1 to {MAX_ENTRIES}",
        attr.cqe
    );
    ensure!(
        stride == 64 || stride == 128,
        "cqe_size",
        "{stride} is neither 64 nor 128"
    );
    ensure!(
        attr.comp_vector == 0,
        "comp_vector",
        "must be below num_comp_vectors, which is 1"
    );
    ensure!(
        attr.comp_mask & !known == 0,
        "comp_mask",
        "{:#x} has unknown bits",
        attr.comp_mask
    );
    Ok(())
}

fn create(
    context: SharedContext,
    attr: &ibv_cq_init_attr_ex,
    stride: u16,
    channel: Option<Arc<Handle<Channel>>>,
) -> Result<*mut ibv_cq, Errno> {
    let count = (attr.cqe + 1).next_power_of_two();
    let _charge = (context.device).lock_pages(0, count as usize * usize::from(stride))?;
    let ring = CompletionRing::new(count, stride.into())?;
    let mut card = context.device.card()?;
    let number = card.next_number();
    let raw = ibv_cq {
        context: context.ibv(),
        channel: attr.channel,
        cq_context: attr.cq_context,
        handle: number,
        cqe: ring.count as i32 - 1,
        ..Default::default()
    };
    let state = Cq {
        context: context.clone(),
        number,
        ring: ring.clone(),
        poller: Mutex::default(),
        channel,
        user_data: attr.cq_context.expose_provenance(),
        events_read: AtomicU32::new(0),
        _charge,
    };
    let cq = Handle::new(RawCq(raw, [0; 32]), state);
    let errors = context.notifier(cq.raw());
    let notifier = |channel: &Arc<Handle<Channel>>| Notifier {
        queue: channel.events.clone(),
        ..errors
    };
    let channel = cq.channel.as_ref().map(notifier);
    let ignores_overrun = attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
        && attr.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0;
    let queue = CompletionQueue::new(
        context.owner,
        number,
        ring,
        ignores_overrun,
        channel,
        errors,
    );
    card.shared.completion_queues.insert(number, queue);
    Ok(cq.publish().cast())
}

pub(super) unsafe extern "C" fn destroy_cq(raw: *mut ibv_cq) -> i32 {
    // SAFETY: the verb's contract.
    let cq = unsafe { Handle::<Cq>::share(raw.cast()) };
    status(|| {
        let (context, name) = (&cq.context, Name("cq", cq.number));
        let mut card = context.device.card()?;
        context.check_unused(name, &cq)?;
        card.shared.completion_queues.remove(&cq.number);
        drop(card);
        for events in cq
            .channel
            .iter()
            .map(|channel| &channel.events)
            .chain([&context.events])
        {
            if let Err(violation) = events.retire(raw.addr()) {
                context.refuse(name, violation);
            }
        }
        // SAFETY: the verb's contract.
        unsafe { cq.release() };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: i32) -> i32 {
    // SAFETY: the verb's contract.
    let cq = unsafe { Handle::<Cq>::borrow(cq.cast()) };
    let poller = lock(&cq.poller);
    let command = (cq.events_read.load(Ordering::Relaxed) & 3) << 28
        | if solicited_only == 0 {
            0
        } else {
            ARM_SOLICITED
        }
        | poller.consumed & INDEX_MASK;
    cq.ring.record.set_record(ARM_SLOT, command);
    cq.ring.register.ring(
        ARM_DOORBELL,
        u64::from(command) << 32 | u64::from(cq.number),
    );
    0
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    cq_out: *mut *mut ibv_cq,
    user_data: *mut *mut c_void,
) -> i32 {
    // SAFETY: the verb's contract; a queue outlives its unacknowledged events.
    minus_one(|| unsafe {
        let raw =
            ptr::with_exposed_provenance_mut(Handle::<Channel>::borrow(channel).events.read()?.0);
        let cq = Handle::<Cq>::borrow(raw);
        cq.events_read.fetch_add(1, Ordering::Relaxed);
        cq_out.write(raw.cast());
        user_data.write(ptr::with_exposed_provenance_mut(cq.user_data));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn ack_cq_events(raw: *mut ibv_cq, count: u32) {
    // SAFETY: the verb's contract.
    let cq = unsafe { Handle::<Cq>::share(raw.cast()) };
    let result = cq
        .channel
        .as_ref()
        .map(|channel| channel.events.acknowledge(raw.addr(), count));
    if let Some(Err(violation)) = result {
        cq.context.refuse(Name("cq", cq.number), violation);
    }
}
