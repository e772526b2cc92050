//! Rate limits. A slow machine only makes things later, so these test that nothing comes early.

use std::iter::repeat_n;
use std::time::Duration;

use outlast_matching::Poll;
use outlast_proto::api::{Priority, RateLimit, RateLimitConfig};
use tokio::time::Instant;

use crate::rig::*;

fn rate(requests_per_second: f32) -> Option<RateLimitConfig> {
    Some(RateLimitConfig { rate_limit: Some(RateLimit { requests_per_second }), metadata: None })
}

#[tokio::test]
async fn a_second_of_tasks_goes_at_once_and_the_rest_at_the_rate() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.config.queue_rate_limit = rate(20.0));
    rig.add(repeat_n(key(""), 30)).await;
    let began = Instant::now();
    rig.take(30).await;
    assert!(began.elapsed() >= Duration::from_millis(500));
}

#[tokio::test]
async fn a_workers_rate_holds_until_the_operator_sets_one() {
    let rig = Rig::new();
    let slow = |wait| Poll { rate: Some(0.001), ..poll(wait) };
    rig.add(repeat_n(key(""), 2)).await;
    assert!(rig.matching.poll(slow(PATIENCE)).await.unwrap().is_some());
    assert_eq!(rig.matching.poll(slow(SHORT_WAIT)).await.unwrap(), None);
    assert!(rig.matching.permit_eager(&rig.task(key(""))).is_none());

    let poll = rig.waiting(slow(PATIENCE / 2)).await;
    assert!(rig.matching.status(&queue(), None, Default::default()).is_throttled);
    rig.set_policy(|policy| policy.config.queue_rate_limit = rate(100.0));
    assert!(poll.await.unwrap().is_some());
}

#[tokio::test]
async fn a_rate_of_zero_stops_the_queue() {
    let rig = Rig::new();
    rig.assert_none_comes().await;
    rig.set_policy(|policy| policy.config.queue_rate_limit = rate(0.0));
    let poll = rig.waiting(poll(PATIENCE)).await;
    assert!(rig.matching.claim(&rig.task(key(""))).is_none());
    let tasks = rig.add([key("")]).await;
    rig.assert_none_comes().await;
    assert!(!poll.is_finished());
    rig.set_policy(|policy| policy.config.queue_rate_limit = None);
    assert_eq!(poll.await.unwrap().as_slice(), tasks);
}

#[tokio::test]
async fn each_key_has_its_own_rate_scaled_by_its_weight() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.config.fairness_keys_rate_limit_default = rate(0.01));
    rig.add(
        repeat_n(key("light"), 2).chain(repeat_n(Priority { fairness_weight: 1000.0, ..key("heavy") }, 13)),
    )
    .await;
    let began = Instant::now();
    let tasks = rig.take(14).await;
    assert!(began.elapsed() >= Duration::from_millis(299));
    assert_eq!(keys(&tasks).iter().filter(|key| **key == "light").count(), 1);
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn more_limited_keys_than_fit_in_memory_all_come_back() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.config.fairness_keys_rate_limit_default = rate(0.5));
    rig.add((0..400).flat_map(|index| repeat_n(key(&index.to_string()), 2))).await;
    let began = Instant::now();
    rig.take(401).await;
    assert!(began.elapsed() >= Duration::from_secs(2));
    rig.take(399).await;
}
