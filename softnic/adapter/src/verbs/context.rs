//! Listing, opening and querying the device.

use std::fmt::Display;
use std::mem::offset_of;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use ucrux_rdma_core_sys::*;

use super::handle::{Handle, Object};
use super::{cq, domain, minus_one, object, poll, post, qp, qp_attributes, srq, status};
use crate::address::{GID_TABLE_LEN, PORT, Port};
use crate::card::{MAX_MESSAGE, MAX_READS, Owner};
use crate::device::{self, Device, copy_c_string};
use crate::events::{EventQueue, Notifier};
use crate::model::MAX_DEVICES;
use crate::os::{EBUSY, EINVAL, ENODATA, Errno};
use crate::report::Violation;

const MELLANOX: u32 = 0x02c9;
const PHYS_POLLING: u8 = 2;
const PHYS_LINK_UP: u8 = 5;

/// A null ends it.
type DeviceList = [*mut ibv_device; MAX_DEVICES + 1];

pub(super) struct Context {
    pub(super) device: Arc<Device>,
    pub(super) owner: Owner,
    pub(super) port: Port,
    pub(super) events: Arc<EventQueue>,
}

impl Object for Context {
    type Raw = verbs_context;
}

pub(super) type SharedContext = Arc<Handle<Context>>;

/// # Safety
/// `raw` is an open context of this crate's.
pub(super) unsafe fn share(raw: *mut ibv_context) -> SharedContext {
    // SAFETY: the caller's contract; programs hold the end of the published structure.
    unsafe { Handle::share(raw.byte_sub(offset_of!(verbs_context, context)).cast()) }
}

/// The limit that stands for `RLIMIT_MEMLOCK`.
///
/// # Safety
/// `raw` is an open context of this crate's.
#[cfg(feature = "emulator")]
pub(crate) unsafe fn lockable_memory(raw: *mut ibv_context) -> Option<usize> {
    // SAFETY: the caller's contract.
    let context = unsafe { share(raw) };
    crate::lock(&context.device.card().ok()?.shared.locked).limit
}

impl Handle<Context> {
    pub(super) fn ibv(self: &Arc<Self>) -> *mut ibv_context {
        self.raw()
            .wrapping_byte_add(offset_of!(verbs_context, context))
            .cast()
    }
}

impl Context {
    /// Reports a violation, and returns the error that hardware gives for it.
    pub(super) fn refuse(&self, subject: impl Display, violation: Violation) -> Errno {
        self.device.report.violation(subject, violation);
        EINVAL
    }

    /// Refuses to destroy an object that others depend on.
    pub(super) fn check_unused<T: Object>(
        &self,
        subject: impl Display,
        object: &Arc<Handle<T>>,
    ) -> Result<(), Errno> {
        object.check_last_use().map_err(|violation| {
            self.refuse(subject, violation);
            EBUSY
        })
    }

    pub(super) fn notifier<T>(&self, object: *mut T) -> Notifier {
        Notifier {
            queue: self.events.clone(),
            object: object.expose_provenance(),
        }
    }
}

pub(super) unsafe extern "C" fn get_device_list(count: *mut i32) -> *mut *mut ibv_device {
    let devices = device::listed();
    // SAFETY: the verb's contract; the count is optional.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = devices.len() as i32;
    }
    // A threaded device lives as long as the process, and a stepped one as long as its fabric.
    let mut list: DeviceList = [null_mut(); MAX_DEVICES + 1];
    for (slot, device) in list.iter_mut().zip(&devices) {
        *slot = device.as_raw();
    }
    Box::into_raw(Box::new(list)).cast()
}

pub(super) unsafe extern "C" fn free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: the verb's contract; `get_device_list` made it from this type.
        drop(unsafe { Box::from_raw(list.cast::<DeviceList>()) });
    }
}

pub(super) unsafe extern "C" fn get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: the verb's contract; a `Device` starts with its C structure.
    unsafe { (*device.cast::<Device>()).guid.to_be() }
}

pub(super) extern "C" fn fork_init() -> i32 {
    0
}

pub(super) extern "C" fn advise_fork_range(_start: *mut std::ffi::c_void, _len: usize) -> i32 {
    0
}

/// Pages are pinned only on kernels that copy them for a child.
pub(super) extern "C" fn is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

