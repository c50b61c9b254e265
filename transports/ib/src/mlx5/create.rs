//! Creating queue pairs and address vectors.

use std::{ptr::null_mut, rc::Rc};

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;
use ucrux_ucs::sys::random_secret;
use ucrux_uct::SetupError;

use super::{
    Mlx5, Mlx5Ring, direct, query_layout,
    ring::{MAX_BLOCKS, RESERVE, Register},
    wqe,
};
use crate::{
    path::{Location, Path},
    queue::Destination,
    verbs::{ODP_OPERATIONS, Owned, Port, Qp, with_room},
};

/// An interface's doorbell registers.
pub(super) struct Doorbells {
    registers: Vec<Rc<Register>>,
    /// Queue pairs of this domain get a register that no other thread uses.
    private: Option<(Owned<ibv_pd>, Owned<ibv_td>)>,
}

impl Doorbells {
    pub(super) fn new(path: &Path) -> Result<Self, SetupError> {
        let private = thread_domain(&path.port).inspect_err(|error| tracing::debug!("{error}"));
        if private.is_err() {
            path.setup.fall_back(
                "the device has no doorbell register to spare, so sends forgo BlueFlame and are \
                 slower; open fewer interfaces",
            )?;
        }
        let (registers, private) = (Vec::new(), private.ok());
        Ok(Self { registers, private })
    }

    fn find(&mut self, register: mlx5dv_qp_register) -> Rc<Register> {
        if let Some(known) = self.registers.iter().find(|known| known.is(register)) {
            return Rc::clone(known);
        }
        let new = Rc::new(Register::new(register, self.private.is_some()));
        self.registers.push(Rc::clone(&new));
        new
    }
}

fn thread_domain(port: &Port) -> Result<(Owned<ibv_pd>, Owned<ibv_td>), SetupError> {
    unsafe extern "C" fn destroy_td(td: *mut ibv_td) -> i32 {
        // SAFETY: its owner passes the live thread domain.
        unsafe { ibv_dealloc_td(td) }
    }
    let context = &port.context;
    // SAFETY: the context and the protection domain are live.
    unsafe {
        let td = ibv_alloc_td(context.as_ptr(), &mut ibv_td_init_attr::default());
        let td = context.own("allocate a thread domain", td, destroy_td)?;
        let mut attributes = ibv_parent_domain_init_attr {
            pd: port.pd().as_ptr(),
            td: td.as_ptr(),
            ..Default::default()
        };
        let pd = ibv_alloc_parent_domain(context.as_ptr(), &mut attributes);
        let pd = context.own("allocate a parent domain", pd, context.verbs.dealloc_pd)?;
        Ok((pd, td))
    }
}

/// The card's properties that `comp_mask` asks for. A library that does not know one leaves it zero.
fn query_device(port: &Port, comp_mask: u64) -> Option<mlx5dv_context> {
    let mut device = mlx5dv_context {
        comp_mask,
        ..Default::default()
    };
    // SAFETY: the context is open, and the structure has every field that a known mask asks for.
    let code = unsafe { (direct(port).query_device)(port.context.as_ptr(), &mut device) };
    (code == 0).then_some(device)
}

/// Whether DC can use memory that is paged on demand.
pub(crate) fn has_dc_odp(port: &Port) -> bool {
    query_device(port, MLX5DV_CONTEXT_MASK_DC_ODP_CAPS)
        .is_some_and(|device| device.dc_odp_caps & ODP_OPERATIONS == ODP_OPERATIONS)
}

/// The stream channels of a DCI.
#[derive(Clone, Copy)]
pub(crate) struct Streams {
    log_count: u8,
}

impl Streams {
    /// At least `wanted` channels, or as many as the card allows to fail. With more, a dead host
    /// could stop the whole DCI, and nobody would know what became of the other channels' work.
    pub(crate) fn fit(port: &Port, wanted: u32) -> Option<Self> {
        let device = query_device(port, MLX5DV_CONTEXT_MASK_DCI_STREAMS)?;
        let [max_concurrent, max_errored] = device.dci_streams_caps;
        let wanted = wanted.min(256).next_power_of_two().ilog2() as u8;
        let log_count = wanted.min(max_concurrent).min(max_errored);
        (log_count > 0).then_some(Self { log_count })
    }

