//! A sample of recent steps, which shows the busiest shards and ids.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use outlast_core::EntityId;
use outlast_core::shard::mix;
use parking_lot::Mutex;
use tokio::time::Instant;

const STEPS_PER_SAMPLE: u64 = 8;
const SAMPLES_MAX: usize = 2048;
/// Older samples do not count.
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct HotKeys {
    steps: AtomicU64,
    samples: Mutex<VecDeque<(Instant, EntityId)>>,
}

pub struct RecentSteps {
    pub samples: Vec<EntityId>,
    /// The rate that each sample stands for.
    pub steps_per_second_each: f64,
}

impl HotKeys {
    pub fn note_step(&self, entity_id: &EntityId) {
        // A fixed stride could fall in step with a workload.
        if mix(self.steps.fetch_add(1, Relaxed)).is_multiple_of(STEPS_PER_SAMPLE) {
            let mut samples = self.samples.lock();
            if samples.len() == SAMPLES_MAX {
                samples.pop_front();
            }
            samples.push_back((Instant::now(), entity_id.clone()));
        }
    }

    pub fn recent_steps(&self) -> RecentSteps {
        let mut samples = self.samples.lock().clone();
        samples.retain(|(at, _)| at.elapsed() < PERIOD);
        let period = samples.front().map_or(PERIOD, |(at, _)| at.elapsed().max(Duration::from_secs(1)));
        RecentSteps {
            samples: samples.into_iter().map(|(_, entity_id)| entity_id).collect(),
            steps_per_second_each: STEPS_PER_SAMPLE as f64 / period.as_secs_f64(),
        }
    }
}
