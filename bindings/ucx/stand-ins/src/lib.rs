//! Stands in for `libucs`, `libucm` and `libuct`, so that an MPI loads on a host with no UCX.
//! `ucs_status_string` is in `libucp.so.0`. C lets a function ignore its arguments.
#![allow(unsafe_code)]

use std::{ffi::c_uint, mem::MaybeUninit, ptr};

const UCS_OK: i8 = 0;
const UCS_ERR_UNSUPPORTED: i8 = -22;

macro_rules! calls {
    ($status:ident: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i8 {
            $status
        }
    )*};
}

// `libucp.so.0` has the two that tell of unmapped memory. These serve a program that finds this library first.
calls!(UCS_OK:
    ucm_set_external_event ucm_test_events ucm_test_external_events ucm_vm_munmap
    uct_release_component_list
);

/// With no component, Open MPI's `btl/uct` withdraws.
#[unsafe(no_mangle)]
extern "C" fn uct_query_components(
    list: &mut MaybeUninit<*const u8>,
    count: &mut MaybeUninit<c_uint>,
) -> i8 {
    list.write(ptr::null());
    count.write(0);
    UCS_OK
}

// It binds these when it is loaded all the same.
calls!(UCS_ERR_UNSUPPORTED:
    ucs_async_context_create ucs_async_context_destroy
    uct_component_query uct_config_release
    uct_ep_connect_to_ep uct_ep_create uct_ep_destroy uct_ep_get_address
    uct_iface_close uct_iface_get_address uct_iface_get_device_address uct_iface_open
    uct_iface_query uct_iface_set_am_handler
    uct_md_close uct_md_config_read uct_md_iface_config_read uct_md_mem_dereg uct_md_mem_reg
    uct_md_mkey_pack uct_md_open uct_md_query uct_md_query_tl_resources
    uct_release_tl_resource_list uct_rkey_release uct_rkey_unpack
    uct_worker_create uct_worker_destroy
);
