//! Creating RC and UD queue pairs, DCIs and DCTs, and changing their state.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;

use super::cq::Cq;
use super::domain::Domain;
use super::handle::{Handle, Object};
use super::post::{Queues, Receiver, Sender};
use super::qp_attributes::{check, classify, size_send_queue, streams};
use super::srq::{self, Srq};
use super::{object, status};
use crate::card::queue_pair::{QueuePair, Receives, Spec, Streams, Transport};
use crate::card::receive_queue::{ReceiveQueue, ReceiveRing};
use crate::card::send_queue::SendRing;
use crate::card::wqe::BLOCK;
use crate::lock;
use crate::locked::Charge;
use crate::memory::QueueMemory;
use crate::os::{EINVAL, EOPNOTSUPP, Errno};
use crate::report::{Name, Violation};

/// The objects that a queue pair is built on.
struct Parents {
    domain: Arc<Handle<Domain>>,
    send_cq: Arc<Handle<Cq>>,
    receive_cq: Arc<Handle<Cq>>,
    srq: Option<Arc<Handle<Srq>>>,
}

pub(super) struct Qp {
    pub(super) name: Name,
    pub(super) transport: Transport,
    pub(super) queues: Arc<Queues>,
    pub(super) own_receives: Option<ReceiveRing>,
    cap: ibv_qp_cap,
    signals_all: bool,
    parents: Parents,
    _charge: Charge,
}

impl Object for Qp {
    type Raw = ibv_qp;
}

impl Qp {
    /// Whether a test has asked that this post fail.
    pub(super) fn take_refusal(&self) -> bool {
        let device = &self.parents.domain.context.device;
        device.refuses_send.swap(false, Ordering::Relaxed)
    }

    fn cqs(&self) -> [&Cq; 2] {
        [&self.parents.send_cq, &self.parents.receive_cq]
    }
}

pub(super) unsafe extern "C" fn create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    unsafe {
        let ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        } = *init;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        let qp = create_qp_ex((*pd).context, &mut extended);
        (*init).cap = extended.cap;
        qp
    }
}

pub(super) unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    unsafe { create_direct_qp(context, init, null_mut()) }
}

pub(super) unsafe extern "C" fn create_direct_qp(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
    direct: *mut mlx5dv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    let (context, init, direct) = unsafe {
        (
            super::context::share(context),
            &mut *init,
            direct.as_ref().copied(),
        )
    };
    object(|| {
        let (transport, flags) = classify(init, &direct.unwrap_or_default())?;
        if matches!(transport, Transport::Dci | Transport::Dct { .. }) && !context.port.model.has_dc
        {
            return Err(EOPNOTSUPP);
        }
        let streams = streams(&direct.unwrap_or_default(), transport, &context.port.model)?;
        let refuse =
            |violation| context.refuse(format_args!("new {}", transport.label()), violation);
        check(init, transport, flags).map_err(refuse)?;
        // SAFETY: the verb's contract; `check` has refused null where it is not allowed.
        let parents = unsafe {
            Parents {
                domain: Handle::share(init.pd),
                send_cq: Handle::share(init.send_cq.cast()),
                receive_cq: Handle::share(init.recv_cq.cast()),
                srq: Handle::share_optional(init.srq),
            }
        };
        let owners = [
            &parents.domain.context,
            &parents.send_cq.context,
            &parents.receive_cq.context,
        ];
        if !owners.iter().all(|owner| Arc::ptr_eq(owner, &context)) {
            return Err(refuse(Violation::new(
                "pd",
                "it and both CQs must be of this context",
            )));
        }
        let record = QueueMemory::new(8)?;
        let count = size_send_queue(&mut init.cap, transport).map_err(refuse)?;
        let blocks = QueueMemory::new(count as usize * BLOCK)?;
        let mut own_receives = None;
        if parents.srq.is_none() && init.cap.max_recv_wr > 0 {
            let shape = srq::shape(init.cap.max_recv_wr, init.cap.max_recv_sge, false);
            own_receives = Some(srq::ring(shape.map_err(refuse)?, record.clone(), false)?);
        }
        (init.cap.max_recv_wr, init.cap.max_recv_sge) = own_receives
            .as_ref()
            .map_or((0, 0), |ring| (ring.count, ring.segments(0).1 as u32));
        create(
            init,
            (transport, streams),
            flags,
            parents,
            SendRing {
                blocks,
                record,
                count,
            },
            own_receives,
        )
    })
}

