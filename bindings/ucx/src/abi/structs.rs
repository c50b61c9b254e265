//! The structures, as far as their members are used here.

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    mem::offset_of,
};

use libc::sockaddr_storage;

use super::{Masked, Member, UCP_ENTITY_NAME_MAX, masked::masked};
use crate::{
    c::{Closing, Opaque, Packed, SocketAddress, Text},
    datatype::Datatype,
    endpoint::Endpoint,
    listener::ConnRequest,
    memory::Memh,
    request::{Callback, Request},
    status::Status,
};

macro_rules! fact {
    (offset $name:ident $member:ident) => {
        (
            concat!(
                "VALUE(offsetof(",
                stringify!($name),
                ", ",
                stringify!($member),
                "))"
            ),
            offset_of!($name, $member) as u64,
        )
    };
    (width $name:ident $member:ident $type:ty) => {
        (
            concat!(
                "VALUE(sizeof((",
                stringify!($name),
                " *)0)->",
                stringify!($member),
                ")"
            ),
            size_of::<$type>() as u64,
        )
    };
}

/// Declares structures that are the same in every version.
macro_rules! plain {
    ($($name:ident { $($member:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name { $(pub(crate) $member: $type,)* }
        )*

        pub(super) const PLAIN_FACTS: &[(&str, u64)] = &[
            ("VALUE(sizeof(ucs_status_t))", size_of::<Status>() as u64),
            $(
                (concat!("VALUE(sizeof(", stringify!($name), "))"), size_of::<$name>() as u64),
                $(fact!(offset $name $member), fact!(width $name $member $type),)*
            )*
        ];
    };
}

pub(crate) type Name = [u8; UCP_ENTITY_NAME_MAX];
pub(crate) type AmCallback = extern "C" fn(
    arg: Opaque,
    data: *const u8,
    len: usize,
    reply: Option<&Endpoint>,
    flags: c_uint,
) -> Status;
pub(crate) type AmRecvCallback = extern "C" fn(
    arg: Opaque,
    header: *const u8,
    header_len: usize,
    data: *const u8,
    len: usize,
    &ucp_am_recv_param_t,
) -> Status;

plain! {
    ucp_tag_recv_info_t {
        sender_tag: u64,
        length: usize,
    }
    ucp_dt_iov_t {
        buffer: *mut u8,
        length: usize,
    }
    ucp_generic_dt_ops_t {
        start_pack: Option<extern "C" fn(context: Opaque, buffer: *mut u8, count: usize) -> Opaque>,
        start_unpack: Option<extern "C" fn(context: Opaque, buffer: *mut u8, count: usize) -> Opaque>,
        packed_size: Option<extern "C" fn(state: Opaque) -> usize>,
        pack: Option<extern "C" fn(state: Opaque, offset: usize, into: *mut u8, room: usize) -> usize>,
        unpack: Option<extern "C" fn(state: Opaque, offset: usize, from: *const u8, len: usize) -> Status>,
        finish: Option<extern "C" fn(state: Opaque)>,
    }
    ucp_err_handler_t {
        cb: Option<extern "C" fn(arg: Opaque, &Endpoint, Status)>,
        arg: Opaque,
    }
    ucp_listener_accept_handler_t {
        cb: Option<extern "C" fn(&Endpoint, arg: Opaque)>,
        arg: Opaque,
    }
    ucp_listener_conn_handler_t {
        cb: Option<extern "C" fn(&ConnRequest, arg: Opaque)>,
        arg: Opaque,
    }
    ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: *const Endpoint,
    }
    ucp_stream_poll_ep_t {
        ep: *const Endpoint,
        user_data: Opaque,
        flags: c_uint,
        reserved: [u8; 16],
    }
    ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: c_uint,
        entry_size: usize,
    }
}

