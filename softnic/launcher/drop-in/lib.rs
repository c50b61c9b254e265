//! The C symbols of the drop-in libraries. `symbols.txt` gives each its version.
//!
//! Each function's contract is that of its manual page, which is what `SAFETY` notes refer to.

#![allow(unsafe_code)]

mod files;
mod names;

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::*;
use ucrux_softnic::drop_in::{Options, select};
use ucrux_softnic::{MLX5DV, VERBS};

const ENODATA: i32 = 61;
const EINVAL: i32 = 22;
const EOPNOTSUPP: i32 = 95;

unsafe extern "C" {
    safe fn valloc(len: usize) -> *mut c_void;
    fn free(start: *mut c_void);
}

macro_rules! export {
    ($($symbol:ident = $table:ident.$field:ident($($arg:ident: $ty:ty),*) $(-> $ret:ty)?;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($arg: $ty),*) $(-> $ret)? {
            // SAFETY: the contract is passed on.
            unsafe { ($table.$field)($($arg),*) }
        }
    )*};
}

type Context = *mut ibv_context;

export! {
    ibv_free_device_list = VERBS.free_device_list(list: *mut *mut ibv_device);
    ibv_get_device_guid = VERBS.get_device_guid(device: *mut ibv_device) -> u64;
    ibv_fork_init = VERBS.fork_init() -> i32;
    ibv_is_fork_initialized = VERBS.is_fork_initialized() -> u32;
    ibv_open_device = VERBS.open_device(device: *mut ibv_device) -> Context;
    ibv_close_device = VERBS.close_device(context: Context) -> i32;
    ibv_query_device = VERBS.query_device(context: Context, out: *mut ibv_device_attr) -> i32;
    ibv_query_port = VERBS.query_port(context: Context, port: u8, out: *mut ibv_port_attr) -> i32;
    ibv_query_pkey = VERBS.query_pkey(context: Context, port: u8, index: i32, out: *mut u16) -> i32;
    ibv_query_gid =
        VERBS.query_gid(context: Context, port: u8, index: i32, out: *mut ibv_gid) -> i32;
    _ibv_query_gid_ex = VERBS.query_gid_ex(
        context: Context, port: u32, index: u32, out: *mut ibv_gid_entry, flags: u32, size: usize
    ) -> i32;
    ibv_get_async_event = VERBS.get_async_event(context: Context, out: *mut ibv_async_event) -> i32;
    ibv_ack_async_event = VERBS.ack_async_event(event: *mut ibv_async_event);
    ibv_alloc_pd = VERBS.alloc_pd(context: Context) -> *mut ibv_pd;
    ibv_dealloc_pd = VERBS.dealloc_pd(pd: *mut ibv_pd) -> i32;
    ibv_reg_mr =
        VERBS.reg_mr(pd: *mut ibv_pd, start: *mut c_void, len: usize, rights: u32) -> *mut ibv_mr;
    ibv_reg_mr_iova = VERBS.reg_mr_iova2(
        pd: *mut ibv_pd, start: *mut c_void, len: usize, base: u64, rights: u32
    ) -> *mut ibv_mr;
    ibv_reg_mr_iova2 = VERBS.reg_mr_iova2(
        pd: *mut ibv_pd, start: *mut c_void, len: usize, base: u64, rights: u32
    ) -> *mut ibv_mr;
    ibv_reg_dmabuf_mr = VERBS.reg_dmabuf_mr(
        pd: *mut ibv_pd, offset: u64, len: usize, base: u64, descriptor: i32, rights: u32
    ) -> *mut ibv_mr;
    ibv_dereg_mr = VERBS.dereg_mr(mr: *mut ibv_mr) -> i32;
    ibv_create_comp_channel = VERBS.create_comp_channel(context: Context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel = VERBS.destroy_comp_channel(channel: *mut ibv_comp_channel) -> i32;
    ibv_create_cq = VERBS.create_cq(
        context: Context, len: i32, user: *mut c_void, channel: *mut ibv_comp_channel, vector: i32
    ) -> *mut ibv_cq;
    ibv_destroy_cq = VERBS.destroy_cq(cq: *mut ibv_cq) -> i32;
    ibv_get_cq_event = VERBS.get_cq_event(
        channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, user: *mut *mut c_void
    ) -> i32;
    ibv_ack_cq_events = VERBS.ack_cq_events(cq: *mut ibv_cq, count: u32);
    ibv_create_srq =
        VERBS.create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq = VERBS.destroy_srq(srq: *mut ibv_srq) -> i32;
    ibv_create_qp = VERBS.create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp = VERBS.modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32) -> i32;
    ibv_query_qp = VERBS.query_qp(
        qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: u32, init: *mut ibv_qp_init_attr
    ) -> i32;
    ibv_destroy_qp = VERBS.destroy_qp(qp: *mut ibv_qp) -> i32;
    ibv_create_ah = VERBS.create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah = VERBS.destroy_ah(ah: *mut ibv_ah) -> i32;
    mlx5dv_is_supported = MLX5DV.is_supported(device: *mut ibv_device) -> bool;
    mlx5dv_query_device = MLX5DV.query_device(context: Context, out: *mut mlx5dv_context) -> i32;
    mlx5dv_create_cq = MLX5DV.create_cq(
        context: Context, attr: *mut ibv_cq_init_attr_ex, direct: *mut mlx5dv_cq_init_attr
    ) -> *mut ibv_cq;
    mlx5dv_create_qp = MLX5DV.create_qp(
        context: Context, attr: *mut ibv_qp_init_attr_ex, direct: *mut mlx5dv_qp_init_attr
    ) -> *mut ibv_qp;
    mlx5dv_init_obj = MLX5DV.init_obj(objects: *mut mlx5dv_obj, kinds: u64) -> i32;
}

