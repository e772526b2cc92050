//! When a backlog is counted, and when its last count is reused.

use std::time::Duration;

use outlast_core::Time;

use crate::rig::*;

async fn size_after_adding(rig: &Rig, count: usize) -> u64 {
    let tasks = (0..count).map(|_| rig.task(key(""))).collect();
    rig.commit(|change| change.enqueued = tasks).await;
    let sizes = rig.matching.backlog_size(&queue(), Time::default()).await.unwrap();
    sizes.iter().map(|size| size.count).sum()
}

#[tokio::test(start_paused = true)]
async fn a_second_description_of_a_large_backlog_reuses_its_count() {
    let rig = Rig::new();
    assert_eq!(size_after_adding(&rig, 1000).await, 1000);
    assert_eq!(size_after_adding(&rig, 1).await, 1001);
    assert_eq!(size_after_adding(&rig, 1).await, 1001);
    tokio::time::advance(Duration::from_millis(11)).await;
    assert_eq!(size_after_adding(&rig, 1).await, 1003);
}