pub(super) unsafe extern "C" fn open_device(raw: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the verb's contract; every listed device is the start of an `Arc<Device>`.
    let device = unsafe {
        Arc::increment_strong_count(raw.cast::<Device>());
        Arc::from_raw(raw.cast::<Device>())
    };
    object(|| {
        let events = EventQueue::new()?;
        let owner = device.card()?.next_number();
        if let Some(service) = &device.service {
            service.acquire(&device)?;
        }
        let port = device.card()?.shared.port;
        // In a port's event, its number stands where an object's address does in others.
        let (queue, object) = (events.clone(), PORT.into());
        device.card()?.add_owner(owner, Notifier { queue, object });
        let ops = ibv_context_ops {
            alloc_mw: Some(super::window::alloc_mw),
            bind_mw: Some(super::window::bind_mw),
            dealloc_mw: Some(super::window::dealloc_mw),
            poll_cq: Some(poll::poll_cq),
            req_notify_cq: Some(cq::req_notify_cq),
            post_srq_recv: Some(post::post_srq_recv),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            ..Default::default()
        };
        let raw = verbs_context {
            alloc_parent_domain: Some(domain::alloc_parent_domain),
            dealloc_td: Some(domain::dealloc_td),
            alloc_td: Some(domain::alloc_td),
            create_qp_ex: Some(qp::create_qp_ex),
            create_cq_ex: Some(cq::create_cq_ex),
            query_device_ex: port.model.has_odp.then_some(query_device_ex),
            sz: size_of::<verbs_context>(),
            context: ibv_context {
                device: raw,
                ops,
                cmd_fd: -1,
                async_fd: events.fd(),
                num_comp_vectors: 1,
                abi_compat: ptr::without_provenance_mut(usize::MAX),
                ..Default::default()
            },
            ..Default::default()
        };
        let context = Handle::new(
            raw,
            Context {
                device,
                owner,
                port,
                events,
            },
        );
        let ibv = context.ibv();
        context.publish();
        Ok(ibv)
    })
}

