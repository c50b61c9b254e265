//! Verbs that the library does not export: callers reach them through tables in the context.

use std::mem::offset_of;
use std::ptr::null_mut;

use crate::*;

pub(crate) const EOPNOTSUPP: i32 = 95;

unsafe extern "C" {
    safe fn __errno_location() -> *mut i32;
}

/// Sets this thread's `errno`, as a verb does before it returns null.
pub fn set_errno(code: i32) {
    // SAFETY: the C library returns the address of this thread's variable.
    unsafe { *__errno_location() = code };
}

/// Verbs in `ibv_context::ops`, which every provider fills in.
macro_rules! data_path {
    ($($name:ident => $op:ident($object:ident: $handle:ty $(, $arg:ident: $ty:ty)*);)*) => {$(
        #[doc = concat!("C's `", stringify!($name), "`.")]
        ///
        /// # Safety
        /// The handle must be live, and the arguments as the manual page requires.
        #[inline(always)]
        pub unsafe fn $name($object: *mut $handle $(, $arg: $ty)*) -> i32 {
            // SAFETY: a live handle points to its live context, whose slot is never empty.
            unsafe { (*(*$object).context).ops.$op.unwrap_unchecked()($object $(, $arg)*) }
        }
    )*};
}

data_path! {
    ibv_post_send => post_send(qp: ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr);
    ibv_post_recv => post_recv(qp: ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
    ibv_post_srq_recv =>
        post_srq_recv(srq: ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
    ibv_bind_mw => bind_mw(qp: ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind);
    ibv_poll_cq => poll_cq(cq: ibv_cq, capacity: i32, completions: *mut ibv_wc);
    ibv_req_notify_cq => req_notify_cq(cq: ibv_cq, solicited_only: i32);
}

/// C's `ibv_alloc_mw`; `EOPNOTSUPP` if the provider lacks it.
///
/// # Safety
/// The protection domain must be live.
pub unsafe fn ibv_alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    // SAFETY: a live handle points to its live context.
    unsafe {
        let Some(allocate) = (*(*pd).context).ops.alloc_mw else {
            set_errno(EOPNOTSUPP);
            return null_mut();
        };
        allocate(pd, kind)
    }
}

/// C's `ibv_dealloc_mw`.
///
/// # Safety
/// The window must be live, and is not to be used again after success.
pub unsafe extern "C" fn ibv_dealloc_mw(mw: *mut ibv_mw) -> i32 {
    // SAFETY: a live handle points to its live context.
    unsafe { ((*(*mw).context).ops.dealloc_mw).map_or(EOPNOTSUPP, |dealloc| dealloc(mw)) }
}

/// Reads a slot of the `verbs_context` that precedes `$context`, if the library has that slot.
macro_rules! extension {
    ($context:expr, $op:ident) => {{
        let context: *mut ibv_context = $context;
        let outer: *mut verbs_context = context
            .wrapping_byte_sub(offset_of!(verbs_context, context))
            .cast();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $op);
        let slot = |offset| outer.wrapping_byte_add(offset);
        if (*context).abi_compat.addr() == usize::MAX
            && slot(offset_of!(verbs_context, sz)).cast::<usize>().read() >= needed
        {
            (*outer).$op
        } else {
            None
        }
    }};
}

/// Optional verbs that create an object.
macro_rules! constructors {
    ($($name:ident => $op:ident($attr:ty) -> $object:ty;)*) => {$(
        #[doc = concat!("C's `", stringify!($name), "`; `EOPNOTSUPP` if the provider lacks it.")]
        ///
        /// # Safety
        /// The context must be live, and the attributes as the manual page requires.
        pub unsafe fn $name(context: *mut ibv_context, attr: *mut $attr) -> *mut $object {
            // SAFETY: the caller's contract; the slot is read only if the library has it.
            unsafe {
                let Some(create) = extension!(context, $op) else {
                    set_errno(EOPNOTSUPP);
                    return null_mut();
                };
                create(context, attr)
            }
        }
    )*};
}

constructors! {
    ibv_alloc_td => alloc_td(ibv_td_init_attr) -> ibv_td;
    ibv_alloc_parent_domain => alloc_parent_domain(ibv_parent_domain_init_attr) -> ibv_pd;
}

/// C's `ibv_dealloc_td`.
///
/// # Safety
/// The thread domain must be live, and is not to be used again after success.
pub unsafe fn ibv_dealloc_td(td: *mut ibv_td) -> i32 {
    // SAFETY: the caller's contract; the slot is read only if the library has it.
    unsafe { extension!((*td).context, dealloc_td).map_or(EOPNOTSUPP, |dealloc| dealloc(td)) }
}

/// C's `ibv_query_device_ex`; `EOPNOTSUPP` if the provider lacks it.
///
/// # Safety
/// The context must be live.
pub unsafe fn ibv_query_device_ex(context: *mut ibv_context, attr: &mut ibv_device_attr_ex) -> i32 {
    // SAFETY: the caller's contract; the slot is read only if the library has it.
    unsafe {
        extension!(context, query_device_ex).map_or(EOPNOTSUPP, |query| {
            query(context, std::ptr::null(), attr, size_of_val(attr))
        })
    }
}

/// C's `ibv_advise_mr`, for one segment; `EOPNOTSUPP` if the provider lacks it.
///
/// # Safety
/// The protection domain must be live.
pub unsafe fn ibv_advise_mr(pd: *mut ibv_pd, advice: u32, flags: u32, mut range: ibv_sge) -> i32 {
    // SAFETY: the caller's contract; the slot is read only if the library has it.
    unsafe {
        extension!((*pd).context, advise_mr).map_or(EOPNOTSUPP, |advise| {
            advise(pd, advice, flags, &mut range, 1)
        })
    }
}
