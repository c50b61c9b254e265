//! The conformance suite: cases that hold for every transport.
//!
//! A case assumes only what the API promises. An operation may finish at once or later, any send
//! may get `NoResource`, and nothing need move unless both sides progress.

pub(crate) mod address;
pub(crate) mod am;
pub(crate) mod atomic;
pub(crate) mod callback;
pub(crate) mod completion;
pub(crate) mod cost;
pub(crate) mod discovery;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod flush;
pub(crate) mod guest;
pub(crate) mod lifetime;
pub(crate) mod memory;
pub(crate) mod operation;
pub(crate) mod pending;
pub(crate) mod process;
pub(crate) mod rma;
pub(crate) mod scene;

use ucrux::uct::{Address, AmId, EndpointState, Error};
use ucrux_gtest::{Entity, Progress};

const ID: AmId = AmId::new(0);

/// Checks that connecting to an interface that is gone fails: at once, or through the endpoint.
#[track_caller]
fn fails_to_reach(entity: &Entity, gone: &Address) {
    let endpoint = match entity.iface.connect(gone) {
        Ok(endpoint) => endpoint,
        Err(error) => return assert_eq!(error.kind(), Error::Unreachable, "{error}"),
    };
    // A transport without connections finds out only by sending.
    let sent = entity.retry(|| endpoint.am_short(ID, 0, &[]));
    sent.and_then(|()| entity.flush(&endpoint))
        .expect_err("nobody is there");
    entity.wait_until(|| !entity.failures.is_empty());
    let state = endpoint.state();
    assert!(
        matches!(entity.failures.take()[..], [(_, cause)] if state == EndpointState::Failed(cause))
    );
}

/// Runs the whole suite on a target. `conformance!(name: target)` puts the tests in a new module;
/// `conformance!(target)` puts them in the current one, and leaves it a function `target()`.
macro_rules! conformance {
    ($name:ident: $target:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            conformance!($target);
        }
    };
    (@groups $($group:ident { $($case:ident)+ })+) => {$(
        mod $group {
            ucrux_gtest::cases!(super::target(), crate::suite::$group: $($case),+);
        }
    )+};
    ($target:expr) => {
        fn target() -> ucrux_gtest::Target {
            $target
        }

        conformance! { @groups
            discovery {
                opens_by_name unknown_names limits_match_capabilities estimates
                lacking_is_unsupported strict_mode
            }
            address {
                round_trip truncated extended wrong_kind wrong_transport newer_version
                each_byte_altered reachability of_closed_iface unpaired_endpoint_waits
            }
            am {
                short_sizes bcopy_sizes zcopy_sizes zcopy_pieces beyond_limits every_id keep
                no_handler handler_replaces_itself handler_clears_itself order_across_layouts
                before_connected to_own_iface back_pressure many_endpoints many_senders
                flooding_each_other
            }
            rma {
                put_short put_bcopy put_zcopy get_short get_bcopy get_zcopy megabytes pieces
                beyond_limits registered_memory get_into_plain_memory many_in_flight many_regions
                one_sided
            }
            atomic {
                post32 post64 fetch32 fetch64 misaligned fetches_in_flight from_threads
                from_processes through_one_domain
            }
            memory {
                allocation rights bounds key_of_another_domain forged_rights forged_length
                forged_bytes revocation stale_key revocation_under_fire slices_only_when_private
            }
            completion {
                exactly_once shared_and_reused before_endpoint_close on_iface_close on_worker_close
                refused_leaves_no_trace keeps_memory_alive
            }
            flush {
                endpoint without_completion iface idle follows_completions
                iface_covers_closed_endpoints waits_behind_pending cancel cancel_releases_memory
                cancel_spares_others fence_before_message fence_between_accesses check_live_peer
            }
            pending {
                busy_when_it_can_send in_order never_overtaken again fairness purge
                requeue_while_purging added_twice last_turn_on_close while_connecting
            }
            callback {
                sends flushes queues_and_purges closes_endpoint drops_iface drops_worker
                nests_progress opens_iface panics panics_lose_no_message ping_pong
            }
            lifetime {
                every_drop_order survivors_are_closed close_drops_handlers close_delivers_accepted
                endpoint_churn close_while_connecting
            }
            event {
                message_wakes message_before_arm connection_wakes completion_wakes
                resources_wake_request resources_wake_retry sleeping_ping_pong
                wake_from_another_thread wake_is_remembered idle_stays_asleep blocked_stays_asleep
                deserted_stays_asleep
            }
            cost {
                message_counters memory_counters short_sends_allocate_nothing
                short_puts_allocate_nothing pending_allocates_nothing
            }
            process {
                messages remote_memory paused_peer_is_back_pressure orderly_close_is_no_failure
                both_close_at_once flushed_survives_sender
            }
            failure {
                idle_polling idle_sleeping mid_write_polling mid_write_sleeping while_packing
                full_queue_polling full_queue_sleeping others_carry_on handler_closes_endpoint
                restarted_peer
            }
            guest {
                no_thread_or_signal_handler no_sigpipe leaks_no_descriptor shares_nothing_by_name
                descriptor_limit fork_spares_parent fork_hides_no_death
            }
        }
    };
}
