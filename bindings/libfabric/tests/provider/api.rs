//! The provider as libfabric's headers, tools and callers see it.

use std::{fs, path::PathBuf, process::Command, sync::OnceLock};

use ucrux_testkit::probe;

use ucrux_testkit::job::{SHM, TCP, Transport, compile, has, output_of};

use crate::fixture::{assert_carried, isolated, library, program_file, scratch};

fn has_headers() -> bool {
    has(
        "cc -E -include rdma/fabric.h -x c /dev/null",
        "libfabric-dev",
    )
}

fn tool(transport: Transport) -> Option<Command> {
    has("command -v fi_info", "libfabric-bin").then(|| isolated(transport))?
}

#[test]
fn every_size_offset_and_constant_matches_the_headers() {
    let names = [
        "fi_atomic",
        "fi_cm",
        "fi_collective",
        "fi_tagged",
        "providers/fi_prov",
    ];
    let header = scratch("libfabric.h");
    fs::write(
        &header,
        names.map(|it| format!("#include <rdma/{it}.h>\n")).concat(),
    )
    .unwrap();
    if has_headers() {
        probe::assert_facts(
            header.to_str().unwrap(),
            ucrux_fi::testing::FACTS,
            &scratch("abi-probe"),
        );
    }
}

#[test]
fn the_library_links_no_libfabric_and_no_driver() {
    ucrux_testkit::assert_needs_only_the_c_runtime(library());
}

#[test]
fn loading_the_library_has_no_effect() {
    // The second is there only in a build for tests.
    let exports = ["fi_prov_ini", "ucrux_fi_test_allocate"];
    ucrux_testkit::assert_loading_has_no_effect(library(), &exports);
}

#[test]
fn fi_info_lists_one_reliable_datagram_endpoint() {
    let Some(mut command) = tool(SHM) else { return };
    let listed = output_of(command.args(["fi_info", "-p", "ucrux"]));
    assert_eq!(listed.matches("provider: ").count(), 1, "{listed}");
    assert!(
        listed.contains("provider: ucrux\n") && listed.contains("FI_EP_RDM"),
        "{listed}"
    );
}

#[test]
fn fi_pingpong_verifies_its_data() {
    const PAIR: &str = r#"
        "$@" & server=$!
        until ss -Hltn 'sport = 47592' | grep -q .; do kill -0 $server || exit 1; sleep 0.05; done
        "$@" 127.0.0.1 && wait $server"#;
    for (transport, mode) in [(SHM, "tagged"), (TCP, "msg")] {
        let Some(mut command) = tool(transport) else {
            return;
        };
        command.args([
            "sh",
            "-c",
            PAIR,
            "sh",
            "fi_pingpong",
            "-p",
            "ucrux",
            "-e",
            "rdm",
        ]);
        let log = output_of(command.args(["-m", mode, "-c", "-I", "3"]));
        assert_carried(&log, transport, 2);
    }
}

/// Runs one case of the C program over each transport.
fn run_case(name: &str, transports: &[Transport]) -> Option<()> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    has_headers().then_some(())?;
    let sources = [
        "cases.c",
        "setup.c",
        "messages.c",
        "memory.c",
        "faults.c",
        "device.c",
        "exhaustion.c",
    ];
    let program = PROGRAM.get_or_init(|| {
        let (executable, sources) = (scratch("cases"), sources.map(program_file));
        compile(
            Command::new("cc"),
            &executable,
            &sources,
            &["-lfabric", "-pthread"],
        );
        executable
    });
    for &transport in transports {
        let log = output_of(isolated(transport)?.arg(program).arg(name));
        assert_carried(&log, transport, 0);
    }
    Some(())
}

macro_rules! cases {
    ($($transports:tt: $($name:ident),*;)*) => {$($(
        #[test]
        fn $name() {
            run_case(stringify!($name), &$transports);
        }
    )*)*};
}

cases! {
    [SHM]:
        hints_are_carried_or_refused,
        an_old_api_opens_an_endpoint,
        an_altered_info_is_refused,
        the_environment_overrules_an_option,
        the_environment_alone_sets_an_option,
        hints_name_an_open_fabric_and_domain,
        control_calls_come_from_any_thread,
        a_signal_ends_a_blocking_read,
        a_name_that_is_inserted_twice_outlasts_one_removal,
        a_queue_without_memory_refuses_what_is_new,
        a_completion_without_memory_is_an_overrun,
        calls_into_cuda_cannot_be_forbidden,
        misuse_is_an_error,
        a_device_that_fails_to_open_is_left_out_unless_strict,
        a_panic_is_an_error,
        device_memory_is_offered_only_when_asked_for_and_usable,
        the_atomics_that_are_advertised_are_those_that_work,
        another_thread_signals_a_domain_that_has_no_lock,
        a_poll_set_names_what_has_news,
        every_completion_format_is_filled;
    [SHM, TCP]:
        tags_sources_and_data_match,
        peek_claim_discard_and_cancel,
        plain_tagged_receives_complete_in_order,
        multi_receive_packs_messages,
        selective_completion_and_counters,
        full_queues_recover_and_lose_nothing,
        full_queues_recover_with_long_messages,
        a_full_completion_queue_takes_receives,
        threads_share_an_endpoint_and_sleep,
        a_listener_is_reached_by_node_and_service,
        a_client_may_be_inserted_before_it_connects,
        a_listeners_memory_is_only_for_inserted_clients,
        reads_and_writes,
        a_refused_injection_is_not_announced,
        a_region_at_the_null_address_is_the_address_space,
        a_fence_waits_for_a_long_send,
        a_fence_waits_for_completion_data,
        injections_outlast_their_senders_exit,
        injections_past_the_budget_arrive_after_a_close,
        an_injection_within_the_budget_is_never_held,
        peers_that_are_both_past_their_budgets_close,
        a_receive_outlasts_its_sources_close,
        a_receive_outlasts_a_close_at_each_step_of_connecting,
        a_receive_may_name_a_peer_that_closed_unheard,
        a_delivery_is_acknowledged_behind_a_full_queue,
        atomics,
        device_buffers_move_in_messages_reads_and_writes,
        a_burst_of_injections_needs_no_further_call,
        injections_need_no_further_call,
        reported_sends_need_no_further_call,
        a_peer_that_dies_behind_a_full_queue_ends_the_retries,
        a_peer_that_dies_before_the_first_message_gives_errors,
        a_dead_peer_gives_errors;
    [TCP]:
        an_injection_behind_a_long_transfer_needs_no_further_call;
}
