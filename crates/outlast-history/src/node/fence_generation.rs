//! Counts the times that this node's task queues may have lost track of a start that is under way.
//!
//! `dispatch/fence.rs` describes the protocol that acts on the count.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

#[derive(Default)]
pub struct FenceGeneration(AtomicU64);

impl FenceGeneration {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn raise(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}