/// The launcher has checked the settings, and passes them on in their plainest spelling.
fn options() -> Options {
    let setting = |name| std::env::var(name).unwrap_or_default();
    let is_set = |name| matches!(&*setting(name).to_lowercase(), "y" | "yes" | "on" | "1");
    let down_dir = std::env::var_os("UCRUX_SOFTNIC_DOWN_DIR").filter(|it| !it.is_empty());
    Options {
        devices: setting("UCRUX_SOFTNIC_DEVICES").parse().unwrap_or_default(),
        link_layer: setting("UCRUX_SOFTNIC_LINK_LAYER")
            .parse()
            .unwrap_or_default(),
        down_dir: down_dir.map(Into::into),
        full_retries: is_set("UCRUX_SOFTNIC_FULL_RETRIES"),
        memlock: setting("UCRUX_SOFTNIC_MEMLOCK").parse().ok(),
        trace: is_set("UCRUX_SOFTNIC_TRACE"),
        sysfs_dir: Some(files::class_directory().into()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut i32) -> *mut *mut ibv_device {
    static OPTIONS: OnceLock<Options> = OnceLock::new();
    select(OPTIONS.get_or_init(options).clone());
    // SAFETY: the contract is passed on.
    unsafe { (VERBS.get_device_list)(count) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the function's contract.
    unsafe { (*device).name.as_ptr() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_pkey_index(context: Context, port: u8, wanted: u16) -> i32 {
    let mut key = 0;
    for index in 0.. {
        // SAFETY: the function's contract.
        if unsafe { (VERBS.query_pkey)(context, port, index, &mut key) } != 0 {
            break;
        } else if key == wanted {
            return index;
        }
    }
    -1
}

/// # Safety
/// The context is open.
unsafe fn gid_entry(context: Context, port: u32, index: u32) -> Result<ibv_gid_entry, i32> {
    let mut entry = ibv_gid_entry::default();
    // SAFETY: the caller's contract.
    match unsafe { (VERBS.query_gid_ex)(context, port, index, &mut entry, 0, size_of_val(&entry)) }
    {
        0 => Ok(entry),
        code => Err(code),
    }
}

/// Reports 1 for RoCE v2, and 0 for anything else or an empty entry.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: Context,
    port: u8,
    index: u32,
    out: *mut u32,
) -> i32 {
    // SAFETY: the function's contract.
    unsafe {
        match gid_entry(context, port.into(), index) {
            Ok(entry) => out.write((entry.gid_type == IBV_GID_TYPE_ROCE_V2).into()),
            Err(ENODATA) => out.write(0),
            Err(_) => return -1,
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: Context,
    out: *mut ibv_gid_entry,
    capacity: usize,
    flags: u32,
    stride: usize,
) -> isize {
    // SAFETY: the function's contract.
    let entries: Vec<_> = (0..)
        .map_while(|index| unsafe { gid_entry(context, 1, index) }.ok())
        .collect();
    if flags != 0 || stride < size_of::<ibv_gid_entry>() || entries.len() > capacity {
        return -EINVAL as isize;
    }
    for (index, entry) in entries.iter().enumerate() {
        // SAFETY: the function's contract; there is room for `capacity` entries.
        unsafe { out.byte_add(index * stride).write(*entry) };
    }
    entries.len() as isize
}

/// Page-aligned memory, whose address is also its handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_alloc_buf(
    _: *mut ibv_pd,
    len: usize,
    handle: *mut *mut c_void,
) -> *mut c_void {
    let start = valloc(len);
    // SAFETY: the function's contract.
    unsafe { handle.write(start) };
    start
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_buf(handle: *mut c_void) {
    // SAFETY: the function's contract.
    unsafe { free(handle) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    _handle: *mut c_void,
    start: *mut c_void,
    len: usize,
    rights: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract is passed on.
    unsafe { (VERBS.reg_mr)(pd, start, len, rights) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_dci_stream_id_reset(qp: *mut ibv_qp, stream: u16) -> i32 {
    // SAFETY: the contract is passed on.
    unsafe { ucrux_softnic::dci_stream_id_reset(qp, stream) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dontfork_range() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dofork_range() -> i32 {
    0
}

/// Stubs that stand for many functions. C's calling convention lets them ignore any arguments.
macro_rules! unsupported {
    ($($stub:ident => $result:expr,)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $stub() -> isize {
            set_errno(EOPNOTSUPP);
            $result
        }
    )*};
}

unsupported! {
    unsupported_null => 0,
    unsupported_errno => EOPNOTSUPP as isize,
    unsupported_minus_one => -1,
}
