//! The protocol layer: one suite for every transport, and then cases that need several.

mod active;
mod cache;
mod closing;
mod connect;
mod datatype;
mod defaults;
mod explaining;
pub(crate) mod fixture;
mod formats;
mod lifetime;
mod matching;
mod memory_limit;
mod mock;
mod protocol;
mod rails;
mod resources;
mod rma;
mod scale;
mod settings;
mod stream;
mod tag;

macro_rules! suite {
    ($($name:ident: $target:expr;)+) => {$(
        mod $name {
            fn target() -> ucrux_gtest::Target {
                #[allow(unused_imports)]
                use super::fixture::only;
                $target
            }

            suite! { @groups
                tag {
                    every_size_arrives_expected_or_not
                    envelopes_and_sources_arrive_intact
                    truncation_reports_the_real_length
                    scatter_lists_and_regions_work_on_both_sides
                    a_synchronous_send_waits_for_its_match
                    each_level_completes
                    a_delivery_is_acknowledged_with_its_last_byte
                    redirected_receives_keep_their_order
                    a_receive_may_take_its_length_from_the_message
                    peek_claim_and_discard
                    cancel_withdraws_only_what_is_unmatched
                    a_multi_receive_packs_messages_until_it_is_full
                    callbacks_may_post_and_send
                    a_send_that_is_over_at_once_says_so
                    an_abandoned_receive_puts_its_message_back
                }
                active {
                    every_size_arrives_in_order
                    a_handler_can_reply_and_replace_itself
                    one_above_the_peers_limit_fails_alone
                    headers_of_every_size_arrive_by_every_protocol
                    a_handler_may_choose_the_buffer_later_or_never
                }
                datatype {
                    generic_buffers_meet_every_other_kind
                    a_datatypes_failure_fails_its_message_alone
                    puts_and_gets_take_generic_buffers
                }
                stream {
                    bytes_arrive_in_order_however_they_are_cut
                    a_stream_outlasts_its_senders_close
                    each_separate_endpoint_has_its_own_stream
                }
                closing {
                    a_connection_lasts_until_both_sides_have_closed
                    a_close_does_not_wait_for_a_later_endpoints_work
                    both_sides_may_close_at_once
                    a_close_before_the_answer_spares_the_peers_endpoint
                    an_abort_shuts_out_what_is_on_its_way
                    aborting_a_separate_endpoint_spares_the_others
                    a_receive_may_outlast_its_sources_close
                    a_dropped_worker_still_answers_close_and_flush
                }
                lifetime {
                    closing_finishes_accepted_work_first
                    a_workers_flush_covers_closing_connections
                    a_flush_waits_for_earlier_long_messages_and_no_others
                    a_long_message_outlasts_a_flush_and_an_exit
                    a_put_outlasts_a_flush_of_memory_and_an_exit
                    a_worker_that_only_receives_hears_of_a_death
                    a_slow_receiver_gets_all_that_a_departed_peer_sent
                    receives_of_any_length_outlast_a_closing_connection
                    a_multi_receive_ends_with_its_source
                    aborting_cancels_and_tells_the_peer
                    dropping_a_worker_completes_everything
                    killing_the_peer_at_each_step_of_a_rendezvous
                }
                resources {
                    no_completion_is_lost_whatever_the_queues
                    a_receiver_over_its_budget_slows_senders_without_deadlock
                    a_flood_of_injects_is_bounded_and_spares_other_peers
                    announcements_past_the_limit_wait_their_turn
                    emulated_gets_wait_for_the_targets_answers
                }
                rma {
                    puts_and_gets_of_every_size_on_every_kind_of_memory
                    every_atomic_at_both_widths
                    keys_refuse_what_they_rule_out
                    the_target_refuses_by_id_and_changes_no_byte
                    pages_arrive_before_their_notice
                    a_fence_orders_a_put_before_a_message
                    a_refusal_is_blamed_on_its_own_put
                    a_handler_hears_only_of_puts_that_took_effect
                    guarded_memory_is_only_for_trusted_peers
                    a_fence_orders_a_notice
                    a_barrier_waits_for_the_receive_of_a_long_message
                    a_fence_waits_for_a_notice_that_is_held_up
                    a_fence_orders_the_bytes_of_a_matched_rendezvous
                }
            }
        }
    )+};
    (@groups $($group:ident { $($case:ident)+ })+) => {$(
        mod $group {
            ucrux_gtest::cases!(super::target(), crate::ucp::$group: $($case),+);
        }
    )+};
}

suite! {
    loopback: only("self", "memory");
    shm: only("shm", "memory");
    tcp: only("tcp", "lo");
    dc_mlx5: only("dc_mlx5", "softnic0:1");
    rc_mlx5: only("rc_mlx5", "softnic0:1");
    rc_verbs: only("rc_verbs", "softnic0:1");
    rc_mlx5_on_two_ports: super::rails::two_ports("rc_mlx5");
}
