//! The calls that are not built. They are exported all the same: one that bound to a real UCX would be
//! handed this library's objects. C lets a function ignore its arguments.
#![allow(unsafe_code)]

use std::ptr;

use crate::status::{Status, StatusPtr, unsupported};

macro_rules! calls {
    ($($type:ty = $result:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $result(unsupported(stringify!($name)))
        }
    )*)*};
}

calls! {
    Status = Status::from =>
        ucp_dt_query
        ucp_device_local_mem_list_create
        ucp_device_remote_mem_list_create
        ucp_device_counter_init;
    StatusPtr = StatusPtr::from => ucp_ep_modify_nb;
    *const u8 = (|_| ptr::null()) => ucp_request_alloc;
    u64 = (|_| 0) => ucp_device_counter_read ucp_device_get_mem_list_length;
    () = (|_| ()) => ucp_device_mem_list_release ucp_mem_print_info;
}
