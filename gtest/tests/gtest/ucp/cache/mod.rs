//! The registration cache, on cards that keep a region's pages when its addresses are mapped again.
//!
//! Each case has a process to itself, since it changes the address space and counts registrations.

mod keys;
mod limits;
mod pages;
mod reuse;
mod unmapping;
mod watch;

use std::env;

use ucrux::ucp::Buffer;
use ucrux_gtest::{Target, payload, skip_absent};
use ucrux_testkit::check_pinning_and_watching;

use super::fixture::{Duo, only};
use pages::Pages;

/// Long enough for a rendezvous.
const LEN: usize = 320 << 10;
/// The default, on a kernel without guard regions.
const EVERY_WAY: &str = "userfaultfd,notices,odp";

/// The kernel charges what softnic pins to the user, so its cases pin little, and take turns.
fn softnic(transport: &str) -> Target {
    let binary = env::current_exe().unwrap();
    (only(transport, "softnic0:1").with("SOFTNIC_DEVICES", "cx5+pin+no_odp"))
        .with("RCACHE_INVALIDATION", EVERY_WAY)
        .with("IB_RX_QUEUE_LEN", 63)
        .cases_under(&["flock", "--close", binary.to_str().unwrap()])
}

fn hardware() -> Target {
    let target = Target::hardware("rc_verbs").with("TLS", "rc_verbs");
    let target = target.with("RCACHE_INVALIDATION", EVERY_WAY);
    let named = env::var("GTEST_DEVICE").map(|it| target.with("NET_DEVICES", it + ",lo"));
    named.unwrap_or(target).cases_under(&["env"])
}

/// Skips the case unless its device and system calls are there.
fn require(target: &Target) -> &Target {
    target.device(&target.context());
    check_pinning_and_watching().unwrap_or_else(|reason| skip_absent(reason));
    target
}

fn duo(target: &Target) -> Duo {
    Duo::new(require(target))
}

fn registrations(duo: &Duo) -> [u64; 2] {
    [&duo.sender, &duo.receiver].map(|it| it.count("registrations"))
}

/// Sends one message, and gives both buffers back.
#[track_caller]
fn transfer(duo: &Duo, from: Buffer, into: Buffer) -> [Buffer; 2] {
    duo.receiver.recv(1, into, duo.receiver.notify(0)).unwrap();
    duo.endpoint.send(1, from, duo.sent.notify(0)).unwrap();
    [duo.next_sent(), duo.next_received()].map(|it| it.result.map(|()| it.buffer).unwrap())
}

/// Sends bytes that depend on `seed`, and checks that they arrive.
#[track_caller]
fn assert_carries(duo: &Duo, [from, into]: &[Pages; 2], seed: u64) {
    let bytes = payload(seed, LEN);
    from.write(&bytes);
    transfer(duo, from.buffer(), into.buffer());
    assert!(into.read() == bytes, "message {seed} has stale bytes");
}

macro_rules! on_any_card {
    ($target:expr) => {
        use crate::ucp::cache::*;
        ucrux_gtest::cases!($target, reuse: a_buffer_of_any_kind_is_registered_once,
            messages_in_flight_share_a_registration, puts_and_gets_use_the_cache,
            only_the_programs_memory_takes_a_thread, a_watch_ends_with_its_registration,
            it_can_be_turned_off);
        ucrux_gtest::cases!($target, unmapping: new_pages_at_the_same_address_are_used,
            a_heap_that_shrinks_and_grows_is_followed, a_fork_harms_neither_side,
            a_files_pages_are_not_cached, read_only_pages_are_not_cached,
            without_invalidation_only_own_memory_is_cached);
        ucrux_gtest::cases!($target, keys: a_key_opens_only_its_bytes_for_reading,
            read_only_pages_get_a_key, a_key_ends_with_its_transfer, an_aborted_send_leaves_no_key);
        ucrux_gtest::cases!($target, limits: the_bounds_evict_the_oldest,
            a_context_evicts_anothers_registrations_but_none_in_use);
    };
}

macro_rules! on_softnic {
    ($target:expr) => {
        on_any_card!($target);
        ucrux_gtest::cases!($target, limits: softnics_limit_evicts);
        ucrux_gtest::cases!($target, unmapping: on_demand_paging_needs_no_events,
            by_default_a_guard_region_leaves_nothing_stale);
        ucrux_gtest::cases!($target, keys: an_on_demand_key_does_not_open_what_is_mapped_next,
            without_windows_a_source_is_not_cached, a_windows_keys_do_not_repeat);
    };
}

mod dc_mlx5 {
    on_softnic!(softnic("dc_mlx5"));
}

mod rc_verbs {
    mod softnic {
        on_softnic!(softnic("rc_verbs"));
    }

    mod device {
        on_any_card!(hardware());
        ucrux_gtest::cases!(hardware(), limits: an_ordinary_user_gets_by_with_8_mib);
    }
}
