//! The declarations against the installed header and library.

use std::path::Path;

use ucrux_rdma_core_sys::{FACTS, Verbs};
use ucrux_testkit::{probe, skip};

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let executable = Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs-probe");
    probe::assert_facts("infiniband/verbs.h", FACTS, &executable);
}

#[test]
fn every_pinned_symbol_is_in_the_library() {
    if let Err(reason) = Verbs::system() {
        assert!(!reason.contains("lacks"), "{reason}");
        skip(reason);
    }
}
