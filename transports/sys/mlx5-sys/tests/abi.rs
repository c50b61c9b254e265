//! The declarations against the installed header and library.

use std::path::Path;

use ucrux_mlx5_sys::{FACTS, Mlx5dv};
use ucrux_testkit::{probe, skip};

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let executable = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mlx5dv-probe");
    probe::assert_facts("infiniband/mlx5dv.h", FACTS, &executable);
}

#[test]
fn every_pinned_symbol_is_in_the_library() {
    if let Err(reason) = Mlx5dv::system() {
        assert!(!reason.contains("lacks"), "{reason}");
        skip(reason);
    }
}
