//! CUDA memory: on a stand-in for the driver everywhere, and on a GPU where there is one.

mod contexts;
mod exports;
mod protocols;
mod transports;

use ucrux::{
    Cuda,
    uct::{Access, Md, Memory, MemoryType, Region, transport::Transport},
};
use ucrux_cuda::{CudaCopy, testing};
use ucrux_gtest::{Target, payload};

const READ_WRITE: Access = Access::READ.union(Access::WRITE);
const TYPES: [MemoryType; 2] = [MemoryType::Host, MemoryType::Cuda];

/// These need a peer that sends or receives active messages. `transports` has their counterparts.
const WITH_MESSAGES: &[&str] = &[
    "event::resources_wake_retry",
    "failure::full_queue_polling",
    "failure::full_queue_sleeping",
    "failure::handler_closes_endpoint",
    "failure::idle_polling",
    "failure::idle_sleeping",
    "failure::others_carry_on",
    "failure::restarted_peer",
    "failure::while_packing",
    "guest::descriptor_limit",
    "guest::leaks_no_descriptor",
    "process::paused_peer_is_back_pressure",
];

fn with_exceptions(target: Target) -> Target {
    let by_design = "the CUDA driver has threads and device files, and does not survive a fork";
    let target = (target.except("guest::no_thread_or_signal_handler", by_design))
        .except("guest::shares_nothing_by_name", by_design)
        .except("guest::fork_spares_parent", by_design)
        .except("memory::slices_only_when_private", "it exposes host memory");
    let except = |target: Target, case| target.except(case, "the transport lacks AM");
    WITH_MESSAGES.iter().copied().fold(target, except)
}

fn stand_in(transport: &str) -> Target {
    let builder = || (ucrux::builder().transport(testing::copy())).transport(testing::ipc());
    let target = Target::new(transport, "cuda").built_by(builder);
    with_exceptions(target.with("CUDA_ENABLE", "n")).except(
        "cost::short_puts_allocate_nothing",
        "the stand-in allocates",
    )
}

fn gpu(transport: &str) -> Target {
    with_exceptions(Target::hardware(transport))
}

/// The driver behind `target`. Finding it makes no context.
fn driver(target: &Target) -> Cuda {
    target.device(&target.context());
    // Only the stand-in works with CUDA turned off.
    match CudaCopy::new().devices(&target.config()) {
        Ok(_) => Cuda::get().unwrap(),
        Err(_) => testing::cuda(),
    }
}

/// A region that holds `payload(seed, len)`.
fn filled(md: &Md, memory_type: MemoryType, seed: u64, len: usize, access: Access) -> Region {
    let region = md.allocate_as(memory_type, len, access).unwrap();
    Memory::write(&region, 0, &payload(seed, len)).unwrap();
    region
}

macro_rules! over {
    ($driver:ident, $name:ident: $transports:literal) => {
        mod $name {
            ucrux_gtest::cases!(
                crate::cuda::$driver("cuda_copy").with("TLS", $transports).with("NET_DEVICES", "lo"),
                crate::cuda::protocols:
                messages, other_messages, puts_gets_and_pages, to_itself, sender_is_killed,
                only_when_asked_for, unexportable_memory, unmappable_memory,
                host_memory_stays_pinned, receiving_makes_no_context, part_of_a_region,
                a_put_message_needs_no_further_call, a_putting_sender_is_killed,
            );
        }
    };
}

macro_rules! on_driver {
    ($driver:ident) => {
        mod $driver {
            conformance!(copy: crate::cuda::$driver("cuda_copy"));
            conformance!(ipc: crate::cuda::$driver("cuda_ipc"));

            over!($driver, ucp_shm: "self,shm,cuda");
            over!($driver, ucp_shm_staged: "self,shm,cuda_copy");
            over!($driver, ucp_tcp_staged: "tcp,cuda_copy");

            mod within {
                ucrux_gtest::cases!(
                    crate::cuda::$driver("cuda_copy"), crate::cuda::transports:
                    processor_stays_off, pairings, lists, lists_are_checked, queue_and_cancel,
                    sleeper_sees_copies_end, pins_are_shared, pins_overlap, programs_own_pins,
                    foreign_memory,
                    across_gpus, revocation_waits_for_copies, device_pointer_as_host_memory,
                );
                ucrux_gtest::cases!(
                    crate::cuda::$driver("cuda_copy"), crate::cuda::contexts:
                    pinning_makes_no_context, memset_has_finished, reset_is_survived,
                    kernel_is_loaded_once_there_is_room, a_list_reaches_a_kernel_that_waits_for_it,
                );
            }

            mod between {
                ucrux_gtest::cases!(
                    crate::cuda::$driver("cuda_ipc"), crate::cuda::transports:
                    lists, queue_and_cancel, revocation_waits_for_copies,
                );
                ucrux_gtest::cases!(
                    crate::cuda::$driver("cuda_ipc"), crate::cuda::exports:
                    host_is_not_exported, processes_in_every_pairing, freed_after_importer_lets_go,
                    freed_after_importer_is_killed, exporter_dies_or_closes, cache_is_bounded,
                    golden_formats, exported_until_unmapped,
                );
                ucrux_gtest::cases!(
                    crate::cuda::$driver("cuda_ipc"), crate::cuda::contexts:
                    importing_makes_no_second_context, reset_importer_maps_again,
                );
            }
        }
    };
}

macro_rules! across_softnic {
    ($($transport:ident)+) => {$(
        mod $transport {
            ucrux_gtest::cases!(
                crate::cuda::stand_in("cuda_copy")
                    .with("TLS", concat!(stringify!($transport), ",cuda_copy"))
                    .with("NET_DEVICES", "softnic0:1")
                    .with("SOFTNIC_DEVICES", "cx5+dmabuf"),
                crate::cuda::protocols:
                a_card_moves_dma_bufs, what_a_card_cannot_register_is_staged,
            );
        }
    )+};
}

across_softnic!(dc_mlx5 rc_verbs);
on_driver!(stand_in);
on_driver!(gpu);