    pub(crate) fn count(self) -> usize {
        1 << self.log_count
    }
}

impl Mlx5 {
    /// The send completions that a DCI for `len` work requests can have outstanding. With its
    /// address, none is shorter than two blocks. The last credit admits a request for a grant and a
    /// message.
    pub(crate) fn dci_completions(len: u32) -> u32 {
        (len * MAX_BLOCKS - RESERVE) / 2 + 2
    }

    /// A DC initiator for `len` work requests, in the state RESET.
    pub(crate) fn create_dci(
        &mut self,
        path: &Path,
        len: u32,
        streams: Option<Streams>,
    ) -> Result<Mlx5Ring, SetupError> {
        self.create_ring(path, len, true, streams)
    }

    /// A DC target that accepts `key`, ready to receive.
    pub(crate) fn create_dct(&self, path: &Path, key: u64) -> Result<Qp, SetupError> {
        let mut attributes = self.qp_attributes(path.port.pd().as_ptr());
        attributes.send_cq = attributes.recv_cq;
        let vendor = scatter_flags(path.ib.rx_inline.0 > 0, false);
        create_dct(&path.port, (attributes, vendor), key, path.qp_attributes())
    }

    pub(super) fn create_ring(
        &mut self,
        path: &Path,
        len: u32,
        is_dci: bool,
        streams: Option<Streams>,
    ) -> Result<Mlx5Ring, SetupError> {
        let Path { port, ib, .. } = path;
        let pd = self
            .doorbells
            .private
            .as_ref()
            .map_or(port.pd(), |(pd, _)| pd);
        let attributes = self.qp_attributes(pd.as_ptr());
        let vendor = scatter_flags(is_dci || ib.rx_inline.0 > 0, ib.tx_inline_resp.0 > 0);
        let register = |it| self.doorbells.find(it);
        create_ring(port, (attributes, vendor), (len, is_dci, streams), register)
    }

    fn qp_attributes(&self, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
        let cqs = [self.completions.as_ptr(), self.arrivals.as_ptr()];
        qp_attributes(pd, cqs, self.receive_queue.as_ptr())
    }
}

/// Those of a reliable connection on these queues.
pub(super) fn qp_attributes(
    pd: *mut ibv_pd,
    [send_cq, recv_cq]: [*mut ibv_cq; 2],
    srq: *mut ibv_srq,
) -> ibv_qp_init_attr_ex {
    ibv_qp_init_attr_ex {
        send_cq,
        recv_cq,
        srq,
        qp_type: IBV_QPT_RC,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    }
}

/// A send queue for `len` work requests, in the state RESET.
pub(super) fn create_ring(
    port: &Port,
    (mut attributes, mut vendor): (ibv_qp_init_attr_ex, mlx5dv_qp_init_attr),
    (len, is_dci, streams): (u32, bool, Option<Streams>),
    register: impl FnOnce(mlx5dv_qp_register) -> Rc<Register>,
) -> Result<Mlx5Ring, SetupError> {
    // The library allows four blocks for each of these, whatever their layout.
    (attributes.cap.max_send_wr, attributes.cap.max_send_sge) = (len, 1);
    if is_dci {
        (attributes.qp_type, attributes.srq) = (IBV_QPT_DRIVER, null_mut());
        vendor.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
        vendor.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
    }
    if let Some(it) = streams {
        vendor.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DCI_STREAMS;
        // `dci_streams` shares a union with the key.
        let union = [it.log_count, it.log_count, 0, 0, 0, 0, 0, 0];
        vendor.dc_init_attr.dct_access_key = u64::from_ne_bytes(union);
    }
    let qp = create_qp(port, "create a send queue", attributes, vendor)?;
    let mut layout = mlx5dv_qp::default();
    let objects = mlx5dv_obj {
        qp_in: qp.0.as_ptr(),
        qp_out: &mut layout,
        ..Default::default()
    };
    // SAFETY: the queue pair is live, and the layout is then its own.
    unsafe {
        query_layout(port, objects, MLX5DV_OBJ_QP)?;
        let (register, fence) = (register(layout.bf), wqe::Fence::of(port));
        Mlx5Ring::new(qp, &layout, register, len * MAX_BLOCKS, is_dci, fence)
    }
}

