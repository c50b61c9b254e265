//! The transport `shm`: the conformance suite in each of its modes, and its own cases.

mod callers;
mod containers;
mod fifo;
mod memory;
mod resources;
mod single_copy;

use std::{
    io::IoSlice,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use ucrux_gtest::{Entity, Progress, Stream, Target, cases};

fn shm() -> Target {
    Target::new("shm", "memory")
}

conformance!(default: crate::shm::shm());
conformance!(fenced: crate::shm::shm().with("SHM_MEMBARRIER", "n").with("SHM_RING_SIZE", "64k").with("SHM_SEG_SIZE", 8256).with("SHM_USE_PROC_LINK", "n"));
conformance!(without_rings: crate::shm::shm().with("SHM_MAX_RINGS", 0));
conformance!(contained: crate::shm::shm().peers_under(crate::shm::containers::CONTAINER));

cases!(shm(), callers: rubbish_is_dropped, silent_callers_are_bounded, wrong_secret_is_refused,
    other_version_is_answered, unsealed_ring_is_refused, ring_of_huge_pages_is_refused,
    another_user_at_a_closed_address_gets_nothing, unannounced_message_hides_no_end);
cases!(shm(), containers: other_network_namespace_is_explained, socket_directory_joins_namespaces,
    socket_directory_keeps_another_kernels_sockets,
    forbidden_membarrier_is_a_named_fallback, fork_hides_no_death_without_pidfd);
cases!(shm(), resources: silent_peers_are_small_and_not_polled, quiet_ring_is_given_back,
    sender_at_descriptor_limit, dropped_region_is_given_back, sleeper_gives_its_ring_back);
cases!(shm().with("SHM_USE_PROC_LINK", "n"), resources: receiver_at_descriptor_limit,
    files_in_flight_only_delay_connecting, files_in_flight_for_too_long_are_an_error);
cases!(shm(), fifo: messages_outlive_a_sender_that_was_never_answered,
    a_paused_writer_holds_up_nobody, dead_writers_give_their_cells_back,
    a_dead_sender_gives_its_ring_back, order_holds_between_fifo_and_ring,
    more_busy_senders_than_rings, longer_messages_than_the_peers_cells,
    a_short_address_serves_where_proc_does);
cases!(crate::ucp::fixture::only("shm", "memory"), fifo: the_first_send_needs_no_answer);
cases!(crate::ucp::fixture::only("shm", "memory"), memory: registered_memory_is_one_sided,
    a_file_is_one_sided, a_refusal_is_named_and_emulated, a_key_gives_a_pointer,
    a_region_that_cannot_be_mapped_is_emulated,
    a_region_can_have_a_fixed_address, a_dead_owner_is_not_taken_for_a_revocation,
    a_paused_writer_cannot_outlast_a_revocation);
cases!(crate::ucp::fixture::only("shm", "memory"), resources:
    many_processes_connect_all_to_all, every_client_hears_of_a_server_at_its_descriptor_limit,
    a_first_send_reaches_a_receiver_that_cannot_answer);
cases!(crate::ucp::fixture::only("shm", "memory"), single_copy: it_is_used_unless_turned_off,
    a_refusal_is_a_named_fallback, another_pid_namespace_gets_packets,
    a_paused_sender_cannot_write_after_an_abort, an_aborted_send_is_not_read_later);

/// Asserts that `receiver` still takes a new peer and its messages.
#[track_caller]
fn assert_serves(target: &Target, receiver: &Entity) {
    let sender = target.entity();
    let (endpoint, stream) = (sender.connect(receiver), Stream::to(receiver, 1));
    stream.send_many(&(&sender, receiver), &endpoint, 10);
    (&sender, receiver).wait_until(|| stream.is_delivered());
}

fn send_files(socket: impl AsFd, packet: &[u8], files: &[BorrowedFd<'_>]) {
    let mut space = vec![MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(files.len()))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(files)));
    sendmsg(
        socket,
        &[IoSlice::new(packet)],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
}
