//! Memory windows of type 1, which a request on a reliable connection binds to a part of a region.

use std::sync::{Arc, Mutex};

use ucrux_rdma_core_sys::*;

use super::domain::{Domain, Registration};
use super::handle::{Handle, Object};
use super::qp::Qp;
use super::{object, status};
use crate::card::keys::{Buffer, Region};
use crate::card::queue_pair::Transport;
use crate::lock;
use crate::os::{EINVAL, EOPNOTSUPP};
use crate::report::{Name, Violation};

/// The longest binding that libmlx5 takes.
const MAX_LEN: u64 = 1 << 31;

struct Window {
    domain: Arc<Handle<Domain>>,
    /// As of the last binding that was posted. It cannot be deregistered meanwhile.
    region: Mutex<Option<Arc<Handle<Registration>>>>,
}

impl Object for Window {
    type Raw = ibv_mw;
}

pub(super) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    // SAFETY: the verb's contract.
    let domain = unsafe { Handle::<Domain>::share(pd) };
    object(|| {
        let context = domain.context.clone();
        if kind != IBV_MW_TYPE_1 || !context.port.model.has_windows {
            return Err(EOPNOTSUPP);
        }
        let shared = &mut context.device.card()?.shared;
        let key = shared.keys.add_window(context.owner, &mut shared.random);
        let raw = ibv_mw {
            context: context.ibv(),
            pd,
            rkey: key,
            handle: key,
            kind,
        };
        let region = Mutex::default();
        Ok(Handle::new(raw, Window { domain, region }).publish())
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> i32 {
    // SAFETY: the verb's contract.
    status(|| unsafe {
        let window = Handle::<Window>::share(mw);
        (window.domain.context.device.card()?.shared).remove_key((*mw).rkey);
        window.release();
        Ok(())
    })
}

/// The window has its next key at once, which works when the card has reached the request.
pub(super) unsafe extern "C" fn bind_mw(
    raw_qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    request: *mut ibv_mw_bind,
) -> i32 {
    // SAFETY: the verb's contract.
    let (qp, window, key, request, region, qp_domain) = unsafe {
        (
            Handle::<Qp>::borrow(raw_qp),
            Handle::<Window>::borrow(mw),
            &mut (*mw).rkey,
            *request,
            Handle::<Registration>::share_optional((*request).bind_info.mr),
            Handle::<Domain>::borrow((*raw_qp).pd).number,
        )
    };
    status(|| {
        let (context, domain, info) = (
            &window.domain.context,
            window.domain.number,
            request.bind_info,
        );
        let name = Name("mw", *key);
        if qp.transport != Transport::Rc || qp_domain != domain {
            let rule = "it takes a reliable connection of the window's protection domain";
            return Err(context.refuse(name, Violation::new("qp", rule)));
        } else if info.length > MAX_LEN {
            return Err(EOPNOTSUPP);
        }
        let region = (info.length > 0)
            .then(|| region.ok_or(EINVAL))
            .transpose()?;
        let mut binding = None;
        if let Some(region) = &region {
            let (address, rights) = (info.addr, info.mw_access_flags);
            let is_written = rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
            let needed = IBV_ACCESS_MW_BIND | (u32::from(is_written) * IBV_ACCESS_LOCAL_WRITE);
            let part = Buffer {
                len: info.length as u32,
                key: region.key,
                address,
            };
            let memory = (context.device.card()?.shared.keys).resolve(domain, part, needed);
            binding = Some(Region {
                owner: context.owner,
                domain,
                base: address,
                memory: memory.map_err(|violation| context.refuse(name, violation))?,
                rights,
            });
        }
        let next = (*key & !0xff) | (key.wrapping_add(1) & 0xff);
        (context.device.card()?.shared.keys).prepare_binding(next, binding);
        lock(&qp.queues.sender).post_binding(&request, next)?;
        (*key, *lock(&window.region)) = (next, region);
        Ok(())
    })
}
