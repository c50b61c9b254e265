//! Whether `FI_HMEM` is offered, in every combination of what that depends on.

use ucrux_fi::testing::Circumstances;

/// The offers among all 16 cases, each as its bits: requested, CUDA, card, setting.
fn offers(major: u32, minor: u32) -> Vec<u8> {
    let circumstances = |bits: u8| Circumstances {
        requested: bits & 0b1000 != 0,
        api: major << 16 | minor,
        cuda_works: bits & 0b0100 != 0,
        card_reads_device_memory: bits & 0b0010 != 0,
        use_device_rdma: bits & 0b0001 != 0,
    };
    (0..16)
        .filter(|&it| circumstances(it).allow_hmem())
        .collect()
}

#[test]
fn older_callers_need_the_card_and_the_setting() {
    for minor in [1, 9, 17] {
        assert_eq!(offers(1, minor), [0b1111]);
    }
}

#[test]
fn newer_callers_need_only_cuda() {
    for (major, minor) in [(1, 18), (1, 22), (2, 0)] {
        assert_eq!(offers(major, minor), [0b1100, 0b1101, 0b1110, 0b1111]);
    }
}
