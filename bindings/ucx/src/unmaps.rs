//! The calls of `libucm` by which an MPI with its own memory hooks tells of what it unmaps. They
//! serve the registration cache where userfaultfd cannot.
#![allow(unsafe_code)]

use std::ffi::c_int;

use ucrux_ucs::sys::{
    page_size,
    unmaps::{promise_to_report_unmaps, report_unmap},
};

const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        promise_to_report_unmaps(true);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucm_unset_external_event(events: c_int) {
    if events & UCM_EVENT_VM_UNMAPPED != 0 {
        promise_to_report_unmaps(false);
    }
}

/// It is called from inside `free`, on any thread. The kernel rounds the length up to whole pages.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(start: *const u8, len: usize) {
    let end = start.addr().saturating_add(len);
    let end = end.checked_next_multiple_of(page_size());
    report_unmap(start.addr()..end.unwrap_or(usize::MAX));
}
