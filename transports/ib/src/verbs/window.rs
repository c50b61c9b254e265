//! Memory windows, which open a part of a region to peers for a while.
//!
//! They are of type 1, since one of type 2 serves only the queue pair that bound it, which a DC
//! target cannot be.

use std::{ops::Range, ptr::null_mut, thread, time::Duration};

use ucrux_rdma_core_sys::*;
use ucrux_uct::{Error, SetupError};

use super::{MemoryRegion, Owned, Port, Qp, check, with_room};

/// A card binds within microseconds, but the software adapter's thread may wait for a core. The wait
/// is counted in polls, so that a process which was stopped does not find it over.
const SPINS: u32 = 256;
const YIELDS: u32 = 256;
const SLEEPS: u32 = 100_000;
const SLEEP: Duration = Duration::from_micros(50);

pub(crate) struct Window {
    raw: Owned<ibv_mw>,
    bindings: u8,
}

impl Window {
    /// The most that libmlx5 binds.
    pub(crate) const MAX_LEN: usize = 1 << 31;

    pub(crate) fn new(port: &Port) -> Result<Self, SetupError> {
        // SAFETY: the domain is live, and the window is null or new.
        let raw = unsafe {
            let window = ibv_alloc_mw(port.pd().as_ptr(), IBV_MW_TYPE_1);
            (port.context).own("allocate a memory window", window, ibv_dealloc_mw)?
        };
        Ok(Self { raw, bindings: 0 })
    }

    /// Each binding changes it.
    pub(crate) fn key(&self) -> u32 {
        // SAFETY: the window is live.
        unsafe { (*self.raw.as_ptr()).rkey }
    }

    /// Whether its next key would be one that it has had: only eight bits of a key change.
    pub(crate) fn is_worn_out(&self) -> bool {
        self.bindings == u8::MAX
    }

    pub(crate) fn destroy(&mut self) -> Result<(), Error> {
        self.raw.destroy()
    }
}

/// A queue pair that only binds windows. It must be connected, so it is its own partner.
pub(crate) struct Binder {
    qp: Qp,
    cq: Owned<ibv_cq>,
}

impl Binder {
    /// `attributes` lead to `port` itself.
    pub(crate) fn new(port: &Port, mut attributes: ibv_qp_attr) -> Result<Self, SetupError> {
        let (context, verbs) = (&port.context, port.context.verbs);
        // SAFETY: the context is open, and the queue is null or new.
        let cq = unsafe {
            let cq =
                with_room(|| (verbs.create_cq)(context.as_ptr(), 2, null_mut(), null_mut(), 0));
            context.own("create a completion queue", cq, verbs.destroy_cq)?
        };
        let mut queues = ibv_qp_init_attr {
            qp_type: IBV_QPT_RC,
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            ..Default::default()
        };
        (queues.cap.max_send_wr, queues.cap.max_send_sge) = (2, 1);
        (queues.cap.max_recv_wr, queues.cap.max_recv_sge) = (1, 1);
        // SAFETY: the attributes name live objects of this context.
        let qp = Qp(unsafe {
            let qp = with_room(|| (verbs.create_qp)(port.pd().as_ptr(), &mut queues));
            context.own("create a queue pair", qp, verbs.destroy_qp)?
        });
        (attributes.dest_qp_num, attributes.qp_access_flags) = (qp.number(), 0);
        qp.initialize(attributes, IBV_QP_ACCESS_FLAGS)?;
        qp.connect(attributes)?;
        Ok(Self { qp, cq })
    }

    /// Lets peers read `bytes` of `region`, which may be none, and ends the window's earlier key. After
    /// a failure neither this nor the window is of any use.
    pub(crate) fn bind(
        &mut self,
        window: &mut Window,
        region: &MemoryRegion,
        bytes: Range<usize>,
    ) -> Result<(), SetupError> {
        let mut request = ibv_mw_bind {
            wr_id: 0,
            send_flags: IBV_SEND_SIGNALED,
            bind_info: ibv_mw_bind_info {
                // Soft-RoCE's provider reads it even to unbind.
                mr: region.as_ptr(),
                addr: bytes.start as u64,
                length: bytes.len() as u64,
                mw_access_flags: IBV_ACCESS_REMOTE_READ,
            },
        };
        // SAFETY: the objects are live, and reading changes no memory.
        let code = unsafe { ibv_bind_mw(self.qp.0.as_ptr(), window.raw.as_ptr(), &mut request) };
        check("bind a memory window", code)?;
        window.bindings += 1;
        let problem = match self.wait() {
            Some(IBV_WC_SUCCESS) => return Ok(()),
            Some(status) => format!("the card reports status {status}"),
            None => "the card does not answer".into(),
        };
        Err(SetupError::new(
            Error::Io,
            format!("cannot bind a memory window: {problem}"),
        ))
    }

    /// The status of the next completion.
    fn wait(&mut self) -> Option<u32> {
        let mut completion = ibv_wc::default();
        for polls in 0..SPINS + YIELDS + SLEEPS {
            // SAFETY: the queue is live, and there is room for one entry.
            match unsafe { ibv_poll_cq(self.cq.as_ptr(), 1, &mut completion) } {
                1 => return Some(completion.status),
                0 if polls < SPINS => std::hint::spin_loop(),
                0 if polls < SPINS + YIELDS => thread::yield_now(),
                0 => thread::sleep(SLEEP),
                _ => break,
            }
        }
        None
    }
}