pub(super) unsafe extern "C" fn close_device(context: *mut ibv_context) -> i32 {
    // SAFETY: the verb's contract.
    let context = unsafe { share(context) };
    minus_one(|| {
        context.device.card()?.remove_owner(context.owner);
        if let Some(service) = &context.device.service {
            service.release();
        }
        // SAFETY: the verb's contract.
        unsafe { context.release() };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> i32 {
    // SAFETY: the verb's contract.
    let context = unsafe { share(context) };
    let (guid, model) = (context.device.guid.to_be(), context.port.model);
    let (many, reads) = (1 << 22, MAX_READS.into());
    let mut limits = ibv_device_attr {
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: MELLANOX,
        vendor_part_id: model.part_id(),
        max_qp: 1 << 17,
        max_qp_wr: qp_attributes::MAX_BLOCKS as i32,
        device_cap_flags: IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | (u32::from(model.has_windows) * IBV_DEVICE_MEM_WINDOW),
        max_mw: i32::from(model.has_windows) * many,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: many,
        max_cqe: cq::MAX_ENTRIES as i32,
        max_mr: many,
        max_pd: many,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads << 17,
        max_qp_init_rd_atom: reads,
        atomic_cap: IBV_ATOMIC_HCA,
        max_ah: i32::MAX,
        max_srq: many,
        max_srq_wr: srq::MAX_ENTRIES as i32 - 1,
        max_srq_sge: 31,
        max_pkeys: model.pkey_count(),
        local_ca_ack_delay: 16,
        phys_port_cnt: 1,
        ..Default::default()
    };
    copy_c_string(&mut limits.fw_ver, b"emulated");
    // SAFETY: the verb's contract.
    unsafe { attr.write(limits) };
    0
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _: *const u32,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> i32 {
    let mut known = ibv_device_attr_ex::default();
    // SAFETY: the verb's contract; the caller's structure has `size` bytes.
    unsafe {
        query_device(context, &mut known.orig_attr);
        known.odp_caps.general_caps = IBV_ODP_SUPPORT;
        known.odp_caps.rc_odp_caps = share(context).port.model.odp_operations();
        let attr = attr.cast::<u8>();
        attr.write_bytes(0, size);
        attr.copy_from((&raw const known).cast(), size.min(size_of_val(&known)));
    }
    0
}

/// # Safety
/// `context` is an open context of this crate's.
unsafe fn port(context: *mut ibv_context, number: u32) -> Result<Port, Errno> {
    // SAFETY: the caller's contract.
    (number == PORT.into())
        .then(|| unsafe { share(context) }.port)
        .ok_or(EINVAL)
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    number: u8,
    attr: *mut ibv_port_attr,
) -> i32 {
    status(|| {
        // SAFETY: the verb's contract.
        let port = unsafe { port(context, number.into()) }?;
        let (link_layer, port_cap_flags, flags, active_mtu) = match port.is_ethernet() {
            true => (
                IBV_LINK_LAYER_ETHERNET,
                IBV_PORT_IP_BASED_GIDS,
                IBV_QPF_GRH_REQUIRED,
                IBV_MTU_1024,
            ),
            false => (IBV_LINK_LAYER_INFINIBAND, 0, 0, IBV_MTU_4096),
        };
        // SAFETY: the verb's contract.
        let is_down = unsafe { share(context) }.device.card()?.shared.is_port_down;
        let (state, phys_state) = match is_down {
            true => (IBV_PORT_DOWN, PHYS_POLLING),
            false => (IBV_PORT_ACTIVE, PHYS_LINK_UP),
        };
        let (active_width, active_speed) = port.model.width_and_speed();
        let state = ibv_port_attr {
            state,
            max_mtu: IBV_MTU_4096,
            active_mtu,
            gid_tbl_len: GID_TABLE_LEN as i32,
            port_cap_flags,
            max_msg_sz: MAX_MESSAGE,
            pkey_tbl_len: port.model.pkey_count(),
            lid: port.lid(),
            sm_lid: port.lid().min(1),
            max_vl_num: 1,
            active_width,
            active_speed,
            phys_state,
            link_layer,
            flags,
            ..Default::default()
        };
        // SAFETY: the verb's contract.
        unsafe { attr.write(state) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_pkey(
    context: *mut ibv_context,
    number: u8,
    index: i32,
    key: *mut u16,
) -> i32 {
    // SAFETY: the verb's contract.
    minus_one(|| unsafe {
        let model = port(context, number.into())?.model;
        let table = &model.pkeys[..model.pkey_count().into()];
        key.write(table.get(index as usize).ok_or(EINVAL)?.to_be());
        Ok(())
    })
}

fn gid_entry(port: Port, gid_index: u32) -> Result<ibv_gid_entry, Errno> {
    let absent = if gid_index < GID_TABLE_LEN {
        ENODATA
    } else {
        EINVAL
    };
    let (gid, gid_type) = port.gid(gid_index).ok_or(absent)?;
    let gid = ibv_gid {
        raw: gid.to_be_bytes(),
    };
    Ok(ibv_gid_entry {
        gid,
        gid_index,
        port_num: PORT.into(),
        gid_type,
        ndev_ifindex: 0,
    })
}

pub(super) unsafe extern "C" fn query_gid(
    context: *mut ibv_context,
    number: u8,
    index: i32,
    gid: *mut ibv_gid,
) -> i32 {
    // SAFETY: the verb's contract.
    minus_one(|| unsafe {
        gid.write(
            match gid_entry(port(context, number.into())?, index as u32) {
                Err(ENODATA) => ibv_gid::default(),
                entry => entry?.gid,
            },
        );
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_gid_ex(
    context: *mut ibv_context,
    number: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> i32 {
    if flags != 0 || size < size_of::<ibv_gid_entry>() {
        return EINVAL;
    }
    // SAFETY: the verb's contract.
    status(|| unsafe { gid_entry(port(context, number)?, index).map(|found| entry.write(found)) })
}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> i32 {
    // SAFETY: the verb's contract.
    minus_one(|| unsafe {
        let (object, event_type) = share(context).events.read()?;
        event.write(ibv_async_event {
            element: ptr::with_exposed_provenance_mut(object),
            event_type,
        });
        Ok(())
    })
}

pub(super) unsafe extern "C" fn ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the verb's contract.
    if let IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE = unsafe { (*event).event_type } {
        // It names no context, and libibverbs keeps no count of it.
        return;
    }
    // SAFETY: the verb's contract; every object that has events starts with its context.
    let (object, context) = unsafe { ((*event).element, share(*(*event).element.cast())) };
    if let Err(violation) = context.events.acknowledge(object.addr(), 1) {
        context.refuse("ibv_ack_async_event", violation);
    }
}