pub(super) fn create_dct(
    port: &Port,
    (mut queues, mut vendor): (ibv_qp_init_attr_ex, mlx5dv_qp_init_attr),
    key: u64,
    attributes: ibv_qp_attr,
) -> Result<Qp, SetupError> {
    queues.qp_type = IBV_QPT_DRIVER;
    vendor.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_DC;
    vendor.dc_init_attr = mlx5dv_dc_init_attr {
        dc_type: MLX5DV_DCTYPE_DCT,
        dct_access_key: key,
    };
    let action = "create a DC target (a card without DC can still use rc_mlx5)";
    let qp = create_qp(port, action, queues, vendor)?;
    qp.initialize(attributes, IBV_QP_ACCESS_FLAGS)?;
    let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    qp.enter(IBV_QPS_RTR, attributes, mask)?;
    Ok(qp)
}

/// Makes a DC target and destroys it. Without DEVX, nothing else tells whether a port has DC: some
/// virtual functions and bonds lack it.
pub(crate) fn try_dc(port: &Port) -> Result<(), SetupError> {
    let (context, verbs) = (&port.context, port.context.verbs);
    // SAFETY: the context is open.
    let cq = unsafe {
        let cq = with_room(|| (verbs.create_cq)(context.as_ptr(), 1, null_mut(), null_mut(), 0));
        context.own("create a completion queue", cq, verbs.destroy_cq)?
    };
    let srq = port.create_srq(1)?;
    let queues = qp_attributes(port.pd().as_ptr(), [cq.as_ptr(); 2], srq.as_ptr());
    let mut attributes = ibv_qp_attr {
        port_num: port.number,
        path_mtu: port.attributes.active_mtu,
        min_rnr_timer: 1,
        ..Default::default()
    };
    let route = &mut attributes.ah_attr;
    (route.port_num, route.is_global) = (port.number, 1);
    (route.grh.dgid, route.grh.sgid_index) = (port.gid.gid, port.gid.gid_index as u8);
    route.grh.hop_limit = 1;
    create_dct(
        port,
        (queues, Default::default()),
        random_secret()?,
        attributes,
    )
    .map(drop)
}

/// Which data may arrive inside completions. Replies can only if messages can.
pub(super) fn scatter_flags(messages: bool, replies: bool) -> mlx5dv_qp_init_attr {
    let create_flags = match (messages, replies) {
        (false, _) => MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
        (true, true) => MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE,
        (true, false) => return mlx5dv_qp_init_attr::default(),
    };
    let comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
    mlx5dv_qp_init_attr {
        comp_mask,
        create_flags,
        ..Default::default()
    }
}

fn create_qp(
    port: &Port,
    action: &str,
    mut attributes: ibv_qp_init_attr_ex,
    mut vendor: mlx5dv_qp_init_attr,
) -> Result<Qp, SetupError> {
    let context = &port.context;
    // SAFETY: the attributes name live objects of this context.
    unsafe {
        let create = direct(port).create_qp;
        let qp = with_room(|| create(context.as_ptr(), &mut attributes, &mut vendor));
        context.own(action, qp, context.verbs.destroy_qp).map(Qp)
    }
}

/// The address vector of a port.
#[derive(Clone, Copy)]
pub(crate) struct Vector(mlx5_wqe_av);

impl Vector {
    /// On RoCE this finds the next hop, for which the kernel may wait a second.
    pub(crate) fn resolve(path: &Path, to: Location) -> Result<Self, SetupError> {
        let (port, verbs) = (&path.port, path.port.context.verbs);
        let mut layout = mlx5dv_ah::default();
        // SAFETY: the protection domain is live, and so is the handle while its vector is read.
        unsafe {
            let handle = (verbs.create_ah)(port.pd().as_ptr(), &mut path.route(to));
            let handle =
                (port.context).own("find a route to the peer", handle, verbs.destroy_ah)?;
            let objects = mlx5dv_obj {
                ah_in: handle.as_ptr(),
                ah_out: &mut layout,
                ..Default::default()
            };
            query_layout(port, objects, MLX5DV_OBJ_AH)?;
            Ok(Self(layout.av.read()))
        }
    }

    /// The way to one DC target on that port.
    pub(crate) fn to_target(self, target: u32, key: u64) -> Destination {
        wqe::destination(self.0, target, key)
    }
}