fn create(
    init: &ibv_qp_init_attr_ex,
    (transport, streams): (Transport, Option<Streams>),
    flags: u32,
    parents: Parents,
    ring: SendRing,
    own_receives: Option<ReceiveRing>,
) -> Result<*mut ibv_qp, Errno> {
    let (context, domain) = (parents.domain.context.clone(), parents.domain.number);
    let receive_bytes = (own_receives.as_ref()).map_or(0, |it| it.count as usize * it.stride);
    let _charge = (context.device).lock_pages(0, ring.count as usize * BLOCK + receive_bytes)?;
    let register = parents.domain.register()?;
    let (is_dct, signals_all) = (
        matches!(transport, Transport::Dct { .. }),
        init.sq_sig_all != 0,
    );
    let (receives, receiver) = match (&parents.srq, &own_receives) {
        (Some(srq), _) => (Receives::Shared(srq.number), Some(srq.receiver.clone())),
        (None, Some(ring)) => (
            Receives::Own(ReceiveQueue::new(context.owner, domain, ring.clone())),
            Some(Arc::new(Mutex::new(Receiver::new(ring.clone())))),
        ),
        (None, None) => (Receives::Nowhere, None),
    };
    // The kernel's rules: replies only when every request is signalled or the program vouches for
    // that, and a DCT's messages only into 128-byte entries.
    let scatter = |cq: &Cq, allowed: bool| {
        let allowed = allowed && flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE == 0;
        if allowed {
            cq.ring.stride as u32 / 2
        } else {
            0
        }
    };
    let reply_scatter = scatter(&parents.send_cq, signals_all || flags != 0);
    let receive_scatter = scatter(
        &parents.receive_cq,
        !is_dct || parents.receive_cq.ring.stride > 64,
    );

    let mut card = context.device.card()?;
    let number = card.next_number();
    let name = Name(transport.label(), number);
    let raw = ibv_qp {
        context: context.ibv(),
        qp_context: init.qp_context,
        pd: init.pd,
        send_cq: init.send_cq,
        recv_cq: init.recv_cq,
        srq: init.srq,
        handle: number,
        qp_num: if is_dct { 0 } else { number },
        qp_type: init.qp_type,
        ..Default::default()
    };
    let sender = Sender::new(
        number,
        ring.clone(),
        register.clone(),
        init.cap,
        signals_all,
    );
    let queues = Arc::new(Queues {
        sender: Mutex::new(sender),
        receiver,
    });
    let (send_cq, receive_cq) = (parents.send_cq.number, parents.receive_cq.number);
    let state = Qp {
        name,
        transport,
        queues,
        own_receives,
        cap: init.cap,
        signals_all,
        parents,
        _charge,
    };
    let qp = Handle::new(raw, state);
    let spec = Spec {
        name,
        transport,
        streams,
        owner: context.owner,
        domain,
        send_cq,
        receive_cq,
        reply_scatter,
        receive_scatter,
        events: context.notifier(qp.raw()),
    };
    card.add_queue_pair(QueuePair::new(spec, ring, receives), &register);
    for cq in qp.cqs() {
        lock(&cq.poller).queues.insert(number, qp.queues.clone());
    }
    Ok(qp.publish())
}

pub(super) unsafe extern "C" fn modify_qp(
    raw: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: u32,
) -> i32 {
    // SAFETY: the verb's contract.
    let (qp, attr) = unsafe { (Handle::<Qp>::borrow(raw), &*attr) };
    status(|| {
        qp.parents
            .domain
            .context
            .device
            .card()?
            .modify(qp.name.1, attr, mask)?;
        if mask & IBV_QP_STATE == 0 {
            return Ok(());
        }
        if attr.qp_state == IBV_QPS_RESET {
            qp.cqs().iter().for_each(|cq| cq.discard(qp.name.1));
            lock(&qp.queues.sender).reset();
            if let (Some(ring), Some(receiver)) = (&qp.own_receives, &qp.queues.receiver) {
                *lock(receiver) = Receiver::new(ring.clone());
            }
        }
        // SAFETY: the verb's contract.
        unsafe {
            (*raw).state = attr.qp_state;
            // A DCT has no number before this.
            if attr.qp_state == IBV_QPS_RTR {
                (*raw).qp_num = qp.name.1;
            }
        }
        Ok(())
    })
}

/// `mlx5dv_dci_stream_id_reset`, on the software adapter.
///
/// # Safety
///
/// `raw` is a live queue pair of this adapter.
pub unsafe extern "C" fn dci_stream_id_reset(raw: *mut ibv_qp, stream: u16) -> i32 {
    // SAFETY: the caller's contract.
    let qp = unsafe { Handle::<Qp>::borrow(raw) };
    let device = &qp.parents.domain.context.device;
    status(|| device.card()?.reset_stream(qp.name.1, stream))
}

pub(super) unsafe extern "C" fn query_qp(
    raw: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: u32,
    init: *mut ibv_qp_init_attr,
) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let qp = Handle::<Qp>::borrow(raw);
        let current = qp
            .parents
            .domain
            .context
            .device
            .card()?
            .attributes(qp.name.1)?;
        let ibv_qp {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            qp_type,
            ..
        } = *raw;
        let (cap, sq_sig_all) = (qp.cap, qp.signals_all.into());
        attr.write(ibv_qp_attr {
            cur_qp_state: current.qp_state,
            cap,
            ..current
        });
        init.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
        (*raw).state = current.qp_state;
        Ok(())
    })
}

pub(super) unsafe extern "C" fn destroy_qp(raw: *mut ibv_qp) -> i32 {
    status(|| {
        // SAFETY: the verb's contract. Programs pass null when cleaning up after a refused create.
        let qp = unsafe { Handle::<Qp>::share_optional(raw) }.ok_or(EINVAL)?;
        let (context, number) = (&qp.parents.domain.context, qp.name.1);
        context.device.card()?.remove_queue_pair(number);
        for cq in qp.cqs() {
            cq.discard(number);
            lock(&cq.poller).queues.remove(&number);
        }
        if let Err(violation) = context.events.retire(raw.addr()) {
            context.refuse(qp.name, violation);
        }
        // SAFETY: the verb's contract.
        unsafe { qp.release() };
        Ok(())
    })
}
