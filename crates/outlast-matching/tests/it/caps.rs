//! No more run than a cap allows, and no fewer.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat_n;

use outlast_core::Task;
use outlast_core::queue::Policy;
use outlast_proto::api::{ConcurrencyLimit, ConcurrencyLimitConfig, Priority};
use tokio::task::JoinSet;

use crate::rig::*;

fn limit_total(policy: &mut Policy, concurrent_tasks: i32) {
    let concurrency_limit = Some(ConcurrencyLimit { concurrent_tasks });
    policy.config.queue_concurrency_limit =
        Some(ConcurrencyLimitConfig { concurrency_limit, metadata: None });
}

#[tokio::test]
async fn a_key_at_its_cap_holds_up_no_other() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.set_cap("", Some(2)));
    rig.add(repeat_n(Priority { priority_key: 1, ..key("a") }, 1000).chain(repeat_n(key(""), 3))).await;
    let running = rig.take(5).await;
    assert_eq!(keys(&running), ["a", "a", "", "", ""]);
    rig.assert_none_comes().await;

    let (poll, task) = (rig.waiting(poll(PATIENCE)).await, rig.task(key("")));
    rig.claim(&task).await.deliver(task.clone());
    assert_eq!(poll.await.unwrap(), Some(task));
    rig.finish(&running[0]).await;
    assert_eq!(keys(&rig.take(1).await), ["a"]);
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn a_new_cap_counts_what_runs_already_and_outlives_a_restart() {
    let rig = Rig::new();
    rig.add(repeat_n(key(""), 9)).await;
    let running = rig.take(3).await;
    rig.set_policy(|policy| limit_total(policy, 2));
    rig.finish(&running[0]).await;
    rig.assert_none_comes().await;
    let rig = rig.restart();
    rig.assert_none_comes().await;
    let poll = rig.waiting(poll(PATIENCE)).await;
    rig.set_policy(|policy| limit_total(policy, 3));
    assert!(poll.await.unwrap().is_some());
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn a_start_counts_before_it_reaches_the_store() {
    let rig = Rig::new();
    let eager = rig.task(key("a"));
    let permit = rig.matching.permit_eager(&eager).unwrap();
    rig.set_policy(|policy| policy.set_cap("a", Some(1)));
    rig.add([key("a")]).await;
    rig.assert_none_comes().await;
    rig.acquire_permit(&eager).await;
    drop(permit);
    rig.assert_none_comes().await;
    rig.finish(&eager).await;
    rig.take(1).await;
}

#[tokio::test]
async fn a_start_that_fails_gives_its_permit_back() {
    let rig = Rig::new();
    rig.set_policy(|policy| limit_total(policy, 1));
    let _polls = [rig.waiting(poll(PATIENCE)).await, rig.waiting(poll(PATIENCE)).await];
    let poller = rig.claim(&rig.task(key(""))).await;
    assert!(rig.matching.claim(&rig.task(key(""))).is_none());
    drop(poller);
    rig.claim(&rig.task(key(""))).await;
}

#[tokio::test]
async fn a_task_that_needs_no_permit_passes_those_of_its_key_that_do() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.set_cap("a", Some(0)));
    rig.add(repeat_n(key("a"), 300)).await;
    let task = Task { takes_permit: false, ..rig.task(key("a")) };
    rig.commit(|change| change.enqueued.push(task.clone())).await;
    assert_eq!(rig.take(1).await, [task]);
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn eager_starts_give_way_to_limits_and_to_other_keys() {
    let rig = Rig::new();
    let is_allowed = |priority| rig.matching.permit_eager(&rig.task(priority)).is_some();
    rig.set_policy(|policy| policy.set_cap("capped", Some(100)));
    assert_eq!([key("capped"), key("a")].map(is_allowed), [false, true]);
    rig.add([key("a"), key("a")]).await;
    rig.take(1).await;
    let urgent = Priority { priority_key: 1, ..key("b") };
    assert_eq!([key("a"), key("b"), urgent].map(is_allowed), [true, false, true]);
    rig.set_policy(|policy| limit_total(policy, 100));
    assert!(!is_allowed(key("a")));
}

#[tokio::test]
async fn more_keys_at_their_caps_than_fit_in_memory_each_go_on_when_they_may() {
    let rig = Rig::new();
    rig.set_policy(|policy| policy.set_cap("", Some(1)));
    rig.add((0..700).flat_map(|index| repeat_n(key(&index.to_string()), 2))).await;
    let running = rig.take(700).await;
    assert_eq!(BTreeSet::from_iter(keys(&running)).len(), 700);
    rig.assert_none_comes().await;
    for task in &running {
        rig.finish(task).await;
        assert_eq!(rig.take(1).await[0].priority, task.priority);
    }
    rig.assert_none_comes().await;
}

/// Eight pollers race with arrivals, endings, lost queue events and restarts.
async fn check_at_random(seed: u64, key_count: usize) {
    const TOTAL: usize = 600;
    let (mut random, mut rig) = (fastrand::Rng::with_seed(seed), Rig::new());
    let (cap, total) = (random.usize(1..4), random.usize(2..TOTAL));
    rig.set_policy(|policy| policy.set_cap("", Some(cap as u32)));
    rig.set_policy(|policy| limit_total(policy, total as i32));
    let (mut queued, mut running) = (BTreeMap::<String, BTreeSet<i64>>::new(), Vec::<Task>::new());
    let (mut polls, mut to_add) = (JoinSet::new(), 1500);
    while to_add > 0 || !queued.is_empty() {
        let mut taken = BTreeMap::<&str, usize>::new();
        keys(&running).into_iter().for_each(|key| *taken.entry(key).or_default() += 1);
        assert!(running.len() <= total && taken.values().all(|count| *count <= cap), "seed {seed}");
        let has_room = |key: &String| taken.get(key.as_str()).is_none_or(|count| *count < cap);
        let is_one_due = running.len() < total && queued.keys().any(has_room);
        while polls.len() < 8 {
            let matching = rig.matching.clone();
            polls.spawn(async move { matching.poll(poll(PATIENCE)).await.ok().flatten() });
        }
        // Rarely a restart or an invalidation, sometimes new tasks, and mostly a start or an ending.
        let started = match random.u32(..300) {
            0 => {
                rig = rig.restart();
                std::mem::take(&mut polls).join_all().await.into_iter().flatten().collect()
            }
            1 => {
                rig.matching.invalidate();
                continue;
            }
            2..15 if to_add > 0 => {
                let count = random.usize(1..=to_add.min(key_count));
                let priority = |_| Priority {
                    priority_key: random.i32(2..4),
                    ..key(&random.usize(..key_count).to_string())
                };
                for task in rig.add((0..count).map(priority)).await {
                    queued.entry(task.priority.fairness_key).or_default().insert(task.id);
                }
                to_add -= count;
                continue;
            }
            ..220 if is_one_due => vec![polls.join_next().await.unwrap().unwrap().expect("a task is due")],
            _ if running.is_empty() => continue,
            _ => {
                rig.finish(&running.swap_remove(random.usize(..running.len()))).await;
                continue;
            }
        };
        for task in started {
            let ids = queued.get_mut(&task.priority.fairness_key).unwrap();
            assert!(ids.remove(&task.id), "seed {seed}");
            if ids.is_empty() {
                queued.remove(&task.priority.fairness_key);
            }
            running.push(task);
        }
    }
}

#[tokio::test]
async fn random_work_all_runs_and_never_passes_a_cap() {
    let seeds = std::env::var("SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        for key_count in [5, 100, 900] {
            check_at_random(seed, key_count).await;
        }
    }
}