masked! {
    ucp_request_param_t(op_attr_mask: u32) {
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS @ 4,
        request: Option<Request> = UCP_OP_ATTR_FIELD_REQUEST @ 0,
        cb: Option<Callback> = UCP_OP_ATTR_FIELD_CALLBACK @ 1,
        datatype: Datatype = UCP_OP_ATTR_FIELD_DATATYPE @ 3,
        user_data: Opaque = UCP_OP_ATTR_FIELD_USER_DATA @ 2,
        reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER @ 5,
        memory_type: c_uint = UCP_OP_ATTR_FIELD_MEMORY_TYPE @ 6,
        recv_info: *mut c_void = UCP_OP_ATTR_FIELD_RECV_INFO @ 7,
        memh: Option<&'static Memh> = UCP_OP_ATTR_FIELD_MEMH @ 8,
    }
    ucp_request_attr_t(field_mask: u64) {
        debug_string: *mut u8 = UCP_REQUEST_ATTR_FIELD_INFO_STRING @ 0,
        debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE @ 1,
        status: Status = UCP_REQUEST_ATTR_FIELD_STATUS @ 2,
        mem_type: c_uint = UCP_REQUEST_ATTR_FIELD_MEM_TYPE @ 3,
    }
    ucp_lib_attr_t(field_mask: u64) {
        max_thread_level: c_uint = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL @ 0,
    }
    ucp_params_t(field_mask: u64) {
        features: u64,
        request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE @ 1,
        request_init: Option<extern "C" fn(Request)> = UCP_PARAM_FIELD_REQUEST_INIT @ 2,
        request_cleanup: Option<extern "C" fn(Request)> = UCP_PARAM_FIELD_REQUEST_CLEANUP @ 3,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_EPS @ 6,
        estimated_num_ppn: usize,
        name: Text = UCP_PARAM_FIELD_NAME @ 8,
    }
    ucp_context_attr_t(field_mask: u64) {
        request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE @ 0,
        thread_mode: c_uint = UCP_ATTR_FIELD_THREAD_MODE @ 1,
        memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES @ 2,
        name: Name = UCP_ATTR_FIELD_NAME @ 3,
    }
    ucp_worker_params_t(field_mask: u64) {
        thread_mode: c_uint = UCP_WORKER_PARAM_FIELD_THREAD_MODE @ 0,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: u64 = UCP_WORKER_PARAM_FIELD_USER_DATA @ 3,
        event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD @ 4,
        flags: u64,
        name: Text = UCP_WORKER_PARAM_FIELD_NAME @ 6,
        am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT @ 7,
    }
    ucp_worker_attr_t(field_mask: u64) {
        thread_mode: c_uint = UCP_WORKER_ATTR_FIELD_THREAD_MODE @ 0,
        address_flags: u32,
        address: *mut u8 = UCP_WORKER_ATTR_FIELD_ADDRESS @ 1,
        address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS @ 1,
        max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER @ 3,
        name: Name = UCP_WORKER_ATTR_FIELD_NAME @ 4,
        max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING @ 5,
    }
    ucp_worker_address_attr_t(field_mask: u64) {
        worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID @ 0,
    }
    ucp_ep_params_t(field_mask: u64) {
        address: Option<Packed> = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS @ 0,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t = UCP_EP_PARAM_FIELD_ERR_HANDLER @ 2,
        user_data: Opaque = UCP_EP_PARAM_FIELD_USER_DATA @ 3,
        flags: c_uint = UCP_EP_PARAM_FIELD_FLAGS @ 5,
        sockaddr: SocketAddress = UCP_EP_PARAM_FIELD_SOCK_ADDR @ 4,
        conn_request: Option<Closing<ConnRequest>> = UCP_EP_PARAM_FIELD_CONN_REQUEST @ 6,
        name: Text = UCP_EP_PARAM_FIELD_NAME @ 7,
    }
    ucp_ep_attr_t(field_mask: u64) {
        name: Name = UCP_EP_ATTR_FIELD_NAME @ 0,
        local_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR @ 1,
        remote_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR @ 2,
        transports: ucp_transports_t = UCP_EP_ATTR_FIELD_TRANSPORTS @ 3,
        user_data: Opaque = UCP_EP_ATTR_FIELD_USER_DATA @ 4,
    }
    ucp_ep_evaluate_perf_param_t(field_mask: u64) {
        message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE @ 0,
    }
    ucp_ep_evaluate_perf_attr_t(field_mask: u64) {
        estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME @ 0,
    }
    ucp_listener_params_t(field_mask: u64) {
        sockaddr: SocketAddress = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR @ 0,
        accept_handler: ucp_listener_accept_handler_t = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER @ 1,
        conn_handler: ucp_listener_conn_handler_t = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER @ 2,
    }
    ucp_listener_attr_t(field_mask: u64) {
        sockaddr: sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR @ 0,
    }
    ucp_conn_request_attr_t(field_mask: u64) {
        client_address: sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR @ 0,
        client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID @ 1,
    }
    ucp_am_handler_param_t(field_mask: u64) {
        id: c_uint = UCP_AM_HANDLER_PARAM_FIELD_ID @ 0,
        flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS @ 1,
        cb: Option<AmRecvCallback> = UCP_AM_HANDLER_PARAM_FIELD_CB @ 2,
        arg: Opaque = UCP_AM_HANDLER_PARAM_FIELD_ARG @ 3,
    }
    ucp_mem_map_params_t(field_mask: u64) {
        address: *mut u8 = UCP_MEM_MAP_PARAM_FIELD_ADDRESS @ 0,
        length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH @ 1,
        flags: c_uint = UCP_MEM_MAP_PARAM_FIELD_FLAGS @ 2,
        prot: c_uint = UCP_MEM_MAP_PARAM_FIELD_PROT @ 3,
        memory_type: c_uint = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE @ 4,
        exported_memh_buffer: Opaque = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER @ 5,
    }
    ucp_mem_attr_t(field_mask: u64) {
        address: *mut u8 = UCP_MEM_ATTR_FIELD_ADDRESS @ 0,
        length: usize = UCP_MEM_ATTR_FIELD_LENGTH @ 1,
        mem_type: c_uint = UCP_MEM_ATTR_FIELD_MEM_TYPE @ 2,
    }
    ucp_memh_pack_params_t(field_mask: u64) {
        flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS @ 0,
    }
}
