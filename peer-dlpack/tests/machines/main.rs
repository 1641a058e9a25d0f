//! Simulated machines that lie, lack features or fail.

#[path = "../common/mod.rs"]
mod common;

mod blocks;
mod call_counts;
mod captures;
mod failed_calls;
mod missing_waits;
mod peers;
mod pin_races;
mod pools;
mod prefetch;
mod scarcity;
#[cfg(target_os = "linux")]
mod sharing;
mod slow_proofs;
mod staging;
mod sticky_faults;
mod takeover;
mod wddm;

const PEER_MODES: [&str; 5] = [
    "peer=full",
    "peer=none",
    "peer=one-way",
    "peer=corrupt",
    "peer=drop",
];
