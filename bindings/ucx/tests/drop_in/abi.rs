//! The library's declarations and symbols, against UCX's headers.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use ucrux_testkit::{
    assert_loading_has_no_effect, assert_needs_only_the_c_runtime,
    job::has,
    mpi::Mpi,
    output,
    probe::{assert_facts, assert_facts_in},
};

use crate::fixture::{library, scratch};

const HEADER: &str = "ucp/api/ucp.h";

/// What Debian's UCX 1.13 lacks, or numbers otherwise.
const NEWER: [&str; 11] = [
    "PARAM_FIELD_LOCAL_SOCK_ADDR",
    "MEMH_PACK",
    "memh_pack",
    "transport",
    "TRANSPORTS",
    "EP_ATTR_FIELD_USER_DATA",
    "ucp_ep_attr_t, user_data",
    "ucp_ep_attr_t *)0)->user_data",
    "EXPORTED",
    "exported",
    "MEMORY_TYPE_UNKNOWN",
];

/// The headers of UCX 1.22, which comes with Open MPI 5.
fn newest_headers() -> Option<PathBuf> {
    Some(Mpi::OpenMpi5.tool("mpicc")?.with_file_name("../include"))
}

#[test]
fn declarations_match_debians_headers() {
    let mut facts = ucp::abi::FACTS.concat();
    facts.retain(|(fact, _)| !NEWER.iter().any(|it| fact.contains(it)));
    assert_facts(HEADER, &[&facts], &scratch().join("facts-debian"));
}

#[test]
fn declarations_match_the_newest_headers() {
    if let Some(headers) = newest_headers() {
        assert_facts_in(
            Some(&headers),
            HEADER,
            &ucp::abi::FACTS,
            &scratch().join("facts-newest"),
        );
    }
}

#[test]
fn every_function_of_the_headers_is_exported() {
    let Some(headers) = newest_headers().filter(|_| has("command -v nm", "binutils")) else {
        return;
    };
    let mut preprocess = Command::new("cc");
    preprocess.arg("-I").arg(headers);
    preprocess.args([
        "-E",
        "-include",
        HEADER,
        "-include",
        "ucp/api/device/ucp_host.h",
    ]);
    let source = output(preprocess.args(["-x", "c", "/dev/null"]));
    let declared: BTreeSet<_> = (source.split('('))
        .filter_map(|before| {
            before
                .rsplit(|c: char| c != '_' && !c.is_alphanumeric())
                .next()
        })
        // That one is inline.
        .filter(|name| name.starts_with("ucp_") && *name != "ucp_init")
        .collect();
    let symbols = output(
        Command::new("nm")
            .args(["-Dj", "--defined-only"])
            .arg(library()),
    );
    let exported: BTreeSet<_> = symbols
        .lines()
        .filter(|it| it.starts_with("ucp_"))
        .collect();
    assert_eq!(exported, declared);
}

#[test]
fn it_is_a_good_guest() {
    assert_needs_only_the_c_runtime(library());
    assert_loading_has_no_effect(library(), &["ucp_", "ucs_", "ucm_"]);
}
