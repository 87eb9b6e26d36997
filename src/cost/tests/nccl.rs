//! NCCL's habits, against its source worked by hand and against published measurements.

use super::{GIB, assert_close, estimate, us};

const MIB: u64 = 1 << 20;

/// Eight ranks share 32 channels, so a peer starts with 4. They double while a part is over 16 MiB.
#[test]
fn a_send_inside_a_node_gains_channels_with_its_size() {
    for (bytes, channels) in [(8, 1), (128 << 10, 2), (MIB, 4), (64 * MIB, 4), (128 * MIB, 8), (8 * GIB, 32)]
    {
        assert_eq!(estimate("dgx-h100", "send-recv", 8, bytes).channels, Some(channels), "{bytes}");
    }
}

/// Eight H100s measured 820, 826 and 896 us.
#[test]
fn so_a_send_of_256_mib_takes_little_longer_than_one_of_64() {
    for (mib, measured) in [(64, 820.0), (128, 826.0), (256, 896.0)] {
        assert_close(us("dgx-h100", "send-recv", 8, mib * MIB), measured, 0.2, "send-recv");
    }
}

/// Seven steps in eight stay on NVLink, yet 80 H100s measured 8.6 us a step under LL128.
#[test]
fn every_step_of_a_ring_across_nodes_waits_for_the_network() {
    let per_step = us("superpod-h100 NCCL_PROTO=LL128", "all-gather ring", 80, 32 * MIB) / 79.0;
    assert_close(per_step, 8.6, 0.3, "a step");
}

/// Each of two nodes sends half the buffer to the other, over one NIC of 50 GB/s.
#[test]
fn an_interval_never_passes_the_line_rate() {
    let estimate = estimate("superpod-h100 nodes=2 gpus=1 nics=1", "all-to-all", 2, 8_000_000_000);
    assert_close(estimate.interval.low.us(), 80_000.0, 1e-9, "the low end");
    assert!(estimate.time > estimate.interval.low);
}

/// The weakest node sets the channels of all. Under 16 of them, Hopper doubles what is left.
#[test]
fn a_dead_nic_costs_the_job_one_ring_of_eight_on_whichever_node() {
    for node in ["node0", "node3"] {
        let broken =
            estimate(&format!("superpod-h100 nodes=8 fault={node}.nic1"), "all-gather ring", 64, 64 * GIB);
        assert_eq!(broken.channels, Some(7 * 2 * 2));
        assert!((0.9..1.0).contains(&(broken.busbw.0 / (7.0 * 50e9))), "{}", broken.busbw);
    }
}
